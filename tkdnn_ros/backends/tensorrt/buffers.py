"""The memory of one batch in flight: its frames, its parameter block, and its boxes, keypoints, masks or maps."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.inference_config import OutputMapper
from tkdnn_ros.backends.interface import BatchItem, NmsConfig, PinnedPool, Upload
from tkdnn_ros.backends.tensorrt import kernels
from tkdnn_ros.backends.tensorrt.gpu import DevicePool, Memory, Pins, cuda, mapped_address, send_pinned
from tkdnn_ros.backends.tensorrt.upload import RowCopier, RowCopy, UploadPlan, kind_of, plan_upload
from tkdnn_ros.detections import Detections, Timing
from tkdnn_ros.frame import DeviceFrame, Frame, Pixels
from tkdnn_ros.images.masks import WORD_BITS
from tkdnn_ros.images.view import View
from tkdnn_ros.models.head import Head, Meaning, Tensor
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import MAX_DETECTIONS

_MIN_COPY_BYTES = 1 << 20  # below this, waking a thread costs more than it saves
_NO_STAGING: Pixels = np.empty(0, np.uint8)

# Masks start with room for eight that fill the view. Room for the most that there can be would be 125 times that.
_PIXEL_BYTES = {"segment": 1, "semantic": 2, "depth": 4}
_ALIGNMENT = 256
_MOST_LENT_BYTES = 64 << 20
"""A map is too large to copy for each frame, so its result keeps the memory that the kernel wrote. While a caller holds
this much, further maps are copied."""


class BatchBuffers:
    """The buffers of one batch. Use it inside `Gpu.current`.

    With `may_map`, the kernel reads copied frames in host memory, if it can do so in wide loads. With a
    `frame_pool` instead, each frame goes whole into a block of its own, which the caller can keep.
    """

    def __init__(
        self, model: Model, max_batch: int, may_map: bool, copier: RowCopier, frame_pool: DevicePool | None = None
    ) -> None:
        self._model = model
        self._max_batch = max_batch
        self.may_map = may_map
        self._copier = copier
        self._frame_pool = frame_pool
        self._memory = Memory()
        self._frame_memory = Memory()
        self._layout = kernels.struct(
            ("frames", (kernels.FRAME_PARAMS, (max_batch,))),
            ("taps", (kernels.TAP, (max_batch, model.preprocess.width + model.preprocess.height))),
            ("nms_config", (kernels.SELECTION_PARAMS, (max_batch,))),
            ("class_ids", ("i4", (max_batch, len(model.head.class_ids)))),
        )
        self._params = self._memory.pinned(1, self._layout)
        self._frame_params = self._params["frames"][0]
        self._params_address = self._memory.device(self._layout.itemsize)
        self._kinds: tuple[list[Any], bool] = ([], False)
        """All that the parameter block depends on: the kind of each item, and whether the frames are pinned."""
        self._in_block: dict[int, tuple[UploadPlan, NmsConfig, bool]] = {}
        """What each place of the parameter block describes."""
        self._uploaded_items: list[int] = []
        """The first item of each frame in host memory."""
        self._device_items: list[int] = []
        self._pieces: list[tuple[int, NDArray[np.intp], Pixels, int]] = []
        """Each `RowCopy`, with its item's index in place of the frame."""
        self._views: list[tuple[View, int, int]] = []
        self._frame_bytes = 0
        self._staging = _NO_STAGING
        self._device_address = 0
        self._addresses: list[int] = []
        """Where the kernel finds each frame that comes from host memory."""
        self._is_mapped = False
        self._fetching: tuple[Frame, ...] = ()
        self.uploads: list[Upload | None] = []
        """With a `frame_pool`, until `detections` is called: where each item's frame has gone."""
        self.to_fetch = 0
        """How many frames the GPU still had to fetch from pinned memory when `upload` returned."""
        results = self._memory.pinned(max_batch, kernels.RESULT)
        self.results_address = mapped_address(results)
        self._results = {name: results[name] for name in kernels.RESULT.names or ()}
        self.task_results = None if model.head.task == "detect" else _TaskResults(model.head, max_batch)
        self._upload_started = cuda.Event()
        self.uploaded = cuda.Event()

    def address(self, part: str) -> int:
        """The address of `frames`, `taps`, `nms_config` or `class_ids`, on the GPU."""
        return self._params_address + self._params[part].ctypes.data - self._params.ctypes.data

    def upload(self, items: Sequence[BatchItem], stream: Any, pinned: bool = False) -> None:
        """Sends a batch's frames, and returns once they are out of the caller's memory.

        `uploaded` marks when the GPU has them. The GPU fetches `pinned` frames itself, and whole, and reads a
        `DeviceFrame` where it lies. So these are held until `detections` is called.
        """
        self._upload_started.record(stream)
        frames = [item.frame for item in items]
        kinds = [(kind_of(frame), frames.index(frame), nms_config, view) for frame, nms_config, view in items]
        changed = None
        if self._kinds != (kinds, pinned):  # steady cameras send the same block each time
            self._kinds = ([], False)
            self._lay_out(items, pinned)
            if self.task_results:
                self.task_results.lay_out([OutputMapper(self._model, *view) for view in self._views], stream)
            self._kinds = (kinds, pinned)
            changed = self._params
        if self.task_results and self._model.head.is_dense:
            self.task_results.renew_maps(stream)
        for index in self._device_items:
            self._frame_params["pixels"][index] = frames[index].rows.address  # type: ignore[attr-defined]
        if self._frame_pool:
            self._take_blocks(self._frame_pool, frames, kinds)
        if changed is None and (self._device_items or self._frame_pool):
            changed = self._frame_params  # they start the block
        if changed is not None:
            send_pinned(self._params_address, changed, stream)
        if pinned or self._device_items:
            self._fetching = tuple(frames if pinned else (frames[index] for index in self._device_items))
        if pinned:
            for address, index in zip(self._addresses, self._uploaded_items, strict=True):
                send_pinned(address, frames[index].rows, stream)
        elif self._pieces:
            copies = [RowCopy(frames[index].rows, rows, to, at) for index, rows, to, at in self._pieces]
            for copy in self._copier.run(copies):
                if not self._is_mapped:
                    number, offset = divmod(copy.offset, self._frame_bytes)
                    send_pinned(self._addresses[number] + offset, copy.target, stream)
        self.uploaded.record(stream)

    def missing_room(self, batch: int) -> int:
        """What to give `_TaskResults.make_room` before a finished batch runs again, or 0 if its masks did fit."""
        return self.task_results.missing_room(self._boxes(batch)) if self.task_results else 0

    def detections(self, batch: int) -> list[Detections]:
        """What the kernels wrote. Call it once they have finished."""
        self._fetching = ()
        self.uploads = []
        results = self._results
        clocks = results["clock"][:batch].tolist()
        started, preprocessed, inferred, _ = clocks[0]
        timing = Timing(
            upload_ms=self.uploaded.time_since(self._upload_started),
            preprocess_ms=(preprocessed - started) / 1e6,
            inference_ms=(inferred - preprocessed) / 1e6,
            postprocess_ms=(max(clock[-1] for clock in clocks) - inferred) / 1e6,
            batch_size=batch,
        )
        counts = zip(results["count"][:batch].tolist(), results["non_finite"].tolist(), self._views, strict=False)
        found = [
            Detections(
                view.to_frame(results["xyxy"][index, :count].copy(), width, height),
                results["score"][index, :count].copy(),
                results["class_id"][index, :count].copy(),
                self._model.labels,
                timing,
                non_finite,
            )
            for index, (count, non_finite, (view, width, height)) in enumerate(counts)
        ]
        if self.task_results:
            return list(map(self.task_results.added_to, found, range(batch), self._boxes(batch)))
        return found

    def close(self) -> None:
        self._results = {}
        self._pieces = []
        self._upload_started = self.uploaded = None
        if self.task_results:
            self.task_results.close()
        self._frame_memory.free()
        self._memory.free()

    def _boxes(self, batch: int) -> list[NDArray[np.float32]]:
        """Each item's boxes, in its view's pixels."""
        return [self._results["xyxy"][index, :count] for index, count in enumerate(self._results["count"][:batch])]

    def _take_blocks(self, pool: DevicePool, frames: Sequence[Frame], kinds: Sequence[Any]) -> None:
        """Gives each frame in host memory a block of the pool to go to."""
        by_frame = {
            frames[index]: Upload(pool.take(frames[index].rows.nbytes), kinds[index][0])
            for index in self._uploaded_items
        }
        self._addresses = [upload.memory.address for upload in by_frame.values()]
        self.uploads = [by_frame.get(frame) for frame in frames]
        for index, upload in enumerate(self.uploads):
            if upload:
                self._frame_params["pixels"][index] = upload.memory.address

    def _lay_out(self, items: Sequence[BatchItem], pinned: bool) -> None:
        """Works out where each frame goes, and fills the parameter block."""
        frames = [item.frame for item in items]
        described = []
        plans: dict[int, UploadPlan] = {}
        self._device_items = [number for number, frame in enumerate(frames) if isinstance(frame, DeviceFrame)]
        for number, (frame, nms_config, view) in enumerate(items):
            if number in self._device_items:
                described.append((plan_upload(frame, self._model.preprocess, True, view), nms_config, 0))
                continue
            first = frames.index(frame)
            is_whole = pinned or frames.count(frame) > 1 or self._frame_pool is not None
            plans[first] = plan_upload(frame, self._model.preprocess, is_whole, view)
            described.append((plans[first], nms_config, list(plans).index(first)))
        self._views = [(view, frame.width, frame.height) for frame, _, view in items]
        self._uploaded_items = list(plans)
        self._pieces = []
        self.to_fetch = len(plans) if pinned else 0
        uploaded = (plan for index, (plan, *_) in enumerate(described) if index not in self._device_items)
        self._is_mapped = self.may_map and not pinned and all(plan.fits_strips for plan in uploaded)
        start = self._make_room(max((plan.size for plan in plans.values()), default=0), pinned)
        self._addresses = [start + number * self._frame_bytes for number in range(len(plans))]
        self._describe(described, start)
        if not pinned:
            self._cut_into_pieces(plans)

    def _make_room(self, frame_bytes: int, pinned: bool) -> int:
        """Takes each kind of memory when it is first needed. Returns where the kernel finds the first frame."""
        if not frame_bytes:
            return 0
        if frame_bytes > self._frame_bytes:
            self._frame_bytes = frame_bytes
            self._staging = _NO_STAGING
            self._device_address = 0
            self._frame_memory.free()
        size = self._max_batch * self._frame_bytes
        if not pinned and self._staging is _NO_STAGING:
            self._staging = self._frame_memory.pinned(size + -size % kernels.WORD_BYTES)
        if not (self._is_mapped or self._frame_pool or self._device_address):
            self._device_address = self._frame_memory.device(size)
        return mapped_address(self._staging) if self._is_mapped else self._device_address

    def _describe(self, described: list[tuple[UploadPlan, NmsConfig, int]], start: int) -> None:
        """Takes each item's plan, its NMS settings, and the number of its frame among those that are uploaded."""
        params = self._params[0]
        frames = params["frames"]
        taps = params["taps"].view(np.int16)  # plain types copy far faster
        nms_configs = params["nms_config"]
        class_ids = params["class_ids"]
        for index, (plan, nms_config, _) in enumerate(described):
            is_mapped = self._is_mapped and index not in self._device_items
            if self._in_block.get(index) == (plan, nms_config, is_mapped):  # as when only the batch's size has changed
                continue
            self._in_block[index] = (plan, nms_config, is_mapped)
            frames[index] = plan.params
            frames["is_mapped"][index] = is_mapped
            taps[index] = plan.taps.view(np.int16)
            nms_configs[index] = (
                nms_config.threshold,
                nms_config.nms_iou,
                nms_config.max_detections,
                nms_config.is_agnostic,
            )
            class_ids[index] = nms_config.class_ids
        offsets = [self._frame_bytes * number for *_, number in described]
        frames["pixels"][: len(described)] = [start + offset for offset in offsets]

    def _cut_into_pieces(self, plans: dict[int, UploadPlan]) -> None:
        for number, (index, plan) in enumerate(plans.items()):
            start = number * self._frame_bytes
            step = plan.size // len(plan.rows)
            target = self._staging[start : start + plan.size].reshape(-1, step)
            pieces = max(1, min(plan.size // _MIN_COPY_BYTES, self._copier.threads // len(plans)))
            share = -(-len(plan.rows) // pieces)
            self._pieces += [
                (index, plan.rows[at : at + share], target[at : at + share], start + at * step)
                for at in range(0, len(plan.rows), share)
            ]


class _TaskResults:
    """A batch's results other than boxes: a table of extras, and an output buffer for each item's masks or map."""

    def __init__(self, head: Head, max_batch: int) -> None:
        self._head = head
        self._memory = Memory()
        self._output_memory = Memory()
        shape = (max_batch, MAX_DETECTIONS, 5 if head.task == "obb" else head.extra_count)
        table = self._memory.pinned(max(1, math.prod(shape)), np.float32)
        self._table = table[: math.prod(shape)].reshape(shape)
        self.table_address = mapped_address(table)
        self._described = self._memory.pinned(max_batch, kernels.OUTPUT_BUFFER)
        self.outputs_address = self._memory.device(self._described.nbytes)
        self._mappers: Sequence[OutputMapper] = ()
        self._output_block: Pixels = np.empty(0, np.uint8)
        self._outputs: list[Pixels] = []
        self._least_bytes = 0
        self._pins = Pins()
        self._map_pool = PinnedPool(self._pins, _MOST_LENT_BYTES)
        self._lent: dict[int, Pixels] = {}

    def lay_out(self, mappers: Sequence[OutputMapper], stream: Any) -> None:
        """Gives each item an output buffer for its view. A dense head then needs `renew_maps` for each batch."""
        self._mappers = mappers
        if self._head.map is None:
            return
        needs = [each.size[0] * each.size[1] * _PIXEL_BYTES[self._head.task] for each in mappers]
        ends = np.cumsum([-(-max(need, self._least_bytes) // _ALIGNMENT) * _ALIGNMENT for need in needs])
        if ends[-1] > len(self._output_block):
            self._output_block = np.empty(0, np.uint8)
            self._outputs = []
            self._output_memory.free()
            self._output_block = self._output_memory.pinned(int(ends[-1]))
        self._outputs = np.split(self._output_block, ends)[:-1]
        for index, (output, mapper) in enumerate(zip(self._outputs, mappers, strict=True)):
            self._described[index] = (mapped_address(output), len(output), *mapper.size, *mapper.sampling)
        if not self._head.is_dense:
            send_pinned(self.outputs_address, self._described, stream)

    def renew_maps(self, stream: Any) -> None:
        """Has each item's next map written to memory that its result can keep, or else to its output buffer."""
        self._lent = {}
        for index, output in enumerate(self._outputs):
            lent = self._map_pool.take(len(output))
            address = None
            if lent is not None and (address := self._pins.device_address(lent)):
                self._lent[index] = lent
            self._described["data"][index] = address or mapped_address(output)
        send_pinned(self.outputs_address, self._described, stream)

    def missing_room(self, boxes: Sequence[Tensor]) -> int:
        """The bytes that an output buffer needs if the masks of some item's boxes did not fit, or else 0."""
        if self._head.task != "segment":
            return 0
        regions = (mapper.mask_regions(xyxy) for mapper, xyxy in zip(self._mappers, boxes, strict=False))
        needs = (4 * int(_word_shapes(each).prod(axis=1).sum()) for each in regions)
        return max((need for need, output in zip(needs, self._outputs, strict=False) if need > len(output)), default=0)

    def make_room(self, missing: int, stream: Any) -> None:
        """Enlarges the output buffers with some to spare, so that a growing crowd does not need it each frame."""
        self._least_bytes = missing * 3 // 2
        self.lay_out(self._mappers, stream)

    def added_to(self, found: Detections, index: int, xyxy: Tensor) -> Detections:
        """An item's boxes with its other results. `xyxy` is in the view's pixels."""
        mapper = self._mappers[index]
        rows = self._table[index, : len(found)]
        if self._head.is_dense:
            own = self._lent.pop(index) if index in self._lent else self._outputs[index].copy()
            return mapper.with_maps(found, **self._maps(own, *mapper.size))
        if self._head.task == "segment":
            regions = mapper.mask_regions(xyxy)
            shapes = _word_shapes(regions)
            starts = np.cumsum([0, *shapes.prod(axis=1)]).tolist()
            words = self._outputs[index].view(np.uint32)[: starts[-1]].copy()
            parts = zip(starts, starts[1:], shapes.tolist(), strict=False)
            found = mapper.with_masks(found, regions, [words[start:end].reshape(to) for start, end, to in parts])
        return mapper.with_extras(found, rows)

    def close(self) -> None:
        self._outputs = []
        self._lent = {}
        self._pins.close()
        self._output_memory.free()
        self._memory.free()

    def _maps(self, output: Pixels, width: int, height: int) -> dict[str, NDArray[Any]]:
        assert self._head.map is not None
        planes: dict[str, NDArray[Any]] = {"class_map": output}
        if self._head.task == "depth":
            planes = {"depth": output.view(np.float32)}
        elif self._head.map.meaning is not Meaning.CLASSES:
            planes["confidence"] = output[len(output) // 2 :]
        return {name: plane[: width * height].reshape(height, width) for name, plane in planes.items()}


def _word_shapes(regions: NDArray[np.int64]) -> NDArray[np.int64]:
    """The shape of the `Patch.words` of each region."""
    return -(-(regions[:, 2:] - regions[:, :2]) // (WORD_BITS, 1))
