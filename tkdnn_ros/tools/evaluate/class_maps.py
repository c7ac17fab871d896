"""Reads labels that are a PNG for each image, in which a pixel's value is the number of its class."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tkdnn_ros.detections import NO_CLASS
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.tools.evaluate.labelled import GroundTruth, LabelledImage, image_files
from tkdnn_ros.tools.evaluate.text_labels import class_list

BACKGROUND = "background"
UNLABELLED = -1


def find_class_maps(images: Path, folder: Path, names: Path | None, model_labels: Sequence[str]) -> GroundTruth | None:
    """The images that have a class map of their name in the folder, or None if none has."""
    files, labelled = image_files(images), []
    for image in files:
        path = (folder / (image.relative_to(images) if images.is_dir() else image.name)).with_suffix(".png")
        if path.is_file() and not path.samefile(image):
            labelled.append(LabelledImage(image, [], class_map=path))
    if not labelled:
        return None
    classes, _, notes = class_list(folder, names, model_labels)
    if absent := len(files) - len(labelled):
        notes.append(f"{absent} of the {len(files)} images have no class map in {folder}, and are left out.")
    return GroundTruth((BACKGROUND, *classes) if len(classes) == 1 else classes, labelled, tuple(notes))


def read_class_map(path: Path, frame: Frame, class_count: int) -> NDArray[np.int32]:
    """The class number of each of the frame's pixels, or UNLABELLED. A palette's colours are not looked at."""
    try:
        with Image.open(path) as picture:
            numbers = np.atleast_3d(np.asarray(picture, np.int32))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise TkdnnError(f"{path}: cannot read the class map ({error}). Save it again as a PNG.") from error
    if numbers.shape[2] >= 3 and np.ptp(numbers[..., :3], axis=2).any():
        raise TkdnnError(f"{path}: the class map is in colours. Save it as a grey or a palette PNG of class numbers.")
    numbers, (height, width) = numbers[..., 0], numbers.shape[:2]
    if abs(width * frame.height - height * frame.width) > max(frame.width, frame.height, width, height):
        raise TkdnnError(
            f"{path} is {width}x{height}, but its image is {frame.width}x{frame.height}. Give it the image's shape."
        )
    numbers = np.where(numbers == NO_CLASS, UNLABELLED, numbers)
    if numbers.max() >= class_count:
        raise TkdnnError(
            f"{path}: there is no class {numbers.max()} among {class_count}, counted from 0. "
            f"Give the labels' own class list with --names, and write {NO_CLASS} where a pixel has no label."
        )
    return cv2.resize(numbers, (frame.width, frame.height), interpolation=cv2.INTER_NEAREST_EXACT)
