"""What goes to the terminal: tables, JSON and progress bars, in which no user's text can steer it.

Progress goes to stderr, so that stdout holds only the result.
"""

import json
import math
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import zip_longest
from typing import Any, TextIO

from tkdnn_ros.errors import printable


def print_json(data: Any) -> None:
    """One line of strict JSON, in which NaN and infinity are null."""
    try:
        line = json.dumps(data, default=str, allow_nan=False)
    except ValueError:  # rare, and looking for them costs more than the rest
        line = json.dumps(_finite(data), default=str, allow_nan=False)
    print(line)


def print_boxes(boxes: Iterable[dict[str, Any]], remarks: Iterable[str] = ()) -> None:
    """Takes the result of `Detections.to_json`, and perhaps some words for the end of each line."""
    for box, remark in zip_longest(boxes, remarks):
        corners = " ".join(f"{edge:7.1f}" for edge in box["xyxy"])
        words = [f"{box['class_name']:<16} {box['score']:.2f} {corners}", remark]
        if attribute := box.get("attribute"):
            words.append(f"{attribute['class_name']} {attribute['score']:.2f}")
        print("", *filter(None, words), sep="  ")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*map(printable, header), title=printable(title) or None, title_justify="left", box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    # No markup: class names and paths are users' text.
    width = None if sys.stdout.isatty() else 200
    Console(file=_unguarded(sys.stdout), markup=False, emoji=False, highlight=False, width=width).print(table)


@contextmanager
def progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yields a function that takes a step's name, how much of it is done, and its total if that is known."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    tasks: dict[str, TaskID] = {}
    console = Console(file=_unguarded(sys.stderr))
    with Progress(*columns, TimeElapsedColumn(), console=console, redirect_stdout=False, redirect_stderr=False) as bars:

        def report(step: str, done: int, total: int | None) -> None:
            if step not in tasks:
                tasks[step] = bars.add_task(printable(step), total=total)
            bars.update(tasks[step], completed=done, total=total)

        yield report


def _finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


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


def _unguarded(stream: TextIO) -> TextIO:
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
