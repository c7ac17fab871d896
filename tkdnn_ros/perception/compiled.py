"""Compiles the loops that would cost thousands of numpy calls for each frame, and caches them on disk.

A compiled function may use compiled functions, constants and named tuples of any file, imported by name.
"""

import dis
import hashlib
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast, get_args

import numpy as np
from numba import njit, types
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.dispatcher import Dispatcher
from numba.experimental import structref
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., object])

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: F) -> F:
    """The function as machine code, which runs without the GIL and is cached on disk where a folder can be written.

    It is compiled again when it changes, or anything that it uses. Division follows numpy, and raises nothing.
    """
    dispatcher: Any = njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # Numba has found no folder
        dispatcher._cache = _Cache(dispatcher)
    return cast(F, dispatcher)


def compiled_helper(function: F) -> F:
    """Like `compiled`, for a function that only compiled ones call. Python must not: it is built with no way in.

    That saves much of the time to compile it. It is cached as a part of its callers.
    """
    return cast(F, njit(no_cpython_wrapper=True, **_OPTIONS)(function))


class Handle(structref.StructRefProxy):
    """Carries a `value` from one compiled function to another. Only they can make one, or look inside.

    Python passes it on at once, where it would convert each array of a named tuple, out and in again.
    """

    value: Any


@structref.register
class _HandleType(types.StructRef):
    pass


structref.define_proxy(Handle, _HandleType, ["value"])


@compiled_helper
def norm(x: float, y: float) -> float:
    """The length of a vector. `math.hypot` is slower, to guard against an overflow that metres never reach."""
    return math.sqrt(x * x + y * y)


@compiled_helper
def lesser(first: Any, second: Any) -> Any:
    """The lesser of two floats, or the second if either is NaN. It is one instruction, which `min` is not."""
    return first if first < second else second


@compiled_helper
def counting_sort(keys: NDArray[np.uint8]) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """The indices of the keys in stable order, and where each of the 256 values starts among them."""
    starts = np.zeros(258, np.uint32)
    for key in keys:
        starts[key + 2] += 1
    for place in range(2, len(starts)):
        starts[place] += starts[place - 1]
    order = np.empty(len(keys), np.uint32)
    for index, key in enumerate(keys):
        order[starts[key + 1]] = index
        starts[key + 1] += 1
    return order, starts


class _Cache(FunctionCache):
    """Numba's cache, in files that are named after all that goes into the machine code.

    Numba itself looks only at the function's own file. A full disk costs only the time to compile again.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher.py_func)
        self._dispatcher = dispatcher
        self._prefix = f"{dispatcher.__module__}.{dispatcher.__qualname__}.{sys.implementation.cache_tag}-"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Not at import, when the names below the function are not defined yet. Numba loads before it saves.
        self._current = self._prefix + _fingerprint(self._dispatcher)
        self._cache_file = IndexDataCacheFile(self.cache_path, self._current, source_stamp=None)
        return super().load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)
            for path in Path(self.cache_path).glob(f"{self._prefix}*.nb[ic]"):
                if not path.name.startswith(self._current):
                    path.unlink()


@cache
def _fingerprint(dispatcher: Dispatcher) -> str:
    """A hash of a function's home, code, options and annotations, and of all that it uses. None may call itself."""
    function: FunctionType = dispatcher.py_func
    own = [function.__module__, function.__code__, function.__defaults__, dispatcher.targetoptions]
    used = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    return hashlib.sha256(repr(_described([*own, *function.__annotations__.values(), *used])).encode()).hexdigest()[:16]


def _global_names(code: CodeType) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _global_names(constant)
    return names


def _described(value: Any) -> object:
    """What matters of a value to the compiler, in a form whose `repr` is whole and the same in every process."""
    if isinstance(value, Dispatcher):
        return _fingerprint(value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _described(value.co_consts)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, (tuple, list)):
        return _described(type(value)), [_described(each) for each in value]
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, type) and hasattr(value, "_fields"):
        return value, value._fields, [_described(each) for each in value.__annotations__.values()]
    return value, [_described(each) for each in get_args(value)]
