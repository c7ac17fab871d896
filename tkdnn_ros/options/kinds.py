"""The types of value that options take, and how people may type them."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tkdnn_ros.options.source_url import FORMS, SourceUrl, is_source

MAX_INPUT_SIDE = 4096
MAX_FRAME_SIDE = 16384
MAX_TILES_A_SIDE = 7


@dataclass(frozen=True)
class Kind:
    """A type of value. `parse` takes it as people type it, or as YAML and Python hold it."""

    parse: Callable[[Any], Any]
    expects: str
    limits: tuple[float, float] | None = None


def _parse_text(value: Any) -> str:
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError
    return str(value).strip()


def _parse_names(value: Any) -> tuple[str, ...]:
    parts = value.strip().strip("[]").split(",") if isinstance(value, str) else value
    names = (str(part).strip().strip("'\"") for part in parts)
    return tuple(name for name in names if name)


def _parse_camera_topics(value: Any) -> tuple[str, ...]:
    topics = _parse_names(value)
    if any(map(is_source, topics)):
        raise ValueError
    return topics


def _parse_size(value: Any, most: int = MAX_INPUT_SIDE) -> tuple[int, int]:
    parts = value if isinstance(value, list | tuple) else re.split(r"[xX×,]", str(value))
    width, height = map(int, [*parts, *parts] if len(parts) == 1 else parts)
    if not (0 < width <= most and 0 < height <= most):
        raise ValueError
    return width, height


def _parse_crop(value: Any) -> tuple[int, ...]:
    left, top, width, height = map(int, _parse_names(value))
    if min(left, top) < 0 or min(width, height) < 1:
        raise ValueError
    return left, top, width, height


def _parse_tiles(value: Any) -> tuple[int, int]:
    if max(tiles := _parse_size(value)) > MAX_TILES_A_SIDE:
        raise ValueError
    return tiles


def _parse_class_thresholds(value: Any) -> tuple[str, ...]:
    pairs = value.items() if isinstance(value, Mapping) else [each.rsplit("=", 1) for each in _parse_names(value)]
    return tuple(f"{_parse_text(name)}={number_in(0, 1).parse(score)}" for name, score in pairs)


def choice(*choices: str) -> Kind:
    def parse(value: Any) -> str:
        word = "off" if value is False else str(value).strip().lower()  # YAML reads a bare off as false
        return choices[choices.index(word)]

    return Kind(parse, " or ".join(choices))


def number_in(low: float, high: float, whole: bool = False) -> Kind:
    def parse(value: Any) -> float:
        number = float(value)
        if isinstance(value, bool) or not low <= number <= high or (whole and number != math.floor(number)):
            raise ValueError
        return int(number) if whole else number

    return Kind(parse, f"a {'whole ' if whole else ''}number from {low:g} to {high:g}", (low, high))


_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
TEXT = Kind(_parse_text, "a name or a path")
TOPIC = Kind(_parse_text, "a topic's name")
FRAME = Kind(lambda value: _parse_text(_parse_text(value).lstrip("/")), "a tf frame's name")
PATH = Kind(lambda value: Path(_parse_text(value)).expanduser(), "a path")
NAMES = Kind(_parse_names, "names, separated by commas")
CAMERA_TOPICS = Kind(_parse_camera_topics, "topics, separated by commas (a device or a URL goes into source)")
SIZE = Kind(_parse_size, f"WxH, such as 416x416, up to {MAX_INPUT_SIDE} a side")
FRAME_SIZE = Kind(lambda value: _parse_size(value, MAX_FRAME_SIDE), "WxH, such as 1920x1080")
SOURCE = Kind(SourceUrl.parse, FORMS)
CROP = Kind(_parse_crop, "X,Y,WIDTH,HEIGHT in whole pixels")
TILES = Kind(_parse_tiles, f"COLUMNSxROWS, such as 3x2, up to {MAX_TILES_A_SIDE} each")
TURN = Kind(lambda value: int(choice("0", "90", "180", "270").parse(value)), "0 or 90 or 180 or 270")
CLASS_THRESHOLDS = Kind(_parse_class_thresholds, "NAME=SCORE pairs such as person=0.25,car=0.5, with scores up to 1")
FLAG = Kind(lambda value: _TRUTH[str(value).strip().lower()], "true or false")
FLAG_OR_AUTO = Kind(
    lambda value: "auto" if str(value).strip().lower() == "auto" else str(FLAG.parse(value)).lower(),
    "auto or true or false",
)
