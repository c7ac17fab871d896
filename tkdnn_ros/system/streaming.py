"""Copies a frame past the CPU's caches, in compiled code.

`memcpy` first reads each line that it overwrites, and evicts what other threads work on. A frame is next read by the
GPU, or only in part, so that is all waste.
"""

import ctypes
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

_LINE = 64  # bytes
_memcpy = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * 3)(("memcpy", ctypes.CDLL(None)))


@intrinsic  # type: ignore[untyped-decorator]
def _copy_line(_: Any, target: Any, source: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, addresses: Any) -> None:
        pointer = ir.VectorType(ir.IntType(8), _LINE).as_pointer()
        to, start = (builder.inttoptr(address, pointer) for address in addresses)
        store = builder.store(builder.load(start, align=1), to, align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.intp, types.intp), emit


@intrinsic  # type: ignore[untyped-decorator]
def _finish_stores(_: Any) -> Any:
    def emit(_context: Any, builder: Any, *_: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@njit  # type: ignore[untyped-decorator]
def stream_copy(target: int, source: int, size: int) -> None:
    """Copies so many bytes between two addresses."""
    head = min(-target % _LINE, size)
    tail = size - (size - head) % _LINE
    _memcpy(target, source, head)
    for offset in range(head, tail, _LINE):
        _copy_line(target + offset, source + offset)
    _memcpy(target + tail, source + tail, size - tail)
    _finish_stores()
