"""What `eval` measures: COCO AP of boxes, masks, keypoints or oriented boxes, and the errors of monocular depth."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.masks import coco_rles
from tkdnn_ros.models.head import Head
from tkdnn_ros.options import MAX_DETECTIONS
from tkdnn_ros.perception.matching import pairwise_shared_area
from tkdnn_ros.tools.evaluate.labels import LabelledImage, mask_of, oriented_box_of

COCO_POINTS = 17
Entries = list[dict[str, Any]]

_OF_REGIONS = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large", "AR1", "AR10", "AR100")
_OF_KEYPOINTS = ("AP", "AP50", "AP75", "AP_medium", "AP_large", "AR")

_BODY_SHARE = 0.53  # of its box, where a label has no area: the mean of COCO's people, which Ultralytics takes too

_RIGHT_WITHIN = 1.25


@dataclass(frozen=True)
class CocoScores:
    """What pycocotools makes of one task's entries."""

    summary: dict[str, float]
    precision: NDArray[np.float64]
    """By overlap limit, recall and category."""
    matched: set[int]
    """The positions of those found entries that have a label at an overlap of 0.5."""
    ignored: set[int]
    """Of those that lie on a crowd, or past the most that an image may have: neither right nor wrong."""


def coco_scores(task: str, expected: Entries, found: Entries, images: int, categories: list[int]) -> CocoScores:
    """The task's own AP over these categories."""

    def indexed(entries: Entries) -> Any:
        coco = COCO()  # not loadRes, which fails when nothing was found
        coco.dataset = {
            "images": [{"id": number, "width": 0, "height": 0} for number in range(images)],
            "categories": [{"id": category} for category in categories],
            "annotations": [_for_task(task, entry) | {"id": number} for number, entry in enumerate(entries, 1)],
        }
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        kind = {"segment": "segm", "pose": "keypoints"}.get(task, "bbox")
        evaluator = _OrientedEvaluation if task == "obb" else COCOeval
        evaluation = evaluator(indexed(expected), indexed(found), kind)
        if task == "pose" and (points := len(expected[0]["keypoints"]) // 3) != COCO_POINTS:
            evaluation.params.kpt_oks_sigmas = np.full(points, 1 / points)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    values = (float(value) if value >= 0 else math.nan for value in evaluation.stats)
    summary = dict(zip(_OF_KEYPOINTS if task == "pose" else _OF_REGIONS, values, strict=False))
    precision = evaluation.eval["precision"][..., 0, -1]
    matched = set()
    ignored = {at for at, entry in enumerate(found) if entry["category_id"] in categories}
    for each in filter(None, evaluation.evalImgs):
        if each["aRng"] == evaluation.params.areaRng[0]:
            positions = np.array(each["dtIds"], int) - 1
            counts = ~each["dtIgnore"][0].astype(bool)
            ignored.difference_update(positions[counts].tolist())
            matched.update(positions[counts & (each["dtMatches"][0] > 0)].tolist())
    return CocoScores(summary, np.where(precision < 0, np.nan, precision), matched, ignored)


def _for_task(task: str, entry: dict[str, Any]) -> dict[str, Any]:
    return entry if task == "detect" else {**entry, "area": entry.get("shape_area", entry["area"])}


class _OrientedEvaluation(COCOeval):
    """COCO's AP on the exact overlap of oriented boxes. An aerial image has far more than COCO's 100 objects."""

    def __init__(self, expected: Any, found: Any, kind: str) -> None:
        super().__init__(expected, found, kind)
        self.params.maxDets = [MAX_DETECTIONS]
        self.params.areaRng = self.params.areaRng[:1]

    def computeIoU(self, image: int, category: int) -> NDArray[np.float32]:
        found = sorted(self._dts[image, category], key=lambda entry: -entry["score"])
        ours = np.array([entry["xywhr"] for entry in found], np.float32).reshape(-1, 5)
        theirs = np.array([entry["xywhr"] for entry in self._gts[image, category]], np.float32).reshape(-1, 5)
        shared = pairwise_shared_area(ours, theirs)
        union = ours[:, 2:4].prod(axis=1)[:, None] + theirs[:, 2:4].prod(axis=1) - shared
        return shared / union.clip(1e-9)

    def summarize(self) -> None:
        precision = self.eval["precision"]
        at_limits = (precision, *(precision[np.isclose(self.params.iouThrs, limit)] for limit in (0.5, 0.75)))
        self.stats = [values[values >= 0].mean() if (values >= 0).any() else -1 for values in at_limits]


def label_entries(number: int, image: LabelledImage, frame: Frame, categories: Sequence[int], head: Head) -> Entries:
    """The labels of image `number`, each with what the head's task is scored on."""
    scale = image.scale_to(frame)
    entries = []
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
    masks = [] if found.mask is None else coco_rles(found.mask)
    entries = []
    for row, (x1, y1, x2, y2) in enumerate(found.xyxy.tolist()):
        entry = _entry(number, categories[found.class_id[row]], [x1, y1, x2 - x1, y2 - y1])
        entry["score"] = float(found.score[row])
        if masks:
            entry["segmentation"] = masks[row]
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


def depth_errors(
    found: NDArray[np.float32], is_metric: bool, truth: NDArray[np.float64], path: Path
) -> dict[str, float]:
    """One image's figures, over the pixels that have a true depth. `path` names the truth in errors.

    Depth of an unknown scale is first scaled to the truth's median. A pixel for which the model gives no depth is
    wrong for `delta1`, and is left out of the others.
    """
    height, width = truth.shape
    if abs(width * len(found) - height * found.shape[1]) > max(*found.shape, width, height):
        raise TkdnnError(
            f"{path} is {width}x{height}, but its image is {found.shape[1]}x{len(found)}. Give it the image's shape."
        )
    is_labelled = np.isfinite(truth)
    ours = cv2.resize(found, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)[is_labelled].astype(np.float64)
    has_depth = np.isfinite(ours) & (ours > 0)
    if not has_depth.any():
        return {"AbsRel": np.nan, "RMSE": np.nan, "delta1": 0.0, "scale": np.nan}
    ours = ours[has_depth]
    theirs = truth[is_labelled][has_depth]
    scale = float(np.median(theirs) / np.median(ours))
    if not is_metric:
        ours *= scale
    ratios = np.maximum(ours / theirs, theirs / ours)
    return {
        "AbsRel": float((np.abs(ours - theirs) / theirs).mean()),
        "RMSE": float(np.sqrt(((ours - theirs) ** 2).mean())),
        "delta1": float((ratios < _RIGHT_WITHIN).sum() / len(has_depth)),
        "scale": scale,
    }
