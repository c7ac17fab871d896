"""Slow work on a stream, of which only the newest item matters."""

from collections.abc import Callable
from threading import Condition
from typing import Generic, TypeVar

T = TypeVar("T")


class NewestOnly(Generic[T]):
    """Holds one item for the thread that calls `run`."""

    def __init__(self, work: Callable[[T], None]) -> None:
        self._work = work
        self._changed = Condition()
        self._item: T | None = None
        self._stopped = False

    def offer(self, item: T) -> T | None:
        """Takes an item. Returns the one that will not be worked on: the one that waited, or this one after `stop`."""
        with self._changed:
            if self._stopped:
                return item
            replaced, self._item = self._item, item
            self._changed.notify()
        return replaced

    def run(self) -> None:
        """Works on each newest item on this thread, until `stop`."""
        while (item := self._next()) is not None:
            self._work(item)
            del item  # a frame is large, and the next may be long in coming

    def stop(self) -> T | None:
        """Makes `run` end. Returns the item that still waited."""
        with self._changed:
            self._stopped = True
            left, self._item = self._item, None
            self._changed.notify()
        return left

    def _next(self) -> T | None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._item is not None)
            item, self._item = self._item, None
        return item
