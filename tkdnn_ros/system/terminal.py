"""Keeps users' text from steering the terminal, and a log message from repeating at a camera's rate."""

import math
import sys
import time
from collections.abc import Hashable, Iterator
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


class Throttle:
    """Lets each kind of message through once in a period, on a clock that sim time cannot stop."""

    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self._last: dict[Hashable, float] = {}

    def allows(self, kind: Hashable = None) -> bool:
        """Whether a message of this kind may go out now."""
        now = time.monotonic()
        if now - self._last.get(kind, -math.inf) < self._period_s:
            return False
        self._last[kind] = now
        return True
