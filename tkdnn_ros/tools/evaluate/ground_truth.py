"""Reads a labelled data set in any of the formats that `tkdnn eval` takes."""

from pathlib import Path

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import Head
from tkdnn_ros.models.model import Model
from tkdnn_ros.tools.evaluate.annotation_files import read_annotation_file
from tkdnn_ros.tools.evaluate.class_maps import find_class_maps
from tkdnn_ros.tools.evaluate.labelled import GroundTruth
from tkdnn_ros.tools.evaluate.text_labels import YAML_SUFFIXES, read_text_labels

_OR_BOXES = ", or score the boxes alone with --task detect"
_OUTLINES = {
    "segment": ("masks", f"Give polygons or COCO's run-length masks{_OR_BOXES}"),
    "obb": ("oriented boxes", "Give DOTA's labels, or YOLO's with four corners"),
    "semantic": ("class maps", "Give a folder with a PNG of class numbers for each image, or polygons"),
}


def read_ground_truth(images: Path, annotations: Path, names: Path | None, model: Model) -> GroundTruth:
    """The labels of a folder or a list of images. It refuses those that the model's task cannot be scored on.

    `annotations` is a COCO or CVAT file, a data set's YAML file, or a folder of text files or class maps.
    `names` is a class list for a folder.
    """
    task = model.head.task
    if task == "depth":
        raise TkdnnError(
            f"{model.name} is a depth model, and eval scores boxes, masks, keypoints and class maps. "
            "To see what a precision costs it, run `tkdnn verify`."
        )
    if annotations.is_dir():
        if task == "semantic" and (maps := find_class_maps(images, annotations, names, model.labels)):
            return maps
        truth = read_text_labels(images, annotations, names, model)
    elif names:
        raise TkdnnError(f"--names is for a folder of text labels, and {annotations} names its own. Leave it out.")
    elif annotations.suffix.lower() in YAML_SUFFIXES:
        truth = read_text_labels(images, None, annotations, model)
    else:
        truth = read_annotation_file(images, annotations, task)
    if not any(image.boxes for image in truth.images):
        label = "polygon, and no class map in a folder," if task == "semantic" else "box"
        raise TkdnnError(f"{annotations}: no {label} belongs to an image in {images}. Check both paths.")
    if problem := _lack(truth, model.head):
        raise TkdnnError(f"{annotations}: {model.name} gives {problem}.")
    return truth


def _lack(truth: GroundTruth, head: Head) -> str:
    """What the head gives and the labels lack, with the fix, or nothing."""
    labels = [(image.path.name, box) for image in truth.images for box in image.boxes]
    if head.task in _OUTLINES and (bare := [name for name, box in labels if not box.outline]):
        what, fix = _OUTLINES[head.task]
        return f"{what}, but {len(bare)} of the {len(labels)} labels are plain boxes, the first in {bare[0]}. {fix}"
    if head.task == "pose":
        counts, ours = {len(box.keypoints) // 3 for _, box in labels} - {0}, head.extra_count // head.point_size
        if counts != {ours}:
            theirs = " or ".join(map(str, sorted(counts))) or "none"
            return f"{ours} keypoints, but the labels have {theirs}. Give COCO's or YOLO's keypoint labels{_OR_BOXES}"
    return ""
