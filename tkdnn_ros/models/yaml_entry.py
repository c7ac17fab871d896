"""YAML values that know their line, and keep their text: a class named `no` or `007` stays as written."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

import yaml

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.system.yaml_files import NodeLoader, read_yaml

E = TypeVar("E", bound=Enum)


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
