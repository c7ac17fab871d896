"""CUDA graphs through the driver's C interface, since pycuda cannot capture one."""

import ctypes
import logging
import statistics
from collections.abc import Callable
from itertools import pairwise
from time import perf_counter
from typing import Any

from tkdnn_ros.backends.tensorrt.gpu import cuda
from tkdnn_ros.errors import GpuError

log = logging.getLogger(__name__)

_CAPTURE_THREAD_LOCAL = 1


class CudaGraph:
    """Replays what `enqueue` puts on the stream. Where that cannot be captured, it calls `enqueue` each time."""

    def __init__(self, stream: Any, enqueue: Callable[[], None]) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self.stream = stream
        self._stream = ctypes.c_void_p(stream.handle)
        self._enqueue = enqueue
        enqueue()  # TensorRT finishes setting up in its first run, which a capture forbids
        stream.synchronize()
        self._executable = self._capture()
        if not self.captured:
            log.warning("This engine cannot be captured as a CUDA graph, so each batch takes a little longer.")

    @property
    def captured(self) -> bool:
        return bool(self._executable)

    def launch(self) -> None:
        if not self._executable:
            self._enqueue()
        elif status := self._driver.cuGraphLaunch(self._executable, self._stream):
            raise GpuError(f"the GPU failed (cuGraphLaunch gave CUDA error {status}). Restart the process.")

    def median_ms(self, seconds: float) -> float:
        """How long it takes by CUDA's events, when it is replayed back to back for this long."""
        times: list[float] = []
        marks = [cuda.Event() for _ in range(21)]
        deadline = perf_counter() + seconds
        while not times or perf_counter() < deadline:
            for mark in marks:
                self.launch()
                mark.record(self.stream)
            self.stream.synchronize()
            times += [end.time_since(start) for start, end in pairwise(marks)]
        return statistics.median(times)

    def close(self) -> None:
        if self._executable:
            self._driver.cuGraphExecDestroy(self._executable)
            self._executable = ctypes.c_void_p()

    def _capture(self) -> ctypes.c_void_p:
        driver = self._driver
        graph = ctypes.c_void_p()
        executable = ctypes.c_void_p()
        if driver.cuStreamBeginCapture_v2(self._stream, _CAPTURE_THREAD_LOCAL):
            return executable
        try:
            self._enqueue()
            enqueued = True
        except Exception:  # it ran just now, so only the capture can be at fault
            enqueued = False
        finally:
            failed = driver.cuStreamEndCapture(self._stream, ctypes.byref(graph))
        if enqueued and not failed:
            driver.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, ctypes.c_ulonglong(0))
        if graph:
            driver.cuGraphDestroy(graph)
        return executable
