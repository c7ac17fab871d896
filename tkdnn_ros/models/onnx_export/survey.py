"""What running an ONNX file once shows. It is kept on disk, so that a warm start neither parses nor runs it."""

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from tkdnn_ros.system.files import replacing

VERSION = 1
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

    @property
    def is_activated(self) -> bool:
        """Scores after a sigmoid or softmax, and not logits."""
        return self.lowest >= 0 and self.highest <= 1.001

    @property
    def is_normalised(self) -> bool:
        """Boxes in fractions of the picture, and not in pixels."""
        return self.first_column_peak <= 2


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


def recall(path: Path) -> Survey | None:
    try:
        saved = json.loads(path.read_bytes())
        saved["inputs"] = {name: tuple(shape) for name, shape in saved["inputs"].items()}
        saved["outputs"] = [Output(**{**output, "shape": tuple(output["shape"])}) for output in saved["outputs"]]
        return Survey(**saved)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def remember(survey: Survey, path: Path) -> None:
    with contextlib.suppress(OSError), replacing(path) as scratch:  # a read-only robot just starts more slowly
        scratch.write_text(json.dumps(asdict(survey)))
