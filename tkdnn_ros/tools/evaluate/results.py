"""What an evaluation reports."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ClassScore:
    """How well one class is found."""

    name: str
    count: int
    """Its labelled boxes or pixels."""
    figures: dict[str, float]
    curve: NDArray[np.float64] | None = None
    """For the task's own AP50: the precision at 101 recalls from 0 to 1."""


@dataclass(frozen=True)
class Evaluation:
    """The figures of one model on one data set. A figure is NaN where there is no label to measure it on."""

    summaries: list[dict[str, float]]
    """The figures of the boxes, and then those of their masks or keypoints."""
    counted: str
    """What the classes' counts are of: boxes or pixels."""
    classes: list[ClassScore]
    unmatched_annotated: list[str]
    """Labelled classes that the model does not have. They are left out."""
    unmatched_model: list[str]
    notes: tuple[str, ...] = ()
