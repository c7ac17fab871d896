"""What DETR takes and gives, whether it is built here or comes as an ONNX export."""

from tkdnn_ros.models.head import IGNORED, Activation, Head, Level, Nms, View, scaling_priors
from tkdnn_ros.models.preprocess import Preprocess

INPUT_NAME, LOGITS, BOXES = "pixel_values", "logits", "pred_boxes"
QUERIES, CLASSIFIER = "model.query_position_embeddings.weight", "class_labels_classifier"
ATTENTION_HEADS = 8

COCO_SLOTS = 91
_EMPTY_COCO_SLOTS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_CATEGORIES = [slot for slot in range(COCO_SLOTS) if slot not in _EMPTY_COCO_SLOTS]


def detr_preprocess(width: int, height: int) -> Preprocess:
    return Preprocess(width, height, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def detr_head(
    logits: str, boxes: str, shape: tuple[int, ...], size: tuple[int, int], labels: tuple[str, ...] | None
) -> Head:
    """`shape` is that of the logits. Their last channel stands for no object.

    A COCO model has a slot for each of 91 category numbers, which a list of the 80 classes names too.
    """
    queries, channels = shape
    slots = range(channels - 1)
    is_coco = len(slots) == COCO_SLOTS and len(labels or COCO_CATEGORIES) == len(COCO_CATEGORIES)
    class_of = {slot: index for index, slot in enumerate(COCO_CATEGORIES if is_coco else slots)}
    level = Level(scaling_priors(queries, *size), View(boxes, cell_stride=4), View(logits, cell_stride=channels))
    class_ids = tuple(class_of.get(slot, IGNORED) for slot in range(channels))
    return Head((level,), class_ids, score_activation=Activation.SOFTMAX, nms=Nms.NONE)
