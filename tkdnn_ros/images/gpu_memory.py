"""What the GPU's decoders and its encoder share: memory for their images, and a wait that costs no CPU."""

import weakref
from collections import deque
from contextlib import suppress
from functools import cache

from tkdnn_ros.errors import GpuError
from tkdnn_ros.system.cuda_driver import DeviceArray, call, create, primary_context

_IDLE_BLOCKS = 32
_SLEEPING_EVENT = 3


@cache
def keep_context(device: int) -> None:
    """Keeps the GPU's context until the process ends, since a frame may outlive whatever made it."""
    with primary_context(device):
        create("cuDevicePrimaryCtxRetain", device)


def sleep_until_done(stream: int) -> None:
    """Waits for the work on a stream. CUDA's own wait would spin. Use it inside `primary_context`."""
    event = create("cuEventCreate", _SLEEPING_EVENT)
    try:
        call("cuEventRecord", event, stream)
        call("cuEventSynchronize", event)
    finally:
        call("cuEventDestroy_v2", event)


class _Block:
    """Memory on the GPU, which is freed when nothing refers to it."""

    def __init__(self, device: int, size: int) -> None:
        self.size = size
        self.address = create("cuMemAlloc_v2", size)
        weakref.finalize(self, self._free, device, self.address).atexit = False

    @staticmethod
    def _free(device: int, address: int) -> None:
        with suppress(GpuError), primary_context(device):  # a failed GPU has nothing left to give back
            call("cuMemFree_v2", address)


class ImagePool:
    """Lends memory on a GPU, and uses it again once nothing refers to it. Any thread may use it."""

    def __init__(self, device: int) -> None:
        keep_context(device)
        self.device = device
        self._idle: deque[_Block] = deque(maxlen=_IDLE_BLOCKS)

    def lend(self, row_count: int, step: int) -> DeviceArray:
        """Rows of bytes with any content. Use it inside `primary_context`."""
        block = None
        with suppress(IndexError):
            block = self._idle.pop()
        if block is None or block.size < row_count * step:
            block = _Block(self.device, row_count * step)
        rows = DeviceArray(block.address, (row_count, step), (step, 1), self.device, None, block)
        weakref.finalize(rows, self._take_back, block).atexit = False
        return rows

    def close(self) -> None:
        """Frees the idle memory now, and the rest as it comes back."""
        self._idle = deque(maxlen=0)

    def _take_back(self, block: _Block) -> None:
        self._idle.append(block)
