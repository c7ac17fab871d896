"""Tunes glibc's allocator for a process through which large frames stream."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MIB = 1 << 20
_LARGEST_IN_HEAP = 32 * _MIB
_libc = ctypes.CDLL(None)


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
