"""Files: reading users' text and lists of images, finding this and other packages' own, and writing outputs.

No reader ever sees half of an output: `replacing` writes a single file, and `Staging` several that appear together.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import mkdtemp
from threading import Event
from typing import NamedTuple
from xml.etree import ElementTree

from tkdnn_ros.errors import LimitError, TkdnnError

_LIST_SUFFIXES = (".txt", ".list", ".lst")

_SYNC_BYTES = 4 << 20
_SYNC_POLL_S = 0.03

Guard = Callable[[Path], None]
"""Raises `TkdnnError` unless what is at this path may be replaced."""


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
    for number, line in enumerate(read_text(path, "list of images").splitlines(), 1):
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
        raise TkdnnError(f"{path}: the list of images is empty. Give one path on each line.")
    return files


def share_dir() -> Path:
    """The checkout, or `share/tkdnn_ros` under the prefix that colcon or pip installed to."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package.parent, *(prefix / "share" / "tkdnn_ros" for prefix in package.parents)):
        if (folder / "package.xml").is_file():
            return folder
    raise TkdnnError(f"share/tkdnn_ros is in no folder above {package}. Install tkdnn_ros again.")


def ros_package_dir(package: str) -> Path | None:
    """An installed ROS package's share folder. It reads the ament index, and imports nothing of ROS."""
    for prefix in filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)):
        if Path(prefix, "share/ament_index/resource_index/packages", package).is_file():
            return Path(prefix, "share", package)
    return None


def resolve_path(written: str | Path, folder: Path | None = None) -> Path:
    """A `package://` URL as a path. Any other path is taken from `folder`, or else from the working directory."""
    path = Path(written).expanduser()
    if path.parts[:1] != ("package:",):
        return folder / path if folder else path
    package, *inside = path.parts[1:] or ("",)
    if share := ros_package_dir(package):
        return share.joinpath(*inside)
    if package == "tkdnn_ros":
        return share_dir().joinpath(*inside)
    raise TkdnnError(
        f"package://{'/'.join(path.parts[1:])}: the package {package!r} is not on AMENT_PREFIX_PATH. "
        "Build it, and source its workspace's install/setup.bash."
    )


def package_version() -> str:
    """The version of tkdnn_ros, as `package.xml` has it."""
    return ElementTree.parse(share_dir() / "package.xml").findtext("version", "")


def photographs_dir() -> Path:
    """A few real images, for commands that are given none."""
    return share_dir() / "config" / "photographs"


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
