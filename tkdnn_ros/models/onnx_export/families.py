"""The families of ONNX detectors: how each is fed, and how its outputs become a `Head`.

A new one is a `Family`, and an entry in `FAMILIES` at the end.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.models.centernet import STRIDE, append_peaks, centernet_head, centernet_preprocess
from tkdnn_ros.models.detr import COCO_CATEGORIES, COCO_SLOTS, detr_head, detr_preprocess
from tkdnn_ros.models.head import (
    IGNORED,
    Activation,
    Head,
    HeadLevel,
    Map,
    Nms,
    TensorView,
    grid_priors,
    scaling_priors,
)
from tkdnn_ros.models.labels import without_background
from tkdnn_ros.models.model import Preprocess
from tkdnn_ros.models.onnx_export.probe import OutputStats
from tkdnn_ros.models.ssd import ssd_export_head, ssd_preprocess

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class Export:
    """What a family is shown of an ONNX file."""

    size: tuple[int, int]
    """The input's width and height."""
    outputs: list[OutputStats]
    metadata: Mapping[str, str]
    operators: list[str]
    labels: tuple[str, ...] | None

    @property
    def is_ultralytics(self) -> bool:
        """Whether it has the metadata of the `ultralytics` package, whose models all take RGB from 0 to 1."""
        return "task" in self.metadata

    def table(self) -> OutputStats | None:
        """The one output with two axes. Older YOLOs give their raw feature maps beside it."""
        tables = [output for output in self.outputs if len(output.shape) == 2]
        return tables[0] if len(tables) == 1 else None

    def prototypes(self) -> OutputStats | None:
        """The stack of planes that a YOLO with masks gives beside its table."""
        planes = [output for output in self.outputs if len(output.shape) == 3]
        return planes[0] if len(planes) == 1 and len(self.outputs) == 2 and self.table() else None

    def describe_outputs(self) -> str:
        """Their names and shapes, for messages."""
        return ", ".join(f"{output.name} {list(output.shape)}" for output in self.outputs)

    def scores_and_boxes(self) -> tuple[OutputStats, OutputStats] | None:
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
    """Detectors that are fed and read in the same way."""

    names: tuple[str, ...]
    layout: str
    """The outputs that it takes, for messages."""
    preprocess: Callable[[int, int], Preprocess]
    """From the input's width and height."""
    head: Callable[[Export], Head | None]
    """None where the outputs are not this family's."""
    amend: Callable[["onnx.ModelProto", Export], None] | None = None
    """Adds to the graph what a head cannot describe."""


# The layouts that several families share.

MOST_RANKED_ROWS = 1000
"""A network that picks its own best boxes gives a few hundred. More than this are every prediction, and need NMS."""


def decoded_priors(export: Export, boxes: OutputStats) -> NDArray[np.float32]:
    """The priors of boxes that are in pixels, or in fractions of the input as after a patch for INT8."""
    return scaling_priors(boxes.shape[0], *(export.size if boxes.spans_fractions else (1, 1)))


def _best_class_head(export: Export, nms: Nms = Nms.IOU) -> Head | None:
    """The head for rows of a box, its best score and that score's class, as one table or as three outputs.

    DeepStream-Yolo's exporters write both, the former with corners and the latter with centres and sizes.
    """
    table = export.table()
    named = {output.name: output for output in export.outputs}
    if table and table.shape[1] == 6 and table.last_column_whole:
        if table.last_column_peak >= 1 and len(export.labels or ()) == 1:
            return None  # that is the saturated score of a plain export's only class
        boxes = table
        views = [TensorView(table.name, first, cell_stride=6) for first in (0, 4, 5)]
    elif named.keys() == {"boxes", "scores", "classes"}:
        boxes = named["boxes"]
        views = [TensorView("boxes", cell_stride=4), TensorView("scores"), TensorView("classes")]
        rows = boxes.shape[:1]
        if boxes.shape != (*rows, 4) or not {named["scores"].shape, named["classes"].shape} <= {rows, (*rows, 1)}:
            return None
    else:
        return None
    level = HeadLevel(decoded_priors(export, boxes), views[0], views[1], class_index=views[2])
    return Head((level,), tuple(range(len(export.labels or ()))), corners=boxes.holds_corners, nms=nms)


# YOLOv5 and v7: rows of centre, size, objectness and class scores.


def _letterbox(width: int, height: int) -> Preprocess:
    return Preprocess(width, height, resize="letterbox")


def _objectness_head(export: Export) -> Head | None:
    """The head for rows of a decoded box, its objectness and its class scores."""
    table = export.table()
    if table is None or table.shape[1] < 6:
        return None
    columns = table.shape[1]
    boxes = TensorView(table.name, 0, cell_stride=columns)
    objectness = TensorView(table.name, 4, cell_stride=columns)
    scores = TensorView(table.name, 5, cell_stride=columns)
    level = HeadLevel(decoded_priors(export, table), boxes, scores, objectness)
    return Head((level,), tuple(range(columns - 5)), corners=table.holds_corners)


YOLOV5 = Family(
    ("yolov5", "yolov7"), "[N, 5+C]", _letterbox, lambda export: _best_class_head(export) or _objectness_head(export)
)

# YOLOX: a row for each cell of each stride, with activated scores.

_YOLOX_STRIDE_SETS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))


def _yolox_head(export: Export) -> Head | None:
    table = export.table()
    decoded = _objectness_head(export)
    if table is None or decoded is None:
        return None
    width, height = export.size
    for strides in _YOLOX_STRIDE_SETS:
        grids = [grid_priors(-(-width // step), -(-height // step), (step, step), [(step, step)]) for step in strides]
        if sum(map(len, grids)) == decoded.rows:
            # Exported with --decode_in_inference, x is in pixels. Otherwise it is an offset of a cell or two.
            if table.first_column_peak > width / 2 or table.spans_fractions:
                return decoded
            level = replace(decoded.levels[0], priors=np.concatenate(grids))
            return replace(decoded, levels=(level,), size_activation=Activation.EXP, corners=False)
    return None


def _yolox_preprocess(width: int, height: int) -> Preprocess:
    return Preprocess(width, height, resize="letterbox_top_left", channels="bgr", scale=1.0)


YOLOX = Family(
    ("yolox",),
    "[N, 5+C], with a row for each cell at strides 8, 16 and 32",
    _yolox_preprocess,
    lambda export: _best_class_head(export) or _yolox_head(export),
)

# YOLOv8, v9, 11 and 12: columns of centre, size and class scores, or the same transposed.


def _yolov8_head(export: Export) -> Head | None:
    table = export.table()
    if table is None or table.transposed is None:
        return None
    first, second = table.shape
    # There are more predictions than classes, but in a tiny network, which its class list gives away.
    is_transposed = first > second and first - 4 != len(export.labels or ())
    by_prediction = table if is_transposed else table.transposed
    rows, channels = by_prediction.shape
    if channels < 5:
        return None
    step = 1 if is_transposed else rows
    cell_stride = channels if is_transposed else 1
    boxes = TensorView(table.name, 0, step, cell_stride)
    scores = TensorView(table.name, 4 * step, step, cell_stride)
    level = HeadLevel(decoded_priors(export, by_prediction), boxes, scores)
    return Head((level,), tuple(range(channels - 4)), corners=by_prediction.holds_corners)


YOLOV8 = Family(
    ("yolov8", "yolov9", "yolo11", "yolo12"),
    "[4+C, N] or [N, 4+C]",
    _letterbox,
    lambda export: _best_class_head(export) or _yolov8_head(export),
)

# YOLOv10 and 26: the best boxes as corners, a score and a class. They need no NMS.


def _ranked_head(export: Export, corners: bool) -> Head | None:
    """The head for one table of the best boxes. They can lie anywhere, so their values do not show their form."""
    table = export.table()
    head = _best_class_head(export, Nms.NONE)
    if table is None or head is None or head.rows > MOST_RANKED_ROWS:
        return None
    priors = scaling_priors(head.rows, *(export.size if table.is_normalised else (1, 1)))
    return replace(head, levels=(replace(head.levels[0], priors=priors),), corners=corners)


def _yolov10_head(export: Export) -> Head | None:
    # These models have a second head, for use with NMS, which can be exported instead.
    return _ranked_head(export, corners=True) or YOLOV8.head(export)


YOLOV10 = Family(("yolov10", "yolo26"), "[300, 6] or [4+C, N]", _letterbox, _yolov10_head)

# DETR: logits that end in a no-object class, and normalised centres and sizes.


def _detr_head(export: Export) -> Head | None:
    pair = export.scores_and_boxes()
    if pair is None or not pair[1].is_activated:
        return None
    logits, boxes = pair
    return detr_head(logits.name, boxes.name, logits.shape, export.size, export.labels)


DETR = Family(("detr",), "logits [N, C+1] and boxes [N, 4]", detr_preprocess, _detr_head)

# RT-DETR, as Ultralytics, its authors and `transformers` export it. It needs no NMS.


def _rtdetr_of_ultralytics(export: Export) -> Head | None:
    table = export.table()
    if table is None or table.shape[1] < 5 or not table.is_normalised or table.shape[0] > MOST_RANKED_ROWS:
        return None
    rows, columns = table.shape
    boxes = TensorView(table.name, 0, cell_stride=columns)
    scores = TensorView(table.name, 4, cell_stride=columns)
    level = HeadLevel(scaling_priors(rows, *export.size), boxes, scores)
    older = Head((level,), tuple(range(columns - 4)), nms=Nms.NONE)
    return _ranked_head(export, corners=False) or older


def _rtdetr_of_authors(export: Export) -> Head | None:
    """The boxes are in the pixels of `orig_target_sizes`, which is bound to the input's size."""
    shapes = {output.name: output.shape for output in export.outputs}
    rows = shapes.get("scores", ())
    if len(rows) != 1 or shapes != {"labels": rows, "scores": rows, "boxes": (*rows, 4)}:
        return None
    level = HeadLevel(
        scaling_priors(rows[0]),
        TensorView("boxes", cell_stride=4),
        TensorView("scores"),
        class_index=TensorView("labels"),
    )
    return Head((level,), tuple(range(len(export.labels or ()))), corners=True, nms=Nms.NONE)


def _rtdetr_of_transformers(export: Export) -> Head | None:
    pair = export.scores_and_boxes()
    if pair is None or pair[0].is_activated or not pair[1].is_activated:
        return None
    logits, boxes = pair
    rows, classes = logits.shape
    priors = scaling_priors(rows, *export.size)
    level = HeadLevel(priors, TensorView(boxes.name, cell_stride=4), TensorView(logits.name, cell_stride=classes))
    return Head((level,), tuple(range(classes)), score_activation=Activation.SIGMOID, nms=Nms.NONE)


def _rtdetr_of_deepstream(export: Export) -> Head | None:
    head = _best_class_head(export, Nms.NONE)
    return head if head and head.rows <= MOST_RANKED_ROWS else None


RTDETR = Family(
    ("rtdetr",),
    "[300, 4+C] or [300, 6] with normalised boxes; or labels, boxes and scores; or logits [N, C] and boxes [N, 4]",
    Preprocess,
    lambda export: (
        _rtdetr_of_ultralytics(export)
        or _rtdetr_of_authors(export)
        or _rtdetr_of_transformers(export)
        or _rtdetr_of_deepstream(export)
    ),
)

# D-FINE, DEIM and DEIMv2, which are exported as RT-DETR is by its authors. Only their inputs differ.

_DFINE_PLAIN = ("dfine", "deim", "deimv2_atto", "deimv2_femto", "deimv2_pico", "deimv2_n")
_DFINE_NORMALISED = ("deimv2_s", "deimv2_m", "deimv2_l", "deimv2_x")
"""Their backbones are vision transformers, which take ImageNet's mean and std."""

DFINES = tuple(
    Family(
        (name,),
        "labels [N], boxes [N, 4] and scores [N]",
        detr_preprocess if name in _DFINE_NORMALISED else Preprocess,
        _rtdetr_of_authors,
    )
    for name in (*_DFINE_PLAIN, *_DFINE_NORMALISED)
)

# RF-DETR, as the `rfdetr` package exports it: normalised centres and sizes, and logits. It needs no NMS.

_RFDETR_BOXES = "dets"
_RFDETR_LOGITS = "labels"


def _rfdetr_head(export: Export) -> Head | None:
    outputs = {output.name: output for output in export.outputs if output.name != "masks"}
    if outputs.keys() != {_RFDETR_BOXES, _RFDETR_LOGITS} or len(outputs[_RFDETR_LOGITS].shape) != 2:
        return None
    queries, slots = outputs[_RFDETR_LOGITS].shape
    # Other exporters use these names too, for boxes in pixels and a column of class numbers.
    if outputs[_RFDETR_BOXES].shape != (queries, 4) or not outputs[_RFDETR_BOXES].is_normalised or slots < 2:
        return None
    class_of = {slot: index for index, slot in enumerate(_named_slots(slots, len(export.labels or ())))}
    level = HeadLevel(
        scaling_priors(queries, *export.size),
        TensorView(_RFDETR_BOXES, cell_stride=4),
        TensorView(_RFDETR_LOGITS, cell_stride=slots),
    )
    class_ids = tuple(class_of.get(slot, IGNORED) for slot in range(slots))
    return Head((level,), class_ids, score_activation=Activation.SIGMOID, nms=Nms.NONE, max_candidates=queries)


def rfdetr_mask_map(export: Export) -> Map | None:
    """The logits of each query's mask, if this is an RF-DETR that has them."""
    head = _rfdetr_head(export)
    shapes = {output.name: output.shape for output in export.outputs}
    match shapes.get("masks"):
        case (queries, height, width) if head and queries == head.rows:
            return Map("masks", queries, height, width)
    return None


def _named_slots(slots: int, names: int) -> list[int]:
    """COCO's weights go by its category numbers. Others count from 0, and end in a spare slot unless that is named."""
    if slots == COCO_SLOTS and names == len(COCO_CATEGORIES):
        return COCO_CATEGORIES
    return list(range(slots if names == slots else slots - 1))


RFDETR = Family(
    ("rfdetr",), "dets [N, 4] from 0 to 1 and logits, named labels, [N, C+1]", detr_preprocess, _rfdetr_head
)

# Plain scores and corner boxes, as UltraFace and many SSDs give them.


def _scores_boxes_head(export: Export) -> Head | None:
    pair = export.scores_and_boxes()
    if pair is None or not pair[0].is_activated:
        return None
    scores, boxes = pair
    rows, channels = scores.shape
    priors = scaling_priors(rows, *export.size) if boxes.is_normalised else scaling_priors(rows)
    level = HeadLevel(priors, TensorView(boxes.name, cell_stride=4), TensorView(scores.name, cell_stride=channels))
    # The first channel is the background, unless the class list gives it another name.
    has_background = channels > 1 and len(without_background(export.labels or ())) != channels
    class_ids = (IGNORED, *range(channels - 1)) if has_background else tuple(range(channels))
    return Head((level,), class_ids, corners=True)


SCORES_BOXES = Family(
    ("scores_boxes",),
    "scores [N, C] from 0 to 1 and corner boxes [N, 4]",
    ssd_preprocess,
    _scores_boxes_head,
)

# MobileNetV2-SSD-Lite, with or without its softmax and box decoding in the graph.

_SSD_PRIOR_COUNTS = {(300, 300): 3000, (512, 512): 8190}


def _ssd_head(export: Export) -> Head | None:
    if "Exp" in export.operators:  # only the decoding of sizes has one
        return _scores_boxes_head(export)
    pair = export.scores_and_boxes()
    if pair is None or pair[0].shape[0] != _SSD_PRIOR_COUNTS.get(export.size):
        return None
    scores, locations = pair
    return ssd_export_head(scores.name, locations.name, export.size, scores.shape[1] - 1, "Softmax" in export.operators)


SSD = Family(
    ("ssd",),
    "scores [N, 1+C] and boxes [N, 4], where undecoded boxes need N = 3000 at 300x300 or 8190 at 512x512",
    ssd_preprocess,
    _ssd_head,
)

# CenterNet: maps of heat, sizes and offsets, in which the graph is made to find the peaks.

_PEAKS_OPSET = 11
_CENTERNET_OUTPUTS = ("hm|heat", "wh|size", "reg|off")
"""Sizes and offsets have one shape, so only their names tell them apart."""


def _centernet_maps(export: Export) -> list[OutputStats]:
    """Heat, size and offset; or nothing."""
    grid = (export.size[1] // STRIDE, export.size[0] // STRIDE)
    maps = [output for output in export.outputs if output.shape[1:] == grid]
    named = [[output for output in maps if re.search(name, output.name, re.IGNORECASE)] for name in _CENTERNET_OUTPUTS]
    if len(export.outputs) != 3 or any(len(found) != 1 for found in named):
        return []
    heat, size, offset = (found[0] for found in named)
    return [heat, size, offset] if size.shape[0] == offset.shape[0] == 2 else []


def _centernet_head(export: Export) -> Head | None:
    maps = _centernet_maps(export)
    return centernet_head(export.size, maps[0].shape[0]) if maps else None


def _find_peaks(model: "onnx.ModelProto", export: Export) -> None:
    from tkdnn_ros.models.onnx_export.rewrite import raise_opset

    raise_opset(model, _PEAKS_OPSET, "the search for peaks")
    heat, size, offset = _centernet_maps(export)
    classes, rows, columns = heat.shape
    append_peaks(model, heat.name, size.name, offset.name, (classes, rows, columns), heat.is_activated)


CENTERNET = Family(
    ("centernet",),
    "three maps at stride 4, named hm [C, H, W], wh [2, H, W] and reg [2, H, W]",
    centernet_preprocess,
    _centernet_head,
    _find_peaks,
)

FAMILIES = {
    name: family
    for family in (YOLOX, YOLOV5, YOLOV8, YOLOV10, DETR, RTDETR, RFDETR, SCORES_BOXES, SSD, CENTERNET, *DFINES)
    for name in family.names
}
