"""The node's process: its exit statuses, and its settings for a stream of large frames."""

import gc
import sys

from tkdnn_ros.system.processes import release_freed_pages, reuse_freed_pages

FAULT = 1
BAD_INPUT = 2


def tune_for_frames() -> None:
    reuse_freed_pages()
    # A thread with a result in hand would wait 5 ms for the GIL, at each call that had released it.
    sys.setswitchinterval(0.0002)


def settle_memory() -> None:
    """Keeps the garbage collector off all that exists now: a full pass over it would stall several frames."""
    gc.collect()
    gc.freeze()
    release_freed_pages()  # what loading the model left behind


def release_memory() -> None:
    gc.unfreeze()
    gc.collect()
    release_freed_pages()
