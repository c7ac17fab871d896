"""The memory of one batch in flight: its frames, its parameter block and its results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.interface import Selection, Slot
from tkdnn_ros.backends.tensorrt import structs
from tkdnn_ros.backends.tensorrt.gpu import Memory, cuda, mapped_address
from tkdnn_ros.backends.tensorrt.row_copier import RowCopier, RowCopy
from tkdnn_ros.backends.tensorrt.task_results import TaskResults
from tkdnn_ros.backends.tensorrt.upload_plan import UploadPlan, kind_of, plan_upload
from tkdnn_ros.backends.viewpoint import Viewpoint
from tkdnn_ros.detections import Detections, Timing
from tkdnn_ros.frame import DeviceFrame, Frame, Pixels
from tkdnn_ros.images.view import View
from tkdnn_ros.models.model import Model

_MIN_COPY_BYTES = 1 << 20  # below this, waking a thread costs more than it saves
_NO_STAGING: Pixels = np.empty(0, np.uint8)


class Lane:
    """The buffers of one batch. Use it inside `Gpu.current`.

    With `may_map`, the kernel reads copied frames in host memory, if it can do so in wide loads.
    """

    def __init__(self, model: Model, max_batch: int, may_map: bool, copier: RowCopier) -> None:
        self._model, self._max_batch, self.may_map, self._copier = model, max_batch, may_map, copier
        self._memory, self._frame_memory = Memory(), Memory()
        self._layout = structs.struct(
            ("frames", (structs.FRAME_PARAMS, (max_batch,))),
            ("taps", (structs.TAP, (max_batch, model.preprocess.width + model.preprocess.height))),
            ("selection", (structs.SELECTION_PARAMS, (max_batch,))),
            ("class_ids", ("i4", (max_batch, len(model.head.class_ids)))),
        )
        self._params = self._memory.pinned(1, self._layout)
        self._frame_params = self._params["frames"][0]
        self._params_address = self._memory.device(self._layout.itemsize)
        self._kinds: tuple[list[Any], bool] = ([], False)
        """All that the parameter block depends on: the kind of each slot, and whether the frames are pinned."""
        self._uploaded_slots: list[int] = []
        """The first slot of each frame in host memory."""
        self._device_slots: list[int] = []
        self._pieces: list[tuple[int, NDArray[np.intp], Pixels, int]] = []
        """Each `RowCopy`, with its frame's slot in place of the frame."""
        self._views: list[tuple[View, int, int]] = []
        self._slot_bytes, self._staging, self._device_address = 0, _NO_STAGING, 0
        self._pixels_address, self._is_mapped = 0, False
        self._fetching: tuple[Frame, ...] = ()
        self.to_fetch = 0
        """How many frames the GPU still had to fetch from pinned memory when `upload` returned."""
        results = self._memory.pinned(max_batch, structs.RESULT)
        self.results_address = mapped_address(results)
        self._results = {name: results[name] for name in structs.RESULT.names or ()}
        self.task_results = None if model.head.task == "detect" else TaskResults(model.head, max_batch)
        self._upload_started = cuda.Event()
        self.uploaded = cuda.Event()

    def address(self, part: str) -> int:
        """The address of `frames`, `taps`, `selection` or `class_ids`, on the GPU."""
        return self._params_address + self._params[part].ctypes.data - self._params.ctypes.data

    def upload(self, slots: Sequence[Slot], stream: Any, pinned: bool = False) -> None:
        """Sends a batch's frames, and returns once they are out of the caller's memory.

        `uploaded` marks when the GPU has them. The GPU fetches `pinned` frames itself, and whole, and reads a
        `DeviceFrame` where it lies. So these are held until `detections` is called.
        """
        self._upload_started.record(stream)
        frames = [slot.frame for slot in slots]
        kinds = [(kind_of(frame), frames.index(frame), selection, view) for frame, selection, view in slots]
        changed = None
        if self._kinds != (kinds, pinned):  # steady cameras send the same block each time
            self._kinds = ([], False)
            self._lay_out(slots, pinned)
            if self.task_results:
                self.task_results.lay_out([Viewpoint(self._model, *view) for view in self._views], stream)
            self._kinds, changed = (kinds, pinned), self._params
        if self.task_results and self._model.head.is_dense:
            self.task_results.renew_maps(stream)
        for slot in self._device_slots:
            self._frame_params["pixels"][slot] = frames[slot].rows.address  # type: ignore[attr-defined]
            changed = self._frame_params if changed is None else changed  # they start the block
        if changed is not None:
            cuda.memcpy_htod_async(self._params_address, changed.view(np.uint8), stream)
        if pinned or self._device_slots:
            self._fetching = tuple(frames if pinned else (frames[slot] for slot in self._device_slots))
        if pinned:
            for number, slot in enumerate(self._uploaded_slots):
                cuda.memcpy_htod_async(self._pixels_address + number * self._slot_bytes, frames[slot].rows, stream)
        elif self._pieces:
            for copy in self._copier.run(
                [RowCopy(frames[slot].rows, rows, to, at) for slot, rows, to, at in self._pieces]
            ):
                if not self._is_mapped:
                    cuda.memcpy_htod_async(self._pixels_address + copy.offset, copy.target, stream)
        self.uploaded.record(stream)

    def missing_room(self, batch: int) -> int:
        """What to give `TaskResults.make_room` before a finished batch runs again, or 0 if its masks did fit."""
        return self.task_results.missing_room(self._boxes(batch)) if self.task_results else 0

    def detections(self, batch: int) -> list[Detections]:
        """What the kernels wrote. Call it once they have finished."""
        self._fetching = ()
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
                view.to_frame(results["xyxy"][slot, :count].copy(), width, height),
                results["score"][slot, :count].copy(),
                results["class_id"][slot, :count].copy(),
                self._model.labels,
                timing,
                non_finite,
            )
            for slot, (count, non_finite, (view, width, height)) in enumerate(counts)
        ]
        if self.task_results:
            return list(map(self.task_results.added_to, found, range(batch), self._boxes(batch)))
        return found

    def close(self) -> None:
        self._results, self._pieces = {}, []
        self._upload_started = self.uploaded = None
        if self.task_results:
            self.task_results.close()
        self._frame_memory.free()
        self._memory.free()

    def _boxes(self, batch: int) -> list[NDArray[np.float32]]:
        """Each slot's boxes, in its view's pixels."""
        return [self._results["xyxy"][slot, :count] for slot, count in enumerate(self._results["count"][:batch])]

    def _lay_out(self, slots: Sequence[Slot], pinned: bool) -> None:
        """Works out where each frame goes, and fills the parameter block."""
        frames, described = [slot.frame for slot in slots], []
        plans: dict[int, UploadPlan] = {}
        self._device_slots = [number for number, frame in enumerate(frames) if isinstance(frame, DeviceFrame)]
        for number, (frame, selection, view) in enumerate(slots):
            if number in self._device_slots:
                described.append((plan_upload(frame, self._model.preprocess, True, view), selection, 0))
                continue
            first = frames.index(frame)
            plans[first] = plan_upload(frame, self._model.preprocess, pinned or frames.count(frame) > 1, view)
            described.append((plans[first], selection, list(plans).index(first)))
        self._views = [(view, frame.width, frame.height) for frame, _, view in slots]
        self._uploaded_slots, self._pieces, self.to_fetch = list(plans), [], len(plans) if pinned else 0
        uploaded = (plan for slot, (plan, *_) in enumerate(described) if slot not in self._device_slots)
        self._is_mapped = self.may_map and not pinned and all(plan.fits_strips for plan in uploaded)
        self._make_room(max((plan.size for plan in plans.values()), default=0), pinned)
        self._describe(described)
        if not pinned:
            self._cut_into_pieces(plans)

    def _make_room(self, frame_bytes: int, pinned: bool) -> None:
        """Takes each kind of memory when it is first needed."""
        if not frame_bytes:
            return
        if frame_bytes > self._slot_bytes:
            self._slot_bytes, self._staging, self._device_address = frame_bytes, _NO_STAGING, 0
            self._frame_memory.free()
        size = self._max_batch * self._slot_bytes
        if not pinned and self._staging is _NO_STAGING:
            self._staging = self._frame_memory.pinned(size + -size % structs.WORD_BYTES)
        if not self._is_mapped and not self._device_address:
            self._device_address = self._frame_memory.device(size)
        self._pixels_address = mapped_address(self._staging) if self._is_mapped else self._device_address

    def _describe(self, described: list[tuple[UploadPlan, Selection, int]]) -> None:
        """Takes each slot's plan, its selection, and the number of its frame among those that are uploaded."""
        params = self._params[0]
        frames, taps = params["frames"], params["taps"].view(np.int16)  # plain types copy far faster
        selections, class_ids = params["selection"], params["class_ids"]
        for slot, (plan, selection, _) in enumerate(described):
            frames[slot] = plan.params
            frames["is_mapped"][slot] = self._is_mapped and slot not in self._device_slots
            taps[slot] = plan.taps.view(np.int16)
            selections[slot] = (selection.threshold, selection.nms_iou, selection.max_detections, selection.is_agnostic)
            class_ids[slot] = selection.class_ids
        offsets = [self._slot_bytes * number for *_, number in described]
        frames["pixels"][: len(described)] = [self._pixels_address + offset for offset in offsets]

    def _cut_into_pieces(self, plans: dict[int, UploadPlan]) -> None:
        for number, (slot, plan) in enumerate(plans.items()):
            start, step = number * self._slot_bytes, plan.size // len(plan.rows)
            target = self._staging[start : start + plan.size].reshape(-1, step)
            pieces = max(1, min(plan.size // _MIN_COPY_BYTES, self._copier.threads // len(plans)))
            share = -(-len(plan.rows) // pieces)
            self._pieces += [
                (slot, plan.rows[at : at + share], target[at : at + share], start + at * step)
                for at in range(0, len(plan.rows), share)
            ]
