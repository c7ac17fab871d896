"""The text of a Darknet cfg: sections of `key=value` lines."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.system.files import read_text

T = TypeVar("T", int, float)

_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}


@dataclass
class Section:
    path: Path
    line: int
    kind: str
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def error(self, problem: str, key: str = "") -> TkdnnError:
        return TkdnnError(f"{self.path}:{self.lines.get(key, self.line)}: [{self.kind}] {problem}")

    def integer(self, key: str, default: int | None = None, minimum: int = 1, maximum: float = math.inf) -> int:
        if key not in self.values and default is not None:
            return default
        values = self.integers(key)
        if len(values) != 1 or not minimum <= values[0] <= maximum:
            limits = f"{minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
            raise self.error(f"{key}={self.values[key]} must be one whole number, {limits}.", key)
        return values[0]

    def number(self, key: str, default: float) -> float:
        if key not in self.values:
            return default
        values = self.numbers(key)
        if len(values) != 1 or values[0] <= 0:
            raise self.error(f"{key}={self.values[key]} must be one number above 0, with a decimal point.", key)
        return values[0]

    def integers(self, key: str) -> list[int]:
        return self._list(key, int, "whole numbers")

    def numbers(self, key: str) -> list[float]:
        return self._list(key, float, "numbers")

    def choice(self, key: str, default: str, choices: Collection[str]) -> str:
        value = self.values.get(key, default)
        if value not in choices:
            raise self.error(f"{key}={value} is not supported. {suggest(value, choices)}", key)
        return value

    def _list(self, key: str, convert: Callable[[str], T], what: str) -> list[T]:
        if key not in self.values:
            raise self.error(f"has no {key}. Add a line `{key}=...`.")
        try:
            values = [convert(part) for part in self.values[key].rstrip(",").split(",")]
            if all(math.isfinite(value) for value in values):
                return values
        except (ValueError, OverflowError):
            pass
        raise self.error(f"{key}={self.values[key]} must hold {what}.", key)


def read_cfg(path: Path) -> list[Section]:
    sections: list[Section] = []
    for number, raw in enumerate(read_text(path, "cfg").splitlines(), start=1):
        line = "".join(raw.partition("#")[0].partition(";")[0].split())  # Darknet ignores every space
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(path, number, _ALIASES.get(line[1:-1], line[1:-1])))
        elif equals and sections:
            if key not in sections[-1].values:  # of two lines with one key, Darknet reads the first
                sections[-1].values[key] = value
                sections[-1].lines[key] = number
        elif line:
            raise TkdnnError(
                f"{path}:{number}: {raw.strip()[:60]!r} is neither a [section] nor a key=value line in one. "
                "Mend it, or start it with #."
            )
    if not sections or sections[0].kind != "net":
        raise TkdnnError(f"{path}: a Darknet cfg starts with [net]. Check that this is the right file.")
    return sections
