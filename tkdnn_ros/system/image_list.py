"""Text files that list images, one path on each line, as Darknet, CVAT and Ultralytics keep them."""

import os
from pathlib import Path

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import read_text

LIST_SUFFIXES = (".txt", ".list", ".lst")


def is_list(path: Path) -> bool:
    """Whether a path names such a list."""
    return path.suffix.lower() in LIST_SUFFIXES and not path.is_dir()


def read_list(path: Path) -> list[Path]:
    """The listed files, each of which exists."""
    files = []
    for number, line in enumerate(read_text(path, "list of pictures").splitlines(), 1):
        written = line.strip().strip('"').replace("\\", "/")
        if written and not written.startswith("#"):
            name = Path(written).expanduser()
            # From the list's folder, from the working folder, or without the `data/` that CVAT puts first.
            places = [path.parent / name, name]
            if name.parts[:1] == ("data",):
                places.append(path.parent.joinpath(*name.parts[1:]))
            if (found := next(filter(os.path.isfile, places), None)) is None:
                raise TkdnnError(
                    f"{path}:{number}: the list names {written[:200]!r}, which is no file. "
                    "Give one path on each line, absolute or from the list's folder."
                )
            files.append(found)
    if not files:
        raise TkdnnError(f"{path}: the list of pictures is empty. Give one path on each line.")
    return files
