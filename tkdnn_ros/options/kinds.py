"""The types of value that options take, and how people may type them. A `SourceUrl` keeps its passwords to itself."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from tkdnn_ros.errors import TkdnnError

FORMS = "v4l2:///dev/video0, csi://0, rtsp://HOST/PATH, file:///PATH, or gst: and a pipeline"

_HIDDEN = "***"
_FORM = re.compile(r"csi://\d+|gst:.+|(?!csi:)\w+://.+", re.DOTALL)  # `SOURCES` says which schemes there are
_DEVICE = re.compile(r"/dev/(video|v4l/)")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
# People leave a password's @, / or space as it is, so it ends only at the last @ of a word.
_LOGIN = re.compile(r"(?<=://)(?P<user>[^:/\s]*):(?P<secret>.*?)@(?=[^@\s]*(\s|$))", re.DOTALL)
_ASSIGNMENT = re.compile(
    r"(?<![a-z])(pass|password|passwd|passphrase|pwd?|token|secret|key|auth)\s*=\s*"
    r"""(?P<secret>"(\\.|[^"])*"|'(\\.|[^'])*'|(\\.|\S)+)""",
    re.IGNORECASE,
)

MAX_INPUT_SIDE = 4096
MAX_FRAME_SIDE = 16384
MAX_TILES_A_SIDE = 7


class SourceUrl:
    """What names a camera. `str`, `repr` and JSON show it without its passwords, and only `text` has them."""

    def __init__(self, text: str) -> None:
        self.text = f"v4l2://{text}" if _DEVICE.match(text) else text

    @classmethod
    def parse(cls, value: Any) -> "SourceUrl":
        """The checked value. One with a variable in it is checked when it is expanded."""
        url = value if isinstance(value, cls) else cls(str(value).strip())
        if not (_FORM.fullmatch(url.text) or _VARIABLE.search(url.text)):
            raise ValueError
        return url

    def __str__(self) -> str:
        return without_passwords(self.text)

    def __repr__(self) -> str:
        return repr(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SourceUrl) and other.text == self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def expanded(self) -> str:
        """The text with each `${NAME}` read from the environment. A value stays one word, whatever it holds."""
        logins = [range(*found.span()) for found in _LOGIN.finditer(self.text)]

        def value_of(found: re.Match[str]) -> str:
            name = found[1]
            if name not in os.environ:
                raise TkdnnError(f"source {self}: the environment has no {name}. Export it before the start.")
            if any(found.start() in login for login in logins):
                return quote(os.environ[name], safe="")
            if self.text.startswith("gst:"):
                return re.sub(r"""[\s"'\\!]""", r"\\\g<0>", os.environ[name])
            return os.environ[name]

        text = SourceUrl(_VARIABLE.sub(value_of, self.text)).text
        if not _FORM.fullmatch(text):
            raise TkdnnError(f"source cannot be what {self} stands for: give {FORMS}.")
        if re.match(r"rtsps?://[^/]*/.*@", text, re.DOTALL):  # a wrong guess would send the password to another host
            raise TkdnnError(
                f"source {self} is ambiguous. Write a / in the password as %2F, and an @ in the path as %40."
            )
        return text

    def scrubbed(self, message: str) -> str:
        """A message of GStreamer's without this source's passwords, or any value from the environment."""
        expanded = self.expanded()
        secrets = {found["secret"]: _HIDDEN for each in (_LOGIN, _ASSIGNMENT) for found in each.finditer(expanded)}
        secrets |= {os.environ[name]: f"${{{name}}}" for name in _VARIABLE.findall(self.text)}
        shown: dict[str, str] = {}
        for secret, stand_in in secrets.items():
            words = re.findall(r"[\w-]{3,}", secret)  # a pipeline that cannot be parsed is quoted word by word
            shown |= dict.fromkeys((secret, unquote(secret), *words), stand_in)
        for secret in sorted(filter(None, shown), key=len, reverse=True):
            message = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", shown[secret], message)
        return without_passwords(message)


def is_source(text: str) -> bool:
    """Whether an input of `detect` is meant as a source, and not as a path."""
    return bool(re.match(r"\w+://|(gst|rtsps?|v4l2|csi):|\$\{", text) or _DEVICE.match(text))


def split_login(url: str) -> tuple[str, str, str]:
    """A URL without its user and its password, and those two."""
    scheme, _, rest = url.partition("://")
    if not _LOGIN.search(url):
        return url, "", ""
    login, _, place = rest.rpartition("@")
    user, _, password = login.partition(":")
    return f"{scheme}://{place}", unquote(user), unquote(password)


def without_passwords(text: str) -> str:
    """Any text, with stars for the password of each URL and for values such as `password=`. A `${NAME}` stays."""

    def hide(found: re.Match[str]) -> str:
        if _VARIABLE.fullmatch(found["secret"]):
            return found[0]
        start, end = found.span("secret")
        return found.string[found.start() : start] + _HIDDEN + found.string[end : found.end()]

    return _ASSIGNMENT.sub(hide, _LOGIN.sub(hide, text))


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
