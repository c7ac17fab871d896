"""The `detector` executable."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread

from tkdnn_ros.node.process import BAD_INPUT, FAULT, tune_for_frames
from tkdnn_ros.system.processes import limit_blas_threads

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_TIME_TO_CLOSE_S = 1.2
_SIGNAL_POLL_S = 0.2


def main(argv: Sequence[str] | None = None) -> int:
    # The imports take a second, and until they are done there is nothing to tidy up.
    for number in _SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    limit_blas_threads()
    tune_for_frames()
    try:
        from tkdnn_ros.node.detector_node import Runtime
        from tkdnn_ros.pipeline.warm_up import WarmUp
    except ImportError as error:
        print(f"detector: {error} under {sys.executable}. Source ROS 2, and run `tkdnn doctor`.", file=sys.stderr)
        return BAD_INPUT

    statuses: SimpleQueue[int] = SimpleQueue()  # unlike an Event, safe to use in a signal handler
    for number in _SIGNALS:
        signal.signal(number, lambda *_: statuses.put(0))
    runtime = Runtime(statuses.put)
    runtime.start(argv)
    status = None
    while status is None:
        with suppress(Empty):  # a signal that reaches another thread does not end the wait, and its handler runs here
            status = statuses.get(timeout=_SIGNAL_POLL_S)

    closing = Thread(target=runtime.close, daemon=True)
    closing.start()
    closing.join(_TIME_TO_CLOSE_S)
    if closing.is_alive() or WarmUp.is_any_running() or status == FAULT:
        # A download or a compiler cannot be interrupted, and a broken CUDA context fails its destructors.
        sys.stderr.flush()
        os._exit(status)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # Ctrl-C under launch comes twice
    return status
