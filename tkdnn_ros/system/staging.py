"""Outputs that appear whole or not at all."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

from tkdnn_ros.errors import TkdnnError

_SYNC_BYTES = 4 << 20
_SYNC_POLL_S = 0.03


@contextmanager
def staging(path: Path, overwrite: bool) -> Iterator[Path]:
    """As `files.replacing`, for a folder too, and for writers that go by the name: the scratch path has `path`'s."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{path.name}.", suffix=".partial", dir=path.parent) as folder:
        scratch = Path(folder, path.name)
        yield scratch
        for file in scratch.iterdir() if scratch.is_dir() else [scratch]:
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if path.exists():
            if not overwrite:
                raise TkdnnError(f"{path} was made by something else meanwhile. Choose another output.")
            path.rename(Path(folder, f"{path.name}.replaced"))
        scratch.rename(path)


@contextmanager
def syncing(file: Path) -> Iterator[None]:
    """Sends a file to the disk as it grows, so that `staging` has little to wait for at the end."""
    ended = Event()

    def keep_up(descriptor: int) -> None:
        synced = 0
        while not ended.wait(_SYNC_POLL_S):
            if (size := os.fstat(descriptor).st_size) >= synced + _SYNC_BYTES:
                os.fdatasync(descriptor)
                synced = size

    with file.open("rb") as growing, ThreadPoolExecutor(1, "bag-sync") as pool:
        job = pool.submit(keep_up, growing.fileno())
        try:
            yield
        finally:
            ended.set()
        job.result()  # Linux reports a failed write once, so a later sync would succeed
