"""What a family's loader is given, and what it makes of that, whatever file the model came from."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import Head
from tkdnn_ros.models.preprocess import Preprocess
from tkdnn_ros.options import TASKS
from tkdnn_ros.system.files import sha256_of

if TYPE_CHECKING:
    import onnx

    from tkdnn_ros.models.exported import ExportedTensors

CONVERTER_VERSION = 3
"""Raise it when the same files give another graph, so that cached engines are rebuilt."""

CROP_TASKS = {"embed": "reid_model", "classify": "classifier"}
"""The tasks of a second model, which looks at each box of the first, with the option that takes such a model."""
ALL_TASKS = (*TASKS, *CROP_TASKS)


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
