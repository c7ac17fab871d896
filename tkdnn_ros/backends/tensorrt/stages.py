"""Launches our kernels, before and after the engine."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tkdnn_ros.backends.tensorrt import structs
from tkdnn_ros.backends.tensorrt.gpu import DeviceTensor, Gpu, Memory, cuda
from tkdnn_ros.backends.tensorrt.lane import Lane
from tkdnn_ros.backends.tensorrt.nvcc import cubin
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import Level, View
from tkdnn_ros.models.model import Model

_ARGUMENTS = {"preprocess": "PPPPPiiiii", "decode": "P" * 7, "nms": "P" * 9}
KERNEL_NAMES = tuple(_ARGUMENTS)
_PIXEL_BLOCK = (32, 8, 1)
_ROW_BLOCK = (128, 1, 1)
_BOX_BYTES = 16
_KEY_BYTES = 8


class Stages:
    """Our kernels, set up for one model. Use it inside `Gpu.current`. `tensors` holds the engine's memory."""

    def __init__(
        self, gpu: Gpu, model: Model, tensors: Mapping[str, DeviceTensor], max_batch: int, folders: Sequence[Path]
    ) -> None:
        def kernel(name: str, arguments: str) -> Any:
            return cuda.module_from_buffer(cubin(name, gpu.architecture, folders)).get_function(name).prepare(arguments)

        self._model, self._tensors, self._memory = model, tensors, Memory()
        self._kernels = {name: kernel(name, arguments) for name, arguments in _ARGUMENTS.items()}
        try:
            self._allocate(max_batch)
        except BaseException:
            self.close()
            raise

    def _allocate(self, max_batch: int) -> None:
        model = self._model
        memory, head = self._memory, model.head
        self._levels = memory.device_copy(model.preprocess.levels())
        self._head = memory.device_copy(self._describe_head())
        self._clock = memory.device_copy(np.zeros(1, structs.STAGE_CLOCK))
        self._candidates = (
            memory.device(max_batch * head.rows * _BOX_BYTES),
            memory.device(max_batch * head.rows * len(head.class_ids) * _KEY_BYTES),
            memory.device_copy(np.zeros(max_batch, structs.COUNTS)),
        )

    def preprocess(self, lane: Lane, batch: int, stream: Any) -> None:
        preprocess, tensor = self._model.preprocess, self._tensors[self._model.input_name]
        channels, height, width = preprocess.shape
        grid = (math.ceil(width / _PIXEL_BLOCK[0]), math.ceil(height / _PIXEL_BLOCK[1]), batch)
        memory = (lane.address("frames"), lane.address("taps"), self._levels, tensor.address, self._clock)
        form = (width, height, channels, int(preprocess.channels == "rgb"), int(tensor.dtype == np.float16))
        self._kernels["preprocess"].prepared_async_call(grid, _PIXEL_BLOCK, stream, *memory, *form)

    def postprocess(self, lane: Lane, batch: int, stream: Any) -> None:
        rules = (self._head, lane.address("selection"), lane.address("class_ids"))
        work = (*self._candidates, self._clock)
        grid = (math.ceil(self._model.head.rows / _ROW_BLOCK[0]), batch)
        self._kernels["decode"].prepared_async_call(grid, _ROW_BLOCK, stream, *rules, *work)
        self._kernels["nms"].prepared_async_call(
            (batch, 1), (structs.NMS_THREADS, 1, 1), stream, *rules, lane.address("frames"), *work, lane.results_address
        )

    def close(self) -> None:
        self._kernels.clear()
        self._memory.free()

    def _describe_head(self) -> Any:
        head, levels, first_row = self._model.head, [], 0
        for level in head.levels:
            views = (
                self._describe_view(level, level.boxes, 4),
                self._describe_view(level, level.scores, 1 if level.class_index else len(head.class_ids)),
                self._describe_view(level, level.objectness, 1),
                self._describe_view(level, level.class_index, 1),
            )
            levels.append((*views, first_row, first_row + len(level.priors), level.cells))
            first_row += len(level.priors)
        tables = (
            np.array(levels, structs.LEVEL),
            np.concatenate([level.priors for level in head.levels]).astype(np.float32),
        )
        activations = (head.centre_activation, head.size_activation, head.objectness_activation, head.score_activation)
        codes = map(int, (head.rows, len(head.class_ids), head.corners, *activations, head.nms, head.max_candidates))
        return np.array((*map(self._memory.device_copy, tables), *codes, head.size_gain, head.nms_beta), structs.HEAD)

    def _describe_view(self, level: Level, view: View | None, channels: int) -> tuple[int, ...]:
        if view is None:
            return (0, 0, 0, 0, 0, 0)
        tensor = self._tensors[view.output]
        size, strides = math.prod(tensor.shape), (view.channel_stride, view.cell_stride, view.anchor_stride)
        counts = (channels, level.cells, level.anchors)
        if view.offset + sum(stride * (count - 1) for stride, count in zip(strides, counts, strict=True)) >= size:
            raise TkdnnError(
                f"{self._model.name}: output {view.output}, of shape {tensor.shape}, is too small for its head. "
                "Check family and input_size."
            )
        return (tensor.address + view.offset * tensor.dtype.itemsize, int(tensor.dtype == np.float16), size, *strides)
