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


def copy_floor_ms(runner: TensorRtRunner, images: Sequence[Pixels]) -> float:
    """The better median of a copy through pinned memory and a pageable copy. The images have one size."""
    memory = Memory()
    stream = runner.stream

    def median_ms(staged: Callable[[Pixels], Pixels]) -> float:
        times = []
        for image in islice(cycle(images), _REPEATS):
            start = perf_counter()
            cuda.memcpy_htod_async(target, staged(image), stream)
            stream.synchronize()
            times.append(perf_counter() - start)
        return statistics.median(times) * 1e3

    def through_pinned(image: Pixels) -> Pixels:
        np.copyto(pinned, image)
        return pinned

    with runner.gpu.current():
        try:
            target = memory.device(images[0].size)
            pinned = memory.pinned(images[0].size).reshape(images[0].shape)
            return min(median_ms(through_pinned), median_ms(lambda image: image))
        finally:
            memory.free()
