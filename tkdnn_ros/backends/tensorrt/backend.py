"""Frames to boxes on the GPU: an upload, then one CUDA graph from preprocessing to the results."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from threading import Event, Lock
from typing import Any

import numpy as np

from tkdnn_ros.backends.interface import BatchItem, NmsConfig, Upload
from tkdnn_ros.backends.tensorrt.buffers import BatchBuffers
from tkdnn_ros.backends.tensorrt.cache import cache_folders
from tkdnn_ros.backends.tensorrt.gpu import CudaGraph, DevicePool, Gpu, Pins, Producers, cuda, sleeping_event
from tkdnn_ros.backends.tensorrt.launcher import KernelLauncher, compile_kernels
from tkdnn_ros.backends.tensorrt.runner import NON_BLOCKING_STREAM, TensorRtRunner
from tkdnn_ros.backends.tensorrt.upload import RowCopier
from tkdnn_ros.backends.tensorrt.waiter import Waiter
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import ClosedError, GpuError
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options

_BATCHES_IN_FLIGHT = 2  # one batch uploads while the other runs


class _RunningBatch:
    """A batch on the GPU. Waiting for it does not keep other threads from the GPU."""

    def __init__(
        self, gpu: Gpu, waiter: Waiter, graph_set: "_GraphSet", size: int, previous: "_RunningBatch | None"
    ) -> None:
        self._gpu = gpu
        self._waiter = waiter
        self._graph_set = graph_set
        self._size = size
        self._previous = previous
        self._to_fetch = graph_set.buffers.to_fetch
        self._earliest_end = waiter.expect(size, previous is not None, self._to_fetch)
        self._uploads = graph_set.buffers.uploads
        self._finishing = Lock()
        self._detections: list[Detections] | None = None

    def ready(self) -> bool:
        with self._gpu.current():
            return self._detections is not None or self._graph_set.finished.query()

    def result(self) -> list[Detections]:
        with self._finishing:
            if self._detections is None:
                if self._previous:
                    self._previous.result()  # it keeps its boxes for whoever asks later
                    self._previous = None
                with self._gpu.current(exclusive=False):
                    self._waiter.wait(self._graph_set.finished, self._earliest_end)
                    while missing := self._graph_set.buffers.missing_room(self._size):
                        self._run_again(missing)
                    self._detections = self._graph_set.buffers.detections(self._size)
                timing = self._detections[0].timing
                self._waiter.learn(self._size, timing.device_ms / 1e3)
                if self._to_fetch:
                    self._waiter.learn_fetch(self._to_fetch, timing.upload_ms / 1e3)
                self._graph_set.running = None  # last, since this hands the buffers to the next batch
            return self._detections

    def uploads(self) -> list[Upload | None]:
        return self._uploads or [None] * self._size

    def _run_again(self, missing: int) -> None:
        """Runs the whole graph with more room for masks, since the next batch may have overwritten the outputs."""
        graph_set = self._graph_set
        graph = graph_set.graphs[self._size]
        assert graph_set.buffers.task_results
        with self._gpu.current():
            graph_set.buffers.task_results.make_room(missing, graph.stream)
            graph.launch()
            graph_set.finished.record(graph.stream)
        graph_set.finished.synchronize()


@dataclass
class _GraphSet:
    """One batch's buffers, with a graph for each batch size that reads them."""

    buffers: BatchBuffers
    graphs: dict[int, CudaGraph]
    finished: Any
    running: _RunningBatch | None = None


class TensorRtBackend:
    """Runs batches on the GPU, two at a time. Any thread may use it."""

    def __init__(self, model: Model, options: Options, cancel: Event | None = None) -> None:
        self._gpu = gpu = Gpu(options.device)
        cubins = compile_kernels(gpu, model, cache_folders(options))  # a missing nvcc must not cost a build
        self.runner = runner = TensorRtRunner(model.network, options, cancel, gpu)
        self._waiter = Waiter()
        self._pins = Pins()
        self._copier = RowCopier()
        self._submitting = Lock()
        self._is_closed = False
        self._graph_sets: deque[_GraphSet] = deque()
        self._parts = ExitStack()
        self._upload_stream: Any = None
        mapped = gpu.integrated if options.frame_memory == "auto" else options.frame_memory == "mapped"
        # The batches' own memory takes turns, so a second model needs each frame whole, in memory that outlasts them.
        self.frame_pool = DevicePool() if options.reid_model or options.classifier else None
        mapped = mapped and self.frame_pool is None
        runner.identity["frame_memory"] = "mapped" if mapped else "device"
        try:
            with gpu.current():
                self._launcher = KernelLauncher(gpu, model, runner.tensors, runner.max_batch, cubins)
                self._parts.callback(self._launcher.close)
                self._upload_stream = cuda.Stream(NON_BLOCKING_STREAM)
                self._producers = Producers(options.device)
                self._parts.callback(self._producers.close)
                if self.frame_pool:
                    self._parts.callback(self.frame_pool.close)
                for _ in range(_BATCHES_IN_FLIGHT):
                    buffers = BatchBuffers(model, runner.max_batch, mapped, self._copier, self.frame_pool)
                    self._add_graph_set(buffers, NmsConfig.of(model, options))
        except BaseException:
            self.close()
            raise

    def submit(self, items: Sequence[BatchItem]) -> _RunningBatch:
        with self._submitting:
            self._check_open()
            latest = self._graph_sets[0]
            graph_set = self._graph_sets[-1]
            if running := graph_set.running:
                running.result()
            with self._gpu.current():
                frames = [item.frame for item in items]
                self._producers.wait_for(frames, self._upload_stream)
                graph_set.buffers.upload(items, self._upload_stream, self._pins.hold(frames))
                self.runner.stream.wait_for_event(graph_set.buffers.uploaded)
                graph_set.graphs[len(items)].launch()
                graph_set.finished.record(self.runner.stream)
                batch = _RunningBatch(self._gpu, self._waiter, graph_set, len(items), latest.running)
                graph_set.running = batch
                self._graph_sets.rotate()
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
            for running in filter(None, [graph_set.running for graph_set in self._graph_sets]):
                running.result()
            with self._gpu.current():
                if self._upload_stream is not None:
                    self._upload_stream.synchronize()
                self._pins.close()
                self._parts.close()
                for graph_set in self._graph_sets:
                    graph_set.graphs.clear()
                    graph_set.finished = None
                self._upload_stream = None
        self._copier.close()
        self.runner.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError

    def _add_graph_set(self, buffers: BatchBuffers, nms_config: NmsConfig) -> None:
        """Captures all batch sizes up front, so that no frame ever waits for a capture."""
        self._parts.callback(buffers.close)
        self._graph_sets.append(_GraphSet(buffers, {}, sleeping_event()))
        runner = self.runner
        blank = BatchItem(Frame.from_array(np.zeros((1, 1), np.uint8)), nms_config)
        buffers.upload([blank] * runner.max_batch, runner.stream)
        for batch in range(1, runner.max_batch + 1):
            graph = CudaGraph(runner.stream, partial(self._enqueue, buffers, batch), runner.can_capture)
            self._graph_sets[-1].graphs[batch] = graph
            self._parts.callback(graph.close)

    def _enqueue(self, buffers: BatchBuffers, batch: int) -> None:
        self._launcher.preprocess(buffers, batch, self.runner.stream)
        self.runner.enqueue(batch)
        self._launcher.postprocess(buffers, batch, self.runner.stream)
