"""The host memory in which the kernels leave a batch's keypoints, angles, masks or maps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.pinned_pool import PinnedPool
from tkdnn_ros.backends.tensorrt import structs
from tkdnn_ros.backends.tensorrt.gpu import Memory, cuda, mapped_address
from tkdnn_ros.backends.tensorrt.pins import Pins
from tkdnn_ros.backends.viewpoint import Viewpoint
from tkdnn_ros.detections import Detections
from tkdnn_ros.frame import Pixels
from tkdnn_ros.images.masks import WORD_BITS
from tkdnn_ros.models.head import Head, Meaning
from tkdnn_ros.models.head_values import Floats
from tkdnn_ros.options import MAX_DETECTIONS

# Masks start with room for eight that fill the view. Room for the most that there can be would be 125 times that.
_PIXEL_BYTES = {"segment": 1, "semantic": 2, "depth": 4}
_ALIGNMENT = 256
_MOST_LENT_BYTES = 64 << 20


class TaskResults:
    """A lane's results other than boxes: a table of extras, and a canvas for each slot. Use it in `Gpu.current`."""

    def __init__(self, head: Head, max_batch: int) -> None:
        self._head, self._memory, self._canvas_memory = head, Memory(), Memory()
        shape = (max_batch, MAX_DETECTIONS, 5 if head.task == "obb" else head.extra_count)
        table = self._memory.pinned(max(1, math.prod(shape)), np.float32)
        self._table, self.table_address = table[: math.prod(shape)].reshape(shape), mapped_address(table)
        self._described = self._memory.pinned(max_batch, structs.CANVAS)
        self.canvases_address = self._memory.device(self._described.nbytes)
        self._viewpoints: Sequence[Viewpoint] = ()
        self._pool: Pixels = np.empty(0, np.uint8)
        self._canvases: list[Pixels] = []
        self._least_bytes = 0
        self._pins = Pins()
        self._lender = PinnedPool(self._pins, _MOST_LENT_BYTES)
        self._lent: dict[int, Pixels] = {}

    def lay_out(self, viewpoints: Sequence[Viewpoint], stream: Any) -> None:
        """Gives each slot a canvas for its view. A dense head then needs `renew_maps` for each batch."""
        self._viewpoints = viewpoints
        if self._head.map is None:
            return
        needs = [each.size[0] * each.size[1] * _PIXEL_BYTES[self._head.task] for each in viewpoints]
        ends = np.cumsum([-(-max(need, self._least_bytes) // _ALIGNMENT) * _ALIGNMENT for need in needs])
        if ends[-1] > len(self._pool):
            self._pool, self._canvases = np.empty(0, np.uint8), []
            self._canvas_memory.free()
            self._pool = self._canvas_memory.pinned(int(ends[-1]))
        self._canvases = np.split(self._pool, ends)[:-1]
        for slot, (canvas, viewpoint) in enumerate(zip(self._canvases, viewpoints, strict=True)):
            self._described[slot] = (mapped_address(canvas), len(canvas), *viewpoint.size, *viewpoint.sampling)
        if not self._head.is_dense:
            cuda.memcpy_htod_async(self.canvases_address, self._described.view(np.uint8), stream)

    def renew_maps(self, stream: Any) -> None:
        """Has each slot's next map written to memory that its result can keep, or to its canvas if there is none."""
        self._lent = {}
        for slot, canvas in enumerate(self._canvases):
            lent, address = self._lender.take(len(canvas)), None
            if lent is not None and (address := self._pins.device_address(lent)):
                self._lent[slot] = lent
            self._described["data"][slot] = address or mapped_address(canvas)
        cuda.memcpy_htod_async(self.canvases_address, self._described.view(np.uint8), stream)

    def missing_room(self, boxes: Sequence[Floats]) -> int:
        """The bytes that a canvas needs if the masks of some slot's boxes did not fit, or else 0."""
        if self._head.task != "segment":
            return 0
        regions = (viewpoint.mask_regions(xyxy) for viewpoint, xyxy in zip(self._viewpoints, boxes, strict=False))
        needs = (4 * int(_word_shapes(each).prod(axis=1).sum()) for each in regions)
        return max((need for need, canvas in zip(needs, self._canvases, strict=False) if need > len(canvas)), default=0)

    def make_room(self, missing: int, stream: Any) -> None:
        """Enlarges the canvases with some to spare, so that a growing crowd does not need it each frame."""
        self._least_bytes = missing * 3 // 2
        self.lay_out(self._viewpoints, stream)

    def added_to(self, found: Detections, slot: int, xyxy: Floats) -> Detections:
        """A slot's boxes with its other results. `xyxy` is in the view's pixels."""
        viewpoint, rows = self._viewpoints[slot], self._table[slot, : len(found)]
        if self._head.is_dense:
            own = self._lent.pop(slot) if slot in self._lent else self._canvases[slot].copy()
            return viewpoint.with_maps(found, **self._maps(own, *viewpoint.size))
        if self._head.task == "segment":
            regions = viewpoint.mask_regions(xyxy)
            shapes = _word_shapes(regions)
            starts = np.cumsum([0, *shapes.prod(axis=1)]).tolist()
            words = self._canvases[slot].view(np.uint32)[: starts[-1]].copy()
            parts = zip(starts, starts[1:], shapes.tolist(), strict=False)
            found = viewpoint.with_masks(found, regions, [words[start:end].reshape(to) for start, end, to in parts])
        return viewpoint.with_extras(found, rows)

    def close(self) -> None:
        self._canvases, self._lent = [], {}
        self._pins.close()
        self._canvas_memory.free()
        self._memory.free()

    def _maps(self, canvas: Pixels, width: int, height: int) -> dict[str, NDArray[Any]]:
        assert self._head.map is not None
        planes: dict[str, NDArray[Any]] = {"class_map": canvas}
        if self._head.task == "depth":
            planes = {"depth": canvas.view(np.float32)}
        elif self._head.map.meaning is not Meaning.CLASSES:
            planes["confidence"] = canvas[len(canvas) // 2 :]
        return {name: plane[: width * height].reshape(height, width) for name, plane in planes.items()}


def _word_shapes(regions: NDArray[np.int64]) -> NDArray[np.int64]:
    """The shape of the `Patch.words` of each region."""
    return -(-(regions[:, 2:] - regions[:, :2]) // (WORD_BITS, 1))
