"""ROS 2 parameter files, read without ROS, so that `tkdnn build` makes the engine that a node will ask for."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options import NodeOptions, Options, declared, format_value, parse_options
from tkdnn_ros.system.files import read_yaml


class _MergingLoader(yaml.SafeLoader):
    """Files get joined, so a key such as /** can stand twice. rcl reads both, where YAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        first: dict[str, yaml.MappingNode] = {}
        for key, value in node.value:
            if isinstance(value, yaml.MappingNode) and first.setdefault(str(key.value), value) is not value:
                first[str(key.value)].value += value.value
                value.value = first[str(key.value)].value
        return super().construct_mapping(node, deep)


def read_parameters(path: Path, node_name: str = "/detector") -> dict[str, Any]:
    """The parameters that the file gives to the node with this full name."""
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
    return {name: value for values in matching for name, value in values.items()}


def detector_arguments(parameters: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """From a node's parameters: the detector options that they give, and the node's own defaults for them."""
    own = {name: value for name, value in parameters.items() if name in declared(NodeOptions)}
    given = {name: value for name, value in parameters.items() if name in declared(Options)}
    return given, {"max_batch": len(parse_options(NodeOptions, own).cameras)}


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


def _matches(pattern: str, full_name: str) -> bool:
    wildcards = {"*": "/[^/]+", "**": "(/[^/]+)*"}
    parts = (wildcards.get(part, "/" + re.escape(part)) for part in pattern.strip("/").split("/"))
    return re.fullmatch("".join(parts), full_name) is not None
