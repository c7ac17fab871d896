"""Writes outputs so that no reader ever sees half of one: a single file, or several that appear together."""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import mkdtemp
from threading import Event
from typing import NamedTuple

from tkdnn_ros.errors import TkdnnError

_SYNC_BYTES = 4 << 20
_SYNC_POLL_S = 0.03

Guard = Callable[[Path], None]
"""Raises `TkdnnError` unless what is at this path may be replaced."""


class _Output(NamedTuple):
    path: Path
    scratch: Path
    guard: Guard

    @property
    def aside(self) -> Path:
        return self.scratch.parent / f"{self.path.name}.replaced"


def refuse_to_replace(path: Path) -> None:
    """The guard of an output that must be new: it refuses whatever is at the path already."""
    raise TkdnnError(f"{path} exists already. Choose another output, or pass --overwrite.")


class Staging:
    """A block that writes files or folders beside their places, and moves them there if it succeeds."""

    def __init__(self) -> None:
        self._outputs: list[_Output] = []

    def add(self, path: Path, guard: Guard = refuse_to_replace) -> Path:
        """Returns where to write what will become `path`. It has the same name, as some writers go by that."""
        path = path.resolve()
        if path.exists():
            guard(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = mkdtemp(prefix=f".{path.name}.", suffix=".partial", dir=path.parent)
        self._outputs.append(_Output(path, Path(folder, path.name), guard))
        return self._outputs[-1].scratch

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        is_done = False
        try:
            if failure is None:
                self._commit()
                is_done = True
        finally:
            for output in self._outputs:
                if is_done or not output.aside.exists():  # an old output that could not be put back is kept
                    shutil.rmtree(output.scratch.parent)

    def _commit(self) -> None:
        for _, scratch, _ in self._outputs:
            for file in scratch.iterdir() if scratch.is_dir() else [scratch]:
                with file.open("rb") as written:
                    os.fsync(written.fileno())
        with ExitStack() as undo:
            for output in self._outputs:
                if os.path.lexists(output.path):
                    output.guard(output.path)  # a long run gives people time to put something else there
                    undo.callback(_put_back, output.aside, output.path)
                    output.path.rename(output.aside)
                undo.callback(_put_back, output.path, output.scratch)
                output.scratch.rename(output.path)
            undo.pop_all()


def _put_back(moved: Path, origin: Path) -> None:
    if not os.path.lexists(origin):
        moved.rename(origin)


@contextmanager
def syncing(file: Path) -> Iterator[None]:
    """Sends a file to the disk as it grows, so that `Staging` has little to wait for at the end."""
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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` once the block has succeeded."""
    if path.exists() and not path.is_file():
        raise TkdnnError(f"{path} is a folder or a device, which is not replaced. Name a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())  # robots lose power
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
