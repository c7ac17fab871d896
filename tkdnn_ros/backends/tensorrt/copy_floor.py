"""The least that it costs to bring one whole frame to the GPU by plain means."""

import statistics
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from time import perf_counter

import numpy as np

from tkdnn_ros.backends.tensorrt.gpu import Memory, cuda
from tkdnn_ros.backends.tensorrt.runner import TensorRtRunner
from tkdnn_ros.frame import Pixels

_REPEATS = 100


def copy_floor_ms(runner: TensorRtRunner, pictures: Sequence[Pixels]) -> float:
    """The better median of a copy through pinned memory and a pageable copy. The pictures have one size."""
    memory, stream = Memory(), runner.stream

    def median_ms(staged: Callable[[Pixels], Pixels]) -> float:
        times = []
        for picture in islice(cycle(pictures), _REPEATS):
            start = perf_counter()
            cuda.memcpy_htod_async(target, staged(picture), stream)
            stream.synchronize()
            times.append(perf_counter() - start)
        return statistics.median(times) * 1e3

    def through_pinned(picture: Pixels) -> Pixels:
        np.copyto(pinned, picture)
        return pinned

    with runner.gpu.current():
        try:
            target = memory.device(pictures[0].size)
            pinned = memory.pinned(pictures[0].size).reshape(pictures[0].shape)
            return min(median_ms(through_pinned), median_ms(lambda picture: picture))
        finally:
            memory.free()
