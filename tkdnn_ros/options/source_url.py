"""The value of the option `source`, which keeps its passwords to itself."""

import os
import re
from typing import Any
from urllib.parse import quote, unquote

from tkdnn_ros.errors import TkdnnError

FORMS = "v4l2:///dev/video0, csi://0, rtsp://HOST/PATH, file:///PATH, or gst: and a pipeline"

_HIDDEN = "***"
_FORM = re.compile(r"(v4l2|rtsps?|file)://.+|csi://\d+|gst:.+", re.DOTALL)
_DEVICE = re.compile(r"/dev/(video|v4l/)")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
# People leave a password's @, / or space as it is, so it ends only at the last @ of a word.
_LOGIN = re.compile(r"(?<=://)(?P<user>[^:/\s]*):(?P<secret>.*?)@(?=[^@\s]*(\s|$))", re.DOTALL)
_ASSIGNMENT = re.compile(
    r"(?<![a-z])(pass|password|passwd|passphrase|pwd?|token|secret|key|auth)\s*=\s*"
    r"""(?P<secret>"(\\.|[^"])*"|'(\\.|[^'])*'|(\\.|\S)+)""",
    re.IGNORECASE,
)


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
