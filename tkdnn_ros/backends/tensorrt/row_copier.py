"""Copies frames' rows into pinned memory on several threads. One thread alone is slower than most engines."""

import os
from collections.abc import Iterator, Sequence
from queue import Empty, SimpleQueue
from threading import Thread
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.frame import Pixels

MAX_THREADS = 8


class RowCopy(NamedTuple):
    source: Pixels
    rows: NDArray[np.intp]
    target: Pixels
    offset: int
    """Where the target lies in its buffer."""

    def run(self) -> "RowCopy":
        self.source.take(self.rows, 0, self.target, "clip")  # any other mode copies twice
        return self


class RowCopier:
    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or min(MAX_THREADS, max(1, len(os.sched_getaffinity(0)) // 2))
        """The caller's own included."""
        self._waiting: SimpleQueue[tuple[RowCopy, SimpleQueue[RowCopy | Exception]] | None] = SimpleQueue()
        for _ in range(self.threads - 1):
            Thread(target=self._work, args=(self._waiting,), name="tkdnn-copy", daemon=True).start()

    def run(self, copies: Sequence[RowCopy]) -> Iterator[RowCopy]:
        """Yields each copy as it finishes."""
        finished: SimpleQueue[RowCopy | Exception] = SimpleQueue()
        for copy in copies[1:]:
            self._waiting.put((copy, finished))
        yield copies[0].run()
        for _ in copies[1:]:
            if finished.empty():
                try:
                    if task := self._waiting.get_nowait():  # rather help than wait
                        self._perform(*task)
                except Empty:
                    pass
            outcome = finished.get()
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome

    def close(self) -> None:
        for _ in range(self.threads - 1):
            self._waiting.put(None)

    @classmethod
    def _work(cls, waiting: "SimpleQueue[tuple[RowCopy, SimpleQueue[RowCopy | Exception]] | None]") -> None:
        while task := waiting.get():
            cls._perform(*task)
            del task  # or an idle thread would keep a frame alive

    @staticmethod
    def _perform(copy: RowCopy, finished: "SimpleQueue[RowCopy | Exception]") -> None:
        try:
            finished.put(copy.run())
        except Exception as error:
            finished.put(error)
