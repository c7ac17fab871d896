"""Threads whose names show in `top -H`."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

_PR_SET_NAME = 15


def named_threads(count: int, name: str) -> ThreadPoolExecutor:
    """A pool of threads that have this name in Python and in Linux, which keeps its first 15 bytes."""
    return ThreadPoolExecutor(count, name, ctypes.CDLL(None).prctl, (_PR_SET_NAME, name.encode()))
