"""ROS 2 parameter files, read without ROS, so that `tkdnn build` makes the engine that a node will ask for."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import (
    PARAMETERS,
    format_value,
    option_named,
    split_name,
)
from tkdnn_ros.system.yaml_files import read_yaml

log = logging.getLogger(__name__)


class _MergingLoader(yaml.SafeLoader):
    """A loader that merges a key that stands twice, such as /** in joined files, as rcl does."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        first: dict[str, yaml.MappingNode] = {}
        for key, value in node.value:
            if isinstance(value, yaml.MappingNode) and first.setdefault(str(key.value), value) is not value:
                first[str(key.value)].value += value.value
                value.value = first[str(key.value)].value
        return super().construct_mapping(node, deep)


def read_parameters(path: Path, node_name: str = "/detector") -> dict[str, Any]:
    """The parameters that the file gives to the node with this full name. Nested names are joined with dots."""
    sections = dict(_sections(read_yaml(path, "parameter file", _MergingLoader), ""))
    if not sections:
        raise TkdnnError(f"{path}: no `ros__parameters` section. Start the file as config/detector.yaml does.")
    full_name = "/" + node_name.strip("/")
    matching = [values for pattern, values in sections.items() if _matches(pattern, full_name)]
    if not matching:
        raise TkdnnError(
            f"{path}: nothing is addressed to {full_name}, only to {', '.join(sections)}. "
            "Give the node's name, or key the file with /**."
        )
    for pattern in sections:
        if pattern == "/" + full_name.rpartition("/")[2] != full_name:
            log.warning("%s: its section %s has no effect on %s. Key it /**%s.", path, pattern, full_name, pattern)
    return {name: value for values in matching for name, value in _flattened(values, "")}


def warn_of_unknown(names: Collection[str]) -> None:
    """Names the parameters that look meant for the detector, but that it does not have.

    Other plain names pass in silence, since a file keyed /** holds other nodes' parameters too.
    """
    strangers = []
    for name in sorted(name for name in names if not option_named(name)):
        camera, own_name = split_name(name)
        if camera and own_name in PARAMETERS:
            log.warning("%r has no effect, since all cameras share one %s. Set that instead.", name, own_name)
        elif "class_thresholds" in name.split(".")[:-1]:
            log.warning("%r has no effect. Write class_thresholds on one line, such as person=0.25,car=0.5.", name)
        elif meant := get_close_matches(name.rpartition(".")[2], PARAMETERS, n=1, cutoff=0.8):
            # The plain name would set it for every camera, where `front.rotate` was meant for one.
            owner = name.rpartition(".")[0].removeprefix("cameras.").removeprefix("camera.")
            own = f"camera.{owner}.{meant[0]}"
            better = own if owner != "camera" and option_named(own) else meant[0]
            log.warning("There is no parameter %r, so it has no effect. Did you mean %r?", name, better)
        elif "." in name:
            strangers.append(name)
    if strangers:
        log.warning("These parameters are not the detector's, and have no effect on it: %s.", ", ".join(strangers))


def read_known_parameters(path: Path, node_name: str) -> dict[str, Any]:
    """Those of `read_parameters` that the detector has. It warns of the others."""
    parameters = read_parameters(path, node_name)
    warn_of_unknown(parameters)
    return {name: value for name, value in parameters.items() if option_named(name)}


def as_parameter(value: Any) -> Any:
    """An option's checked value, in a type that a ROS parameter can hold."""
    if isinstance(value, tuple) and value and isinstance(value[0], str):
        return list(value)
    return value if isinstance(value, int | float) else format_value(value)


def _sections(tree: Any, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(tree, dict):
        for key, value in tree.items():
            if key == "ros__parameters":
                yield name, value if isinstance(value, dict) else {}
            else:
                yield from _sections(value, f"{name}/{str(key).strip('/')}")


def _flattened(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _matches(pattern: str, full_name: str) -> bool:
    wildcards = {"*": "/[^/]+", "**": "(/[^/]+)*"}
    parts = (wildcards.get(part, "/" + re.escape(part)) for part in pattern.strip("/").split("/"))
    return re.fullmatch("".join(parts), full_name) is not None
