"""RF-DETR, as the `rfdetr` package exports it: normalised centres and sizes, and logits. It needs no NMS."""

from tkdnn_ros.models.detr.head import COCO_CATEGORIES, COCO_SLOTS, detr_preprocess
from tkdnn_ros.models.head import IGNORED, Activation, Head, Level, Map, Nms, View, scaling_priors
from tkdnn_ros.models.onnx_export.families.family import Export, Family

_BOXES, _LOGITS = "dets", "labels"


def _head(export: Export) -> Head | None:
    outputs = {output.name: output for output in export.outputs if output.name != "masks"}
    if outputs.keys() != {_BOXES, _LOGITS} or len(outputs[_LOGITS].shape) != 2:
        return None
    queries, slots = outputs[_LOGITS].shape
    # Other exporters use these names too, for boxes in pixels and a column of class numbers.
    if outputs[_BOXES].shape != (queries, 4) or not outputs[_BOXES].is_normalised or slots < 2:
        return None
    class_of = {slot: index for index, slot in enumerate(_named_slots(slots, len(export.labels or ())))}
    level = Level(scaling_priors(queries, *export.size), View(_BOXES, cell_stride=4), View(_LOGITS, cell_stride=slots))
    class_ids = tuple(class_of.get(slot, IGNORED) for slot in range(slots))
    return Head((level,), class_ids, score_activation=Activation.SIGMOID, nms=Nms.NONE, max_candidates=queries)


def mask_map(export: Export) -> Map | None:
    """The logits of each query's mask, if this is an RF-DETR that has them."""
    head, shapes = _head(export), {output.name: output.shape for output in export.outputs}
    match shapes.get("masks"):
        case (queries, height, width) if head and queries == head.rows:
            return Map("masks", queries, height, width)
    return None


def _named_slots(slots: int, names: int) -> list[int]:
    """COCO's weights go by its category numbers. Others count from 0, and end in a spare slot unless that is named."""
    if slots == COCO_SLOTS and names == len(COCO_CATEGORIES):
        return COCO_CATEGORIES
    return list(range(slots if names == slots else slots - 1))


FAMILY = Family(("rfdetr",), "dets [N, 4] from 0 to 1 and logits, named labels, [N, C+1]", detr_preprocess, _head)
