"""Holds the reference's results until the candidate's come."""

import pickle
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

import zstandard

from tkdnn_ros.bags.results.reader import FrameKey, Result


class Waiting:
    """Results by their frame. The maps of a long bag would not fit in memory, so they wait in the file `shelf`."""

    def __init__(self, shelf: IO[bytes]) -> None:
        self._shelf = shelf
        self._results: dict[FrameKey, Result] = {}
        self._places: dict[FrameKey, tuple[int, int]] = {}

    def add(self, result: Result) -> None:
        """Keeps a result. Add them all before the first `take`."""
        if result.maps:
            start = self._shelf.tell()
            self._places[result.key] = start, self._shelf.write(zstandard.compress(pickle.dumps(result.maps), 1))
        self._results[result.key] = replace(result, maps={})

    def take(self, key: FrameKey) -> Result | None:
        """The result of a frame, once."""
        if key not in self._places:
            return self._results.pop(key, None)
        start, size = self._places.pop(key)
        self._shelf.seek(start)
        return replace(self._results.pop(key), maps=pickle.loads(zstandard.decompress(self._shelf.read(size))))

    def __iter__(self) -> Iterator[Result]:
        """Those that were not taken, without their maps."""
        return iter(self._results.values())
