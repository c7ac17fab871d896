"""Reads the formats that keep a data set's labels in one file: COCO's JSON, and CVAT's XML."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import read_text
from tkdnn_ros.tools.evaluate.labelled import Box, GroundTruth, LabelledImage, bounds, image_files


def read_annotation_file(images: Path, path: Path, task: str) -> GroundTruth:
    """The labels of those annotated images that are in the folder or the list `images`."""
    files = image_files(images)
    text = read_text(path, "annotation file")
    try:
        classes, annotated, notes = (_read_cvat if path.suffix.lower() == ".xml" else _read_coco)(text, task)
    except (ValueError, KeyError, TypeError, AttributeError, ElementTree.ParseError) as error:
        raise TkdnnError(
            f"{path}: this is not COCO detection JSON or CVAT's XML for images, or it is faulty ({error!r}). Give a "
            "file with images, annotations and categories, or a folder of Darknet/YOLO text labels."
        ) from error
    by_name = defaultdict(list)
    for file in files:
        by_name[file.name].append(file)
    present = []
    for image in annotated:
        if found := _find(images, image.path, by_name[image.path.name]):
            present.append(LabelledImage(found, image.boxes, image.size))
    if absent := len(annotated) - len(present):
        notes.append(f"{absent} of the {len(annotated)} annotated images are not in {images}, and are left out.")
    if unknown := len(set(files) - {image.path for image in present}):
        notes.append(f"{unknown} of the {len(files)} images are not in {path}, and are left out.")
    return GroundTruth(classes, present, tuple(notes))


def _find(images: Path, name: Path, namesakes: list[Path]) -> Path | None:
    """Exporters write a name with more or fewer of its folders than the images have."""
    exact = [file for file in (images / name, images / name.name) if file.is_file()]
    fitting = [file for file in namesakes if file.parts[-len(name.parts) :] == name.parts] or namesakes
    if not exact and len(fitting) > 1:
        raise TkdnnError(f"{name} could be {fitting[0]} or {fitting[1]}. Name the folder of one part of the data set.")
    return next(iter(exact + fitting), None)


def _image(name: str, width: Any, height: Any) -> LabelledImage:
    size = float(width or 0), float(height or 0)
    if not all(0 <= side < math.inf for side in size):
        raise ValueError(f"{name} has the size {size}")
    return LabelledImage(Path(name.replace("\\", "/")), [], size if all(size) else None)


def _read_coco(text: str, task: str) -> tuple[tuple[str, ...], list[LabelledImage], list[str]]:
    content = json.loads(text)
    categories = sorted(content["categories"], key=lambda category: category["id"])
    # Some exporters list a name twice, once as its own supercategory.
    classes = tuple(dict.fromkeys(str(category["name"]) for category in categories))
    class_index = {category["id"]: classes.index(str(category["name"])) for category in categories}
    images = {
        each["id"]: _image(each["file_name"], each.get("width"), each.get("height")) for each in content["images"]
    }
    for entry in content["annotations"]:
        written = entry.get("bbox") or bounds([float(value) for polygon in entry["segmentation"] for value in polygon])
        x, y, width, height = map(float, written)
        area, is_crowd = float(entry.get("area") or 0) or None, bool(entry.get("iscrowd"))
        points = tuple(map(float, entry.get("keypoints") or ())) if task == "pose" else ()
        outline = entry.get("segmentation") or ()
        images[entry["image_id"]].boxes.append(
            Box(class_index[entry["category_id"]], (x, y, width, height), area, is_crowd, outline, points)
        )
    return classes, list(images.values()), []


def _read_cvat(text: str, task: str) -> tuple[tuple[str, ...], list[LabelledImage], list[str]]:
    root = ElementTree.fromstring(text)
    names = dict.fromkeys(str(name.text) for name in root.iterfind("meta//labels/label/name"))
    classes = {name: number for number, name in enumerate(names)}
    images, other_shapes = [], 0
    for element in root.iterfind("image"):
        images.append(_image(element.attrib["name"], element.get("width"), element.get("height")))
        for shape in element:
            if shape.tag in ("box", "polygon"):
                class_index = classes.setdefault(shape.attrib["label"], len(classes))
                points = list(_outline(shape))
                outline = [points] if shape.tag == "polygon" or task == "obb" else []  # a box is no mask
                images[-1].boxes.append(Box(class_index, bounds(points), outline=outline))
            else:
                other_shapes += shape.tag != "tag"
    notes = [f"{other_shapes} labels are neither boxes nor polygons, and are left out."]
    return tuple(classes), images, notes if other_shapes else []


def _outline(shape: ElementTree.Element) -> Iterator[float]:
    if shape.tag == "polygon":
        yield from map(float, shape.attrib["points"].replace(";", ",").split(","))
        return
    left, top, right, bottom = (float(shape.attrib[edge]) for edge in ("xtl", "ytl", "xbr", "ybr"))
    centre, angle = complex(left + right, top + bottom) / 2, math.radians(float(shape.get("rotation", 0)))
    for corner in (complex(x, y) for x in (left, right) for y in (top, bottom)):
        turned = centre + (corner - centre) * complex(math.cos(angle), math.sin(angle))
        yield from (turned.real, turned.imag)
