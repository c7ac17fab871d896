"""The one YAML loader, and values that know their line and keep their text, such as a class named `no` or `007`.

It refuses a document that would take long to read, or much memory.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import yaml

from tkdnn_ros.errors import LimitError, TkdnnError, suggest
from tkdnn_ros.system.files import read_text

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
        raise TkdnnError(f"{subject} is not valid YAML.{unseen} Mend it here: {error}") from error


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
