"""Reading users' files, and writing ours so that no reader ever sees half of one."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tkdnn_ros.errors import TkdnnError


def read_text(path: Path, what: str) -> str:
    """`what` names the kind of file in errors, as in "class list"."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TkdnnError(f"{path}: cannot read the {what}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise TkdnnError(f"{path}: the {what} is not UTF-8 text. Save it as UTF-8.") from error


def read_yaml(path: Path, what: str, loader: Any = None) -> Any:
    """`loader` is a subclass of `yaml.SafeLoader`."""
    import yaml

    try:
        return yaml.load(read_text(path, what), loader or yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise TkdnnError(f"{path}: the {what} is not valid YAML. Mend it here: {error}") from error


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
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())  # robots lose power
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
