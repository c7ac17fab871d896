"""Frames to boxes on the GPU: an upload, then one CUDA graph from preprocessing to NMS."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any

import numpy as np

from tkdnn_ros.backends.interface import Selection
from tkdnn_ros.backends.tensorrt.cache import cache_folders
from tkdnn_ros.backends.tensorrt.cuda_graph import CudaGraph
from tkdnn_ros.backends.tensorrt.gpu import Gpu, cuda
from tkdnn_ros.backends.tensorrt.lane import Lane
from tkdnn_ros.backends.tensorrt.pins import Pins
from tkdnn_ros.backends.tensorrt.row_copier import RowCopier
from tkdnn_ros.backends.tensorrt.runner import NON_BLOCKING_STREAM, TensorRtRunner
from tkdnn_ros.backends.tensorrt.stages import Stages
from tkdnn_ros.backends.tensorrt.waiter import Waiter
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import ClosedError, GpuError
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options

_LANES = 2  # one batch uploads while the other runs


class _RunningBatch:
    def __init__(self, gpu: Gpu, waiter: Waiter, track: "_Track", size: int) -> None:
        self._gpu, self._waiter, self._track, self._size = gpu, waiter, track, size
        self._earliest_end = waiter.expect(size)
        self._detections: list[Detections] | None = None

    def ready(self) -> bool:
        with self._gpu.current():
            return self._detections is not None or self._track.finished.query()

    def result(self) -> list[Detections]:
        with self._gpu.current():
            if self._detections is None:
                self._waiter.wait(self._track.finished, self._earliest_end)
                self._detections = self._track.lane.detections(self._size)
                self._waiter.learn(self._size, self._detections[0].timing.device_ms / 1e3)
                self._track.running = None
            return self._detections


@dataclass
class _Track:
    """A lane, with a graph for each batch size that reads it."""

    lane: Lane
    graphs: dict[int, CudaGraph]
    finished: Any
    running: _RunningBatch | None = None


class TensorRtBackend:
    def __init__(self, model: Model, options: Options, cancel: Event | None = None) -> None:
        self.runner = runner = TensorRtRunner(model.network, options, cancel)
        self._gpu = gpu = runner.gpu
        self._waiter = Waiter()
        self._pins = Pins()
        self._is_closed = False
        mapped = gpu.integrated if options.frame_memory == "auto" else options.frame_memory == "mapped"
        runner.identity["frame_memory"] = "mapped" if mapped else "device"
        with gpu.current():
            self._stages = Stages(gpu, model, runner.tensors, runner.max_batch, cache_folders(options))
            self._upload_stream = cuda.Stream(NON_BLOCKING_STREAM)
            self._copier = RowCopier()
            lanes = [Lane(model, runner.max_batch, mapped, self._copier) for _ in range(_LANES)]
            self._tracks = deque(self._capture(lane, Selection.of(model, options)) for lane in lanes)

    def submit(self, frames: Sequence[Frame], selection: Selection) -> _RunningBatch:
        with self._open_gpu():
            stream = self.runner.stream
            self._tracks.rotate()
            track = self._tracks[0]
            if track.running:
                track.running.result()  # it keeps its boxes for whoever asks later
            track.lane.upload(frames, selection, self._upload_stream, self._pins.hold(frames))
            stream.wait_for_event(track.lane.uploaded)
            track.graphs[len(frames)].launch()
            track.finished.record(stream)
            track.running = _RunningBatch(self._gpu, self._waiter, track, len(frames))
            return track.running

    def pin(self, memory: Pixels) -> None:
        with self._open_gpu():
            self._pins.add(memory)

    def unpin(self, memory: Pixels) -> None:
        with self._open_gpu():
            self._upload_stream.synchronize()
            self._pins.remove(memory)

    def close(self) -> None:
        self._is_closed = True
        with suppress(GpuError), self._gpu.current():  # a failed GPU has nothing left to give back
            self._upload_stream.synchronize()
            self._pins.close()
            for track in self._tracks:
                if track.running:
                    track.running.result()
                for graph in track.graphs.values():
                    graph.close()
                track.graphs.clear()
                track.lane.close()
                track.finished = None
            self._stages.close()
            self._upload_stream = None
        self._copier.close()
        self.runner.close()

    @contextmanager
    def _open_gpu(self) -> Iterator[None]:
        with self._gpu.current():
            if self._is_closed:
                raise ClosedError
            yield

    def _capture(self, lane: Lane, selection: Selection) -> _Track:
        """All batch sizes up front, so that no frame ever waits for a capture."""
        runner = self.runner
        lane.upload([Frame.from_array(np.zeros((1, 1), np.uint8))] * runner.max_batch, selection, runner.stream)
        sizes = range(1, runner.max_batch + 1)
        graphs = {batch: CudaGraph(runner.stream, partial(self._enqueue, lane, batch)) for batch in sizes}
        # A blocking event lets the waiting thread sleep, where CUDA's default would spin on a core.
        return _Track(lane, graphs, cuda.Event(cuda.event_flags.BLOCKING_SYNC | cuda.event_flags.DISABLE_TIMING))

    def _enqueue(self, lane: Lane, batch: int) -> None:
        self._stages.preprocess(lane, batch, self.runner.stream)
        self.runner.enqueue(batch)
        self._stages.postprocess(lane, batch, self.runner.stream)
