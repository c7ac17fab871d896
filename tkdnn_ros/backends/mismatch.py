"""Tells an engine that computes something else from one that only rounds. `tkdnn verify` has the fine limits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.cpu.decode import Candidates, decode
from tkdnn_ros.backends.interface import Selection, Tensors
from tkdnn_ros.models.head import Head, Meaning, Nms
from tkdnn_ros.perception.matching import pairwise_iou

_TENSOR_LIMIT = 0.25
_QUERY_TENSOR_LIMIT = 0.75  # an empty query's logits drift too
_LONE_LIMIT = 0.5
_SURE, _FAINT = 0.5, 0.1
_BEST_BOXES = 50
_FEW_BOXES = 4
_MOST_NON_FINITE = 0.01


@dataclass(frozen=True)
class Mismatch:
    """How far one run's outputs are from the reference's."""

    tensor_error: float = 0.0
    """In the worst output: the RMS difference over the reference's spread."""
    output: str = ""
    """Empty where no output could be compared value by value."""
    tensor_limit: float = _TENSOR_LIMIT
    sure_boxes: int = 0
    lone_boxes: int = 0
    """The sure boxes, of either side, where the other side has not even a faint one."""

    @property
    def lone_share(self) -> float:
        """A box or two may hang on a near tie, so they never make a majority."""
        return self.lone_boxes / max(self.sure_boxes, _FEW_BOXES)

    def fault(self, honest: "Mismatch | None" = None) -> str:
        """What is grossly wrong, or nothing. `honest` is what correct arithmetic of this precision gives."""
        honest = honest or Mismatch()
        if self.tensor_error > self.tensor_limit + 2 * honest.tensor_error:
            is_finite = np.isfinite(self.tensor_error)
            how = (
                f"is off by {self.tensor_error:.0%} of its spread"
                if is_finite
                else "has NaN, infinity or another shape"
            )
            return f"its output {self.output} {how}"
        if self.lone_share > _LONE_LIMIT + honest.lone_share:
            return f"{self.lone_boxes} of {self.sure_boxes} confident boxes are found on one side only"
        return ""


def measure_mismatch(
    actual: Sequence[Tensors], expected: Sequence[Tensors], head: Head | None, ranks_rows: bool
) -> Mismatch:
    """Takes each picture's outputs, without the batch.

    Where the graph `ranks_rows`, rounding decides which of the empty ones it keeps, so only the boxes can be compared.
    """
    has_queries = head is not None and head.nms is Nms.NONE
    # Training leaves the box of an empty query free, and the least rounding moves it across the picture.
    free = {level.boxes.output for level in head.levels} if head and has_queries else set()
    errors = [(0.0, "")]
    for name in expected[0]:
        ours, theirs = (np.stack([outputs[name] for outputs in side]) for side in (actual, expected))
        if head and name in head.signed_outputs:  # the sign marks a peak, and near ties move it
            ours, theirs = np.abs(ours), np.abs(theirs)
        error = _tensor_error(ours, theirs)
        if head and head.map and name == head.map.output and np.isfinite(error):
            if head.map.meaning is Meaning.CLASSES:  # class numbers are equal or not, but never near
                error = float((ours != theirs).mean())
            elif head.task == "segment" and not head.extras:  # an empty query's mask is as free as its box
                continue
        if not np.isfinite(error) or not (ranks_rows or name in free):
            errors.append((error, name))
    error, output = max(errors)
    if head is None or not head.levels or not np.isfinite(error):
        return Mismatch(error, output)
    selection = Selection(_FAINT, 1.0, _BEST_BOXES, np.array(head.class_ids, np.int32))
    lone: list[bool] = []
    for pair in zip(actual, expected, strict=True):
        first, second = (decode(outputs, head, selection) for outputs in pair)
        lone += _are_lone(first, second) + _are_lone(second, first)
    limit = _QUERY_TENSOR_LIMIT if has_queries else _TENSOR_LIMIT
    return Mismatch(error, output, limit, len(lone), sum(lone))


def _tensor_error(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    if actual.shape != expected.shape or (np.isfinite(expected) & ~np.isfinite(actual)).mean() > _MOST_NON_FINITE:
        return np.inf
    finite = np.isfinite(expected) & np.isfinite(actual)  # the pipeline drops the odd overflow, and counts it
    exact = expected[finite].astype(np.float64)
    if not exact.size:
        return 0.0
    # A model that sees nothing gives nearly constant or tiny values, whose spread is no measure.
    spread = max(np.linalg.norm(exact - exact.mean()), np.linalg.norm(exact) / 4, 1.0)
    return float(np.linalg.norm(actual[finite] - exact) / spread)


def _are_lone(found: Candidates, others: Candidates) -> list[bool]:
    """For each of the best sure boxes, whether no box of its class overlaps it. NMS has not run."""
    best = [index for index in np.argsort(-found.score)[:_BEST_BOXES] if found.score[index] >= _SURE]
    return [
        not (pairwise_iou(found.xyxy[[index]], others.xyxy[others.class_id == found.class_id[index]]) > 0.5).any()
        for index in best
    ]
