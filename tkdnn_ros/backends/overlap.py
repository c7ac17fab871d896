"""Runs a stream of items in batches, of which the next ones run while the caller handles the last."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Protocol, TypeVar

from tkdnn_ros.errors import TkdnnError

T = TypeVar("T")
R = TypeVar("R", covariant=True)


class Running(Protocol[R]):
    """A batch on its way."""

    def result(self) -> Iterable[R]: ...


def overlapped(items: Iterable[T], submit: Callable[[list[T]], Running[R]], size: int, ahead: int) -> Iterator[R]:
    """Each item's result, in order. Whoever raises an error, the results of the items before it come first."""
    if ahead < 0:
        raise TkdnnError(f"ahead cannot be {ahead}: give a number of batches, 0 or more.")
    remaining = iter(items)
    running: deque[Running[R]] = deque()

    def results(leaving: int) -> Iterator[R]:
        while len(running) > leaving:
            yield from running.popleft().result()

    while True:
        batch: list[T] = []
        try:
            try:
                batch.extend(islice(remaining, size))
            finally:
                if batch:
                    running.append(submit(batch))
        except Exception:
            yield from results(leaving=0)
            raise
        if not batch:
            break
        yield from results(leaving=ahead)
    yield from results(leaving=0)
