"""Reads DOTA's text labels: four corners in pixels, the class's name, and whether the object is difficult."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import read_text
from tkdnn_ros.tools.evaluate.labelled import Box, LabelledImage, bounds

_HEADER = re.compile(r"(imagesource|gsd|acquisition dates) *:", re.IGNORECASE)
_LABEL = re.compile(r"((?:\S+\s+){8})([^\s\d.+-].*?)(?:\s+([012]))?")


def are_dota(texts: Iterable[Path]) -> bool:
    """Whether the first line of these label files is DOTA's. A YOLO label has numbers only."""
    lines = (line.strip() for text in texts for line in read_text(text, "label file").splitlines())
    first = next(filter(None, lines), "")
    return bool(_HEADER.match(first) or _LABEL.fullmatch(first))


def read_dota(texts: Mapping[Path, Path | None]) -> tuple[tuple[str, ...], list[LabelledImage]]:
    """The classes and the labels, from each image's label file."""
    classes: dict[str, int] = {}
    images = [LabelledImage(image, _boxes(text, classes) if text else []) for image, text in texts.items()]
    return tuple(classes), images


def _boxes(path: Path, classes: dict[str, int]) -> list[Box]:
    boxes = []
    for number, line in enumerate(map(str.strip, read_text(path, "label file").splitlines()), 1):
        if not line or _HEADER.match(line):
            continue
        try:
            if not (label := _LABEL.fullmatch(line)):
                raise ValueError(line)
            corners, class_index = list(map(float, label[1].split())), classes.setdefault(label[2], len(classes))
            boxes.append(Box(class_index, bounds(corners), is_crowd=label[3] in ("1", "2"), outline=[corners]))
        except ValueError as error:
            raise TkdnnError(
                f"{path}:{number}: write `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`, as in DOTA. NaN is no label."
            ) from error
    return boxes
