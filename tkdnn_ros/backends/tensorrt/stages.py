"""Launches our kernels, before and after the engine."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tkdnn_ros.backends.tensorrt import structs
from tkdnn_ros.backends.tensorrt.gpu import DeviceTensor, Gpu, Memory, cuda
from tkdnn_ros.backends.tensorrt.head_structs import HeadStructs
from tkdnn_ros.backends.tensorrt.lane import Lane
from tkdnn_ros.backends.tensorrt.nvcc import cubin
from tkdnn_ros.models.model import Model

_ARGUMENTS = {
    "preprocess": "PPPPPiiiii",
    "decode": "P" * 7,
    "nms": "P" * 9,
    "task_nms": "P" * 12,
    **dict.fromkeys(("masks", "semantic", "depth"), "P" * 5),
    "finish": "P" * 3,
}
_AFTER_THE_ENGINE = {
    "detect": ("decode", "nms"),
    "segment": ("decode", "task_nms", "masks", "finish"),
    "pose": ("decode", "task_nms"),
    "obb": ("decode", "task_nms"),
    "semantic": ("semantic", "finish"),
    "depth": ("depth", "finish"),
}
_PIXEL_BLOCK = (structs.WARP, 8, 1)
_STRIPS_BYTES = 2 * _PIXEL_BLOCK[1] * structs.STRIP_BYTES
_ROW_THREADS = 128
_MAP_THREADS = 256
_MAP_BLOCKS_PER_MULTIPROCESSOR = 4
_BOX_BYTES = 16
_KEY_BYTES = 8


def kernel_names(model: Model) -> tuple[str, ...]:
    """The kernels that a model needs, in the order in which they run."""
    return ("preprocess", *_AFTER_THE_ENGINE[model.head.task])


class Stages:
    """Our kernels, set up for one model. Use it inside `Gpu.current`. `tensors` holds the engine's memory."""

    def __init__(
        self, gpu: Gpu, model: Model, tensors: Mapping[str, DeviceTensor], max_batch: int, folders: Sequence[Path]
    ) -> None:
        def kernel(name: str) -> Any:
            module = cuda.module_from_buffer(cubin(name, gpu.architecture, folders))
            return module.get_function(name).prepare(_ARGUMENTS[name])

        self._model, self._tensors, self._memory = model, tensors, Memory()
        self._kernels = {name: kernel(name) for name in kernel_names(model)}
        self._map_blocks = _MAP_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors
        try:
            self._allocate(max_batch)
        except BaseException:
            self.close()
            raise

    def _allocate(self, max_batch: int) -> None:
        memory, head, described = self._memory, self._model.head, HeadStructs(self._model, self._tensors)
        self._levels = memory.device_copy(self._model.preprocess.levels())
        self._clock = memory.device_copy(np.zeros(1, structs.STAGE_CLOCK))
        if not head.is_dense:
            self._head = memory.device_copy(described.head(memory))
            self._candidates = (
                memory.device(max_batch * head.rows * _BOX_BYTES),
                memory.device(max_batch * head.rows * len(head.class_ids) * _KEY_BYTES),
                memory.device_copy(np.zeros(max_batch, structs.COUNTS)),
            )
        if head.task != "detect":
            self._task = memory.device_copy(described.task())
            self._kept = memory.device_copy(np.zeros(max_batch, structs.KEPT))

    def preprocess(self, lane: Lane, batch: int, stream: Any) -> None:
        """Puts the way from a lane's frames to the engine's input on the stream."""
        preprocess, tensor = self._model.preprocess, self._tensors[self._model.input_name]
        channels, height, width = preprocess.shape
        grid = (math.ceil(width / _PIXEL_BLOCK[0]), math.ceil(height / _PIXEL_BLOCK[1]), batch)
        memory = (lane.address("frames"), lane.address("taps"), self._levels, tensor.address, self._clock)
        form = (width, height, channels, int(preprocess.channels == "rgb"), int(tensor.dtype == np.float16))
        shared = _STRIPS_BYTES if lane.may_map else 0
        self._kernels["preprocess"].prepared_async_call(grid, _PIXEL_BLOCK, stream, *memory, *form, shared_size=shared)

    def postprocess(self, lane: Lane, batch: int, stream: Any) -> None:
        """Puts the way from the engine's outputs to a lane's results on the stream."""
        for name in _AFTER_THE_ENGINE[self._model.head.task]:
            grid, threads, arguments = self._launch_of(name, lane, batch)
            self._kernels[name].prepared_async_call(grid, (threads, 1, 1), stream, *arguments)

    def close(self) -> None:
        self._kernels.clear()
        self._memory.free()

    def _launch_of(self, name: str, lane: Lane, batch: int) -> tuple[tuple[int, int], int, tuple[int, ...]]:
        """A kernel's grid, the threads of each block, and its arguments."""
        class_ids = lane.address("class_ids")
        if name == "finish":
            return (batch, 1), 1, (self._kept, self._clock, lane.results_address)
        if name in ("masks", "semantic", "depth"):
            assert lane.task_results
            canvases = lane.task_results.canvases_address
            return (self._map_blocks, batch), _MAP_THREADS, (self._task, canvases, class_ids, self._kept, self._clock)
        rules, work = (self._head, lane.address("selection"), class_ids), (*self._candidates, self._clock)
        if name == "decode":
            return (math.ceil(self._model.head.rows / _ROW_THREADS), batch), _ROW_THREADS, (*rules, *work)
        more = (self._task, self._kept, lane.task_results.table_address) if lane.task_results else ()
        return (batch, 1), structs.NMS_THREADS, (*rules, lane.address("frames"), *work, lane.results_address, *more)
