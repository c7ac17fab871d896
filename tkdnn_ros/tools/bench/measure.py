"""The timed loops."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import cycle, islice
from time import perf_counter, process_time, sleep

from tkdnn_ros.detections import Detections
from tkdnn_ros.detector import Detector
from tkdnn_ros.frame import Pixels
from tkdnn_ros.system.jetson import BoardSampler
from tkdnn_ros.tools.bench.results import EndToEnd, Latency, Sustained

Detect = Callable[[Sequence[Pixels]], list[Detections]]

_WARM_UP_BATCHES = 3


def batches(pictures: Sequence[Pixels], size: int) -> Iterator[list[Pixels]]:
    endless = cycle(pictures)
    while True:
        yield list(islice(endless, size))


def one_at_a_time(detect: Detect, feed: Iterator[list[Pixels]], seconds: float, rate_hz: float = 0) -> EndToEnd:
    """Flat out, or with a batch starting `rate_hz` times a second."""
    for batch in islice(feed, _WARM_UP_BATCHES):
        detect(batch)
    times: list[float] = []
    timings, box_counts = [], []
    with BoardSampler() as sampler:
        began, cpu_began = perf_counter(), process_time()
        while not times or perf_counter() - began < seconds:
            batch = next(feed)
            start = perf_counter()
            results = detect(batch)
            times.append(perf_counter() - start)
            timings.append(results[0].timing)
            box_counts.append(sum(map(len, results)) / len(results))
            if rate_hz:
                sleep(max(0, min(len(times) / rate_hz, seconds) + began - perf_counter()))
        cpu_share = (process_time() - cpu_began) / (perf_counter() - began)
    stages = {
        name.removesuffix("_ms"): statistics.median(getattr(timing, name) for timing in timings)
        for name in asdict(timings[0])
        if name.endswith("_ms")
    }
    return EndToEnd(Latency.of(times), stages, statistics.fmean(box_counts), 100 * cpu_share, sampler.summary())


def overlapped(detector: Detector, feed: Iterator[list[Pixels]], seconds: float) -> Sustained:
    frames = 0
    with BoardSampler() as sampler:
        began = perf_counter()
        pending = detector.submit(next(feed))
        while perf_counter() - began < seconds:
            following = detector.submit(next(feed))
            frames += len(pending.result())
            pending = following
        frames += len(pending.result())
        fps = frames / (perf_counter() - began)
    board = sampler.summary()
    return Sustained(fps, board, board.mean_power_w / fps if board and board.mean_power_w else None)
