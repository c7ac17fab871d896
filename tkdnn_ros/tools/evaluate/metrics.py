"""Labelled images, whatever format they came in, and the figures that `eval` takes on them.

Those are the COCO AP of boxes, masks, keypoints or oriented boxes, and the errors of monocular depth.
"""

import io
import math
from collections.abc import Mapping, Sequence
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
from tkdnn_ros.sources import IMAGE_SUFFIXES
from tkdnn_ros.system.files import is_list, read_list

_MOST_IMAGE_SIZES = 10  # pycocotools walks each edge pixel by pixel, however far it leads

COCO_POINTS = 17
Entries = list[dict[str, Any]]

_OF_REGIONS = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large", "AR1", "AR10", "AR100")
_OF_KEYPOINTS = ("AP", "AP50", "AP75", "AP_medium", "AP_large", "AR")

_BODY_SHARE = 0.53  # of its box, where a label has no area: the mean of COCO's people, which Ultralytics takes too

MAP_SUFFIXES = (".png", ".npy")
MILLIMETRE = 0.001

_RIGHT_WITHIN = 1.25


@dataclass(frozen=True)
class Annotation:
    """One label. It raises `ValueError` for a number that is not finite, or a negative size."""

    class_index: int
    xywh: tuple[float, ...]
    area: float | None = None
    """COCO's own, which is that of the mask."""
    is_crowd: bool = False
    """A crowd, or what DOTA calls difficult: finding it is neither right nor wrong."""
    outline: Sequence[Sequence[float]] | Mapping[str, Any] = ()
    """Polygons of x, y pairs, or one of COCO's run-length masks."""
    keypoints: tuple[float, ...] = ()
    """For each point, x, y and a number that is 0 if the point is not labelled."""

    def __post_init__(self) -> None:
        if len(self.keypoints) % 3 or not all(map(math.isfinite, self.keypoints)):
            raise ValueError("keypoints hold NaN, infinity or a part of a point")
        numbers = (*self.xywh, self.area or 0)
        if len(self.xywh) != 4 or not all(map(math.isfinite, numbers)) or min(numbers[2:]) < 0:
            raise ValueError(
                f"a box is {list(self.xywh)}, of area {self.area}: NaN, infinity and negative sizes are no label"
            )


@dataclass(frozen=True)
class LabelledImage:
    """One image and its labels."""

    path: Path
    boxes: list[Annotation]
    size: tuple[float, float] | None = None
    """The width and height that the boxes are measured against, if not the image's own: (1, 1) for fractions."""
    class_map: Path | None = None
    """An image of class numbers, in place of boxes."""
    depth_map: Path | None = None
    """The measured depth, in place of boxes."""

    def scale_to(self, frame: Frame) -> NDArray[np.float64]:
        """The factors of x and y that lead to the image's pixels, even if it was resized after it was labelled."""
        width, height = self.size or (frame.width, frame.height)
        if width != height and (height, width) == (frame.width, frame.height):
            raise TkdnnError(
                f"{self.path} is {frame.width}x{frame.height}, but was labelled as {width:g}x{height:g}. "
                "The labels ignore its EXIF rotation: remove that tag from the image."
            )
        return np.array([frame.width / width, frame.height / height])


@dataclass(frozen=True)
class GroundTruth:
    """A data set, with a note for each part of it that is left out."""

    classes: tuple[str, ...]
    images: list[LabelledImage]
    notes: tuple[str, ...] = ()


def bounds(polygon: Sequence[float]) -> tuple[float, ...]:
    """The left, top, width and height of x, y pairs."""
    if len(polygon) % 2 or not all(map(math.isfinite, polygon)):
        raise ValueError("a polygon holds NaN, infinity or half a point")
    xs = polygon[0::2]
    ys = polygon[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def image_files(images: Path) -> list[Path]:
    """The images in a list, or anywhere under a folder."""
    if is_list(images):
        return read_list(images)
    if not images.is_dir():
        raise TkdnnError(f"{images}: no such folder. Name the folder that holds the images, or a list of them.")
    return [path for path in sorted(images.rglob("*")) if path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != "."]


def mask_of(box: Annotation, image: LabelledImage, frame: Frame) -> dict[str, Any]:
    """The label's pixels in the frame, in COCO's run-length form."""
    height = frame.height
    width = frame.width
    if not isinstance(box.outline, Mapping):
        polygons = [points.ravel().tolist() for points in _polygons(box.outline, image, frame)]
        return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    pixels = cv2.resize(_decoded(box.outline, image, frame), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return coco_mask.encode(np.asfortranarray(pixels))


def pixels_of(box: Annotation, image: LabelledImage, frame: Frame) -> NDArray[np.bool_]:
    """Whether each pixel of the frame belongs to the label."""
    return coco_mask.decode(mask_of(box, image, frame)).view(bool)


def oriented_box_of(box: Annotation, image: LabelledImage, frame: Frame) -> list[float]:
    """The smallest rectangle around the label, as `xywhr` in the frame."""
    if isinstance(box.outline, Mapping):
        cells = np.argwhere(pixels_of(box, image, frame))[:, ::-1]
        points = np.concatenate([cells + corner for corner in np.ndindex(2, 2)])
    else:
        points = np.concatenate(_polygons(box.outline, image, frame))
    centre, sides, degrees = cv2.minAreaRect(points.astype(np.float32))
    return [*centre, *sides, np.radians(degrees)]


def _polygons(outline: Sequence[Sequence[float]], image: LabelledImage, frame: Frame) -> list[NDArray[np.float64]]:
    try:
        polygons = [np.array(each, float).reshape(-1, 2) * image.scale_to(frame) for each in outline]
    except (ValueError, TypeError) as error:
        raise TkdnnError(f"{image.path}: a label's polygon is no list of x, y pairs. Fix that label.") from error
    polygons = [points for points in polygons if len(points) >= 3]
    reach = _MOST_IMAGE_SIZES * max(frame.width, frame.height)
    if not polygons or not all((np.abs(points) < reach).all() for points in polygons):
        raise TkdnnError(
            f"{image.path}: a label's polygon has under 3 points, holds NaN or lies far outside the image. Fix it."
        )
    return polygons


def _decoded(rle: Mapping[str, Any], image: LabelledImage, frame: Frame) -> NDArray[np.uint8]:
    width, height = map(int, image.size or (frame.width, frame.height))
    try:
        if list(rle["size"]) != [height, width]:
            raise ValueError(f"its size is {rle['size']}")
        runs = rle["counts"]
        if isinstance(runs, str):
            pixels = coco_mask.decode(rle)
            is_filled = coco_mask.encode(pixels)["counts"].decode() == runs
        else:
            pixels = coco_mask.decode(coco_mask.frPyObjects(dict(rle), height, width))
            is_filled = sum(runs) == pixels.size
        if not is_filled:
            raise ValueError("its runs do not fill it")
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise TkdnnError(
            f"{image.path}: a label's run-length mask is not one of {width}x{height} pixels ({error!r}). "
            "Export the labels again."
        ) from error
    return pixels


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


def read_depth_map(path: Path, png_unit_m: float) -> NDArray[np.float64]:
    """The metres of each pixel, or NaN. The file is a 16-bit PNG, or a numpy array of floats that are metres."""
    try:
        stored = np.load(path) if path.suffix == ".npy" else cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
    except (OSError, ValueError, EOFError) as error:
        raise TkdnnError(f"{path}: cannot read the depth map ({error}). Save it again.") from error
    is_plane = isinstance(stored, np.ndarray) and stored.ndim == 2 and stored.size > 0
    if not is_plane or not (stored.dtype == np.uint16 or stored.dtype.kind == "f"):
        raise TkdnnError(f"{path}: this is no depth map. Give a grey PNG of 16 bits, or a .npy of metres as floats.")
    metres = stored.astype(np.float64) * (png_unit_m if stored.dtype == np.uint16 else 1)
    return np.where(np.isfinite(metres) & (metres > 0), metres, np.nan)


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
