"""Reading users' files, and writing ours so that no reader ever sees half of one."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tkdnn_ros.errors import LimitError, TkdnnError


def read_text(path: Path, what: str, limit: int | None = None) -> str:
    """A text file's content, of at most `limit` characters. `what` names the kind of file in errors."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit and limit + 1)
    except OSError as error:
        raise TkdnnError(f"{path}: cannot read the {what}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise TkdnnError(f"{path}: the {what} is not UTF-8 text. Save it as UTF-8.") from error
    if limit and len(text) > limit:
        raise LimitError(f"{path}: the {what} is longer than {limit} characters. Check that it is the right file.")
    return text


def hashes_of(path: Path, algorithms: Iterable[str]) -> dict[str, str]:
    """Each hex digest, from one read of the file."""
    hashes = {name: hashlib.new(name) for name in algorithms}
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            for running in hashes.values():
                running.update(block)
    return {name: running.hexdigest() for name, running in hashes.items()}


def sha256_of(path: Path) -> str:
    return hashes_of(path, ["sha256"])["sha256"]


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
