"""Reads users' text files and lists of images, hashes files, and finds the package's own."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from tkdnn_ros.errors import LimitError, TkdnnError

_LIST_SUFFIXES = (".txt", ".list", ".lst")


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


def is_list(path: Path) -> bool:
    """Whether a path names such a list."""
    return path.suffix.lower() in _LIST_SUFFIXES and not path.is_dir()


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


def share_dir() -> Path:
    """The checkout, or `share/tkdnn_ros` under the prefix that colcon or pip installed to."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package.parent, *(prefix / "share" / "tkdnn_ros" for prefix in package.parents)):
        if (folder / "package.xml").is_file():
            return folder
    raise TkdnnError(f"share/tkdnn_ros is in no folder above {package}. Install tkdnn_ros again.")


def package_version() -> str:
    """The version of tkdnn_ros, as `package.xml` has it."""
    return ElementTree.parse(share_dir() / "package.xml").findtext("version", "")


def photographs_dir() -> Path:
    """A few real images, for commands that are given none."""
    return share_dir() / "config" / "photographs"
