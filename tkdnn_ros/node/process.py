"""The node's process: its exit statuses, its log, and its settings for a stream of large frames."""

import gc
import logging
import sys
from typing import Any

from tkdnn_ros.errors import TkdnnError, printable
from tkdnn_ros.system.processes import release_freed_pages, reuse_freed_pages

log = logging.getLogger(__name__)

FAULT = 1
BAD_INPUT = 2


def tune_for_frames() -> None:
    reuse_freed_pages()
    # A thread with a result in hand would wait 5 ms for the GIL, at each call that had released it. Under 1 ms,
    # busy threads spend much of their time on handing it over.
    sys.setswitchinterval(0.001)


def settle_memory() -> None:
    """Frees all garbage, and keeps the collector off what is left. Call it only while no frames come.

    A pass over all objects holds the GIL for as long as several frames last.
    """
    gc.unfreeze()
    release_memory()
    gc.freeze()


def release_memory() -> None:
    """Frees the garbage that has been made since `settle_memory`, such as a model that a reload has replaced."""
    gc.collect()
    release_freed_pages()


class _RosHandler(logging.Handler):
    def __init__(self, ros_logger: Any) -> None:
        super().__init__()
        self._ros_logger = ros_logger

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(self.format(record)).encode(errors="replace").decode()  # a path need not be UTF-8
        # rclpy ties a severity to each line of code that logs.
        if record.levelno >= logging.CRITICAL:
            self._ros_logger.fatal(text)
        elif record.levelno >= logging.ERROR:
            self._ros_logger.error(text)
        elif record.levelno >= logging.WARNING:
            self._ros_logger.warning(text)
        elif record.levelno >= logging.INFO:
            self._ros_logger.info(text)
        else:
            self._ros_logger.debug(text)


def forward_log(ros_logger: Any) -> None:
    package = logging.getLogger("tkdnn_ros")
    package.handlers = [_RosHandler(ros_logger)]
    package.propagate = False
    package.setLevel(logging.DEBUG)  # ROS does the filtering, and its level can change while the node runs


def log_failure(what: str, error: BaseException, level: int = logging.ERROR) -> str:
    """Logs a user's mistake as a sentence, and a bug with its traceback. Returns the sentence."""
    is_expected = isinstance(error, TkdnnError | OSError | ImportError)
    text = f"{what}: {error}" if is_expected else f"{what}: {error!r}"
    if isinstance(error, ImportError):
        text += f" under {sys.executable}. Run `tkdnn doctor`."
    log.log(level, "%s", text, exc_info=None if is_expected else error)
    return text
