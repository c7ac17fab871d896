"""What running an ONNX file once shows. It is kept on disk, so that a warm start neither parses nor runs it."""

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tkdnn_ros.system.files import replacing

VERSION = 4
"""Raise it when the same file would give another survey."""

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Output:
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
    transposed: "Output | None" = None
    """For a table, the same of its rows."""
    is_whole: bool = False
    """Whether all values are whole numbers, as in a class map."""

    @property
    def is_activated(self) -> bool:
        """Scores after a sigmoid or softmax, and not logits."""
        return self.lowest >= 0 and self.highest <= 1.001

    @property
    def is_normalised(self) -> bool:
        """Boxes in fractions of the picture, and not in pixels."""
        return self.first_column_peak <= 2

    @property
    def spans_fractions(self) -> bool:
        """Whether x runs from about 0 to about 1, as in boxes all over the picture, and not as in offsets."""
        return -0.25 < self.first_column_lowest < 0.25 and 0.7 < self.first_column_peak < 1.25


@dataclass(frozen=True)
class Survey:
    metadata: dict[str, str]
    weight_files: list[str]
    operators: list[str]
    inputs: dict[str, Shape]
    takes_integers: bool
    outputs: list[Output]
    unbatched_outputs: list[str]
    lowered: bool
    """Whether the graph gives the same results at opset 17."""
    batchable: bool
    """Whether it gives the same results with a variable batch."""
    takes_channels_last: bool = False
    """Whether the file's own input is NHWC. `inputs` has it as NCHW."""


def recall(path: Path) -> Survey | None:
    try:
        saved = json.loads(path.read_bytes())
        saved["inputs"] = {name: tuple(shape) for name, shape in saved["inputs"].items()}
        saved["outputs"] = list(map(_output, saved["outputs"]))
        return Survey(**saved)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def remember(survey: Survey, path: Path) -> None:
    with contextlib.suppress(OSError), replacing(path) as scratch:  # a read-only robot just starts more slowly
        scratch.write_text(json.dumps(asdict(survey)))


def _output(saved: dict[str, Any]) -> Output:
    transposed = saved["transposed"] and _output(saved["transposed"])
    return Output(**{**saved, "shape": tuple(saved["shape"]), "transposed": transposed})
