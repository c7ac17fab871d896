"""The mean IoU of a semantic model, over all pixels of a data set."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.tools.evaluate.class_maps import BACKGROUND, UNLABELLED, read_class_map
from tkdnn_ros.tools.evaluate.class_names import Categories, key
from tkdnn_ros.tools.evaluate.labelled import GroundTruth, LabelledImage
from tkdnn_ros.tools.evaluate.outlines import pixels_of
from tkdnn_ros.tools.evaluate.results import ClassScore, Evaluation

Result = tuple[LabelledImage, Frame, Detections]


def mean_iou(detector: Detector, truth: GroundTruth, results: Iterable[Result]) -> Evaluation:
    """The mean is over the classes that have labelled pixels. Unlabelled pixels count for nothing."""
    is_painted = truth.images[0].class_map is None
    names = (*truth.classes, BACKGROUND) if is_painted else truth.classes
    categories, none = Categories(detector, names), len(names)
    known = np.array([each if each in categories.of_class_id else none for each in categories.of_label] + [none])
    found_as = np.full(256, none)
    found_as[: len(detector.labels)] = [none if each is None else each for each in categories.of_class_id]
    labelled = {categories.of_label[box.class_index] for image in truth.images for box in image.boxes}
    categories.scored(labelled or set(categories.of_label))  # refuses before the long run
    wanted, given, right = np.zeros((3, none + 1), np.int64)
    for image, frame, found in results:
        if image.class_map:
            numbers = read_class_map(image.class_map, frame, len(names))
            labelled |= {categories.of_label[number] for number in np.unique(numbers) if number != UNLABELLED}
        else:
            numbers = _painted(image, frame, known[:-1] != none, background=len(names) - 1)
        theirs = known[numbers].ravel()
        ours = np.where(theirs == none, none, found_as[found.class_map].ravel())
        for counts, pixels in ((wanted, theirs), (given, ours), (right, theirs[theirs == ours])):
            counts += np.bincount(pixels, minlength=none + 1)

    present = set(np.flatnonzero(wanted[:none]).tolist())
    if all(key(names[category]) == BACKGROUND for category in present):
        raise TkdnnError(
            "no labelled pixel has a class of the model's but the background. In a class map, 255 means unlabelled: "
            "write each class's own number."
        )
    scored = categories.scored(present)
    ious = right[scored] / (wanted + given - right)[scored]
    classes = [ClassScore(names[at], int(wanted[at]), {"IoU": iou}) for at, iou in zip(scored, ious, strict=True)]
    summary = {"mIoU": ious.mean(), "pixel_accuracy": right[scored].sum() / wanted[scored].sum()}
    note = f"{wanted[none] / wanted.sum():.1%} of the pixels have no label of the model's classes, and are left out."
    return Evaluation([summary], "pixels", classes, *categories.unmatched(labelled), (note,) if wanted[none] else ())


def _painted(image: LabelledImage, frame: Frame, is_known: Sequence[bool], background: int) -> NDArray[np.int32]:
    """The class of each pixel, from masks of objects. The smaller ones lie on top."""
    numbers = np.full((frame.height, frame.width), background, np.int32)
    masks = [(pixels_of(box, image, frame), box.class_index) for box in image.boxes if is_known[box.class_index]]
    for pixels, class_index in sorted(masks, key=lambda pair: -np.count_nonzero(pair[0])):
        numbers[pixels] = class_index
    return numbers
