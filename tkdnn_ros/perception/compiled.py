"""Compiles the loops that would cost thousands of numpy calls for each frame."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.caching import FunctionCache

F = TypeVar("F", bound=Callable[..., object])

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


class _OptionalCache(FunctionCache):
    """Numba's cache, for which a full disk costs only the time to compile again."""

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def compiled(function: F) -> F:
    """The function as machine code, which runs without the GIL and is cached on disk where a folder can be written.

    Numba renews its cache only when the function's own file changes. So a compiled function uses no function or
    constant of another file: it takes such values as arguments. Division follows numpy, and raises nothing.
    """
    dispatcher: Any = njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # Numba has found no folder
        dispatcher._cache = _OptionalCache(function)
    return cast(F, dispatcher)


def compiled_helper(function: F) -> F:
    """Like `compiled`, for a function that only compiled ones call. Python must not: it is built with no way in.

    That saves much of the time to compile it. It is cached as a part of its callers.
    """
    return cast(F, njit(no_cpython_wrapper=True, **_OPTIONS)(function))
