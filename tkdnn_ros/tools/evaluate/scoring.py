"""Runs a model over labelled images, and scores it as its task is usually scored."""

from collections.abc import Callable, Iterator

import numpy as np

from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.sources import read_image
from tkdnn_ros.tools.evaluate.class_names import Categories
from tkdnn_ros.tools.evaluate.coco_scores import COCO_POINTS, Entries, coco_scores
from tkdnn_ros.tools.evaluate.entries import found_entries, label_entries
from tkdnn_ros.tools.evaluate.labelled import GroundTruth
from tkdnn_ros.tools.evaluate.mean_iou import Result, mean_iou
from tkdnn_ros.tools.evaluate.results import ClassScore, Evaluation

_PREFIXES = {"segment": "mask_", "pose": "keypoint_"}


def evaluate(detector: Detector, truth: GroundTruth, report: Callable[[int], None] = lambda _: None) -> Evaluation:
    """Scores the detector on the data set. `report` gets the number of images done."""

    def results() -> Iterator[Result]:
        pictures = ((image, read_image(image.path)) for image in truth.images)
        for done, ((image, frame), found) in enumerate(detector.stream(pictures, lambda item: item[1]), 1):
            yield image, frame, found
            report(done)

    return (mean_iou if detector.model.head.task == "semantic" else _average_precision)(detector, truth, results())


def _average_precision(detector: Detector, truth: GroundTruth, results: Iterator[Result]) -> Evaluation:
    head, categories = detector.model.head, Categories(detector, truth.classes)
    labelled = {categories.of_label[box.class_index] for image in truth.images for box in image.boxes}
    scored = categories.scored(labelled)
    expected: Entries = []
    found: Entries = []
    for number, (image, frame, boxes) in enumerate(results):
        expected += label_entries(number, image, frame, categories.of_label, head)
        found += found_entries(number, boxes, categories.of_class_id)

    tasks = {"": "detect", _PREFIXES[head.task]: head.task} if head.task in _PREFIXES else {"": head.task}
    summaries, precisions = [], {}
    for prefix, task in tasks.items():
        summary, precisions[prefix] = coco_scores(task, expected, found, len(truth.images), scored)
        summaries.append({prefix + name: value for name, value in summary.items()})
    classes = []
    for column, category in enumerate(scored):
        if count := sum(entry["category_id"] == category and not entry["iscrowd"] for entry in expected):
            figures: dict[str, float] = {}
            for prefix, precision in precisions.items():
                curves = precision[:, :, column]
                figures |= {f"{prefix}AP": curves.mean(), f"{prefix}AP50": curves[0].mean()}
            curve = None if np.isnan(curves).any() else curves[0]
            classes.append(ClassScore(truth.classes[category], count, figures, curve))
    if all(each.curve is None for each in classes):
        raise TkdnnError(
            "all labelled boxes of the model's classes are crowds, are difficult or have no keypoint, "
            "and AP ignores those. Label others."
        )
    points = head.extra_count // head.point_size
    note = f"These are not COCO's {COCO_POINTS} keypoints, so each has the sigma 1/{points}, as in Ultralytics."
    notes = (note,) if head.task == "pose" and points != COCO_POINTS else ()
    return Evaluation(summaries, "boxes", classes, *categories.unmatched(labelled), notes)
