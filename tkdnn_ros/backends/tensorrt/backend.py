"""Frames to boxes on the GPU: an upload, then one CUDA graph from preprocessing to the results."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from threading import Event, Lock
from typing import Any

import numpy as np

from tkdnn_ros.backends.interface import Selection, Slot
from tkdnn_ros.backends.tensorrt.cache import cache_folders
from tkdnn_ros.backends.tensorrt.cuda_graph import CudaGraph
from tkdnn_ros.backends.tensorrt.gpu import Gpu, cuda
from tkdnn_ros.backends.tensorrt.lane import Lane
from tkdnn_ros.backends.tensorrt.nvcc import cubin
from tkdnn_ros.backends.tensorrt.pins import Pins
from tkdnn_ros.backends.tensorrt.producers import Producers
from tkdnn_ros.backends.tensorrt.row_copier import RowCopier
from tkdnn_ros.backends.tensorrt.runner import NON_BLOCKING_STREAM, TensorRtRunner
from tkdnn_ros.backends.tensorrt.stages import Stages, kernel_names
from tkdnn_ros.backends.tensorrt.waiter import Waiter
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import ClosedError, GpuError
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options

_LANES = 2  # one batch uploads while the other runs


class _RunningBatch:
    """A batch on the GPU. Waiting for it does not keep other threads from the GPU."""

    def __init__(self, gpu: Gpu, waiter: Waiter, track: "_Track", size: int, previous: "_RunningBatch | None") -> None:
        self._gpu, self._waiter, self._track, self._size, self._previous = gpu, waiter, track, size, previous
        self._to_fetch = track.lane.to_fetch
        self._earliest_end = waiter.expect(size, previous is not None, self._to_fetch)
        self._finishing = Lock()
        self._detections: list[Detections] | None = None

    def ready(self) -> bool:
        with self._gpu.current():
            return self._detections is not None or self._track.finished.query()

    def result(self) -> list[Detections]:
        with self._finishing:
            if self._detections is None:
                if self._previous:
                    self._previous.result()  # it keeps its boxes for whoever asks later
                    self._previous = None
                with self._gpu.current(exclusive=False):
                    self._waiter.wait(self._track.finished, self._earliest_end)
                    while missing := self._track.lane.missing_room(self._size):
                        self._run_again(missing)
                    self._detections = self._track.lane.detections(self._size)
                timing = self._detections[0].timing
                self._waiter.learn(self._size, timing.device_ms / 1e3)
                if self._to_fetch:
                    self._waiter.learn_fetch(self._to_fetch, timing.upload_ms / 1e3)
                self._track.running = None  # last, since this hands the lane to the next batch
            return self._detections

    def _run_again(self, missing: int) -> None:
        """Runs the whole graph with more room for masks, since the next batch may have overwritten the outputs."""
        track = self._track
        graph = track.graphs[self._size]
        assert track.lane.task_results
        with self._gpu.current():
            track.lane.task_results.make_room(missing, graph.stream)
            graph.launch()
            track.finished.record(graph.stream)
        track.finished.synchronize()


@dataclass
class _Track:
    """A lane, with a graph for each batch size that reads it."""

    lane: Lane
    graphs: dict[int, CudaGraph]
    finished: Any
    running: _RunningBatch | None = None


class TensorRtBackend:
    """Runs batches on the GPU, two at a time. Any thread may use it."""

    def __init__(self, model: Model, options: Options, cancel: Event | None = None) -> None:
        self._gpu = gpu = Gpu(options.device)
        for name in kernel_names(model):  # a missing nvcc must not cost the minutes of an engine build
            cubin(name, gpu.architecture, cache_folders(options))
        self.runner = runner = TensorRtRunner(model.network, options, cancel, gpu)
        self._waiter, self._pins, self._copier = Waiter(), Pins(), RowCopier()
        self._submitting, self._is_closed = Lock(), False
        self._tracks: deque[_Track] = deque()
        self._parts = ExitStack()
        self._upload_stream: Any = None
        mapped = gpu.integrated if options.frame_memory == "auto" else options.frame_memory == "mapped"
        runner.identity["frame_memory"] = "mapped" if mapped else "device"
        try:
            with gpu.current():
                self._stages = Stages(gpu, model, runner.tensors, runner.max_batch, cache_folders(options))
                self._parts.callback(self._stages.close)
                self._upload_stream = cuda.Stream(NON_BLOCKING_STREAM)
                self._producers = Producers(options.device)
                self._parts.callback(self._producers.close)
                for _ in range(_LANES):
                    self._add_track(Lane(model, runner.max_batch, mapped, self._copier), Selection.of(model, options))
        except BaseException:
            self.close()
            raise

    def submit(self, slots: Sequence[Slot]) -> _RunningBatch:
        with self._submitting:
            self._check_open()
            latest, track = self._tracks[0], self._tracks[-1]
            if running := track.running:
                running.result()
            with self._gpu.current():
                frames = [slot.frame for slot in slots]
                self._producers.wait_for(frames, self._upload_stream)
                track.lane.upload(slots, self._upload_stream, self._pins.hold(frames))
                self.runner.stream.wait_for_event(track.lane.uploaded)
                track.graphs[len(slots)].launch()
                track.finished.record(self.runner.stream)
                track.running = batch = _RunningBatch(self._gpu, self._waiter, track, len(slots), latest.running)
                self._tracks.rotate()
            return batch

    def pin(self, memory: Pixels) -> None:
        with self._submitting:
            self._check_open()
            with self._gpu.current():
                self._pins.pin(memory)

    def unpin(self, memory: Pixels) -> None:
        with self._submitting:
            self._check_open()
            with self._gpu.current():
                self._upload_stream.synchronize()
                self._pins.unpin(memory)

    def close(self) -> None:
        with self._submitting, suppress(GpuError):  # a failed GPU has nothing left to give back
            self._is_closed = True
            for running in filter(None, [track.running for track in self._tracks]):
                running.result()
            with self._gpu.current():
                if self._upload_stream is not None:
                    self._upload_stream.synchronize()
                self._pins.close()
                self._parts.close()
                for track in self._tracks:
                    track.graphs.clear()
                    track.finished = None
                self._upload_stream = None
        self._copier.close()
        self.runner.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError

    def _add_track(self, lane: Lane, selection: Selection) -> None:
        """Captures all batch sizes up front, so that no frame ever waits for a capture."""
        self._parts.callback(lane.close)
        # A blocking event lets the waiting thread sleep, where CUDA's default would spin on a core.
        self._tracks.append(
            _Track(lane, {}, cuda.Event(cuda.event_flags.BLOCKING_SYNC | cuda.event_flags.DISABLE_TIMING))
        )
        runner, blank = self.runner, Slot(Frame.from_array(np.zeros((1, 1), np.uint8)), selection)
        lane.upload([blank] * runner.max_batch, runner.stream)
        for batch in range(1, runner.max_batch + 1):
            self._tracks[-1].graphs[batch] = graph = CudaGraph(runner.stream, partial(self._enqueue, lane, batch))
            self._parts.callback(graph.close)

    def _enqueue(self, lane: Lane, batch: int) -> None:
        self._stages.preprocess(lane, batch, self.runner.stream)
        self.runner.enqueue(batch)
        self._stages.postprocess(lane, batch, self.runner.stream)
