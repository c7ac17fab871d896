"""Labels and detections as the entries that pycocotools scores, in the frame's pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from tkdnn_ros.detections import Detections
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.masks import coco_rle
from tkdnn_ros.models.head import Head
from tkdnn_ros.tools.evaluate.coco_scores import Entries
from tkdnn_ros.tools.evaluate.labelled import LabelledImage
from tkdnn_ros.tools.evaluate.outlines import mask_of, oriented_box_of

_BODY_SHARE = 0.53  # of its box, where a label has no area: the mean of COCO's people, which Ultralytics takes too


def label_entries(number: int, image: LabelledImage, frame: Frame, categories: Sequence[int], head: Head) -> Entries:
    """The labels of image `number`, each with what the head's task is scored on."""
    scale, entries = image.scale_to(frame), []
    for box in image.boxes:
        entry = _entry(number, categories[box.class_index], (np.tile(scale, 2) * box.xywh).tolist())
        entry["iscrowd"] = int(box.is_crowd)
        if box.area is not None:
            entry["area"] = box.area * scale.prod()
        if head.task == "segment":
            entry["segmentation"] = mask_of(box, image, frame)
            if box.area is None:
                entry["shape_area"] = coco_mask.area(entry["segmentation"])
        elif head.task == "pose":
            points = np.reshape(box.keypoints or np.zeros(3 * head.extra_count // head.point_size), (-1, 3))
            entry |= {"keypoints": (points * [*scale, 1]).ravel(), "num_keypoints": (points[:, 2] > 0).sum()}
            if box.area is None:
                entry["shape_area"] = _BODY_SHARE * entry["area"]
        elif head.task == "obb":
            entry["xywhr"] = oriented_box_of(box, image, frame)
        entries.append(entry)
    return entries


def found_entries(number: int, found: Detections, categories: Sequence[int | None]) -> Entries:
    """What the model found in image `number`. `categories` has an entry for each of its classes."""
    entries = []
    for row, (x1, y1, x2, y2) in enumerate(found.xyxy.tolist()):
        entry = _entry(number, categories[found.class_id[row]], [x1, y1, x2 - x1, y2 - y1])
        entry["score"] = float(found.score[row])
        if found.mask is not None:
            entry["segmentation"] = coco_rle(found.mask[row])
            entry["shape_area"] = coco_mask.area(entry["segmentation"])
        if found.keypoints is not None:
            points = found.keypoints[row].astype(float)
            entry |= {"keypoints": points.ravel(), "shape_area": np.ptp(points[:, :2], axis=0).prod()}
        if found.xywhr is not None:
            entry["xywhr"] = found.xywhr[row]
        entries.append(entry)
    return entries


def _entry(image: int, category: int | None, xywh: list[float]) -> dict[str, Any]:
    return {"image_id": image, "category_id": category, "bbox": xywh, "area": xywh[2] * xywh[3], "iscrowd": 0}
