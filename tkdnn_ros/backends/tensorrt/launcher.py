"""Launches our kernels before and after the engine, and describes the model's head to them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.tensorrt import kernels
from tkdnn_ros.backends.tensorrt.buffers import BatchBuffers
from tkdnn_ros.backends.tensorrt.gpu import DeviceTensor, Gpu, Memory, cuda
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import Map, TensorView
from tkdnn_ros.models.model import Model, Preprocess
from tkdnn_ros.system.cuda_driver import cuda_major

_INPUT_ARGUMENTS = "PPiiiii"
_KERNELS = {
    "preprocess": ("preprocess", "PPP" + _INPUT_ARGUMENTS),
    "crop": ("preprocess", "P" + _INPUT_ARGUMENTS),
    "decode": ("boxes", "P" * 7),
    "nms": ("boxes", "P" * 9),
    "task_nms": ("boxes", "P" * 12),
    **dict.fromkeys(("masks", "semantic", "depth"), ("maps", "P" * 5)),
    "finish": ("maps", "P" * 3),
}
"""Each kernel's file, and the types of its arguments."""
_AFTER_THE_ENGINE = {
    "detect": ("decode", "nms"),
    "segment": ("decode", "task_nms", "masks", "finish"),
    "pose": ("decode", "task_nms"),
    "obb": ("decode", "task_nms"),
    "semantic": ("semantic", "finish"),
    "depth": ("depth", "finish"),
}
_PIXEL_BLOCK = (kernels.WARP, 8, 1)
_STRIPS_BYTES = 2 * _PIXEL_BLOCK[1] * kernels.STRIP_BYTES
_ROW_THREADS = 128
_MAP_THREADS = 256
_MAP_BLOCKS_PER_MULTIPROCESSOR = 4
_BOX_BYTES = 16
_KEY_BYTES = 8


Cubins = Mapping[str, bytes]
"""The compiled code of each kernel that a model needs, by the kernel's name."""


def compile_kernels(gpu: Gpu, model: Model, folders: Sequence[Path]) -> Cubins:
    """A model's kernels, from these folders of the cache or else from nvcc."""
    names = ("crop",) if model.head.vector else ("preprocess", *_AFTER_THE_ENGINE[model.head.task])
    return {name: kernels.cubin(_KERNELS[name][0], gpu.architecture, cuda_major(), folders) for name in names}


def _loaded(cubins: Cubins) -> dict[str, Any]:
    modules = {code: cuda.module_from_buffer(code) for code in set(cubins.values())}
    return {name: modules[code].get_function(name).prepare(_KERNELS[name][1]) for name, code in cubins.items()}


class _NetworkInput:
    """The engine's input, as the kernels that write it take it."""

    def __init__(self, preprocess: Preprocess, tensor: DeviceTensor, memory: Memory) -> None:
        channels, height, width = preprocess.shape
        self.grid = (math.ceil(width / _PIXEL_BLOCK[0]), math.ceil(height / _PIXEL_BLOCK[1]))
        form = (width, height, channels, int(preprocess.channels == "rgb"), int(tensor.dtype == np.float16))
        self.arguments = (memory.device_copy(preprocess.levels()), tensor.address, *form)


class CropLauncher:
    """The kernel that writes a second model's input. Use it inside `Gpu.current`."""

    def __init__(self, preprocess: Preprocess, tensor: DeviceTensor, cubins: Cubins) -> None:
        self._memory = Memory()
        self._kernels = _loaded(cubins)
        self._input = _NetworkInput(preprocess, tensor, self._memory)

    def launch(self, params_address: int, batch: int, stream: Any) -> None:
        """Enqueues the kernel for so many CROP_PARAMS."""
        grid = (*self._input.grid, batch)
        self._kernels["crop"].prepared_async_call(grid, _PIXEL_BLOCK, stream, params_address, *self._input.arguments)

    def close(self) -> None:
        self._kernels.clear()
        self._memory.free()


class KernelLauncher:
    """A detector's kernels. Use it inside `Gpu.current`. `tensors` holds the engine's memory."""

    def __init__(
        self, gpu: Gpu, model: Model, tensors: Mapping[str, DeviceTensor], max_batch: int, cubins: Cubins
    ) -> None:
        self._model = model
        self._tensors = tensors
        self._memory = Memory()
        self._kernels = _loaded(cubins)
        self._map_blocks = _MAP_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors
        try:
            self._allocate(max_batch)
        except BaseException:
            self.close()
            raise

    def _allocate(self, max_batch: int) -> None:
        memory = self._memory
        head = self._model.head
        described = _HeadStructs(self._model, self._tensors)
        self._input = _NetworkInput(self._model.preprocess, self._tensors[self._model.input_name], memory)
        self._clock = memory.device_copy(np.zeros(1, kernels.STAGE_CLOCK))
        if not head.is_dense:
            self._head = memory.device_copy(described.head(memory))
            self._candidates = (
                memory.device(max_batch * head.rows * _BOX_BYTES),
                memory.device(max_batch * head.rows * len(head.class_ids) * _KEY_BYTES),
                memory.device_copy(np.zeros(max_batch, kernels.COUNTS)),
            )
        if head.task != "detect":
            self._task = memory.device_copy(described.task())
            self._kept = memory.device_copy(np.zeros(max_batch, kernels.KEPT))

    def preprocess(self, buffers: BatchBuffers, batch: int, stream: Any) -> None:
        """Enqueues the kernel that turns a batch's frames into the engine's input."""
        grid = (*self._input.grid, batch)
        arguments = (buffers.address("frames"), buffers.address("taps"), self._clock, *self._input.arguments)
        shared = _STRIPS_BYTES if buffers.may_map else 0
        self._kernels["preprocess"].prepared_async_call(grid, _PIXEL_BLOCK, stream, *arguments, shared_size=shared)

    def postprocess(self, buffers: BatchBuffers, batch: int, stream: Any) -> None:
        """Enqueues the kernels that turn the engine's outputs into a batch's results."""
        for name in _AFTER_THE_ENGINE[self._model.head.task]:
            grid, threads, arguments = self._launch_of(name, buffers, batch)
            self._kernels[name].prepared_async_call(grid, (threads, 1, 1), stream, *arguments)

    def close(self) -> None:
        self._kernels.clear()
        self._memory.free()

    def _launch_of(self, name: str, buffers: BatchBuffers, batch: int) -> tuple[tuple[int, int], int, tuple[int, ...]]:
        """A kernel's grid, the threads of each block, and its arguments."""
        class_ids = buffers.address("class_ids")
        if name == "finish":
            return (batch, 1), 1, (self._kept, self._clock, buffers.results_address)
        if name in ("masks", "semantic", "depth"):
            assert buffers.task_results
            outputs = buffers.task_results.outputs_address
            return (self._map_blocks, batch), _MAP_THREADS, (self._task, outputs, class_ids, self._kept, self._clock)
        rules = (self._head, buffers.address("nms_config"), class_ids)
        work = (*self._candidates, self._clock)
        if name == "decode":
            return (math.ceil(self._model.head.rows / _ROW_THREADS), batch), _ROW_THREADS, (*rules, *work)
        more = (self._task, self._kept, buffers.task_results.table_address) if buffers.task_results else ()
        arguments = (*rules, buffers.address("frames"), *work, buffers.results_address, *more)
        return (batch, 1), kernels.NMS_THREADS, arguments


@dataclass(frozen=True)
class _HeadStructs:
    """Fills the structs for one model. It refuses a head that would read past the end of an output."""

    model: Model
    tensors: Mapping[str, DeviceTensor]

    def head(self, memory: Memory) -> NDArray[Any]:
        """A HEAD, whose tables are put into `memory`."""
        head = self.model.head
        levels = []
        first_row = 0
        for level in head.levels:
            rows = (level.cells, level.anchors)
            views = (
                self._view(level.boxes, 4, *rows),
                self._view(level.scores, 1 if level.class_index else len(head.class_ids), *rows),
                self._view(level.objectness, 1, *rows),
                self._view(level.class_index, 1, *rows),
            )
            levels.append((*views, first_row, first_row + len(level.priors), level.cells))
            first_row += len(level.priors)
        tables = (
            np.array(levels, kernels.LEVEL),
            np.concatenate([level.priors for level in head.levels]).astype(np.float32),
        )
        activations = (head.centre_activation, head.size_activation, head.objectness_activation, head.score_activation)
        codes = map(int, (head.rows, len(head.class_ids), head.corners, *activations, head.nms, head.max_candidates))
        return np.array((*map(memory.device_copy, tables), *codes, head.size_gain, head.nms_beta), kernels.HEAD)

    def task(self) -> NDArray[Any]:
        """A TASK, in which all that the head lacks is zero."""
        head = self.model.head
        task = np.zeros(1, kernels.TASK)
        task["is_oriented"] = head.task == "obb"
        task["class_count"] = len(head.class_ids)
        if head.extras:
            level = head.levels[0]
            task["extras"][0] = self._view(head.extras, head.extra_count, level.cells, level.anchors)
            task["level_cells"] = level.cells
            task["extra_count"] = head.extra_count
        if layout := head.map:
            task["map"][0] = self._view(_as_view(layout), layout.channels, layout.width, layout.height)
            task["map_channels"] = layout.channels
            task["meaning"] = int(layout.meaning)
            task["scale"] = layout.scale
            task["offset"] = layout.offset
        return task

    def _view(self, view: TensorView | None, *counts: int) -> tuple[int, ...]:
        """A VIEW of this many channels, cells and anchors."""
        if view is None:
            return (0, 0, 0, 0, 0, 0)
        tensor = self.tensors[view.output]
        size = math.prod(tensor.shape)
        strides = (view.channel_stride, view.cell_stride, view.anchor_stride)
        if view.offset + sum(stride * (count - 1) for stride, count in zip(strides, counts, strict=True)) >= size:
            raise TkdnnError(
                f"{self.model.name}: output {view.output}, of shape {tensor.shape}, is too small for its head. "
                "Check family and input_size."
            )
        return (tensor.address + view.offset * tensor.dtype.itemsize, int(tensor.dtype == np.float16), size, *strides)


def _as_view(layout: Map) -> TensorView:
    """A map whose columns are a view's cells, and whose rows are its anchors."""
    if layout.is_channels_last:
        return TensorView(layout.output, 0, 1, layout.channels, layout.width * layout.channels)
    return TensorView(layout.output, 0, layout.width * layout.height, 1, layout.width)
