"""tkDNN's exported weights: `layers/`, with a headerless float32 file for each layer, and `debug/` beside it."""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head_values import Floats
from tkdnn_ros.system.files import sha256_of

log = logging.getLogger(__name__)

Pairing = Callable[[Mapping[str, Floats], Floats], tuple[Floats, Floats]]
"""From one frame's raw outputs and the flat values of a debug file: ours and theirs, in one shape and meaning."""

INPUT_NAME = "images"
_NEGLIGIBLE_VARIANCE = 1e-7  # a hundredth of the epsilon that is added to it
_TEST_FILES = ("input.bin", "output.bin")


@dataclass(frozen=True, eq=False)
class ExportedTensors:
    """A test input, and what the framework that the model was trained in made of it."""

    input: Floats
    """(1, channels, height, width), preprocessed already."""
    expected: Mapping[Path, tuple[Floats, Pairing]]

    def pairs(self, outputs: Mapping[str, Floats]) -> dict[str, tuple[Floats, Floats]]:
        """Ours and theirs for each debug file, given the network's raw outputs for `input`."""
        frame = {name: tensor[0] for name, tensor in outputs.items()}
        return {
            f"{path.parent.name}/{path.name}": pair(frame, theirs) for path, (theirs, pair) in self.expected.items()
        }


class LayerFolder:
    """The exported `layers/` folder."""

    def __init__(self, path: Path) -> None:
        """`path` is `layers/`, or the folder that holds it."""
        if not path.is_dir():
            raise TkdnnError(f"{path}: this is no folder. Give tkDNN's exported layers/ folder as weights.")
        self.path = path / "layers" if (path / "layers").is_dir() else path
        self.debug = self.path.resolve().parent / "debug"

    def file(self, name: str) -> Path:
        return self.path / f"{name}.bin"

    def count(self, name: str) -> int:
        """How many values the layer's file holds."""
        if not self.file(name).is_file():
            raise TkdnnError(
                f"{self.file(name)}: the file is missing. Give the whole layers/ folder that was exported "
                "for this network."
            )
        return self.file(name).stat().st_size // 4

    def check(self, name: str, count: int) -> None:
        if self.count(name) != count:
            raise TkdnnError(
                f"{self.file(name)}: {self.count(name)} values, where the layer takes {count}. Copy the file again, "
                "or use the model that the folder was exported from."
            )

    def read(self, name: str, kernel_shape: Sequence[int], filters: int, vectors: int) -> tuple[Floats, Floats]:
        """The kernel, and the vectors after it. Of four or more, the last is a batch norm's variance."""
        self.check(name, math.prod(kernel_shape) + vectors * filters)
        values = np.fromfile(self.file(name), "<f4")
        kernel, rest = np.split(values, [math.prod(kernel_shape)])
        if not np.isfinite(values).all() or (vectors >= 4 and has_negative_variance(rest[-filters:])):
            raise TkdnnError(f"{self.file(name)}: it holds NaN, infinity or a negative variance. Export it again.")
        return kernel.reshape(kernel_shape), rest.reshape(vectors, filters)

    def digest(self) -> str:
        files = (path for path in sorted(self.path.glob("[!.]*.bin")) if path.name not in _TEST_FILES)
        return hashlib.sha256("".join(f"{path.name} {sha256_of(path)}\n" for path in files).encode()).hexdigest()

    def tensors(self, shape: Sequence[int], wanted: Mapping[Path, tuple[int, Pairing]]) -> ExportedTensors | None:
        """`wanted` gives each debug file's number of values. Those that were not exported are left out."""
        source = next(filter(Path.is_file, (self.path / "input.bin", self.debug / "input.bin")), None)
        present = {path: entry for path, entry in wanted.items() if path.is_file()}
        if source is None or not present:
            return None
        if source.stat().st_size != 4 * math.prod(shape):
            log.warning("%s is not of this input size, so the debug tensors are not checked.", source)
            return None
        for path, (count, _) in present.items():
            if path.stat().st_size != 4 * count:
                raise TkdnnError(
                    f"{path}: {path.stat().st_size // 4} values, where that output has {count}. "
                    "Use the debug/ folder that was exported with these layers."
                )
        expected = {path: (np.fromfile(path, "<f4"), pair) for path, (_, pair) in present.items()}
        return ExportedTensors(np.fromfile(source, "<f4").reshape(1, *shape), expected)


def has_negative_variance(variance: Floats) -> bool:
    """Whether a batch norm is damaged. Training can leave a dead channel's variance a hair under zero."""
    return bool((variance < -_NEGLIGIBLE_VARIANCE).any())


def sigmoid(values: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -values))
