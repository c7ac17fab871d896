"""A bag of any kind, as topics and messages."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from traceback import format_exception_only

from tkdnn_ros.bags.storage import (
    METADATA,
    BagTopic,
    Contents,
    Message,
    Metadata,
    Storage,
    is_ros1,
    is_storage,
    read_metadata,
    storage_files,
    unpack_file,
)
from tkdnn_ros.errors import LimitError, TkdnnError

log = logging.getLogger(__name__)

_NEVER = 2**63 - 1


@dataclass(frozen=True)
class Window:
    """A stretch of a bag.

    Args:
        start: Seconds from the bag's first message.
        duration: Its length in seconds, or None for all the rest.

    Raises:
        TkdnnError: If `start` is negative, or `duration` is not above 0.

    Example:
        second_minute = Window(start=60, duration=60)  # for the `window` of a replay's `Job`
    """

    start: float = 0.0
    duration: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.start < 1e9:
            raise TkdnnError(f"start cannot be {self.start}: give the seconds from the bag's beginning, 0 or more.")
        if self.duration is not None and not 0 < self.duration < 1e9:
            raise TkdnnError(f"duration cannot be {self.duration}: give a number of seconds above 0.")


WHOLE = Window()


class Bag:
    """A ROS 2 bag's folder, one MCAP or sqlite3 file, or a ROS 1 bag. One file is open at a time."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if self.path.name == METADATA:
            self.path = self.path.parent
        self.warnings: list[str] = []
        """All that was amiss so far."""
        self.damage: list[str] = []
        """Those of the warnings that mean lost messages."""
        self._damaged: set[Path] = set()
        self._unpacked: dict[Path, Path] = {}
        self._scratch = ExitStack()
        self.files = self._find_files()
        self.metadata = self._read_metadata()
        if self.metadata:
            if unlisted := [file.name for file in self.files if not _is_listed(file, self.metadata)]:
                self.warn(
                    f"{self.path}: {len(unlisted)} files are not in its {METADATA}, and are left out: {unlisted[0]}."
                )
            self.files = self.metadata.files
        parts = [self.metadata.contents] if self.metadata else [self._open(file).contents() for file in self.files]
        self.topics = _merged_topics(parts)
        self.start_ns = min(part.start_ns for part in parts)
        self.seconds = max(0, max(part.end_ns for part in parts) - self.start_ns) / 1e9
        if not self.topics and self.files[0] in self._damaged:
            raise TkdnnError(f"{self.path}: this is no bag, or nothing of it can be read. Record or copy it again.")

    def messages(self, topics: Collection[str], window: Window = WHOLE, mapped: bool = False) -> Iterator[Message]:
        """The messages of these topics, in the order of recording. `damage` is complete once they have ended.

        `mapped` saves a copy where it can, but then a failing disk kills the process.
        """
        start_ns = min(_NEVER, self.start_ns + round(window.start * 1e9)) if window.start else 0
        stop_ns = _NEVER
        if window.duration is not None:
            stop_ns = min(_NEVER, self.start_ns + round(window.start * 1e9) + round(window.duration * 1e9))
        given: Counter[str] = Counter()
        held: Counter[str] = Counter()
        for file in self.files:
            if not file.exists():
                self.warn(f"{file} is missing: going on without this part of the bag.", is_damage=True)
                continue
            storage = self._open(file)
            for message in storage.messages(topics, start_ns, stop_ns, mapped):
                given[message.topic] += 1
                yield message
            held += storage.held
        self._check_counts(topics, given if window == WHOLE else held)

    def describe_topics(self) -> str:
        """A list of the bag's topics, for the end of an error message."""
        lines = [f"  {topic.name} ({topic.type}, {topic.count} messages)" for topic in self.topics.values()]
        return "\n".join(["Its topics:", *lines]) if lines else "It has no topics."

    def warn(self, text: str, is_damage: bool = False) -> None:
        """Logs what is amiss, once, and keeps it."""
        if text not in self.warnings:
            self.warnings.append(text)
            if is_damage:
                self.damage.append(text)
            log.warning("%s", text)

    def close(self) -> None:
        self._unpacked.clear()
        self._scratch.close()

    def __getstate__(self) -> dict[str, object]:
        """A copy in another process reads what this one has unpacked, and leaves its removal to this one."""
        return {**vars(self), "_scratch": ExitStack()}

    def reopened(self) -> "Bag":
        """The same bag, to read a second stretch while this one is being read. Both note what is amiss here."""
        twin = copy(self)
        twin._unpacked = {}
        return twin

    def __enter__(self) -> "Bag":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find_files(self) -> list[Path]:
        if not self.path.exists():
            raise TkdnnError(f"{self.path}: no such bag. Check the path.")
        files = storage_files(self.path) if self.path.is_dir() else list(filter(is_storage, [self.path]))
        if not files:
            raise TkdnnError(f"{self.path}: this is no bag. Name a ROS 2 bag's folder, or a .mcap, .db3 or .bag file.")
        return files

    def _read_metadata(self) -> Metadata | None:
        """The bag's metadata, or None where the files have to speak for themselves."""
        if not self.path.is_dir() or is_ros1(self.files[0]):
            return None
        try:
            metadata = read_metadata(self.path)
        except LimitError:
            raise
        except TkdnnError:
            self.warn(f"{self.path} has no usable {METADATA}, as after a cut-off recording: reading its files.")
            return None
        return metadata if any(file.exists() for file in metadata.files) else None  # the files were renamed

    def _open(self, file: Path) -> Storage:
        if file.suffix == ".zstd" and file not in self._unpacked:
            self.close()  # only one part at a time takes up the disk
            folder = self._scratch.enter_context(TemporaryDirectory(prefix="tkdnn-bag-"))
            self._unpacked[file] = Path(folder, file.stem)
            unpack_file(file, self._unpacked[file])
        return Storage(self._unpacked.get(file, file), partial(self._report_damage, file))

    def _report_damage(self, file: Path, error: Exception) -> None:
        if file not in self._damaged:
            self._damaged.add(file)
            cause = shorten(format_exception_only(error)[-1], 120)
            self.warn(f"{file} is cut off or damaged ({cause}): going on with what can be read.", is_damage=True)

    def _check_counts(self, topics: Collection[str], found: Counter[str]) -> None:
        """Finds the loss that no reader notices, as when a damaged index hides a topic."""
        counted = (self.topics[name] for name in topics if name in self.topics)
        lacking = [
            f"{found[each.name]} of {each.count} on {each.name}" for each in counted if found[each.name] < each.count
        ]
        if lacking and not self.damage:
            self.warn(f"{self.path} yields fewer messages than it counts: {', '.join(lacking)}.", is_damage=True)


def _is_listed(file: Path, metadata: Metadata) -> bool:
    return file in metadata.files or file.with_name(f"{file.name}.zstd") in metadata.files


def _merged_topics(parts: list[Contents]) -> dict[str, BagTopic]:
    counts: Counter[str] = Counter()
    types = {}
    for topic in (topic for part in parts for topic in part.topics):
        counts[topic.name] += topic.count
        types[topic.name] = topic.type
    return {name: BagTopic(name, types[name], counts[name]) for name in sorted(types)}
