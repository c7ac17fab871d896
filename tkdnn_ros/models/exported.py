"""tkDNN's exported weights: `layers/`, with a headerless float32 file for each layer, and `debug/` beside it."""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.graph_builder import GraphBuilder, fold_batch_norm
from tkdnn_ros.models.head import Tensor
from tkdnn_ros.system.files import sha256_of

log = logging.getLogger(__name__)


Pairing = Callable[[Mapping[str, Tensor], Tensor], tuple[Tensor, Tensor]]
"""From one frame's raw outputs and the flat values of a debug file: ours and theirs, in one shape and meaning."""

INPUT_NAME = "images"
_NEGLIGIBLE_VARIANCE = 1e-7  # a hundredth of the epsilon that is added to it
_TEST_FILES = ("input.bin", "output.bin")


@dataclass(frozen=True, eq=False)
class ExportedTensors:
    """A test input, and what the framework that the model was trained in made of it."""

    input: Tensor
    """(1, channels, height, width), preprocessed already."""
    expected: Mapping[Path, tuple[Tensor, Pairing]]

    def pairs(self, outputs: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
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

    def read(self, name: str, kernel_shape: Sequence[int], filters: int, vectors: int) -> tuple[Tensor, Tensor]:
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


def has_negative_variance(variance: Tensor) -> bool:
    """Whether a batch norm is damaged. Training can leave a dead channel's variance a hair under zero."""
    return bool((variance < -_NEGLIGIBLE_VARIANCE).any())


def sigmoid(values: Tensor) -> Tensor:
    return np.exp(-np.logaddexp(0, -values))


class FeatureMap(NamedTuple):
    """A tensor of feature maps."""

    name: str
    channels: int
    height: int
    width: int


class ExportedGraph(GraphBuilder):
    """Each layer has the name of its file."""

    def __init__(self, name: str, folder: LayerFolder, shape: tuple[int, int, int]) -> None:
        super().__init__(name, {INPUT_NAME: shape})
        self.input = FeatureMap(INPUT_NAME, *shape)
        self._folder = folder

    def weights(self, name: str, shape: tuple[int, ...], norm: bool, bias: bool) -> tuple[Tensor, Tensor]:
        """The kernel and the bias, with the batch norm folded in."""
        kernel, vectors = self._folder.read(name, shape, shape[0], bias + 4 * norm)
        if not norm:
            return kernel, vectors[0]
        shift, scale, mean, variance = vectors[-4:]
        return fold_batch_norm(kernel, shift, scale, mean - vectors[0] if bias else mean, variance)

    def convolution(
        self,
        name: str,
        source: FeatureMap,
        filters: int,
        size: int = 1,
        stride: int = 1,
        groups: int = 1,
        norm: bool = True,
        bias: bool = False,
    ) -> FeatureMap:
        """With a batch norm, a bias of its own, or both."""
        weights = self.weights(name, (filters, source.channels // groups, size, size), norm, bias or not norm)
        self.conv(name, source.name, *weights, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
        return FeatureMap(name, filters, -(-source.height // stride), -(-source.width // stride))

    def enlarge(self, name: str, source: FeatureMap, factor: int, depthwise: bool) -> FeatureMap:
        """A transposed convolution that keeps the channels: depthwise with a bias, or full with a batch norm."""
        channels = source.channels
        size = 2 * factor
        if depthwise:
            kernel, bias = self.weights(name, (channels, 1, size, size), norm=False, bias=True)
        else:  # this kernel has its input channels first
            kernel, vectors = self._folder.read(name, (channels, channels, size, size), channels, 4)
            kernel, bias = fold_batch_norm(kernel.swapaxes(0, 1), *vectors)
            kernel = kernel.swapaxes(0, 1)
        self.node(
            "ConvTranspose",
            name,
            source.name,
            self.constant(f"{name}/kernel", kernel),
            self.constant(f"{name}/bias", bias),
            kernel_shape=[size] * 2,
            strides=[factor] * 2,
            pads=[factor // 2] * 4,
            group=channels if depthwise else 1,
        )
        return FeatureMap(name, channels, source.height * factor, source.width * factor)

    def halve(self, name: str, source: FeatureMap, size: int) -> FeatureMap:
        self.node("MaxPool", name, source.name, kernel_shape=[size] * 2, strides=[2, 2], pads=[(size - 1) // 2] * 4)
        return FeatureMap(name, source.channels, source.height // 2, source.width // 2)

    def relu(self, source: FeatureMap) -> FeatureMap:
        return source._replace(name=self.node("Relu", f"{source.name}/relu", source.name))

    def relu6(self, source: FeatureMap) -> FeatureMap:
        return source._replace(name=self.clip(f"{source.name}/relu6", source.name, 0, 6))

    def add(self, source: FeatureMap, other: FeatureMap) -> FeatureMap:
        return source._replace(name=self.node("Add", f"{source.name}/sum", source.name, other.name))

    def join(self, name: str, parts: list[FeatureMap]) -> FeatureMap:
        self.node("Concat", name, *(part.name for part in parts), axis=1)
        return parts[0]._replace(name=name, channels=sum(part.channels for part in parts))
