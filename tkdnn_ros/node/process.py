"""The node's process: its exit statuses, and its settings for a stream of large frames."""

import ctypes
import gc
import sys

FAULT = 1
BAD_INPUT = 2

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MIB = 1 << 20
_libc = ctypes.CDLL(None)


def tune_for_frames() -> None:
    # By default glibc hands each frame's pages back and faults them in again, which costs more than the copy.
    _libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    _libc.mallopt(_M_TRIM_THRESHOLD, 512 * _MIB)
    _libc.mallopt(_M_ARENA_MAX, 1)  # a thread's own heap heeds neither the threshold nor `malloc_trim` in full
    # A thread with a result in hand would wait 5 ms for the GIL, at each call that had released it.
    sys.setswitchinterval(0.0002)


def settle_memory() -> None:
    """Keeps the garbage collector off all that exists now: a full pass over it would stall several frames."""
    gc.collect()
    gc.freeze()
    _libc.malloc_trim(0)  # what loading the model left behind


def release_memory() -> None:
    gc.unfreeze()
    gc.collect()
    _libc.malloc_trim(0)
