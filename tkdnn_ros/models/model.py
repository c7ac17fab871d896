"""What a model is, whatever file it came from: a network, how an image becomes its input, a head and labels.

Both backends read this description. A family's loader makes it from a `ModelSpec`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import Head
from tkdnn_ros.options import TASKS
from tkdnn_ros.system.files import sha256_of

if TYPE_CHECKING:
    import onnx

    from tkdnn_ros.models.exported import ExportedTensors

PAD_LEVEL = 256
"""The column of `Preprocess.levels` that holds the padding."""

CONVERTER_VERSION = 3
"""Raise it when the same files give another graph, so that cached engines are rebuilt."""

CROP_TASKS = {"embed": "reid_model", "classify": "classifier"}
"""The tasks of a second model, which looks at each box of the first, with the option that takes such a model."""
ALL_TASKS = (*TASKS, *CROP_TASKS)


@dataclass(frozen=True)
class Placement:
    """Where the resized image lies in the network's input."""

    left: int
    top: int
    width: int
    height: int
    scale_x: float
    """Source pixels for each input pixel."""
    scale_y: float


@dataclass(frozen=True)
class Preprocess:
    """Resize in 8 bits, then `(value * scale - mean) / std`, with mean and std in the order of `channels`."""

    width: int
    height: int
    resize: Literal["stretch", "letterbox", "letterbox_top_left", "centre_crop"] = "stretch"
    """`centre_crop` is for a model that looks at each box: it stretches that box's `region`."""
    channels: Literal["rgb", "bgr", "gray"] = "rgb"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    pad: float = 114.0
    """The letterbox's border, from 0 to 255."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return (1 if self.channels == "gray" else 3, self.height, self.width)

    @property
    def is_letterbox(self) -> bool:
        return self.resize in ("letterbox", "letterbox_top_left")

    def recipe(self) -> dict[str, Any]:
        """All but the size, as plain values that are equal just where two descriptions give the same input."""
        recipe = {
            "resize": self.resize,
            "channels": self.channels,
            "scale": self.scale,
            "mean": np.broadcast_to(self.mean, self.shape[:1]).astype(float).tolist(),
            "std": np.broadcast_to(self.std, self.shape[:1]).astype(float).tolist(),
        }
        if self.is_letterbox:
            recipe["pad"] = float(self.pad)
        return recipe

    def levels(self) -> NDArray[np.float32]:
        """For each channel, the input value of each 8-bit level and then of the padding."""
        values = np.append(np.arange(PAD_LEVEL), self.pad) * self.scale
        table = (values - np.array(self.mean)[:, None]) / np.array(self.std)[:, None]
        return np.ascontiguousarray(np.broadcast_to(table, (self.shape[0], PAD_LEVEL + 1)), np.float32)

    def region(self, left: int, top: int, width: int, height: int) -> tuple[int, int, int, int]:
        """The part of a box that the network gets: all of it, or its largest centred part of the input's shape."""
        if self.resize != "centre_crop":
            return left, top, width, height
        ratio = min(width / self.width, height / self.height)
        across = max(1, round(self.width * ratio))
        down = max(1, round(self.height * ratio))
        return left + (width - across) // 2, top + (height - down) // 2, across, down

    def place(self, width: int, height: int) -> Placement:
        if not self.is_letterbox:
            return Placement(0, 0, self.width, self.height, width / self.width, height / self.height)
        ratio = min(self.width / width, self.height / height)
        if self.resize == "letterbox_top_left":  # YOLOX truncates the size
            return Placement(0, 0, max(1, int(width * ratio)), max(1, int(height * ratio)), 1 / ratio, 1 / ratio)
        new_width = max(1, round(width * ratio))
        new_height = max(1, round(height * ratio))
        left = (self.width - new_width) // 2
        top = (self.height - new_height) // 2
        return Placement(left, top, new_width, new_height, 1 / ratio, 1 / ratio)


@dataclass(frozen=True, eq=False)
class Network:
    """An FP32 ONNX graph. Its inputs and outputs are float32, with the batch as their first dimension."""

    name: str
    digest: str
    """Names the layers and the weights, but not the input size. Calibration files store it, so it never changes."""
    inputs: Mapping[str, tuple[int, ...]]
    """The shape of each input, without the batch."""
    make_graph: Callable[[], "onnx.ModelProto"]
    """Makes a new graph, which the caller may change. A start from a cached engine never calls it."""
    batchable: bool = True
    """False for a graph that is fixed at batch 1."""
    preprocess: Preprocess | None = None
    """How its input is made, which a calibration depends on. None for a network that is no detector's."""
    decoded_outputs: tuple[str, ...] = ()
    """The outputs that hold finished coordinates, which FP16 would round to half a pixel above 512."""
    head: Head | None = None
    """How its outputs are read, for the check of a new engine. None for a network that is no detector's."""


@dataclass(frozen=True, eq=False)
class Model:
    """A network, how to feed it, how to read its outputs, and its class names."""

    network: Network
    preprocess: Preprocess
    head: Head
    labels: tuple[str, ...]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Option values from the model file."""
    exported: Callable[[], "ExportedTensors | None"] = lambda: None
    """Reads the test input and the expected outputs that came with tkDNN's exported weights, if there are any."""
    is_input_known: bool = True
    """False where neither an export nor its model file says how the input is normalised, but at most its family."""

    @property
    def name(self) -> str:
        return self.network.name

    @property
    def input_name(self) -> str:
        return next(iter(self.network.inputs))


@dataclass(frozen=True)
class ModelSpec:
    """None stands for what neither the options nor the model file say."""

    name: str
    files: Mapping[str, Path]
    """Local files by role: `cfg`, `weights` or `onnx`."""
    family: str | None = None
    labels: tuple[str, ...] | None = None
    input_size: tuple[int, int] | None = None
    checked: Mapping[str, str] = field(default_factory=dict)
    """The SHA-256 of each file that was just checked against its pinned hash, by role."""
    cache_dir: Path | None = None
    """Where a loader may keep what it found out about the files, to start faster next time."""
    labels_origin: str = "labels"
    """The file that `labels` came from, for messages."""
    task: str | None = None
    keypoints: tuple[int, int] | None = None
    """How many points a pose has, and how many values each."""
    output: Mapping[str, Any] = field(default_factory=dict)
    """What the model file says of the output of a model that gives no boxes."""
    states_input: bool = False
    """Whether the model file says how the input is normalised, and not only how it is resized."""
    usable_tasks: Collection[str] = TASKS
    """The tasks that the caller can run."""

    def sha256(self, role: str) -> str:
        return self.checked.get(role) or sha256_of(self.files[role])


def check_task(path: Path, task: str | None, usable: Collection[str]) -> None:
    """Refuses a model of a task that the caller cannot run. One that names none is taken for a detector."""
    if (task or "detect") in usable:
        return
    if "detect" in usable:
        raise TkdnnError(
            f"{path}: its task is {task}, so it finds no boxes and cannot be the model. "
            f"Give it as {CROP_TASKS[str(task)]}, and a detector as model."
        )
    wanted = " or ".join(usable)
    needs = f"{path}: {' or '.join(CROP_TASKS[each] for each in usable)} needs a model whose task is {wanted}"
    if task is None:
        raise TkdnnError(f"{needs}, and this names none. Give a model file with `task` and `preprocess`.")
    raise TkdnnError(f"{needs}, but this one's is {task}. Give it as {CROP_TASKS.get(task, 'model')}.")
