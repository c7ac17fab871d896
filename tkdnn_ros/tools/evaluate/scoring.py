"""Runs a detector over labelled images, and has pycocotools score it."""

import io
import math
import re
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.sources import read_image
from tkdnn_ros.tools.evaluate.labelled import GroundTruth, LabelledImage

_SUMMARY = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large", "AR1", "AR10", "AR100")


@dataclass(frozen=True)
class ClassScore:
    name: str
    boxes: int
    ap: float
    ap50: float
    curve: NDArray[np.float64]
    """Precision at IoU 0.5, at 101 recalls from 0 to 1."""


@dataclass(frozen=True)
class Evaluation:
    summary: dict[str, float]
    """NaN for a size of which there is no box."""
    classes: list[ClassScore]
    unmatched_annotated: list[str]
    """Labelled classes that the model does not have. They are left out of the AP."""
    unmatched_model: list[str]


def evaluate(detector: Detector, truth: GroundTruth, report: Callable[[int], None] = lambda _: None) -> Evaluation:
    """`report` gets the number of images done."""
    ours = detector.options.classes or detector.labels
    category_of = {_key(name): number for number, name in reversed(list(enumerate(truth.classes)))}
    categories = [category_of[_key(name)] for name in truth.classes]
    labelled = {categories[box.class_index] for image in truth.images for box in image.boxes}
    scored = sorted(labelled & {category_of.get(_key(name)) for name in ours})
    if not scored:
        raise TkdnnError(
            f"no labelled class ({_some(truth.classes)}) has the name of one of the model's ({_some(ours)}). "
            "Rename them to match, with --labels for the model or --names for text labels."
        )

    found_as = [category_of.get(_key(name)) for name in detector.labels]
    expected: list[dict[str, Any]] = []
    found: list[dict[str, Any]] = []
    pictures = ((image, read_image(image.path)) for image in truth.images)
    for number, ((image, frame), boxes) in enumerate(detector.stream(pictures, lambda item: item[1])):
        expected += _annotations(number, image, frame, categories)
        rows = zip(boxes.xyxy.tolist(), boxes.score.tolist(), boxes.class_id.tolist(), strict=True)
        for (x1, y1, x2, y2), score, class_id in rows:
            found.append(_entry(number, found_as[class_id], [x1, y1, x2 - x1, y2 - y1], score=score))
        report(number + 1)

    summary, precision = _coco_scores(expected, found, len(truth.images), scored)
    classes = []
    for column, category in enumerate(scored):
        count = sum(entry["category_id"] == category and not entry["iscrowd"] for entry in expected)
        if count:
            curves = precision[:, :, column]
            classes.append(ClassScore(truth.classes[category], count, curves.mean(), curves[0].mean(), curves[0]))
    if not classes:
        raise TkdnnError("all labelled boxes of the model's classes are crowds, which COCO AP ignores. Label others.")
    return Evaluation(
        summary,
        classes,
        [truth.classes[category] for category in sorted(labelled - set(found_as))],
        [name for name in ours if _key(name) not in category_of],
    )


def _key(name: str) -> str:
    return coco_spelling(re.sub(r"[\s_-]+", " ", name.strip().casefold()))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


def _entry(image: int, category: int | None, xywh: list[float], **more: float) -> dict[str, Any]:
    return {"image_id": image, "category_id": category, "bbox": xywh, "area": xywh[2] * xywh[3], "iscrowd": 0, **more}


def _annotations(number: int, image: LabelledImage, frame: Frame, categories: Sequence[int]) -> list[dict[str, Any]]:
    """In the image's pixels, even if it was resized after it was labelled."""
    width, height = image.size or (frame.width, frame.height)
    if width != height and (height, width) == (frame.width, frame.height):
        raise TkdnnError(
            f"{image.path} is {frame.width}x{frame.height}, but was labelled as {width:g}x{height:g}. "
            "The labels ignore its EXIF rotation: remove that tag from the image."
        )
    scale = np.array([frame.width / width, frame.height / height] * 2)
    entries = []
    for box in image.boxes:
        area = {} if box.area is None else {"area": box.area * scale[0] * scale[1]}
        xywh = (scale * box.xywh).tolist()
        entries.append(_entry(number, categories[box.class_index], xywh, iscrowd=int(box.is_crowd), **area))
    return entries


def _coco_scores(
    expected: list[dict[str, Any]], found: list[dict[str, Any]], images: int, categories: list[int]
) -> tuple[dict[str, float], NDArray[np.float64]]:
    """The summary, and the precision by IoU limit, recall and category."""

    def indexed(entries: list[dict[str, Any]]) -> Any:
        coco = COCO()  # not loadRes, which fails when nothing was found
        coco.dataset = {
            "images": [{"id": number} for number in range(images)],
            "categories": [{"id": category} for category in categories],
            "annotations": [{**entry, "id": number} for number, entry in enumerate(entries, 1)],
        }
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(indexed(expected), indexed(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    values = (float(value) if value >= 0 else math.nan for value in evaluation.stats)
    return dict(zip(_SUMMARY, values, strict=False)), evaluation.eval["precision"][..., 0, -1]
