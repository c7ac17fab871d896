"""Our processes: their children, signals, ROS domain, threads and heap.

A child is a new Python that imports this very package, and never outlives the block that started it.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from tempfile import TemporaryFile
from threading import Thread
from typing import Any

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import share_dir

# `-c` would import from the working folder first, which may hold anything.
_PREAMBLE = """\
import sys
sys.path[:] = filter(None, sys.path)
if {root!r} not in sys.path:
    sys.path.insert(0, {root!r})
"""

_WAYS_OUT = (
    "ROS_STATIC_PEERS",
    "ROS_DISCOVERY_SERVER",
    "RMW_IMPLEMENTATION",
    "FASTRTPS_DEFAULT_PROFILES_FILE",
    "FASTDDS_DEFAULT_PROFILES_FILE",
    "CYCLONEDDS_URI",
)
_DOMAINS = range(215, 233)  # clear of Linux's ephemeral ports, and of the low numbers that robots use
_PROFILE_BYTES = 256 << 20

_PR_SET_NAME = 15

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MIB = 1 << 20
_LARGEST_IN_HEAP = 32 * _MIB
_libc = ctypes.CDLL(None)


@contextmanager
def child_process(
    program: str | Callable[[], object], *arguments: str, grace_s: float = 0, **popen_options: Any
) -> Iterator["subprocess.Popen[Any]"]:
    """Runs Python source, or a module's function, in a new process that has `arguments` in `sys.argv`.

    At the end of the block the child is killed. With `grace_s`, it first gets SIGTERM and that long to tidy up.
    """
    if not isinstance(program, str):
        program = f"from {program.__module__} import {program.__name__} as run; run()"
    source = _PREAMBLE.format(root=str(Path(__file__).parents[2])) + program
    command = [sys.executable, "-c", source, *arguments]
    # In a session of its own, since Ctrl-C is the parent's to handle.
    with subprocess.Popen(command, start_new_session=True, **popen_options) as child:
        try:
            yield child
        finally:
            try:
                if grace_s:
                    child.terminate()
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(grace_s)
            finally:
                child.kill()


def exit_with_parent() -> None:
    """Ends this process as soon as its stdin closes, which a pipe from the parent does however the parent ends."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    Thread(target=watch, daemon=True).start()


class ChildDiedError(TkdnnError):
    """A `Worker` ended with no answer. A negative `status` is the signal that killed it."""

    def __init__(self, status: int, output: str) -> None:
        super().__init__(f"a child process ended with status {status}.")
        self.status = status
        self.last_lines = output.strip().splitlines()[-3:]


class Worker:
    """A child process that calls functions for us, so that a crash or a hang in native code costs only the call.

    What an `is_quiet` one prints is not shown, but its last lines are in a `ChildDiedError`.
    """

    def __init__(self, is_quiet: bool = False, grace_s: float = 0) -> None:
        with ExitStack() as stack:
            self._output = stack.enter_context(TemporaryFile()) if is_quiet else None
            self._link, far_end = map(stack.enter_context, Pipe())
            child = child_process(
                _serve_calls,
                str(far_end.fileno()),
                grace_s=grace_s,
                pass_fds=[far_end.fileno()],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
            )
            self._child = stack.enter_context(child)
            far_end.close()
            self._stack = stack.pop_all()

    def submit(self, function: Callable[..., object], *arguments: Any) -> None:
        """Starts a call of a module's function. Its arguments and its result must be picklable."""
        with suppress(ConnectionError):  # `result` tells how the child died
            self._link.send((function, arguments))

    def wait(self, timeout_s: float) -> bool:
        """Whether the call ended within this time, in whichever way."""
        return self._link.poll(timeout_s)

    def result(self) -> Any:
        """Waits for the call's result. Raises the `TkdnnError` that the call raised, or `ChildDiedError`."""
        try:
            outcome = self._link.recv()
        except (EOFError, OSError) as error:
            raise ChildDiedError(self._child.wait(), self._printed()) from error
        if isinstance(outcome, TkdnnError):
            raise outcome
        return outcome

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _printed(self) -> str:
        if self._output is None:
            return ""
        self._output.seek(0)
        return self._output.read().decode(errors="replace")


def _serve_calls() -> None:
    exit_with_parent()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that no half-written file stays behind
    link: Connection[Any, Any] = Connection(int(sys.argv[1]))
    try:
        while True:
            function, arguments = link.recv()
            try:
                link.send(function(*arguments))
            except TkdnnError as error:
                link.send(error)
    except Exception:
        if not link.poll():  # a link that the parent has closed is readable, and then nobody cares
            traceback.print_exc()
    sys.stderr.flush()
    os._exit(1)  # tearing TensorRT down takes time, and can only go wrong


@contextmanager
def interruptible(*numbers: int) -> Iterator[None]:
    """Makes the first of these signals end the block with `KeyboardInterrupt`. The process then ignores them."""
    is_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)  # Ctrl-C under launch comes twice
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    except Exception as error:  # rclpy turns an interrupt that meets it while it takes a message into a RuntimeError
        if is_interrupted:
            raise KeyboardInterrupt from error
        raise


def keep_to_loopback() -> None:
    """Gives this process and its children a ROS domain of their own, on this machine. Call it before ROS starts."""
    for name in _WAYS_OUT:
        os.environ.pop(name, None)
    free = [str(domain) for domain in _DOMAINS if str(domain) != os.environ.get("ROS_DOMAIN_ID")]
    os.environ["ROS_DOMAIN_ID"] = free[os.getpid() % len(free)]
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)  # where the wheels of ROS are
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"  # which does not bind the profile's UDP transport
    else:
        os.environ.pop("ROS_LOCALHOST_ONLY", None)
        if shutil.disk_usage("/dev/shm").free > _PROFILE_BYTES:
            os.environ["FASTRTPS_DEFAULT_PROFILES_FILE"] = str(share_dir() / "config" / "fastdds_large_images.xml")


def named_threads(count: int, name: str) -> ThreadPoolExecutor:
    """A pool of threads that have this name in Python and in Linux, which keeps its first 15 bytes."""
    return ThreadPoolExecutor(count, name, ctypes.CDLL(None).prctl, (_PR_SET_NAME, name.encode()))


def limit_blas_threads() -> None:
    """Keeps OpenBLAS to one thread, unless the user has chosen. Call it before numpy loads, and never from a library.

    Its idle threads spin after each product, which takes whole cores, and our matrices are too small to gain.
    """
    if not any(os.environ.get(name) for name in ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OMP_NUM_THREADS")):
        os.environ["OPENBLAS_NUM_THREADS"] = "1"


def reuse_freed_pages() -> None:
    """Makes this process keep the memory that it frees, and use it again.

    By default glibc hands each frame's pages back and faults them in again, which costs more than the copy.
    """
    _libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP)
    _libc.mallopt(_M_TRIM_THRESHOLD, 512 * _MIB)
    _libc.mallopt(_M_ARENA_MAX, 1)  # a thread's own heap heeds neither the threshold nor `malloc_trim` in full


@contextmanager
def outside_the_heap() -> Iterator[None]:
    """Gives large blocks pages of their own while it lasts, unless the heap has room for them already.

    A model that is freed then leaves no holes in the heap, into which frames would spread after each reload.
    It is for a process that has called `reuse_freed_pages`.
    """
    _libc.mallopt(_M_MMAP_THRESHOLD, _MIB // 8)
    try:
        yield
    finally:
        _libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP)


def release_freed_pages() -> None:
    """Gives the memory that has been freed back to the system."""
    _libc.malloc_trim(0)
