"""Labelled images, from COCO JSON or from Darknet/YOLO text files."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.labels import read_labels
from tkdnn_ros.sources import IMAGE_SUFFIXES
from tkdnn_ros.system.files import read_text

_CLASS_LISTS = ("classes.txt", "obj.names")
_LARGEST_FRACTION = 1.5  # a box may hang over the edge, but pixels are far larger


@dataclass(frozen=True)
class Box:
    class_index: int
    xywh: tuple[float, ...]
    area: float | None = None
    """COCO's own, which is that of the mask."""
    is_crowd: bool = False


@dataclass(frozen=True)
class LabelledImage:
    path: Path
    boxes: list[Box]
    size: tuple[float, float] | None = None
    """The width and height that the boxes are measured against, if not the image's own: (1, 1) for fractions."""


@dataclass(frozen=True)
class GroundTruth:
    classes: tuple[str, ...]
    images: list[LabelledImage]
    notes: tuple[str, ...] = ()


def read_ground_truth(images: Path, annotations: Path, names: Path | None, model_labels: Sequence[str]) -> GroundTruth:
    """`annotations` is a COCO file or a folder of text files, whose classes `names` can list."""
    if not images.is_dir():
        raise TkdnnError(f"{images}: no such folder. Name the folder that holds the images.")
    if annotations.is_dir():
        truth = _read_text_labels(images, annotations, names, model_labels)
    elif names:
        raise TkdnnError(f"--names is for a folder of text labels, and {annotations} names its own. Leave it out.")
    else:
        truth = _read_coco(images, annotations)
    if not any(image.boxes for image in truth.images):
        raise TkdnnError(f"{annotations}: no box belongs to an image in {images}. Check both paths.")
    return truth


def _read_coco(folder: Path, path: Path) -> GroundTruth:
    try:
        content = json.loads(read_text(path, "annotation file"))
        categories = sorted(content["categories"], key=lambda category: category["id"])
        # Some exporters list a name twice, once as its own supercategory.
        classes = tuple(dict.fromkeys(str(category["name"]) for category in categories))
        class_index = {category["id"]: classes.index(str(category["name"])) for category in categories}
        images = {entry["id"]: _coco_image(folder, entry) for entry in content["images"]}
        for entry in content["annotations"]:
            x, y, width, height = map(float, entry["bbox"])
            area, is_crowd = float(entry.get("area") or width * height), bool(entry.get("iscrowd"))
            box = Box(class_index[entry["category_id"]], (x, y, width, height), area, is_crowd)
            images[entry["image_id"]].boxes.append(box)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TkdnnError(
            f"{path}: this is not COCO detection JSON, or it uses an id that it does not list ({error!r}). Give a "
            "file with images, annotations and categories, or a folder of Darknet/YOLO text labels."
        ) from error
    present = [image for image in images.values() if image.path.is_file()]
    absent = len(images) - len(present)
    notes = (f"{absent} of the {len(images)} annotated images are not in {folder}, and are left out.",)
    return GroundTruth(classes, present, notes if absent else ())


def _coco_image(folder: Path, entry: Mapping[str, Any]) -> LabelledImage:
    name = Path(entry["file_name"].replace("\\", "/"))
    size = float(entry.get("width") or 0), float(entry.get("height") or 0)
    path = folder / name if (folder / name).is_file() else folder / name.name
    return LabelledImage(path, [], size if all(size) else None)


def _read_text_labels(folder: Path, labels: Path, names: Path | None, model_labels: Sequence[str]) -> GroundTruth:
    names = names or next((labels / name for name in _CLASS_LISTS if (labels / name).is_file()), None)
    classes = read_labels(names) if names else tuple(model_labels)
    notes = [] if names else ["The labels have no class list (--names), so their numbers are taken as the model's."]
    images, unlabelled = [], 0
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."):
            text = labels / path.relative_to(folder).with_suffix(".txt")
            unlabelled += not text.is_file()
            images.append(LabelledImage(path, _text_boxes(text, len(classes)) if text.is_file() else [], (1, 1)))
    if unlabelled:
        notes.append(f"{unlabelled} of the {len(images)} images have no label file, and count as empty.")
    return GroundTruth(classes, images, tuple(notes))


def _text_boxes(path: Path, class_count: int) -> list[Box]:
    boxes = []
    for number, line in enumerate(read_text(path, "label file").splitlines(), 1):
        if not line.strip():
            continue
        try:
            class_index, x, y, width, height = values = [float(word) for word in line.split()]
            if not all(map(math.isfinite, values)) or max(values[1:]) > _LARGEST_FRACTION or min(width, height) < 0:
                raise ValueError
        except ValueError as error:
            raise TkdnnError(
                f"{path}:{number}: write `class centre_x centre_y width height`, in fractions of the image's size."
            ) from error
        if class_index not in range(class_count):
            raise TkdnnError(
                f"{path}:{number}: there is no class {class_index:g} among {class_count}, counted from 0. "
                "Give the labels' own class list with --names."
            )
        boxes.append(Box(int(class_index), (x - width / 2, y - height / 2, width, height)))
    return boxes
