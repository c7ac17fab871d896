"""Reads a labelled data set in any of the formats that `tkdnn eval` takes."""

from collections.abc import Sequence
from pathlib import Path

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.tools.evaluate.annotation_files import read_annotation_file
from tkdnn_ros.tools.evaluate.labelled import GroundTruth
from tkdnn_ros.tools.evaluate.text_labels import YAML_SUFFIXES, read_text_labels


def read_ground_truth(images: Path, annotations: Path, names: Path | None, model_labels: Sequence[str]) -> GroundTruth:
    """The labels of a folder or a list of images.

    `annotations` is a COCO or CVAT file, a data set's YAML file, or a folder of text files.
    `names` is a class list for the last.
    """
    if annotations.is_dir():
        truth = read_text_labels(images, annotations, names, model_labels)
    elif names:
        raise TkdnnError(f"--names is for a folder of text labels, and {annotations} names its own. Leave it out.")
    elif annotations.suffix.lower() in YAML_SUFFIXES:
        truth = read_text_labels(images, None, annotations, model_labels)
    else:
        truth = read_annotation_file(images, annotations)
    if not any(image.boxes for image in truth.images):
        raise TkdnnError(f"{annotations}: no box belongs to an image in {images}. Check both paths.")
    return truth
