"""Reads the usual size of each class from a YAML file."""

import logging
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import yaml

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.system.files import share_dir
from tkdnn_ros.system.yaml_files import NodeLoader, read_yaml

log = logging.getLogger(__name__)

SMALLEST_M, LARGEST_M = 0.001, 100.0
_SIDES = ("length", "width", "height")
_FORM = "Write a line for each class, such as `car: [4.4, 1.8, 1.5]`, with its length, width and height in metres."
_DARKNET_NAMES = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


def class_sizes(path: Path | None, labels: Sequence[str]) -> Floats:
    """The length, width and height of each label in metres, or NaN. With no path, the shipped sizes are read."""
    file = path or share_dir() / "config" / "class_sizes.yaml"
    document = read_yaml(file, "file of class sizes", NodeLoader)
    if not isinstance(document, yaml.MappingNode):
        raise TkdnnError(f"{file}: the file holds no class sizes. {_FORM}")
    sizes: dict[str, list[float]] = {}
    for name, size in document.value:
        where = f"{file}, line {name.start_mark.line + 1}"
        if not isinstance(name, yaml.ScalarNode):
            raise TkdnnError(f"{where}: this is no class name. {_FORM}")
        if _key(name.value) in sizes:
            raise TkdnnError(f"{where}: the class {name.value!r} has a size already. Remove one of the two.")
        sizes[_key(name.value)] = _size(size, f"{where}: the size of {name.value!r}")
    if path and sizes and labels and not any(_key(label) in sizes for label in labels):
        first = document.value[0][0].value
        raise TkdnnError(f"{file}: the model has none of these classes, such as {first!r}. {suggest(first, labels)}")
    if path:
        _warn_of_misspelt(path, [name.value for name, _ in document.value], labels)
    return np.array([sizes.get(_key(label), [np.nan] * 3) for label in labels], np.float64).reshape(-1, 3)


def _warn_of_misspelt(path: Path, names: Sequence[str], labels: Sequence[str]) -> None:
    """One file may serve several models, so an unknown class is named only if it is close to one that has no size."""
    listed, known = {_key(name): name for name in names}, {_key(label): label for label in labels}
    for key in sorted(listed.keys() - known):
        for meant in get_close_matches(key, known.keys() - listed, n=1, cutoff=0.8):
            log.warning(
                "%s: the model has no class %r. Did you mean %r, which has no size?", path, listed[key], known[meant]
            )


def _key(name: str) -> str:
    """What all spellings of a class's name have in common."""
    joined = re.sub(r"[\s_-]", "", name.casefold())
    return _DARKNET_NAMES.get(joined, joined)


def _size(node: yaml.Node, subject: str) -> list[float]:
    sides = node.value if isinstance(node, yaml.SequenceNode) else []
    if isinstance(node, yaml.MappingNode) and len(node.value) == len(_SIDES):
        named = {str(name.value).casefold(): side for name, side in node.value}
        sides = [named[side] for side in _SIDES if side in named]
    try:
        length, width, height = (float(side.value) for side in sides)
    except (TypeError, ValueError) as error:
        raise TkdnnError(f"{subject} is not three numbers with a decimal point. {_FORM}") from error
    if not all(SMALLEST_M <= side <= LARGEST_M for side in (length, width, height)):
        raise TkdnnError(f"{subject} must be from {SMALLEST_M:g} to {LARGEST_M:g} on each side. Give it in metres.")
    return [length, width, height]
