"""Runs an export on real photographs, to check that its outputs make sense and to find an input that is in doubt.

Noise would not do, since it holds no objects. Under the wrong normalisation a model still finds a large, well-lit
object, but loses dim, pale and small ones. So each usual input is tried on such views of the package's photographs,
whose subjects' places are known. A model that has passed is noted, and is not run again.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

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
from tkdnn_ros.models.model import Model, ModelSpec, Preprocess
from tkdnn_ros.models.onnx_export.families import DFINES, SCORES_BOXES, Family
from tkdnn_ros.models.onnx_export.load import named_family
from tkdnn_ros.models.onnx_export.probe import STATE_INPUT
from tkdnn_ros.models.onnx_export.task_heads import map_problem
from tkdnn_ros.system.files import photographs_dir, replacing

if TYPE_CHECKING:
    import onnx

log = logging.getLogger(__name__)

UNIT = "RGB from 0 to 1"
IMAGENET = "RGB with ImageNet's mean and std"

INPUTS: dict[str, dict[str, Any]] = {
    UNIT: {"channels": "rgb", "scale": 1 / 255, "mean": (0.0,), "std": (1.0,)},
    IMAGENET: {"channels": "rgb", "scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "RGB from -1 to 1": {"channels": "rgb", "scale": 1.0, "mean": (127.0,), "std": (128.0,)},
    "RGB from 0 to 255": {"channels": "rgb", "scale": 1.0, "mean": (0.0,), "std": (1.0,)},
    "BGR from 0 to 255": {"channels": "bgr", "scale": 1.0, "mean": (0.0,), "std": (1.0,)},
}
"""Fields of `Preprocess`, by the name that messages give them."""

_SUBJECTS = {
    "astronaut.jpg": {"person": (0.04, 0.03, 0.71, 1.0), "face": (0.35, 0.13, 0.53, 0.35)},
    "chelsea.jpg": {"cat": (0.0, 0.0, 0.9, 1.0)},
    "coffee.jpg": {"cup": (0.28, 0.04, 0.69, 0.75)},
}
"""Their corners, in fractions of the photograph."""
_TILES = 4
_SAME_BOX = 0.5
_RECOGNISED = 0.4
"""The least margin of a subject that a model knows."""
_CLEAR_LEAD = 1.15
_FAINT = 0.05

_VERSION = 3
"""Raise it when the same model could get another verdict."""
_BEST_ROWS = 100
_ROUNDING = 0.01
_CONFIDENT = 0.3
_DUPLICATE_IOU = 0.7
_FEW_BOXES = 8
_FIX = "Check the family, or export the model again with its own box decoding and score activation."
_UNSETTLED = "its input is in doubt, and a trial on the package's photographs does not settle it."

Image = NDArray[np.uint8]


@dataclass(frozen=True)
class Predictions:
    """Every row of a head, for one image."""

    xyxy: Tensor
    score: Tensor
    """Of the row's best class."""
    channel: Tensor
    factors: tuple[float, float]
    """The lowest and the highest of all scores and objectness values."""

    def candidates(self, subject: str) -> set[float]:
        """The channels that may be the subject's: any, since a box in its place is evidence enough."""
        return set(self.channel[self.score > _FAINT].tolist())

    @np.errstate(all="ignore")
    def margin(self, channel: float, places: NDArray[np.float64]) -> float:
        """The class's score on the subject, less its best score elsewhere. A saturated model is sure of everything."""
        rows = (self.channel == channel) & (self.score > _FAINT)
        boxes = self.xyxy[rows, None]
        scores = self.score[rows, None]
        sides = np.minimum(boxes[..., 2:], places[:, 2:]) - np.maximum(boxes[..., :2], places[:, :2])
        shared = sides.clip(0).prod(2)
        areas = (boxes[..., 2:] - boxes[..., :2]).prod(2)
        overlap = shared / (areas + (places[:, 2:] - places[:, :2]).prod(1) - shared)
        on_subject = np.where(overlap > _SAME_BOX, scores, 0).max(axis=0, initial=0).mean()
        elsewhere = scores[overlap.max(axis=1) < _SAME_BOX / 2].max(initial=0)
        return max(float(on_subject - elsewhere), 0.0)


@dataclass(frozen=True)
class Segmentation:
    """A semantic model's class for each pixel of the input, for one image."""

    class_map: Image
    labels: Sequence[str]

    def candidates(self, subject: str) -> set[float]:
        """Only the class of the subject's name, since a model gives some class to what it does not know."""
        return {class_id for class_id, label in enumerate(self.labels) if label.lower() == subject}

    def margin(self, class_id: float, places: NDArray[np.float64]) -> float:
        """The class's share of the subject's box, less its share of the rest."""
        is_inside = np.zeros(self.class_map.shape, bool)
        for left, top, right, bottom in places.round().astype(int):
            is_inside[top:bottom, left:right] = True
        has_class = self.class_map == class_id
        return max(float(has_class[is_inside].mean() - has_class[~is_inside].mean()), 0.0)


Predict = Callable[[Sequence[Image], Preprocess], Sequence[Predictions | Segmentation]]
"""Stretches BGR images to the input, and runs the model on them."""


def _with_input(preprocess: Preprocess, name: str) -> Preprocess:
    """The preprocessing with one of `INPUTS`. A network of one channel stays grey."""
    changed = replace(preprocess, **INPUTS[name])
    if preprocess.channels == "gray":
        return replace(changed, channels="gray", mean=changed.mean[:1], std=changed.std[:1])
    return changed


def _best_inputs(predict: Predict, preprocess: Preprocess, names: Sequence[str]) -> list[str]:
    """Those of these `INPUTS` that no other one clearly beats. None, if the model knows no subject under any."""
    by_recipe = {repr(_with_input(preprocess, name).recipe()): name for name in names}  # grey has no RGB and BGR
    margins = {name: _margins(predict, _with_input(preprocess, name)) for name in by_recipe.values()}
    is_known = np.max(list(margins.values()), axis=0) >= _RECOGNISED
    if not is_known.any():
        return []
    merits = {name: each[is_known].mean() for name, each in margins.items()}
    return [name for name, merit in merits.items() if merit * _CLEAR_LEAD >= max(merits.values())]


def _margins(predict: Predict, preprocess: Preprocess) -> NDArray[np.float64]:
    """For each subject, how well it is found over all views, as the class that suits it best."""
    size = (preprocess.width, preprocess.height)
    views = [view for file in _SUBJECTS for view in _views(cv2.imread(str(photographs_dir() / file)), size)]
    results = iter(predict([image for image, _ in views], preprocess))
    tile_counts = [tiles for _, tiles in views[: len(views) // len(_SUBJECTS)]]
    margins = []
    for subjects in _SUBJECTS.values():
        found = [(next(results), tiles) for tiles in tile_counts]
        for name, corners in subjects.items():
            channels = {channel for each, _ in found for channel in each.candidates(name)}
            by_class = [
                np.mean([each.margin(channel, _places(corners, tiles, size)) for each, tiles in found])
                for channel in channels
            ]
            margins.append(max(by_class, default=0.0))
    return np.array(margins)


def _views(photograph: Any, size: tuple[int, int]) -> list[tuple[Image, int]]:
    """The photograph as it is, dim, pale, and small in a mosaic. Each comes with its number of tiles a side."""
    dim = photograph // 4
    small = cv2.resize(photograph, (-(-size[0] // _TILES), -(-size[1] // _TILES)), interpolation=cv2.INTER_AREA)
    return [(photograph, 1), (dim, 1), (dim + 192, 1), (np.tile(small, (_TILES, _TILES, 1)), _TILES)]


def _places(subject: Sequence[float], tiles: int, size: tuple[int, int]) -> NDArray[np.float64]:
    """The subject's box in each tile, in the input's pixels."""
    corners = np.array([(column, row) * 2 for row, column in np.ndindex(tiles, tiles)])
    return np.asarray((corners + np.array(subject)) / tiles * np.tile(size, 2))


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
    preprocess = _with_input(model.preprocess, verdict.input_name)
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
        return _Verdict() if model.is_input_known else _find_semantic_input(model, graph, spec.files["onnx"])
    _refuse_rounded_scores(graph, head, spec.files["onnx"])
    misses_person = "person" in model.labels and max(each.score.max() for each in predictions) < _CONFIDENT / 3
    return _settle_input(model, graph, spec, bool(misses_person))


def _refuse_rounded_scores(graph: "onnx.ModelProto", head: Head, path: Path) -> None:
    from tkdnn_ros.models.onnx_export.rewrite import rounds_scores_away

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
    own = [name for name in INPUTS if _with_input(model.preprocess, name).recipe() == recipe]
    is_other_backbone = _backbone_input(graph, family) not in (None, *own)
    if not (family is SCORES_BOXES or is_other_backbone or misses_person):
        return _Verdict()

    names = (UNIT, IMAGENET) if is_other_backbone else tuple(INPUTS)
    best = _best_inputs(partial(_predict, model, graph), model.preprocess, names)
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


def _find_semantic_input(model: Model, graph: "onnx.ModelProto", path: Path) -> _Verdict:
    """A class map looks plausible under any input, so only the classes of the photographs' subjects can tell."""
    best = _best_inputs(partial(_segment, model, graph), model.preprocess, tuple(INPUTS))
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
