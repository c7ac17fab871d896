"""Keeps users' text, such as class names and paths, from steering the terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from tkdnn_ros.errors import printable


class _Guarded:
    """A text stream that writes only printable text."""

    def __init__(self, stream: TextIO) -> None:
        self.unguarded = stream

    def write(self, text: str) -> int:
        self.unguarded.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unguarded, name)


@contextmanager
def guarded_output() -> Iterator[None]:
    """Makes all that the block prints, on stdout and stderr, printable."""
    out: Any = _Guarded(sys.stdout)
    err: Any = _Guarded(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        yield


def unguarded(stream: TextIO) -> TextIO:
    """The stream itself, for tables and progress bars, whose own escape sequences must get through."""
    return getattr(stream, "unguarded", stream)
