"""Checks that an export's outputs make sense for its family, by running it on real photographs.

Noise would not do, since it holds no objects. A model that has passed is noted, and is not run again.
"""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import IGNORED, Head, HeadLevel, Nms, Tensor, activate, decode_boxes, read_view
from tkdnn_ros.models.model import Model
from tkdnn_ros.models.onnx_export.task_heads import map_problem
from tkdnn_ros.models.preprocess import Preprocess
from tkdnn_ros.system.files import photographs_dir

log = logging.getLogger(__name__)

_VERSION = 1
"""Raise it when the same model could get another verdict."""
_BEST_ROWS = 100
_ROUNDING = 0.01
_CONFIDENT = 0.3
_DUPLICATE_IOU = 0.7
_FEW_BOXES = 8
_FIX = "Check the family, or export the model again with its own box decoding and score activation."


@dataclass(frozen=True)
class _Decoded:
    """Every row of the head, for one image."""

    xyxy: Tensor
    score: Tensor
    """Of the row's best class."""
    channel: Tensor
    factors: tuple[float, float]
    """The lowest and the highest of all scores and objectness values."""


def check_outputs(model: Model, path: Path, cache_dir: Path, is_nms_given: bool) -> None:
    """Refuses a model whose scores, boxes or map cannot be what its head takes them for."""
    head = model.head
    reading = (head.corners, head.nms, head.score_activation, len(head.class_ids), head.map, is_nms_given)
    levels = [(level.priors[0].tolist(), level.scores) for level in head.levels]
    subject = repr((_VERSION, model.network.digest, model.preprocess, reading, levels))
    passed = cache_dir / "surveys" / f"{hashlib.sha256(subject.encode()).hexdigest()}.passed"
    if passed.exists():
        return
    results = _run_on_photographs(model)
    with np.errstate(all="ignore"):
        predictions = [_decode(outputs, head, level) for outputs in results for level in head.levels]
    if head.is_dense:
        problem = map_problem(results, head)
    else:
        problem = _score_problem(predictions, head) or _box_problem(predictions, model.preprocess)
    if not problem and head.nms is Nms.NONE and not is_nms_given:
        problem = _nms_problem(predictions)
    if problem:
        raise TkdnnError(f"{path}: on the package's photographs, {problem}")
    if predictions and "person" in model.labels and max(each.score.max() for each in predictions) < _CONFIDENT / 3:
        log.warning(
            "%s finds nothing in a portrait, though it has the class person. Check its family and preprocess.", path
        )
    with suppress(OSError):  # a read-only robot just starts more slowly
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()


def _run_on_photographs(model: Model) -> list[dict[str, Tensor]]:
    import cv2

    from tkdnn_ros.models.evaluate import EvaluationError
    from tkdnn_ros.models.onnx_export.normalise import run_finite

    preprocess = model.preprocess
    feeds = []
    for file in sorted(photographs_dir().glob("*.jpg")):
        image = cv2.imread(str(file), cv2.IMREAD_GRAYSCALE if preprocess.channels == "gray" else cv2.IMREAD_COLOR)
        planes = cv2.split(cv2.resize(image, (preprocess.width, preprocess.height)))
        ordered = planes[::-1] if preprocess.channels == "rgb" else planes
        tensor = np.stack([levels[plane] for levels, plane in zip(preprocess.levels(), ordered, strict=True)])
        feeds.append({model.input_name: tensor[None]})
    try:
        return run_finite(model.network.make_graph(), feeds)
    except EvaluationError as error:
        raise TkdnnError(f"{model.name} does not run on a photograph. Export it again. {error}") from error


def _decode(outputs: Mapping[str, Tensor], head: Head, level: HeadLevel) -> _Decoded:
    rows = np.arange(len(level.priors))
    raw = read_view(outputs, level, level.scores, rows, 1 if level.class_index else len(head.class_ids))
    scores = activate(head.score_activation, raw)
    if level.scores.output in head.signed_outputs:
        scores = scores.clip(0)
    objectness = np.ones_like(scores[:, :1])
    if level.objectness:
        objectness = activate(head.objectness_activation, read_view(outputs, level, level.objectness, rows))
    factors = float(min(scores.min(), objectness.min())), float(max(scores.max(), objectness.max()))
    if level.class_index:
        channel = read_view(outputs, level, level.class_index, rows)[:, 0]
    else:
        scores = np.where(np.array(head.class_ids) == IGNORED, 0, scores)
        channel = scores.argmax(axis=1).astype(np.float32)
    boxes = decode_boxes(read_view(outputs, level, level.boxes, rows, 4), level.priors, head)
    return _Decoded(boxes, (objectness * scores).max(axis=1), channel, factors)


def _score_problem(predictions: list[_Decoded], head: Head) -> str:
    lowest = min(each.factors[0] for each in predictions)
    highest = max(each.factors[1] for each in predictions)
    if lowest < -_ROUNDING or highest > 1 + _ROUNDING:
        return f"its scores run from {lowest:.3g} to {highest:.3g}, and not from 0 to 1. {_FIX}"
    channels = np.concatenate([each.channel[each.score > 0] for each in predictions])
    if (channels != np.floor(channels)).any():
        return f"the column that should hold class numbers holds fractions. {_FIX}"
    if channels.max(initial=0) >= len(head.class_ids):
        return (
            f"it reports class number {channels.max():.0f}, but there are only {len(head.class_ids)} names. "
            "Use the class list that the model was trained with."
        )
    return ""


def _box_problem(predictions: list[_Decoded], preprocess: Preprocess) -> str:
    size = np.array([preprocess.width, preprocess.height] * 2)
    best = (
        np.concatenate([each.xyxy[np.argsort(-each.score, kind="stable")[:_BEST_ROWS]] for each in predictions]) / size
    )
    sides = best[:, 2:] - best[:, :2]
    centres = (best[:, 2:] + best[:, :2]) / 2
    if (sides < 0).any(axis=1).mean() > 0.4:
        return f"many of its boxes have a negative size: they are still offsets from priors, or in another form. {_FIX}"
    if max(np.abs(each.xyxy / size).max() for each in predictions) < 0.1:
        return f"all of its boxes lie in the input's corner: they are still offsets, or in another scale. {_FIX}"
    if (np.abs(centres - 0.5) > 1).any(axis=1).mean() > 0.5:
        return f"most of its boxes lie far outside the input: they are in another scale. {_FIX}"
    return ""


def _nms_problem(predictions: list[_Decoded]) -> str:
    confident = 0
    duplicates = 0
    for each in predictions:
        rows = [row for row in np.argsort(-each.score, kind="stable")[:_BEST_ROWS] if each.score[row] >= _CONFIDENT]
        boxes = each.xyxy[rows]
        channel = each.channel[rows]
        top_left = np.maximum(boxes[:, None, :2], boxes[:, :2])
        bottom_right = np.minimum(boxes[:, None, 2:], boxes[:, 2:])
        shared = (bottom_right - top_left).clip(0).prod(2)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        repeats = (shared > _DUPLICATE_IOU * (areas[:, None] + areas - shared)) & (channel[:, None] == channel)
        confident += len(rows)
        duplicates += int(np.tril(repeats, -1).any(axis=1).sum())
    if confident >= _FEW_BOXES and duplicates > confident / 2:
        return (
            f"{duplicates} of its {confident} boxes repeat a better one: "
            "its rows have had no NMS, and its family adds none. Check the family, or set `nms: iou` in a model file."
        )
    return ""
