"""Child processes: a new Python that imports this very package, and never outlives the block that started it."""

import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from tempfile import TemporaryFile
from threading import Thread
from typing import Any

from tkdnn_ros.errors import TkdnnError

# `-c` would import from the working folder first, which may hold anything.
_PREAMBLE = """\
import sys
sys.path[:] = filter(None, sys.path)
if {root!r} not in sys.path:
    sys.path.insert(0, {root!r})
"""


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
