"""Orders our work after that of whoever made a frame on the GPU."""

from collections.abc import Iterable
from typing import Any

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import DeviceFrame, Frame
from tkdnn_ros.system import cuda_driver

_DISABLE_TIMING = 2


class Producers:
    """The streams of other libraries on one GPU. Use it inside `Gpu.current`."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._written = cuda_driver.create("cuEventCreate", _DISABLE_TIMING)

    def wait_for(self, frames: Iterable[Frame], stream: Any) -> None:
        """Makes `stream` wait until these frames are written. The CPU does not wait."""
        arrays = [frame.rows for frame in frames if isinstance(frame, DeviceFrame)]
        if not arrays:
            return
        for array in arrays:
            if array.device != self._device:
                raise BadFrameError(
                    f"the frame is on GPU {array.device}, but the detector is on GPU {self._device}. Set device."
                )
        for producer in {array.stream for array in arrays} - {None}:
            cuda_driver.call("cuEventRecord", self._written, producer)
            cuda_driver.call("cuStreamWaitEvent", stream.handle, self._written, 0)

    def close(self) -> None:
        cuda_driver.call("cuEventDestroy_v2", self._written)
