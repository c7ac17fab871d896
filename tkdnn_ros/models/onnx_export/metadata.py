"""The metadata that Ultralytics' exporters write: Python literals, as text."""

import ast
from collections.abc import Mapping
from typing import Any


def class_names(metadata: Mapping[str, str]) -> tuple[str, ...] | None:
    names = _literal(metadata.get("names", ""))
    if isinstance(names, dict):
        by_number = {str(number): name for number, name in names.items()}
        names = [by_number.get(str(number)) for number in range(len(names))]
    return tuple(map(str, names)) if isinstance(names, list | tuple) and names and None not in names else None


def image_size(metadata: Mapping[str, str]) -> tuple[int, int] | None:
    """Width and height."""
    match _literal(metadata.get("imgsz", "")):
        case [int(height), int(width)] if min(width, height) > 0:
            return width, height
    return None


def keypoint_shape(metadata: Mapping[str, str]) -> tuple[int, int] | None:
    """How many points a pose has, and how many values each."""
    match _literal(metadata.get("kpt_shape", "")):
        case [int(count), 2 | 3 as values] if count > 0:
            return count, int(values)
    return None


def holds_oriented_nms(metadata: Mapping[str, str]) -> bool:
    """Whether the graph suppresses oriented boxes itself. No operator shows that."""
    arguments = _literal(metadata.get("args", ""))
    return metadata.get("task") == "obb" and isinstance(arguments, dict) and arguments.get("nms") is True


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
