"""Reads a labelled data set: COCO's JSON, CVAT's XML, YOLO's or DOTA's text files, class maps or depth maps."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tkdnn_ros.detections import NO_CLASS
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.head import Head
from tkdnn_ros.models.labels import read_labels
from tkdnn_ros.models.model import Model
from tkdnn_ros.system.files import read_text
from tkdnn_ros.system.yaml_files import YamlEntry
from tkdnn_ros.tools.evaluate.labels import MAP_SUFFIXES, Annotation, GroundTruth, LabelledImage, bounds, image_files

_OR_BOXES = ", or score the boxes alone with --task detect"
_OUTLINES = {
    "segment": ("masks", f"Give polygons or COCO's run-length masks{_OR_BOXES}"),
    "obb": ("oriented boxes", "Give DOTA's labels, or YOLO's with four corners"),
    "semantic": ("class maps", "Give a folder with a PNG of class numbers for each image, or polygons"),
}

_YAML_SUFFIXES = (".yaml", ".yml")
_CLASS_LISTS = ("classes.txt", "obj.names", "_darknet.labels", "data.yaml", "dataset.yaml")
_FOLDERS_UP = 2  # from labels/val or valid/labels to the data set's own
_LARGEST_FRACTION = 1.5  # a box may hang over the edge, but pixels are far larger

_DOTA_HEADER = re.compile(r"(imagesource|gsd|acquisition dates) *:", re.IGNORECASE)
_DOTA_LABEL = re.compile(r"((?:\S+\s+){8})([^\s\d.+-].*?)(?:\s+([012]))?")

BACKGROUND = "background"
UNLABELLED = -1


def read_ground_truth(images: Path, annotations: Path, names: Path | None, model: Model) -> GroundTruth:
    """The labels of a folder or a list of images. It refuses those that the model's task cannot be scored on.

    `annotations` is a COCO or CVAT file, a data set's YAML file, or a folder of text files or maps.
    `names` is a class list for a folder.
    """
    task = model.head.task
    if task == "depth":
        return _find_depth_maps(images, annotations, model.name)
    if annotations.is_dir():
        if task == "semantic" and (maps := _find_class_maps(images, annotations, names, model.labels)):
            return maps
        truth = _read_text_labels(images, annotations, names, model)
    elif names:
        raise TkdnnError(f"--names is for a folder of text labels, and {annotations} names its own. Leave it out.")
    elif annotations.suffix.lower() in _YAML_SUFFIXES:
        truth = _read_text_labels(images, None, annotations, model)
    else:
        truth = _read_annotation_file(images, annotations, task)
    if not any(image.boxes for image in truth.images):
        label = "polygon, and no class map in a folder," if task == "semantic" else "box"
        raise TkdnnError(f"{annotations}: no {label} belongs to an image in {images}. Check both paths.")
    if problem := _missing_labels(truth, model.head):
        raise TkdnnError(f"{annotations}: {model.name} gives {problem}.")
    return truth


def _missing_labels(truth: GroundTruth, head: Head) -> str:
    """What the head gives and the labels lack, with the fix, or nothing."""
    labels = [(image.path.name, box) for image in truth.images for box in image.boxes]
    if head.task in _OUTLINES and (bare := [name for name, box in labels if not box.outline]):
        what, fix = _OUTLINES[head.task]
        return f"{what}, but {len(bare)} of the {len(labels)} labels are plain boxes, the first in {bare[0]}. {fix}"
    if head.task == "pose":
        counts = {len(box.keypoints) // 3 for _, box in labels} - {0}
        ours = head.extra_count // head.point_size
        if counts != {ours}:
            theirs = " or ".join(map(str, sorted(counts))) or "none"
            return f"{ours} keypoints, but the labels have {theirs}. Give COCO's or YOLO's keypoint labels{_OR_BOXES}"
    return ""


# One file for the whole data set: COCO's JSON, and CVAT's XML.


def _read_annotation_file(images: Path, path: Path, task: str) -> GroundTruth:
    """The labels of those annotated images that are in the folder or the list `images`."""
    files = image_files(images)
    text = read_text(path, "annotation file")
    read = _read_cvat if path.suffix.lower() == ".xml" else _read_coco
    try:
        classes, annotated, notes = read(text, task)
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
        if found := _find_image(images, image.path, by_name[image.path.name]):
            present.append(LabelledImage(found, image.boxes, image.size))
    if absent := len(annotated) - len(present):
        notes.append(f"{absent} of the {len(annotated)} annotated images are not in {images}, and are left out.")
    if unknown := len(set(files) - {image.path for image in present}):
        notes.append(f"{unknown} of the {len(files)} images are not in {path}, and are left out.")
    return GroundTruth(classes, present, tuple(notes))


def _find_image(images: Path, name: Path, namesakes: list[Path]) -> Path | None:
    """Exporters write a name with more or fewer of its folders than the images have."""
    exact = [file for file in (images / name, images / name.name) if file.is_file()]
    fitting = [file for file in namesakes if file.parts[-len(name.parts) :] == name.parts] or namesakes
    if not exact and len(fitting) > 1:
        raise TkdnnError(f"{name} could be {fitting[0]} or {fitting[1]}. Name the folder of one part of the data set.")
    return next(iter(exact + fitting), None)


def _empty_image(name: str, width: Any, height: Any) -> LabelledImage:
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
        each["id"]: _empty_image(each["file_name"], each.get("width"), each.get("height")) for each in content["images"]
    }
    for entry in content["annotations"]:
        written = entry.get("bbox") or bounds([float(value) for polygon in entry["segmentation"] for value in polygon])
        x, y, width, height = map(float, written)
        area = float(entry.get("area") or 0) or None
        is_crowd = bool(entry.get("iscrowd"))
        points = tuple(map(float, entry.get("keypoints") or ())) if task == "pose" else ()
        outline = entry.get("segmentation") or ()
        images[entry["image_id"]].boxes.append(
            Annotation(class_index[entry["category_id"]], (x, y, width, height), area, is_crowd, outline, points)
        )
    return classes, list(images.values()), []


def _read_cvat(text: str, task: str) -> tuple[tuple[str, ...], list[LabelledImage], list[str]]:
    root = ElementTree.fromstring(text)
    names = dict.fromkeys(str(name.text) for name in root.iterfind("meta//labels/label/name"))
    classes = {name: number for number, name in enumerate(names)}
    images = []
    other_shapes = 0
    for element in root.iterfind("image"):
        images.append(_empty_image(element.attrib["name"], element.get("width"), element.get("height")))
        for shape in element:
            if shape.tag in ("box", "polygon"):
                class_index = classes.setdefault(shape.attrib["label"], len(classes))
                points = list(_cvat_outline(shape))
                outline = [points] if shape.tag == "polygon" or task == "obb" else []  # a box is no mask
                images[-1].boxes.append(Annotation(class_index, bounds(points), outline=outline))
            else:
                other_shapes += shape.tag != "tag"
    notes = [f"{other_shapes} labels are neither boxes nor polygons, and are left out."]
    return tuple(classes), images, notes if other_shapes else []


def _cvat_outline(shape: ElementTree.Element) -> Iterator[float]:
    if shape.tag == "polygon":
        yield from map(float, shape.attrib["points"].replace(";", ",").split(","))
        return
    left, top, right, bottom = (float(shape.attrib[edge]) for edge in ("xtl", "ytl", "xbr", "ybr"))
    centre = complex(left + right, top + bottom) / 2
    angle = math.radians(float(shape.get("rotation", 0)))
    for corner in (complex(x, y) for x in (left, right) for y in (top, bottom)):
        turned = centre + (corner - centre) * complex(math.cos(angle), math.sin(angle))
        yield from (turned.real, turned.imag)


# A text file for each image, as Darknet, Ultralytics, Roboflow and CVAT save them.


def _read_text_labels(images: Path, labels: Path | None, names: Path | None, model: Model) -> GroundTruth:
    """Reads the folder `labels`, or else each image's file from where Ultralytics looks for it."""
    texts = {image: _label_file(image, images, labels) for image in image_files(images)}
    if not _are_dota(filter(None, texts.values())):
        classes, names, notes = _class_list(labels, names, model.labels)
        points = _point_count(names, model.head)
        labelled = [
            LabelledImage(image, _yolo_boxes(text, len(classes), points) if text else [], (1, 1))
            for image, text in texts.items()
        ]
    elif labels and names:
        raise TkdnnError(f"{labels} holds DOTA's labels, which name their own classes. Leave --names out.")
    else:
        classes, labelled = _read_dota(texts)
        notes = []
    if unlabelled := sum(text is None for text in texts.values()):
        notes.append(f"{unlabelled} of the {len(texts)} images have no label file, and count as empty.")
    used = {text.resolve() for text in (names, images, *texts.values()) if text}
    if labels and (orphans := {text.resolve() for text in labels.glob("*.txt")} - used):
        notes.append(f"{len(orphans)} text files in {labels} belong to no image, and are left out.")
    return GroundTruth(classes, labelled, tuple(notes))


def _class_list(
    labels: Path | None, names: Path | None, model_labels: Sequence[str]
) -> tuple[tuple[str, ...], Path | None, list[str]]:
    """The classes of a folder of labels, the file that lists them, and a note on where they come from."""
    notes = []
    if names is None and labels:
        names = _find_class_list(labels)
        if names and names.parent != labels.absolute():
            notes.append(f"The labels' classes are those of {names}.")
    if names is None:
        notes.append("The labels have no class list (--names), so their numbers are taken as the model's.")
    classes = read_labels(names) if names else tuple(model_labels)
    return classes, names, notes


def _point_count(names: Path | None, head: Head) -> int:
    """How many keypoints follow each box. They look like a polygon, so the data set's file or the model must tell."""
    entries = YamlEntry.read(names, "data set's file").mapping() if names and names.suffix in _YAML_SUFFIXES else {}
    if "kpt_shape" in entries:
        return int(next(iter(entries["kpt_shape"].items()), entries["kpt_shape"]).number(1))
    return head.extra_count // head.point_size if head.task == "pose" else 0


def _find_class_list(labels: Path) -> Path | None:
    folders = (labels.absolute(), *labels.absolute().parents[:_FOLDERS_UP])
    return next((folder / name for folder in folders for name in _CLASS_LISTS if (folder / name).is_file()), None)


def _label_file(image: Path, images: Path, labels: Path | None) -> Path | None:
    text = image.absolute().with_suffix(".txt")
    before, found, after = str(text).rpartition("/images/")
    usual = [Path(before, "labels", after), text] if found else [text]
    if labels is None:
        places = usual
    elif images.is_dir():
        places = [labels / image.relative_to(images).with_suffix(".txt")]
    else:
        places = [*(each for each in usual if each.resolve().is_relative_to(labels.resolve())), labels / text.name]
    return next(filter(Path.is_file, places), None)


def _yolo_boxes(path: Path, class_count: int, point_count: int) -> list[Annotation]:
    boxes = []
    for number, line in enumerate(read_text(path, "label file").splitlines(), 1):
        if not line.strip():
            continue
        try:
            class_index, *values = map(float, line.split())
            box = _yolo_box(int(class_index), values, point_count)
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


def _yolo_box(class_index: int, values: list[float], point_count: int) -> Annotation:
    keypoints = np.ones((point_count if values[4:] else 0, 3))
    if len(keypoints):
        given = np.reshape(values[4:], (point_count, -1))
        values = values[:4]
        if given.shape[1] not in (2, 3):
            raise ValueError
        keypoints[:, : given.shape[1]] = given
        keypoints[(given[:, :2] < 0).any(axis=1), 2] = 0  # with two values, that is how a missing point is written
    if max([*values, *keypoints[:, :2].flat]) > _LARGEST_FRACTION:
        raise ValueError
    if len(values) > 4:
        return Annotation(class_index, bounds(values), outline=[values])
    x, y, width, height = values
    return Annotation(class_index, (x - width / 2, y - height / 2, width, height), keypoints=tuple(keypoints.flat))


# DOTA's text files: four corners in pixels, the class's name, and whether the object is difficult.


def _are_dota(texts: Iterable[Path]) -> bool:
    """Whether the first line of these label files is DOTA's. A YOLO label has numbers only."""
    lines = (line.strip() for text in texts for line in read_text(text, "label file").splitlines())
    first = next(filter(None, lines), "")
    return bool(_DOTA_HEADER.match(first) or _DOTA_LABEL.fullmatch(first))


def _read_dota(texts: Mapping[Path, Path | None]) -> tuple[tuple[str, ...], list[LabelledImage]]:
    """The classes and the labels, from each image's label file."""
    classes: dict[str, int] = {}
    images = [LabelledImage(image, _dota_boxes(text, classes) if text else []) for image, text in texts.items()]
    return tuple(classes), images


def _dota_boxes(path: Path, classes: dict[str, int]) -> list[Annotation]:
    boxes = []
    for number, line in enumerate(map(str.strip, read_text(path, "label file").splitlines()), 1):
        if not line or _DOTA_HEADER.match(line):
            continue
        try:
            if not (label := _DOTA_LABEL.fullmatch(line)):
                raise ValueError(line)
            corners = list(map(float, label[1].split()))
            class_index = classes.setdefault(label[2], len(classes))
            boxes.append(Annotation(class_index, bounds(corners), is_crowd=label[3] in ("1", "2"), outline=[corners]))
        except ValueError as error:
            raise TkdnnError(
                f"{path}:{number}: write `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`, as in DOTA. NaN is no label."
            ) from error
    return boxes


# A map for each image, in which a pixel's value is its depth or the number of its class.


def _map_of(image: Path, images: Path, folder: Path, suffixes: Sequence[str]) -> Path | None:
    """The file in the folder that has the image's name, and one of these suffixes."""
    name = folder / (image.relative_to(images) if images.is_dir() else image.name)
    return next((path for path in map(name.with_suffix, suffixes) if path.is_file() and not path.samefile(image)), None)


def _find_depth_maps(images: Path, folder: Path, model_name: str) -> GroundTruth:
    files = image_files(images)
    maps = {image: _map_of(image, images, folder, MAP_SUFFIXES) for image in files}
    labelled = [LabelledImage(image, [], depth_map=path) for image, path in maps.items() if path]
    if not labelled:
        raise TkdnnError(
            f"{folder}: {model_name} is a depth model, and no image has a depth map here. Give a folder with a file "
            "of each image's name: a PNG of 16 bits in millimetres, or a .npy in metres."
        )
    absent = len(files) - len(labelled)
    note = f"{absent} of the {len(files)} images have no depth map in {folder}, and are left out."
    return GroundTruth((), labelled, (note,) if absent else ())


def _find_class_maps(images: Path, folder: Path, names: Path | None, model_labels: Sequence[str]) -> GroundTruth | None:
    """The images that have a class map of their name in the folder, or None if none has."""
    files = image_files(images)
    labelled = []
    for image in files:
        if path := _map_of(image, images, folder, [".png"]):
            labelled.append(LabelledImage(image, [], class_map=path))
    if not labelled:
        return None
    classes, _, notes = _class_list(folder, names, model_labels)
    if absent := len(files) - len(labelled):
        notes.append(f"{absent} of the {len(files)} images have no class map in {folder}, and are left out.")
    return GroundTruth((BACKGROUND, *classes) if len(classes) == 1 else classes, labelled, tuple(notes))


def read_class_map(path: Path, frame: Frame, class_count: int) -> NDArray[np.int32]:
    """The class number of each of the frame's pixels, or UNLABELLED. A palette's colours are not looked at."""
    try:
        with Image.open(path) as image:
            numbers = np.atleast_3d(np.asarray(image, np.int32))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise TkdnnError(f"{path}: cannot read the class map ({error}). Save it again as a PNG.") from error
    if numbers.shape[2] >= 3 and np.ptp(numbers[..., :3], axis=2).any():
        raise TkdnnError(f"{path}: the class map is in colours. Save it as a grey or a palette PNG of class numbers.")
    numbers = numbers[..., 0]
    height, width = numbers.shape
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
