"""A temporary file for what a comparison must keep, and could not hold in memory: maps and clouds."""

import os
import pickle
from collections.abc import Callable
from typing import IO, TypeVar

import zstandard

T = TypeVar("T")


def spill(file: IO[bytes], value: T) -> Callable[[], T]:
    """Appends a value to a private temporary file, and returns a function that reads it back."""
    start = file.seek(0, os.SEEK_END)
    size = file.write(zstandard.compress(pickle.dumps(value), 1))

    def load() -> T:
        file.seek(start)
        return pickle.loads(zstandard.decompress(file.read(size)))

    return load
