"""Keeps what `compare` needs later in a temporary file, so that its memory does not grow with the bags' pixels."""

import os
import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any, TypeVar

import zstandard

from tkdnn_ros.bags.results_reader import FrameKey, RecordedFrame

_MOST_IN_MEMORY = 8  # two runs take the cameras of one round in any order

T = TypeVar("T")


def spill(file: IO[bytes], value: T) -> Callable[[], T]:
    """Appends a value to a private temporary file, and returns a function that reads it back."""
    start = file.seek(0, os.SEEK_END)
    size = file.write(zstandard.compress(pickle.dumps(value), -1))  # level 1 is slow on depth, for little gain

    def load() -> T:
        file.seek(start)
        return pickle.loads(zstandard.decompress(file.read(size)))

    return load


class WaitingFrames:
    """One bag's frames, until the other bag's come. The maps of all but the newest few wait in the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.frames: dict[FrameKey, RecordedFrame] = {}
        """Those that are still waiting, without their maps."""
        self.added = 0
        self._in_memory: dict[FrameKey, dict[str, Any]] = {}
        self._spilled: dict[FrameKey, Callable[[], dict[str, Any]]] = {}

    def add(self, frame: RecordedFrame) -> None:
        self.added += 1
        self.frames[frame.key] = replace(frame, maps={})
        if frame.maps:
            self._in_memory[frame.key] = frame.maps
        if len(self._in_memory) > _MOST_IN_MEMORY:
            oldest = next(iter(self._in_memory))
            self._spilled[oldest] = spill(self._file, self._in_memory.pop(oldest))

    def has(self, key: FrameKey) -> bool:
        return key in self.frames

    def take(self, key: FrameKey) -> RecordedFrame:
        """A waiting frame, whole. It then waits no longer."""
        maps = self._spilled.pop(key)() if key in self._spilled else self._in_memory.pop(key, {})
        return replace(self.frames.pop(key), maps=maps)
