"""Checks that an export's outputs make sense for its family and its input, by running it on real photographs.

Noise would not do, since it holds no objects. A model that has passed is noted, and is not run again.
"""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import (
    IGNORED,
    Activation,
    Head,
    HeadLevel,
    Meaning,
    Nms,
    Tensor,
    activate,
    decode_boxes,
    read_map,
    read_view,
)
from tkdnn_ros.models.model import Model, ModelSpec
from tkdnn_ros.models.onnx_export.families import DFINES, SCORES_BOXES, Family
from tkdnn_ros.models.onnx_export.identify import named_family
from tkdnn_ros.models.onnx_export.input_trial import (
    IMAGENET,
    INPUTS,
    UNIT,
    Image,
    Predictions,
    Segmentation,
    best_inputs,
    with_input,
)
from tkdnn_ros.models.onnx_export.probe import STATE_INPUT
from tkdnn_ros.models.onnx_export.task_heads import map_problem
from tkdnn_ros.models.preprocess import Preprocess
from tkdnn_ros.system.files import photographs_dir, replacing

if TYPE_CHECKING:
    import onnx

log = logging.getLogger(__name__)

_VERSION = 3
"""Raise it when the same model could get another verdict."""
_BEST_ROWS = 100
_ROUNDING = 0.01
_CONFIDENT = 0.3
_DUPLICATE_IOU = 0.7
_FEW_BOXES = 8
_FIX = "Check the family, or export the model again with its own box decoding and score activation."
_UNSETTLED = "its input is in doubt, and a trial on the package's photographs does not settle it."


@dataclass(frozen=True)
class _Verdict:
    """What is kept of a model that has passed."""

    input_name: str = ""
    """The one of `INPUTS` that replaces its family's, or nothing."""
    warning: str = ""
    """For each start."""


def checked(model: Model, spec: ModelSpec, cache_dir: Path, is_nms_given: bool) -> Model:
    """The model, with the input that a trial has found if its own was in doubt.

    It refuses one whose input stays unknown, or whose scores, boxes or map cannot be what its head takes them for.
    """
    head = model.head
    reading = (head.corners, head.nms, head.score_activation, head.class_ids, head.map, is_nms_given)
    levels = [(level.priors[0].tolist(), level.scores) for level in head.levels]
    feeding = (model.preprocess, spec.family, model.is_input_known, model.labels)
    subject = repr((_VERSION, model.network.digest, feeding, reading, levels))
    passed = cache_dir / "surveys" / f"{hashlib.sha256(subject.encode()).hexdigest()}.passed"
    try:
        verdict = _Verdict(**json.loads(passed.read_bytes()))
    except (OSError, ValueError, TypeError):
        verdict = _examine(model, spec, is_nms_given)
        with suppress(OSError), replacing(passed) as scratch:  # a read-only robot just starts more slowly
            scratch.write_text(json.dumps(asdict(verdict)))
    if verdict.warning:
        log.warning("%s %s", spec.files["onnx"], verdict.warning)
    if not verdict.input_name:
        return model
    preprocess = with_input(model.preprocess, verdict.input_name)
    return replace(model, preprocess=preprocess, network=replace(model.network, preprocess=preprocess))


def _examine(model: Model, spec: ModelSpec, is_nms_given: bool) -> _Verdict:
    head = model.head
    graph = model.network.make_graph()
    photographs = [np.asarray(cv2.imread(str(file))) for file in sorted(photographs_dir().glob("*.jpg"))]
    results = _run(model, graph, photographs, model.preprocess)
    predictions = [_decode(outputs, head, level) for outputs in results for level in head.levels]
    if head.is_dense:
        problem = map_problem(results, head)
    else:
        problem = _score_problem(predictions, head) or _box_problem(predictions, model.preprocess)
    if not problem and head.nms is Nms.NONE and not is_nms_given:
        problem = _nms_problem(predictions)
    if problem:
        raise TkdnnError(f"{spec.files['onnx']}: on the package's photographs, {problem}")
    if head.is_dense:
        return _Verdict() if model.is_input_known else _find_dense_input(model, graph, spec.files["onnx"])
    _refuse_rounded_scores(graph, head, spec.files["onnx"])
    misses_person = "person" in model.labels and max(each.score.max() for each in predictions) < _CONFIDENT / 3
    return _settle_input(model, graph, spec, misses_person)


def _refuse_rounded_scores(graph: "onnx.ModelProto", head: Head, path: Path) -> None:
    from tkdnn_ros.models.onnx_export.postprocessing import rounds_scores_away

    outputs = {level.scores.output for level in head.levels}
    if head.score_activation is Activation.NONE and any(rounds_scores_away(graph.graph, name) for name in outputs):
        raise TkdnnError(
            f"{path}: it was quantised with one scale for boxes and scores, which rounds the scores to nothing. "
            "Use its FP32 export; for INT8, run `tkdnn calibrate` on that."
        )


def _settle_input(model: Model, graph: "onnx.ModelProto", spec: ModelSpec, misses_person: bool) -> _Verdict:
    """The family's input stands, unless there is a reason to doubt it and another one clearly does better."""
    family = named_family(spec.family) if spec.family else None
    blind = "finds nothing in a portrait, though it has the class person. Check its family and preprocess."
    if model.is_input_known or family is None:
        if misses_person:  # only once, since an aerial or thermal model is right to
            log.warning("%s %s", spec.files["onnx"], blind)
        return _Verdict()
    recipe = model.preprocess.recipe()
    own = [name for name in INPUTS if with_input(model.preprocess, name).recipe() == recipe]
    is_other_backbone = _backbone_input(graph, family) not in (None, *own)
    if not (family is SCORES_BOXES or is_other_backbone or misses_person):
        return _Verdict()

    names = (UNIT, IMAGENET) if is_other_backbone else tuple(INPUTS)
    best = best_inputs(partial(_predict, model, graph), model.preprocess, names)
    if set(own) & set(best):
        return _Verdict()
    if len(best) == 1:
        found = f"gets {best[0]}: on the package's photographs, that finds clearly more than the input of family"
        return _Verdict(best[0], f"{found} {spec.family}. Check family, or give `preprocess` in a model file.")
    unknown = f"{spec.files['onnx']}: {_UNSETTLED}"
    if is_other_backbone:
        raise TkdnnError(f"{unknown} Its backbone is not that of {spec.family}, so check family. Or: {STATE_INPUT}")
    if family is SCORES_BOXES or best:
        raise TkdnnError(f"{unknown} {STATE_INPUT}")
    return _Verdict(warning=blind)


def _find_dense_input(model: Model, graph: "onnx.ModelProto", path: Path) -> _Verdict:
    """A map looks plausible under any input, so only the classes of the photographs' subjects can tell."""
    if model.head.task == "depth":
        raise TkdnnError(f"{path}: the file does not say how its input is made. {STATE_INPUT}")
    best = best_inputs(partial(_segment, model, graph), model.preprocess, tuple(INPUTS))
    if len(best) != 1:
        raise TkdnnError(f"{path}: {_UNSETTLED} {STATE_INPUT}")
    found = f"gets {best[0]}: on the package's photographs, that finds clearly more than any other usual input."
    return _Verdict(best[0], f"{found} To state its input, give `preprocess` in a model file.")


def _backbone_input(graph: "onnx.ModelProto", family: Family) -> str | None:
    """For D-FINE and its successors, the input that goes with the backbone in the graph, if that is a known one."""
    from tkdnn_ros.models.onnx_export.walk import attributes

    if family not in DFINES:
        return None
    image = graph.graph.input[0].name
    stems = [
        attributes(node).get("strides") for node in graph.graph.node if node.op_type == "Conv" and image in node.input
    ]
    if [16, 16] in stems:  # a vision transformer's patches
        return IMAGENET
    return UNIT if stems == [[2, 2]] else None  # HGNetv2's stem


def _run(
    model: Model, graph: "onnx.ModelProto", images: Sequence[Image], preprocess: Preprocess
) -> list[dict[str, Tensor]]:
    """The outputs for some BGR images, each stretched to the input."""
    from tkdnn_ros.models.evaluate import EvaluationError
    from tkdnn_ros.models.onnx_export.normalise import run_finite

    feeds = []
    for image in images:
        resized = cv2.resize(image, (preprocess.width, preprocess.height))
        planes = cv2.split(cv2.cvtColor(resized, cv2.COLOR_BGR2GRAY) if preprocess.channels == "gray" else resized)
        ordered = planes[::-1] if preprocess.channels == "rgb" else planes
        tensor = np.stack([levels[plane] for levels, plane in zip(preprocess.levels(), ordered, strict=True)])
        feeds.append({model.input_name: tensor[None]})
    try:
        return run_finite(graph, feeds)
    except EvaluationError as error:
        raise TkdnnError(f"{model.name} does not run on a photograph. Export it again. {error}") from error


def _predict(
    model: Model, graph: "onnx.ModelProto", images: Sequence[Image], preprocess: Preprocess
) -> list[Predictions]:
    (level,) = model.head.levels  # each family of exports has one
    return [_decode(outputs, model.head, level) for outputs in _run(model, graph, images, preprocess)]


def _segment(
    model: Model, graph: "onnx.ModelProto", images: Sequence[Image], preprocess: Preprocess
) -> list[Segmentation]:
    layout = model.head.map
    assert layout is not None
    results = []
    for outputs in _run(model, graph, images, preprocess):
        planes = read_map(outputs, layout)
        if layout.meaning is Meaning.CLASSES:
            classes = planes[0]
        elif layout.channels == 1:
            classes = planes[0] > (0 if layout.meaning is Meaning.LOGITS else 0.5)
        else:
            classes = planes.argmax(axis=0)
        size = (preprocess.width, preprocess.height)
        class_map = cv2.resize(classes.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST)
        results.append(Segmentation(class_map.astype(np.uint8), model.labels))
    return results


@np.errstate(all="ignore")
def _decode(outputs: Mapping[str, Tensor], head: Head, level: HeadLevel) -> Predictions:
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
    return Predictions(boxes, (objectness * scores).max(axis=1), channel, factors)


def _score_problem(predictions: list[Predictions], head: Head) -> str:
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


def _box_problem(predictions: list[Predictions], preprocess: Preprocess) -> str:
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


def _nms_problem(predictions: list[Predictions]) -> str:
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
