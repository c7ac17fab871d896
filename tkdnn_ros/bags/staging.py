"""Outputs that appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tkdnn_ros.errors import TkdnnError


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
