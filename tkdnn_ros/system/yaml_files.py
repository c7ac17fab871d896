"""YAML files: the one loader, values that know their line and keep their text, and ROS 2's parameter files.

The loader refuses a document that would take long to read, or much memory. Parameter files are read without ROS, so
that `tkdnn build` makes the engine that a node will ask for.
"""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import yaml

from tkdnn_ros.errors import LimitError, TkdnnError, suggest
from tkdnn_ros.options import (
    PARAMETERS,
    format_value,
    option_named,
    split_name,
)
from tkdnn_ros.system.files import read_text

log = logging.getLogger(__name__)

_MAX_CHARACTERS = 4 << 20
_MAX_VALUES = 200_000
_MAX_DEPTH = 50

_FastLoader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)

E = TypeVar("E", bound=Enum)


class NodeLoader(yaml.BaseLoader):
    """Gives the document as YAML nodes, which know their line and keep their text as it is written."""

    def get_single_data(self) -> Any:
        return self.get_single_node()


def read_yaml(path: Path, what: str, loader: Any = yaml.SafeLoader) -> Any:
    """The document in a file. `what` names the kind of file in errors."""
    return parse_yaml(read_text(path, what, _MAX_CHARACTERS), f"{path}: the {what}", loader)


def parse_yaml(text: str, subject: str, loader: Any = yaml.SafeLoader) -> Any:
    """The document in a text. `subject` opens the message of an error."""
    try:
        if excess := _excess(text):
            raise LimitError(f"{subject} {excess}, counting each alias as what it stands for. Make it smaller.")
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:  # a date that does not exist is a ValueError
        unseen = " It has tabs or no-break spaces, where YAML may need plain ones." * ("\t" in text or "\xa0" in text)
        raise TkdnnError(f"{subject} is not valid YAML.{unseen} Fix it here: {error}") from error


def _excess(text: str) -> str:
    """Which limit the document is past, if any. Only the parser's events are read, so nothing is expanded."""
    values = characters = deepest = 0
    anchored: dict[str, tuple[int, int, int]] = {}
    unclosed: list[tuple[str, int, int, int]] = []
    for event in yaml.parse(text, _FastLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, *_ in unclosed):
                return "contains itself"
            more_values, more_characters, height = anchored.get(str(event.anchor), (0, 0, 0))
            values = values + more_values
            characters = characters + more_characters
            deepest = max(deepest, len(unclosed) + height)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor or ""] = 1, len(event.value), 0
            values = values + 1
            characters = characters + len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor or "", values, characters, deepest))
            values = values + 1
            deepest = len(unclosed)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before, deepest_before = unclosed.pop()
            anchored[anchor] = values - values_before, characters - characters_before, deepest - len(unclosed)
            deepest = max(deepest, deepest_before)
        if deepest > _MAX_DEPTH:
            return f"is nested more than {_MAX_DEPTH} deep"
        if values > _MAX_VALUES or characters > _MAX_CHARACTERS:
            return f"holds more than {_MAX_VALUES} values or {_MAX_CHARACTERS} characters"
    return ""


@dataclass(frozen=True)
class YamlEntry:
    """A value in a YAML file, with the name under which errors speak of it."""

    path: Path
    name: str
    node: yaml.Node

    @classmethod
    def read(cls, path: Path, what: str) -> "YamlEntry":
        """The root of a file. No Python object is built from it, so no tag in it can run code."""
        node = read_yaml(path, what, NodeLoader)
        if node is None:
            raise TkdnnError(f"{path}: the {what} is empty. See docs/models.md for what it holds.")
        return cls(path, f"the {what}", node)

    @property
    def place(self) -> str:
        return f"{self.path}:{self.node.start_mark.line + 1}"

    @property
    def is_text(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_blank(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and not self.node.style and self.node.value in ("", "~", "null")

    def error(self, problem: str) -> TkdnnError:
        return TkdnnError(f"{self.place}: {self.name} {problem}")

    def text(self) -> str:
        if not self.is_text or not self.node.value.strip():
            raise self.error("must be one value.")
        return self.node.value.strip()

    def choice(self, choices: Collection[str]) -> str:
        value = self.text().lower()
        if value not in choices:
            raise self.error(f"cannot be {self.text()!r}. {suggest(value, choices)}")
        return value

    def member(self, choices: type[E]) -> E:
        """The member of an enumeration that has this name, in any case."""
        return choices[self.choice([each.name.lower() for each in choices]).upper()]

    def number(self, low: float = -1e6, high: float = 1e6) -> float:
        text = self.text()
        is_fraction = "/" in text and "e" not in text.lower()
        try:
            value = float(Fraction(text.replace(" ", "")) if is_fraction else text)
            if low <= value <= high:
                return value
        except (ValueError, ArithmeticError):
            pass
        raise self.error(f"cannot be {text!r}: give a number from {low:g} to {high:g}, such as 0.5 or 1/255.")

    def items(self) -> list["YamlEntry"]:
        """The entries of a list. One value counts as a list of one."""
        return [YamlEntry(self.path, self.name, node) for node in self.node.value] if self.is_list else [self]

    def mapping(self, keys: Collection[str] | None = None) -> dict[str, "YamlEntry"]:
        """Without the keys that are left blank."""
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error("must hold `key: value` lines.")
        entries: dict[str, YamlEntry] = {}
        for key_node, value_node in self.node.value:
            key = YamlEntry(self.path, self.name, key_node)
            name = key.text()
            if keys is not None and name not in keys:
                raise key.error(f"has an unknown key, {name!r}. {suggest(name, keys)}")
            if name in entries:
                raise key.error(f"has {name} twice. Keep one.")
            entries[name] = YamlEntry(self.path, name, value_node)
        return {name: entry for name, entry in entries.items() if not entry.is_blank}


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
