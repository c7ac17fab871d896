"""Tunes glibc's allocator for a process through which large frames stream."""

import ctypes

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MIB = 1 << 20
_libc = ctypes.CDLL(None)


def reuse_freed_pages() -> None:
    """Makes this process keep the memory that it frees, and use it again.

    By default glibc hands each frame's pages back and faults them in again, which costs more than the copy.
    """
    _libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    _libc.mallopt(_M_TRIM_THRESHOLD, 512 * _MIB)
    _libc.mallopt(_M_ARENA_MAX, 1)  # a thread's own heap heeds neither the threshold nor `malloc_trim` in full


def release_freed_pages() -> None:
    """Gives the memory that has been freed back to the system."""
    _libc.malloc_trim(0)
