"""The one YAML loader. It refuses a document that would take long to read, or much memory."""

from pathlib import Path
from typing import Any

import yaml

from tkdnn_ros.errors import LimitError, TkdnnError
from tkdnn_ros.system.files import read_text

_MAX_CHARACTERS = 4 << 20
_MAX_VALUES = 200_000
_MAX_DEPTH = 50

_FastLoader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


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
