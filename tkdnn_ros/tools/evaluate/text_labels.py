"""Reads labels that are a text file for each image, as Darknet, Ultralytics, Roboflow and CVAT save them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import Head
from tkdnn_ros.models.labels import read_labels
from tkdnn_ros.models.model import Model
from tkdnn_ros.models.yaml_entry import Entry
from tkdnn_ros.system.files import read_text
from tkdnn_ros.tools.evaluate.dota_labels import are_dota, read_dota
from tkdnn_ros.tools.evaluate.labelled import Box, GroundTruth, LabelledImage, bounds, image_files

YAML_SUFFIXES = (".yaml", ".yml")
_CLASS_LISTS = ("classes.txt", "obj.names", "_darknet.labels", "data.yaml", "dataset.yaml")
_FOLDERS_UP = 2  # from labels/val or valid/labels to the data set's own
_LARGEST_FRACTION = 1.5  # a box may hang over the edge, but pixels are far larger


def read_text_labels(images: Path, labels: Path | None, names: Path | None, model: Model) -> GroundTruth:
    """Reads the folder `labels`, or else each image's file from where Ultralytics looks for it."""
    texts = {image: _label_file(image, images, labels) for image in image_files(images)}
    if not are_dota(filter(None, texts.values())):
        classes, names, notes = class_list(labels, names, model.labels)
        points = _point_count(names, model.head)
        labelled = [
            LabelledImage(image, _boxes(text, len(classes), points) if text else [], (1, 1))
            for image, text in texts.items()
        ]
    elif labels and names:
        raise TkdnnError(f"{labels} holds DOTA's labels, which name their own classes. Leave --names out.")
    else:
        (classes, labelled), notes = read_dota(texts), []
    if unlabelled := sum(text is None for text in texts.values()):
        notes.append(f"{unlabelled} of the {len(texts)} images have no label file, and count as empty.")
    used = {text.resolve() for text in (names, images, *texts.values()) if text}
    if labels and (orphans := {text.resolve() for text in labels.glob("*.txt")} - used):
        notes.append(f"{len(orphans)} text files in {labels} belong to no image, and are left out.")
    return GroundTruth(classes, labelled, tuple(notes))


def class_list(
    labels: Path | None, names: Path | None, model_labels: Sequence[str]
) -> tuple[tuple[str, ...], Path | None, list[str]]:
    """The classes of a folder of labels, the file that lists them, and a note on where they come from."""
    notes = []
    if names is None and labels and (names := _find_class_list(labels)) and names.parent != labels.absolute():
        notes.append(f"The labels' classes are those of {names}.")
    if names is None:
        notes.append("The labels have no class list (--names), so their numbers are taken as the model's.")
    return read_labels(names) if names else tuple(model_labels), names, notes


def _point_count(names: Path | None, head: Head) -> int:
    """How many keypoints follow each box. They look like a polygon, so the data set's file or the model must tell."""
    entries = Entry.read(names, "data set's file").mapping() if names and names.suffix in YAML_SUFFIXES else {}
    if "kpt_shape" in entries:
        return int(next(iter(entries["kpt_shape"].items()), entries["kpt_shape"]).number(1))
    return head.extra_count // head.point_size if head.task == "pose" else 0


def _find_class_list(labels: Path) -> Path | None:
    folders = (labels.absolute(), *labels.absolute().parents[:_FOLDERS_UP])
    return next((folder / name for folder in folders for name in _CLASS_LISTS if (folder / name).is_file()), None)


def _label_file(image: Path, images: Path, labels: Path | None) -> Path | None:
    text = image.absolute().with_suffix(".txt")
    before, found, after = str(text).rpartition("/images/")
    usual = [*([Path(before, "labels", after)] if found else []), text]
    if labels is None:
        places = usual
    elif images.is_dir():
        places = [labels / image.relative_to(images).with_suffix(".txt")]
    else:
        places = [*(each for each in usual if each.resolve().is_relative_to(labels.resolve())), labels / text.name]
    return next(filter(Path.is_file, places), None)


def _boxes(path: Path, class_count: int, point_count: int) -> list[Box]:
    boxes = []
    for number, line in enumerate(read_text(path, "label file").splitlines(), 1):
        if not line.strip():
            continue
        try:
            class_index, *values = map(float, line.split())
            box = _box(int(class_index), values, point_count)
        except (ValueError, OverflowError) as error:
            more = f" and {point_count} keypoints" if point_count else ", or the class and a polygon's points"
            raise TkdnnError(
                f"{path}:{number}: write `class centre_x centre_y width height`{more}, "
                "in fractions of the image's size. NaN is no label."
            ) from error
        if class_index not in range(class_count):
            raise TkdnnError(
                f"{path}:{number}: there is no class {class_index:g} among {class_count}, counted from 0. "
                "Give the labels' own class list with --names."
            )
        boxes.append(box)
    return boxes


def _box(class_index: int, values: list[float], point_count: int) -> Box:
    keypoints = np.ones((point_count if values[4:] else 0, 3))
    if len(keypoints):
        values, given = values[:4], np.reshape(values[4:], (point_count, -1))
        if given.shape[1] not in (2, 3):
            raise ValueError
        keypoints[:, : given.shape[1]] = given
        keypoints[(given[:, :2] < 0).any(axis=1), 2] = 0  # with two values, that is how a missing point is written
    if max([*values, *keypoints[:, :2].flat]) > _LARGEST_FRACTION:
        raise ValueError
    if len(values) > 4:
        return Box(class_index, bounds(values), outline=[values])
    x, y, width, height = values
    return Box(class_index, (x - width / 2, y - height / 2, width, height), keypoints=tuple(keypoints.flat))
