"""Compiles the loops that would cost thousands of numpy calls for each frame."""

from collections.abc import Callable
from typing import TypeVar, cast

from numba import njit

F = TypeVar("F", bound=Callable[..., object])


def compiled(function: F) -> F:
    """The function as machine code, which runs without the GIL and is cached on disk.

    Numba renews its cache only when the function's own file changes. So a compiled function uses no function or
    constant of another file: it takes such values as arguments. Division follows numpy, and raises nothing.
    """
    return cast(F, njit(cache=True, nogil=True, error_model="numpy")(function))
