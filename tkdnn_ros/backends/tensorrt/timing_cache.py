"""Keeps the times that TensorRT measures for each layer's kernels, which are nearly all of a build's work.

They depend on a layer's shape and not on its weights, so all models share one file. It holds a checksum, and then
TensorRT's timing cache.
"""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import replacing

MAX_BYTES = 256 << 20
"""A file that has outgrown this is started anew."""
_CHECKSUM_BYTES = 4
_LOCK_PATIENCE_S = 30


def read_timings(path: Path) -> bytes:
    """The timing cache in a file. It is empty where the file is missing, damaged or too large."""
    try:
        with path.open("rb") as file:
            checksum, timings = file.read(_CHECKSUM_BYTES), file.read(MAX_BYTES)
    except OSError:
        return b""
    return timings if checksum == _checksum(timings) else b""


def write_timings(path: Path, timings: bytes) -> None:
    """Replaces the file with this timing cache."""
    with replacing(path) as scratch:
        scratch.write_bytes(_checksum(timings) + timings)


class TimingCache:
    """Gives a build the timings in all of these files. `save` adds the build's own to the first."""

    def __init__(self, config: Any, paths: Sequence[Path]) -> None:
        self._config, self._paths = config, paths
        self._cache = config.create_timing_cache(b"")
        for path in paths:
            self._add(path)
        config.set_timing_cache(self._cache, False)

    def save(self) -> None:
        """Writes the file. A failure is passed over, since it only costs the next build time."""
        from filelock import FileLock

        path = self._paths[0]
        with suppress(OSError, TkdnnError), FileLock(path.with_name(f".{path.name}.lock"), _LOCK_PATIENCE_S):
            self._add(path)  # a build of another model may have ended meanwhile
            write_timings(path, bytes(self._cache.serialize()))

    def _add(self, path: Path) -> None:
        if (timings := read_timings(path)) and (stored := self._config.create_timing_cache(timings)) is not None:
            self._cache.combine(stored, False)  # it refuses what another device or release has measured


def _checksum(timings: bytes) -> bytes:
    return zlib.crc32(timings).to_bytes(_CHECKSUM_BYTES, "little")
