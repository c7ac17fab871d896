"""A model's head as the kernels read it, with the addresses of the engine's outputs filled in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.tensorrt import structs
from tkdnn_ros.backends.tensorrt.gpu import DeviceTensor, Memory
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import Map, View
from tkdnn_ros.models.model import Model


@dataclass(frozen=True)
class HeadStructs:
    """Fills the structs for one model. It refuses a head that would read past the end of an output."""

    model: Model
    tensors: Mapping[str, DeviceTensor]

    def head(self, memory: Memory) -> NDArray[Any]:
        """A HEAD, whose tables are put into `memory`."""
        head, levels, first_row = self.model.head, [], 0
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
            np.array(levels, structs.LEVEL),
            np.concatenate([level.priors for level in head.levels]).astype(np.float32),
        )
        activations = (head.centre_activation, head.size_activation, head.objectness_activation, head.score_activation)
        codes = map(int, (head.rows, len(head.class_ids), head.corners, *activations, head.nms, head.max_candidates))
        return np.array((*map(memory.device_copy, tables), *codes, head.size_gain, head.nms_beta), structs.HEAD)

    def task(self) -> NDArray[Any]:
        """A TASK, in which all that the head lacks is zero."""
        head, task = self.model.head, np.zeros(1, structs.TASK)
        task["is_oriented"], task["class_count"] = head.task == "obb", len(head.class_ids)
        if head.extras:
            level = head.levels[0]
            task["extras"][0] = self._view(head.extras, head.extra_count, level.cells, level.anchors)
            task["level_cells"], task["extra_count"] = level.cells, head.extra_count
        if layout := head.map:
            task["map"][0] = self._view(_as_view(layout), layout.channels, layout.width, layout.height)
            task["map_channels"], task["meaning"] = layout.channels, int(layout.meaning)
            task["scale"], task["offset"] = layout.scale, layout.offset
        return task

    def _view(self, view: View | None, *counts: int) -> tuple[int, ...]:
        """A VIEW of this many channels, cells and anchors."""
        if view is None:
            return (0, 0, 0, 0, 0, 0)
        tensor = self.tensors[view.output]
        size, strides = math.prod(tensor.shape), (view.channel_stride, view.cell_stride, view.anchor_stride)
        if view.offset + sum(stride * (count - 1) for stride, count in zip(strides, counts, strict=True)) >= size:
            raise TkdnnError(
                f"{self.model.name}: output {view.output}, of shape {tensor.shape}, is too small for its head. "
                "Check family and input_size."
            )
        return (tensor.address + view.offset * tensor.dtype.itemsize, int(tensor.dtype == np.float16), size, *strides)


def _as_view(layout: Map) -> View:
    """A map whose columns are a view's cells, and whose rows are its anchors."""
    if layout.is_channels_last:
        return View(layout.output, 0, 1, layout.channels, layout.width * layout.channels)
    return View(layout.output, 0, layout.width * layout.height, 1, layout.width)
