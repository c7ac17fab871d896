"""Runs a model over labelled images, and scores it as its task is usually scored."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.inference_config import InferenceConfig
from tkdnn_ros.detections import Detections
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.options import Options
from tkdnn_ros.sources import read_images
from tkdnn_ros.tools.evaluate.ground_truth import BACKGROUND, UNLABELLED, read_class_map
from tkdnn_ros.tools.evaluate.labels import MILLIMETRE, GroundTruth, LabelledImage, pixels_of, read_depth_map
from tkdnn_ros.tools.evaluate.metrics import (
    COCO_POINTS,
    CocoScores,
    Entries,
    coco_scores,
    depth_errors,
    found_entries,
    label_entries,
)

_Prediction = tuple[LabelledImage, Frame, Detections]

_PREFIXES = {"segment": "mask_", "pose": "keypoint_"}

_NAMED_CLASSES = 8
_WORST_IMAGES = 10


@dataclass(frozen=True)
class Counts:
    """The boxes at one threshold, matched to the labels by class at an IoU of 0.5."""

    right: int
    missed: int
    false: int

    @property
    def precision(self) -> float:
        return self.right / (self.right + self.false) if self.right + self.false else math.nan

    @property
    def recall(self) -> float:
        return self.right / (self.right + self.missed) if self.right + self.missed else math.nan


@dataclass(frozen=True)
class OperatingPoint:
    """What a robot gets: the boxes at the threshold that it runs with."""

    threshold: float
    total: Counts
    by_class: dict[str, Counts]
    most_missed: list[tuple[Path, Counts]]
    """The images with the most missed labels, worst first."""


@dataclass(frozen=True)
class ClassScore:
    """How well one class is found."""

    name: str
    count: int
    """Its labelled boxes or pixels."""
    figures: dict[str, float]
    curve: NDArray[np.float64] | None = None
    """For the task's own AP50: the precision at 101 recalls from 0 to 1."""


@dataclass(frozen=True)
class Evaluation:
    """The figures of one model on one data set. A figure is NaN where there is no label to measure it on."""

    summaries: list[dict[str, float]]
    """The figures of the boxes, and then those of their masks or keypoints."""
    counted: str
    """What the classes' counts are of: boxes or pixels. Depth has no classes."""
    classes: list[ClassScore]
    unmatched_annotated: list[str]
    """Labelled classes that the model does not have. They are left out."""
    unmatched_model: list[str]
    notes: tuple[str, ...] = ()
    operating_point: OperatingPoint | None = None
    """For a model that gives boxes."""


class _Categories:
    """A category is the index of the first of a data set's classes that has a name, however it is spelt."""

    def __init__(self, detector: Detector, classes: Sequence[str]) -> None:
        self.names = classes
        self._ours = detector.options.classes or detector.labels
        self._by_key = {_name_key(name): number for number, name in reversed(list(enumerate(classes)))}
        self.of_label = [self._by_key[_name_key(name)] for name in classes]
        """For each of the data set's classes."""
        self.of_class_id = [self._by_key.get(_name_key(name)) for name in detector.labels]
        """For each of the model's classes. None where the data set lacks it."""

    def scored(self, labelled: set[int]) -> list[int]:
        """Those of the labelled categories that the model reports. It refuses a data set that has none."""
        if scored := sorted(labelled & {self._by_key.get(_name_key(name)) for name in self._ours}):
            return scored
        raise TkdnnError(
            f"no labelled class ({_some(self.names)}) has the name of one of the model's ({_some(self._ours)}). "
            "Rename them to match, with --labels for the model or --names for text labels."
        )

    def unmatched(self, labelled: set[int]) -> tuple[list[str], list[str]]:
        """The labelled classes that the model lacks, and the model's that the data set lacks."""
        theirs = [self.names[category] for category in sorted(labelled - set(self.of_class_id))]
        return theirs, [name for name in self._ours if _name_key(name) not in self._by_key]


def _name_key(name: str) -> str:
    """The spelling by which names are compared."""
    return coco_spelling(re.sub(r"[\s_-]+", " ", name.strip().casefold()))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


def evaluate(
    detector: Detector,
    truth: GroundTruth,
    report: Callable[[int], None] = lambda _: None,
    threshold: float | None = None,
    depth_unit_m: float = MILLIMETRE,
) -> Evaluation:
    """Scores a detector on labelled images: COCO AP, the mean IoU for a semantic model, or the errors of depth.

    Args:
        detector: For AP, give it a threshold near 0, since AP covers the whole precision-recall curve.
        truth: From `read_ground_truth` in `tkdnn_ros.tools.evaluate.ground_truth`. Its classes are matched to the
            model's by name.
        report: Gets the number of images done.
        threshold: For precision and recall. By default it is the one that the node takes for this model, or the
            detector's if that is higher.
        depth_unit_m: What one step of a depth map's PNG stands for.

    Returns:
        The summary figures, those of each class, and the classes that only one side has.

    Raises:
        TkdnnError: If no labelled class is one of the model's, or a label is faulty.

    Example:
        with Detector("yolox_s", threshold=0.001) as detector:
            truth = read_ground_truth(Path("val2017"), Path("instances_val2017.json"), None, detector.model)
            print(evaluate(detector, truth).summaries[0]["AP50"])
    """

    def results() -> Iterator[_Prediction]:
        images = zip(truth.images, read_images(image.path for image in truth.images), strict=True)
        for done, ((image, frame), found) in enumerate(detector.stream(images, lambda item: item[1]), 1):
            yield image, frame, found
            report(done)

    if detector.model.head.task == "semantic":
        return _mean_iou(detector, truth, results())
    if detector.model.head.task == "depth":
        return _depth_errors(results(), depth_unit_m)
    if threshold is None:
        threshold = max(detector.model.defaults.get("threshold", Options.threshold), detector.options.threshold)
    return _average_precision(detector, truth, results(), threshold)


def _average_precision(
    detector: Detector, truth: GroundTruth, results: Iterator[_Prediction], threshold: float
) -> Evaluation:
    head = detector.model.head
    categories = _Categories(detector, truth.classes)
    labelled = {categories.of_label[box.class_index] for image in truth.images for box in image.boxes}
    scored = categories.scored(labelled)
    expected: Entries = []
    found: Entries = []
    thresholds = InferenceConfig(detector.model, replace(detector.options, threshold=threshold)).thresholds
    is_reported: list[bool] = []
    for number, (image, frame, boxes) in enumerate(results):
        expected += label_entries(number, image, frame, categories.of_label, head)
        found += found_entries(number, boxes, categories.of_class_id)
        is_reported += (boxes.score >= thresholds[boxes.class_id]).tolist()

    tasks = {"": "detect", _PREFIXES[head.task]: head.task} if head.task in _PREFIXES else {"": head.task}
    scores = {prefix: coco_scores(task, expected, found, len(truth.images), scored) for prefix, task in tasks.items()}
    summaries = [{prefix + name: value for name, value in each.summary.items()} for prefix, each in scores.items()]
    classes = []
    for column, category in enumerate(scored):
        if count := sum(entry["category_id"] == category and not entry["iscrowd"] for entry in expected):
            figures: dict[str, float] = {}
            for prefix, each in scores.items():
                curves = each.precision[:, :, column]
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
    labels = [entry for entry in expected if entry["category_id"] in scored and not entry["iscrowd"]]
    reported = {at: entry for at, entry in enumerate(found) if is_reported[at]}
    point = _operating_point(truth, labels, reported, scores[""], threshold)
    return Evaluation(summaries, "boxes", classes, *categories.unmatched(labelled), notes, point)


def _operating_point(
    truth: GroundTruth, labels: Entries, reported: dict[int, dict[str, Any]], scores: CocoScores, threshold: float
) -> OperatingPoint:
    """COCO matches the best box first, so the matches of those over a threshold do not depend on the others."""
    counted = {
        at: entry for at, entry in reported.items() if entry["category_id"] is not None and at not in scores.ignored
    }

    def counts_by(key: str) -> dict[int, Counts]:
        wanted = Counter(entry[key] for entry in labels)
        given = Counter(entry[key] for entry in counted.values())
        right = Counter(entry[key] for at, entry in counted.items() if at in scores.matched)
        return {at: Counts(right[at], wanted[at] - right[at], given[at] - right[at]) for at in sorted(wanted | given)}

    right = len(scores.matched & counted.keys())
    total = Counts(right, len(labels) - right, len(counted) - right)
    by_class = {truth.classes[category]: counts for category, counts in counts_by("category_id").items()}
    images = [(truth.images[number].path, counts) for number, counts in counts_by("image_id").items() if counts.missed]
    images.sort(key=lambda pair: -pair[1].missed)
    return OperatingPoint(threshold, total, by_class, images[:_WORST_IMAGES])


def _depth_errors(results: Iterable[_Prediction], unit_m: float) -> Evaluation:
    """Each figure is the mean over the images."""
    figures = []
    empty = 0
    is_metric = False
    for image, _, found in results:
        assert image.depth_map is not None and found.depth is not None
        truth = read_depth_map(image.depth_map, unit_m)
        is_metric = found.depth_is_metric
        if np.isnan(truth).all():
            empty += 1
        else:
            figures.append(depth_errors(found.depth, is_metric, truth, image.depth_map))
    if not figures:
        raise TkdnnError("no depth map has a pixel over 0, and 0 means unmeasured. Give measured depth.")
    summary = {}
    for name in figures[0]:
        values = [each[name] for each in figures if not math.isnan(each[name])]
        summary[name] = float(np.mean(values)) if values else math.nan
    notes = [] if is_metric else ["The model's depth has no scale, so each map is scaled to its truth's median."]
    if empty:
        notes.append(f"{empty} depth maps have no measured pixel, and are left out.")
    return Evaluation([summary], "pixels", [], [], [], tuple(notes))


def _mean_iou(detector: Detector, truth: GroundTruth, results: Iterable[_Prediction]) -> Evaluation:
    """The mean is over the classes that have labelled pixels. Unlabelled pixels count for nothing."""
    is_painted = truth.images[0].class_map is None
    names = (*truth.classes, BACKGROUND) if is_painted else truth.classes
    categories = _Categories(detector, names)
    none = len(names)  # the category of a pixel that counts for nothing
    known = np.array([each if each in categories.of_class_id else none for each in categories.of_label] + [none])
    found_as = np.full(256, none)
    found_as[: len(detector.labels)] = [none if each is None else each for each in categories.of_class_id]
    labelled = {categories.of_label[box.class_index] for image in truth.images for box in image.boxes}
    categories.scored(labelled or set(categories.of_label))  # refuses before the long run
    wanted = np.zeros(none + 1, np.int64)
    given = np.zeros_like(wanted)
    right = np.zeros_like(wanted)
    for image, frame, found in results:
        if image.class_map:
            numbers = read_class_map(image.class_map, frame, len(names))
            labelled |= {categories.of_label[number] for number in np.unique(numbers) if number != UNLABELLED}
        else:
            numbers = _painted(image, frame, known[:-1] != none, background=len(names) - 1)
        theirs = known[numbers].ravel()
        ours = np.where(theirs == none, none, found_as[found.class_map].ravel())
        wanted += np.bincount(theirs, minlength=none + 1)
        given += np.bincount(ours, minlength=none + 1)
        right += np.bincount(theirs[theirs == ours], minlength=none + 1)

    present = set(np.flatnonzero(wanted[:none]).tolist())
    if all(_name_key(names[category]) == BACKGROUND for category in present):
        raise TkdnnError(
            "no labelled pixel has a class of the model's but the background. In a class map, 255 means unlabelled: "
            "write each class's own number."
        )
    scored = categories.scored(present)
    ious = right[scored] / (wanted + given - right)[scored]
    classes = [ClassScore(names[at], int(wanted[at]), {"IoU": iou}) for at, iou in zip(scored, ious, strict=True)]
    summary: dict[str, float] = {"mIoU": ious.mean(), "pixel_accuracy": right[scored].sum() / wanted[scored].sum()}
    note = f"{wanted[none] / wanted.sum():.1%} of the pixels have no label of the model's classes, and are left out."
    notes = (note,) if wanted[none] else ()
    return Evaluation([summary], "pixels", classes, *categories.unmatched(labelled), notes)


def _painted(image: LabelledImage, frame: Frame, is_known: Sequence[bool], background: int) -> NDArray[np.int32]:
    """The class of each pixel, from masks of objects. The smaller ones lie on top."""
    numbers = np.full((frame.height, frame.width), background, np.int32)
    masks = [(pixels_of(box, image, frame), box.class_index) for box in image.boxes if is_known[box.class_index]]
    for pixels, class_index in sorted(masks, key=lambda pair: -np.count_nonzero(pair[0])):
        numbers[pixels] = class_index
    return numbers


def write_plot(path: Path, title: str, classes: Sequence[ClassScore]) -> None:
    """Draws the precision-recall curves: the mean in black, the commonest classes in colour, and the rest in grey."""
    from matplotlib.figure import Figure

    from tkdnn_ros.tools.reports import literal, save

    figure = Figure(figsize=(8.5, 5.5), layout="constrained")
    axes = figure.subplots()
    by_count = sorted(classes, key=lambda each: -each.count)
    ranked = [(each.name, each.curve) for each in by_count if each.curve is not None]
    mean = np.mean([curve for _, curve in ranked], axis=0)
    recall = np.linspace(0, 1, len(mean))
    lines = axes.plot(recall, mean, color="black", linewidth=3, zorder=3)
    names = [f"all classes: {mean.mean():.3f}"]
    for name, curve in ranked[:_NAMED_CLASSES]:
        lines += axes.plot(recall, curve)
        names.append(f"{name}: {curve.mean():.3f}")
    for _, curve in ranked[_NAMED_CLASSES:]:
        axes.plot(recall, curve, color="#dddddd", linewidth=0.7, zorder=1)
    measure = list(classes[0].figures)[-1]
    overlap = "OKS" if measure.startswith("keypoint") else "IoU"
    axes.set(xlabel="recall", ylabel=f"precision at {overlap} 0.5", xlim=(0, 1), ylim=(0, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(lines, list(map(literal, names)), title=measure, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set_title(literal(title))
    save(figure, path)
