"""glibc's allocator, in a process of ours through which large frames stream."""

import ctypes

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MIB = 1 << 20
_libc = ctypes.CDLL(None)


def reuse_freed_pages() -> None:
    """By default glibc hands each frame's pages back and faults them in again, which costs more than the copy."""
    _libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    _libc.mallopt(_M_TRIM_THRESHOLD, 512 * _MIB)
    _libc.mallopt(_M_ARENA_MAX, 1)  # a thread's own heap heeds neither the threshold nor `malloc_trim` in full


def release_freed_pages() -> None:
    _libc.malloc_trim(0)
