"""Boxes to vectors on the GPU: one kernel cuts and resizes all crops, from frames that are there already."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from threading import Event, Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.interface import MAX_CROPS, Crop, Upload
from tkdnn_ros.backends.tensorrt import kernels
from tkdnn_ros.backends.tensorrt.cache import cache_folders
from tkdnn_ros.backends.tensorrt.gpu import DevicePool, Gpu, Memory, Producers, cuda, sleeping_event
from tkdnn_ros.backends.tensorrt.launcher import CropLauncher, compile_kernels
from tkdnn_ros.backends.tensorrt.runner import TensorRtRunner
from tkdnn_ros.backends.tensorrt.upload import crop_params, kind_of
from tkdnn_ros.errors import ClosedError, GpuError
from tkdnn_ros.frame import DeviceFrame, Frame
from tkdnn_ros.models.head import Tensor
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options

_BATCHES_IN_FLIGHT = 2
_PARAMS_BYTES = kernels.CROP_PARAMS.itemsize
# Each batch size costs a context and a graph, so a batch is filled up to the next of these.
_BATCH_SIZES = (4, 8, 16, 32, 64)


@dataclass
class _CropBuffers:
    """The host's side of one submission."""

    params: NDArray[np.uint8]
    outputs: NDArray[Any]
    finished: Any
    running: "_RunningCrops | None" = None


class _RunningCrops:
    """Crops on the GPU. It keeps their frames' memory from being used again until they are done."""

    def __init__(self, gpu: Gpu, buffers: _CropBuffers, count: int, uploads: list[Upload]) -> None:
        self._gpu = gpu
        self._buffers = buffers
        self._count = count
        self._uploads = uploads
        self._finishing = Lock()
        self._outputs: Tensor | None = None

    def ready(self) -> bool:
        with self._finishing:
            if self._outputs is not None:
                return True
            with self._gpu.current(exclusive=False):
                return bool(self._buffers.finished.query())

    def result(self) -> Tensor:
        with self._finishing:
            if self._outputs is None:
                with self._gpu.current(exclusive=False):
                    self._buffers.finished.synchronize()
                self._outputs = self._buffers.outputs[: self._count].astype(np.float32)
                self._uploads = []
                self._buffers.running = None  # last, since this hands the buffers to the next batch
            return self._outputs


class TensorRtCropBackend:
    """Runs a second model on a stream of its own, so that the detector's batches never queue behind it."""

    def __init__(self, model: Model, options: Options, cancel: Event | None = None) -> None:
        self._gpu = gpu = Gpu(options.device)
        cubins = compile_kernels(gpu, model, cache_folders(options))  # a missing nvcc must not cost a build
        self.runner = runner = TensorRtRunner(model.network, options, cancel, gpu)
        self._preprocess = model.preprocess
        self._submitting = Lock()
        self._is_closed = False
        self._buffers: deque[_CropBuffers] = deque()
        self._parts = ExitStack()
        self._sizes = [size for size in _BATCH_SIZES if size < runner.max_batch] + [runner.max_batch]
        try:
            with gpu.current():
                self._launcher = CropLauncher(model.preprocess, runner.tensors[model.input_name], cubins)
                self._parts.callback(self._launcher.close)
                self._producers = Producers(options.device)
                self._parts.callback(self._producers.close)
                self._allocate(model)
                for size in self._sizes:  # captured up front, so that no frame ever waits for a capture
                    runner.graph(size)
        except BaseException:
            self.close()
            raise

    def submit(self, crops: Sequence[Crop]) -> _RunningCrops:
        with self._submitting:
            if self._is_closed:
                raise ClosedError
            buffers = self._buffers[-1]
            if running := buffers.running:
                running.result()
            with self._gpu.current():
                uploads = self._uploads(crops)
                params = b"".join([crop_params(uploads[crop.frame], crop.view, self._preprocess) for crop in crops])
                buffers.params.data[: len(params)] = params
                self._enqueue(buffers, len(crops))
            buffers.running = running = _RunningCrops(self._gpu, buffers, len(crops), list(uploads.values()))
            self._buffers.rotate()
            return running

    def wait(self) -> None:
        for running in filter(None, [buffers.running for buffers in list(self._buffers)]):
            running.result()

    def close(self) -> None:
        with self._submitting, suppress(GpuError):  # a failed GPU has nothing left to give back
            self._is_closed = True
            self.wait()
            with self._gpu.current():
                self._parts.close()
                for buffers in self._buffers:
                    buffers.finished = None
        self.runner.close()

    def _allocate(self, model: Model) -> None:
        assert model.head.vector is not None
        memory = Memory()
        self._parts.callback(memory.free)
        self.frame_pool = DevicePool()
        self._parts.callback(self.frame_pool.close)
        self._output = self.runner.tensors[model.head.vector.output]
        self._params_address = memory.device(MAX_CROPS * _PARAMS_BYTES)
        for _ in range(_BATCHES_IN_FLIGHT):
            params = memory.pinned(MAX_CROPS * _PARAMS_BYTES)
            outputs = memory.pinned(MAX_CROPS * model.head.vector.size, self._output.dtype)
            self._buffers.append(_CropBuffers(params, outputs.reshape(MAX_CROPS, -1), sleeping_event()))

    def _uploads(self, crops: Sequence[Crop]) -> dict[Frame, Upload]:
        """Where each frame lies on the GPU. Only one that no detector has left there is uploaded."""
        given = {crop.frame: crop.upload for crop in crops}
        self._producers.wait_for(given, self.runner.stream)
        return {frame: upload or self._upload(frame) for frame, upload in given.items()}

    def _upload(self, frame: Frame) -> Upload:
        if isinstance(frame, DeviceFrame):
            return Upload(frame.rows, kind_of(frame))
        block = self.frame_pool.take(frame.rows.nbytes)
        cuda.memcpy_htod_async(block.address, frame.rows, self.runner.stream)
        return Upload(block, kind_of(frame))

    def _enqueue(self, buffers: _CropBuffers, count: int) -> None:
        runner = self.runner
        cuda.memcpy_htod_async(self._params_address, buffers.params[: count * _PARAMS_BYTES], runner.stream)
        for start in range(0, count, runner.max_batch):
            batch = min(count - start, runner.max_batch)
            self._launcher.launch(self._params_address + start * _PARAMS_BYTES, batch, runner.stream)
            runner.graph(next(size for size in self._sizes if size >= batch)).launch()
            cuda.memcpy_dtoh_async(buffers.outputs[start : start + batch], self._output.address, runner.stream)
        buffers.finished.record(runner.stream)
