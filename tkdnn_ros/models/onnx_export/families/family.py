"""What a family is, and what it is shown of an export."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tkdnn_ros.models.head import Head
from tkdnn_ros.models.onnx_export.survey import Output
from tkdnn_ros.models.preprocess import Preprocess

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class Export:
    size: tuple[int, int]
    """The input's width and height."""
    outputs: list[Output]
    metadata: Mapping[str, str]
    operators: list[str]
    labels: tuple[str, ...] | None

    def table(self) -> Output | None:
        """The one output with two axes. Older YOLOs give their raw feature maps beside it."""
        tables = [output for output in self.outputs if len(output.shape) == 2]
        return tables[0] if len(tables) == 1 else None

    def prototypes(self) -> Output | None:
        """The stack of planes that a YOLO with masks gives beside its table."""
        planes = [output for output in self.outputs if len(output.shape) == 3]
        return planes[0] if len(planes) == 1 and len(self.outputs) == 2 and self.table() else None

    def describe_outputs(self) -> str:
        """Their names and shapes, for messages."""
        return ", ".join(f"{output.name} {list(output.shape)}" for output in self.outputs)

    def scores_and_boxes(self) -> tuple[Output, Output] | None:
        """Two tables with the same rows, of which one has four columns. If both have, their names decide."""
        tables = [output for output in self.outputs if len(output.shape) == 2]
        # `transformers` gives its hidden states too.
        if len(tables) > 2:
            tables = [output for output in tables if output.name in ("logits", "pred_boxes")]
        boxes = [output for output in tables if output.shape[1] == 4]
        if len(boxes) > 1:
            boxes = [output for output in boxes if "box" in output.name.lower() or "loc" in output.name.lower()]
        if len(tables) != 2 or len(boxes) != 1 or tables[0].shape[0] != tables[1].shape[0]:
            return None
        return next(output for output in tables if output is not boxes[0]), boxes[0]


@dataclass(frozen=True)
class Family:
    names: tuple[str, ...]
    layout: str
    """The outputs that it takes, for messages."""
    preprocess: Callable[[int, int], Preprocess]
    """From the input's width and height."""
    head: Callable[[Export], Head | None]
    """None where the outputs are not this family's."""
    amend: Callable[["onnx.ModelProto", Export], None] | None = None
    """Adds to the graph what a head cannot describe."""
