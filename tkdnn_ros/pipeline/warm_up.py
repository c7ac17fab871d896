"""Compiles the loops of tracks and objects before the first frame, and says so if Numba's cache lacks them."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from tkdnn_ros.errors import CancelledError
from tkdnn_ros.options import Options, PipelineOptions

log = logging.getLogger(__name__)

COMPILING = "compiling the code for tracks and objects, which takes some minutes, once"

_THREAD = "warm_up"
_POLL_S = 0.05


class WarmUp:
    """Readies what a detector and cameras with these options need. Without tracks, it does not import Numba."""

    def __init__(self, cameras: Sequence[PipelineOptions], detector: Options) -> None:
        self.is_compiling = False
        """Whether it has met a loop that is not in the cache, and is still at work."""
        self._steps = _steps(cameras, detector)
        self._done: Future[None] = Future()

    def run(self) -> None:
        """Does the work on the caller's thread."""
        if not self._steps:
            return
        from numba.core.event import install_listener

        started = time.monotonic()
        try:
            with install_listener("numba:compile", _listener(self._announce)):
                for step in self._steps:
                    step()
            if self.is_compiling:
                log.info("Compiled in %.0f s.", time.monotonic() - started)
        finally:
            self.is_compiling = False

    def start(self) -> None:
        """Does the work on a thread of its own, for which the end of the process does not wait."""
        threading.Thread(target=self._run_and_report, name=_THREAD, daemon=True).start()

    def wait(self, cancel: threading.Event) -> None:
        """Waits for the work of `start`. Raises its error, or `CancelledError` once `cancel` is set."""
        while not wait([self._done], _POLL_S).done:
            if cancel.is_set():
                raise CancelledError("the compilation was cancelled.")
        self._done.result()

    @staticmethod
    def is_any_running() -> bool:
        """Whether a thread is in the compiler, which would crash if Python's exit tore that down."""
        return any(thread.name == _THREAD for thread in threading.enumerate())

    def _run_and_report(self) -> None:
        try:
            self.run()
            self._done.set_result(None)
        except Exception as error:
            self._done.set_exception(error)

    def _announce(self) -> None:
        if not self.is_compiling:
            self.is_compiling = True
            log.info("%s.", COMPILING.capitalize())


def _steps(cameras: Sequence[PipelineOptions], detector: Options) -> list[Callable[[], None]]:
    """The one list of warm-ups.

    The imports are made here, since two threads that import the same modules can trip each other up.
    """
    ways = {camera.locate for camera in cameras} - {"off"}
    if not (ways or detector.reid_model or detector.classifier or any(camera.track for camera in cameras)):
        return []
    from tkdnn_ros.perception import tracker

    steps: list[Callable[[], None]] = [partial(tracker.warm_up, with_reid=bool(detector.reid_model))]
    if ways:
        from tkdnn_ros.perception import fusion

        steps.append(fusion.warm_up)
    if "cloud" in ways:
        from tkdnn_ros.perception import scans

        steps.append(scans.compile_kernels)
    return steps


def _listener(on_compile: Callable[[], None]) -> Any:
    from numba.core.event import Listener

    class CompileListener(Listener):
        def on_start(self, _: object) -> None:
            on_compile()

        def on_end(self, _: object) -> None:
            pass

    return CompileListener()
