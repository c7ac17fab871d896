"""What is known of an ONNX file without importing onnx.

Running it once gives an `OnnxProbe`. That is kept on disk, so that a warm start neither parses nor runs the file.
"""

import ast
import contextlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import replacing

PROBE_VERSION = 6
"""Raise it when the same file would give another probe."""

Shape = tuple[int, ...]

# Directions that several refusals share.
EXPORT_YOLOV7 = "python export.py --weights best.pt --grid --simplify"
STATE_INPUT = "Give its training's input in a model file, such as `preprocess: {scale: 1/255, mean: 0, std: 1}`."
EXPORT_WITHOUT_NMS = (
    "Export it again without NMS. Ultralytics: `yolo export model=best.pt format=onnx nms=False`. "
    f"YOLOv7: `{EXPORT_YOLOV7}`."
)


@dataclass(frozen=True)
class OutputStats:
    """An output without its batch, and what its values were like for a few frames of noise."""

    name: str
    shape: Shape
    lowest: float
    highest: float
    first_column_peak: float
    """The highest value at index 0 of the last axis: for a list of boxes, the highest x."""
    last_column_whole: bool
    """Whether the last axis ends in whole numbers, as a class index does."""
    first_column_lowest: float = 0.0
    last_column_peak: float = 0.0
    holds_corners: bool = False
    """Whether the first four columns are x1, y1, x2, y2: a centre and a size would not always ascend."""
    transposed: "OutputStats | None" = None
    """For a table, the same of its rows."""
    is_whole: bool = False
    """Whether all values are whole numbers, as in a class map."""
    sums_to_one: bool = False
    """Whether all values of a frame together make 1, as a classifier's do after a softmax."""

    @property
    def is_activated(self) -> bool:
        """Scores after a sigmoid or softmax, and not logits."""
        return self.lowest >= 0 and self.highest <= 1.001

    @property
    def is_normalised(self) -> bool:
        """Boxes in fractions of the image, and not in pixels."""
        return self.first_column_peak <= 2

    @property
    def spans_fractions(self) -> bool:
        """Whether x runs from about 0 to about 1, as in boxes all over the image, and not as in offsets."""
        return -0.25 < self.first_column_lowest < 0.25 and 0.7 < self.first_column_peak < 1.25


@dataclass(frozen=True)
class OnnxProbe:
    """What running an ONNX file once shows."""

    metadata: dict[str, str]
    weight_files: list[str]
    operators: list[str]
    inputs: dict[str, Shape]
    takes_integers: bool
    outputs: list[OutputStats]
    unbatched_outputs: list[str]
    lowered: bool
    """Whether the graph gives the same results at opset 17."""
    batchable: bool
    """Whether it gives the same results with a variable batch."""
    takes_channels_last: bool = False
    """Whether the file's own input is NHWC. `inputs` has it as NCHW."""


def read_probe(path: Path) -> OnnxProbe | None:
    """None if the file is missing or damaged."""
    try:
        saved = json.loads(path.read_bytes())
        saved["inputs"] = {name: tuple(shape) for name, shape in saved["inputs"].items()}
        saved["outputs"] = list(map(_output, saved["outputs"]))
        return OnnxProbe(**saved)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def write_probe(probe: OnnxProbe, path: Path) -> None:
    with contextlib.suppress(OSError), replacing(path) as scratch:  # a read-only robot just starts more slowly
        scratch.write_text(json.dumps(asdict(probe)))


def _output(saved: dict[str, Any]) -> OutputStats:
    transposed = saved["transposed"] and _output(saved["transposed"])
    return OutputStats(**{**saved, "shape": tuple(saved["shape"]), "transposed": transposed})


# The metadata that Ultralytics' exporters write: Python literals, as text.


def class_names(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    names = _literal(metadata.get("names", ""))
    if isinstance(names, dict):
        by_number = {str(number): name for number, name in names.items()}
        names = [by_number.get(str(number)) for number in range(len(names))]
    if not isinstance(names, list | tuple) or not names or None in names:
        return None
    return tuple(map(str, names))


def image_size(metadata: Mapping[str, str]) -> tuple[int, int] | None:
    """Width and height."""
    match _literal(metadata.get("imgsz", "")):
        case [int(height), int(width)] if min(width, height) > 0:
            return width, height
    return None


def keypoint_shape(metadata: Mapping[str, str]) -> tuple[int, int] | None:
    """How many points a pose has, and how many values each."""
    match _literal(metadata.get("kpt_shape", "")):
        case [int(count), 2 | 3 as values] if count > 0:
            return count, int(values)
    return None


def was_exported_with_nms(metadata: Mapping[str, str]) -> bool:
    arguments = _literal(metadata.get("args", ""))
    return isinstance(arguments, dict) and arguments.get("nms") is True


def holds_oriented_nms(metadata: Mapping[str, str]) -> bool:
    """Whether the graph suppresses oriented boxes itself. No operator shows that."""
    return metadata.get("task") == "obb" and was_exported_with_nms(metadata)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def weight_file(model: Path, name: str) -> Path:
    """The file that a model names. It must really lie in the model's folder, whatever links lead to it.

    A model that is a link has two folders, since Hugging Face's cache and colcon's --symlink-install link each file.
    """
    file = model.parent / name
    is_inside = any(map(file.resolve().is_relative_to, (model.parent.resolve(), model.resolve().parent)))
    if Path(name).is_absolute() or ".." in Path(name).parts or not is_inside:
        raise TkdnnError(
            f"{model}: it asks for weights in {name!r}, outside its own folder. "
            "Export it again with the weights beside it, or copy them there in place of the link."
        )
    if not file.is_file():
        raise TkdnnError(f"{file}: {model.name} keeps its weights in this file, which is missing. Copy it there too.")
    return file
