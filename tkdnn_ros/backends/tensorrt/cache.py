"""What builds leave on the disk: engines, and the timings of TensorRT's kernels.

An engine's file is a magic line, a line of JSON with the key, and then TensorRT's plan.

Timing each layer's kernels is nearly all of a build's work. The timings depend on a layer's shape and not on its
weights, so all models share one file. It holds a checksum, and then TensorRT's timing cache.
"""

import hashlib
import json
import logging
import math
import re
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from threading import Event
from typing import Any, Generic, TypeVar

from tkdnn_ros.errors import CancelledError, TkdnnError
from tkdnn_ros.options import Options
from tkdnn_ros.system.files import replacing, share_dir

log = logging.getLogger(__name__)

T = TypeVar("T")

BUILDER_VERSION = 3
"""Raise it when the same graph gives another engine, so that cached engines are rebuilt."""

_MAGIC = b"tkdnn_ros engine 1\n"
_MAX_HEADER_BYTES = 1 << 20

MAX_TIMINGS_BYTES = 256 << 20
"""A file that has outgrown this is started anew."""
_CHECKSUM_BYTES = 4


class UnusableEngineError(Exception):
    """Says why a cached file cannot serve."""


@dataclass(frozen=True)
class BuiltEngine:
    """TensorRT's plan, as a build gives it."""

    plan: bytes
    gpu_fallback: tuple[str, ...] = ()
    """In a DLA engine, the layers that run on the GPU."""
    timings: bytes = b""
    """The timing cache that the build was given, with its own timings added."""


@dataclass(frozen=True)
class EngineKey:
    """All that an engine depends on."""

    model_content: str
    input_shape: str
    calibration: str
    converter: str
    precision: str
    max_batch: int
    optimization_level: int | None
    dla_core: int | None
    tensorrt: str
    gpu: str

    def differences(self, cached: "EngineKey") -> list[str]:
        """Why the cached engine cannot serve; empty if it can. One for a larger batch can."""
        wanted = replace(self, max_batch=max(self.max_batch, cached.max_batch))
        return [
            f"{name} is {_brief(theirs)}, not {_brief(ours)}"
            for (name, ours), theirs in zip(asdict(wanted).items(), asdict(cached).values(), strict=True)
            if ours != theirs
        ]

    def short_hash(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class CacheEntry:
    """An engine's file, and what its header says."""

    path: Path
    key: EngineKey
    size: int
    crc32: int
    gpu_fallback: list[str]
    unchecked: str = ""
    """Why the engine was not held to the reference when it was built, or nothing."""


@dataclass(frozen=True)
class Obtained(Generic[T]):
    """A loaded engine, its file, and whether it was built just now."""

    engine: T
    entry: CacheEntry
    built: bool


def batch_ranges(max_batch: int) -> list[tuple[int, int]]:
    """One profile for each. A lone frame has its own, since it runs 1.5 to 1.8 times slower in a wide one."""
    return [(1, 1), (2, max_batch)] if max_batch > 1 else [(1, 1)]


def cache_folders(options: Options) -> list[Path]:
    """Where engines and kernels are looked for. Only the first is written to."""
    return [options.engine_dir, share_dir() / "engines"]


def timing_cache_paths(folders: list[Path], key: EngineKey) -> list[Path]:
    """The files whose timings may speed up the build of this engine. Level 0 times nothing, and so has none."""
    shared = replace(key, model_content="", input_shape="", calibration="", converter="", max_batch=0)
    name = f"{key.precision}-{shared.short_hash()}.timings"
    return [] if key.optimization_level == 0 else [folder / name for folder in folders]


class EngineCache(Generic[T]):
    """`load` turns a plan into an engine, or raises `UnusableEngineError`.

    `check` gets each new engine before it is stored. It raises, or returns the entry's `unchecked`.
    """

    def __init__(
        self,
        folders: list[Path],
        name: str,
        key: EngineKey,
        load: Callable[[bytes], T],
        check: Callable[[T], str] = lambda _: "",
    ) -> None:
        self._folders = folders
        self._name = name
        self._key = key
        self._load = load
        self._check = check
        stem = re.sub(r"[^\w.-]", "_", name)[:60]
        self._path = folders[0] / f"{stem}-{key.precision}-b{key.max_batch}-{key.short_hash()}.engine"
        self._problems: dict[Path, str] = {}

    def obtain(self, build: Callable[[], BuiltEngine], allow_build: bool, cancel: Event) -> Obtained[T]:
        if found := self._find():
            return found
        if not allow_build:
            raise TkdnnError(
                f"no engine for {self._name} in {' or '.join(map(str, self._folders))}, and allow_build is false: "
                f"{self._reason()}. Run `tkdnn build` with the same options on this kind of board."
            )
        with self._locked(cancel):
            if found := self._find():  # another process built it while we waited
                return found
            log.info(
                "Building the %s engine for %s, which takes minutes: %s.",
                self._key.precision,
                self._name,
                self._reason(),
            )
            start = time.monotonic()
            built = build()
            try:
                engine = self._load(built.plan)
            except UnusableEngineError as error:
                raise TkdnnError(
                    f"the new engine for {self._name} is unusable: {error}. Run `tkdnn doctor`."
                ) from error
            entry = self._store(built, self._check(engine))
            self._store_timings(built.timings)
        log.info("Built %s in %.0f s.", entry.path, time.monotonic() - start)
        return Obtained(engine, entry, built=True)

    def _find(self) -> Obtained[T] | None:
        serving = [entry for entry in self._entries() if not self._key.differences(entry.key)]
        for entry in sorted(serving, key=lambda entry: entry.key.max_batch):
            try:
                return Obtained(self._load(_read_plan(entry)), entry, built=False)
            except UnusableEngineError as error:
                self._problems[entry.path] = str(error)
        return None

    def _entries(self) -> Iterator[CacheEntry]:
        for path in (path for folder in self._folders for path in sorted(folder.glob("*.engine"))):
            try:
                yield _read_entry(path)
            except UnusableEngineError as error:
                if path.name == self._path.name:
                    self._problems[path] = str(error)

    def _reason(self) -> str:
        entries = list(self._entries())
        if self._problems:
            return "; ".join(f"{path} {problem}" for path, problem in self._problems.items())
        if not entries:
            return "no engine is cached"
        nearest = min(
            entries,
            key=lambda entry: (
                entry.key.model_content != self._key.model_content,
                len(self._key.differences(entry.key)),
            ),
        )
        return f"in the nearest cached one, {nearest.path.name}, {', and '.join(self._key.differences(nearest.key))}"

    def _store(self, built: BuiltEngine, unchecked: str) -> CacheEntry:
        size = len(built.plan)
        crc32 = zlib.crc32(built.plan)
        entry = CacheEntry(self._path, self._key, size, crc32, list(built.gpu_fallback), unchecked)
        header = {name: value for name, value in asdict(entry).items() if name != "path"}
        with replacing(self._path) as scratch, scratch.open("wb") as file:
            file.write(_MAGIC + json.dumps(header).encode() + b"\n")
            file.write(built.plan)
        return entry

    def _store_timings(self, timings: bytes) -> None:
        """Only an engine that has passed its check leaves any: they would lead the next build to the same kernels.

        A failure is passed over, since it only costs the next build time.
        """
        paths = timing_cache_paths(self._folders, self._key)
        if timings and paths:
            with suppress(OSError, TkdnnError):
                write_timings(paths[0], timings)

    @contextmanager
    def _locked(self, cancel: Event) -> Iterator[None]:
        from filelock import FileLock, Timeout

        # One lock for all batch sizes, since the engine that is being built may serve us too.
        lock = FileLock(self._folders[0] / f".{replace(self._key, max_batch=0).short_hash()}.lock")
        announced = False
        while True:
            try:
                self._folders[0].mkdir(parents=True, exist_ok=True)
                lock.acquire(timeout=0)
                break
            except Timeout:
                if not announced:
                    log.info("Waiting for another process, which is building an engine for %s.", self._name)
                    announced = True
                if cancel.wait(0.1):
                    raise CancelledError(f"the wait for the engine for {self._name} was cancelled.") from None
            except OSError as error:
                raise TkdnnError(
                    f"{self._folders[0]}: {error.strerror}. Set engine_dir to a writable folder."
                ) from error
        try:
            yield
        finally:
            lock.release()


def _read_entry(path: Path) -> CacheEntry:
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise UnusableEngineError("was not written by this version of tkdnn_ros")
            header = json.loads(file.readline(_MAX_HEADER_BYTES))
        return CacheEntry(path, **{**header, "key": EngineKey(**header["key"])})
    except OSError as error:
        raise UnusableEngineError(f"cannot be read ({error.strerror})") from error
    except (ValueError, TypeError, KeyError) as error:
        raise UnusableEngineError("is cut off or damaged in its header") from error


def _read_plan(entry: CacheEntry) -> bytes:
    with entry.path.open("rb") as file:
        file.readline()
        file.readline()
        plan = file.read(entry.size)
    if len(plan) < entry.size:
        raise UnusableEngineError(f"is cut off ({len(plan)} of {entry.size} bytes)")
    if zlib.crc32(plan) != entry.crc32:
        raise UnusableEngineError("is damaged (wrong checksum)")
    return plan


def _brief(value: Any) -> str:
    return re.sub(r"([0-9a-f]{8})[0-9a-f]{56}", r"\1", "unset" if value in (None, "") else str(value))


def read_timings(path: Path) -> bytes:
    """The timing cache in a file. It is empty where the file is missing, damaged or too large."""
    try:
        with path.open("rb") as file:
            checksum = file.read(_CHECKSUM_BYTES)
            timings = file.read(MAX_TIMINGS_BYTES)
    except OSError:
        return b""
    return timings if checksum == _checksum(timings) else b""


def write_timings(path: Path, timings: bytes) -> None:
    """Replaces the file with this timing cache."""
    with replacing(path) as scratch:
        scratch.write_bytes(_checksum(timings) + timings)


def _checksum(timings: bytes) -> bytes:
    return zlib.crc32(timings).to_bytes(_CHECKSUM_BYTES, "little")


def gpu_kind(name: str, architecture: str, multiprocessors: int, memory_bytes: int) -> str:
    """Every Orin has one name and architecture, but its multiprocessors go by module and by power mode.

    The memory is rounded up to a power of two, since what a board's firmware keeps back varies by release.
    """
    memory_gib = 2 ** math.ceil(math.log2(max(memory_bytes / 2**30, 1)))
    return f"{name} ({architecture}, {multiprocessors} multiprocessors, up to {memory_gib} GiB)"
