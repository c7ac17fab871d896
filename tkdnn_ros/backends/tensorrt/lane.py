"""The memory of one batch in flight: its frames, its parameter block and its results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tkdnn_ros.backends.interface import Selection
from tkdnn_ros.backends.tensorrt import structs
from tkdnn_ros.backends.tensorrt.gpu import Memory, cuda, mapped_address
from tkdnn_ros.backends.tensorrt.row_copier import RowCopier, RowCopy
from tkdnn_ros.backends.tensorrt.upload_plan import UploadPlan, plan_upload
from tkdnn_ros.detections import Detections, Timing
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.model import Model

_MIN_COPY_BYTES = 1 << 20  # below this, waking a thread costs more than it saves
_NO_STAGING: Pixels = np.empty(0, np.uint8)


class Lane:
    """Use it inside `Gpu.current`. With `mapped`, kernels read the copied frames in host memory."""

    def __init__(self, model: Model, max_batch: int, mapped: bool, copier: RowCopier) -> None:
        self._model, self._max_batch, self._mapped, self._copier = model, max_batch, mapped, copier
        self._memory, self._frame_memory = Memory(), Memory()
        self._layout = structs.struct(
            ("frames", (structs.FRAME_PARAMS, (max_batch,))),
            ("taps", (structs.TAP, (max_batch, model.preprocess.width + model.preprocess.height))),
            ("selection", structs.SELECTION_PARAMS),
            ("class_ids", ("i4", (len(model.head.class_ids),))),
        )
        self._params = self._memory.pinned(1, self._layout)
        self._params_address = self._memory.device(self._layout.itemsize)
        self._described: tuple[Selection, list[UploadPlan]] | None = None
        self._slot_bytes, self._staging, self._device_address = 0, _NO_STAGING, 0
        self._fetching: tuple[Frame, ...] = ()
        results = self._memory.pinned(max_batch, structs.RESULT)
        self.results_address = mapped_address(results)
        self._results = {name: results[name] for name in structs.RESULT.names or ()}
        self._upload_started = cuda.Event()
        self.uploaded = cuda.Event()

    def address(self, part: str) -> int:
        """Of `frames`, `taps`, `selection` or `class_ids`, on the GPU."""
        return self._params_address + self._params[part].ctypes.data - self._params.ctypes.data

    def upload(self, frames: Sequence[Frame], selection: Selection, stream: Any, pinned: bool = False) -> None:
        """Returns once the frames are out of the caller's memory. `uploaded` marks when the GPU has them.

        But the GPU fetches `pinned` frames itself, and whole, so they are held until `detections` is called.
        """
        self._upload_started.record(stream)
        plans = [plan_upload(frame, self._model.preprocess, whole=pinned) for frame in frames]
        if self._described != (selection, plans):  # steady cameras send the same block each time
            self._make_room(max(plan.size for plan in plans), pinned)
            self._describe(plans, selection)
            cuda.memcpy_htod_async(self._params_address, self._params.view(np.uint8), stream)
        if pinned:
            self._fetching = tuple(frames)
            for slot, frame in enumerate(frames):
                cuda.memcpy_htod_async(self._pixels_address + slot * self._slot_bytes, frame.rows, stream)
        else:
            for copy in self._copier.run(self._copies(frames, plans)):
                if not self._mapped:
                    cuda.memcpy_htod_async(self._pixels_address + copy.offset, copy.target, stream)
        self.uploaded.record(stream)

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
        counts = zip(results["count"][:batch].tolist(), results["non_finite"].tolist(), strict=False)
        return [
            Detections(
                results["xyxy"][slot, :count].copy(),
                results["score"][slot, :count].copy(),
                results["class_id"][slot, :count].copy(),
                self._model.labels,
                timing,
                non_finite,
            )
            for slot, (count, non_finite) in enumerate(counts)
        ]

    def close(self) -> None:
        self._results = {}
        self._upload_started = self.uploaded = None
        self._frame_memory.free()
        self._memory.free()

    def _make_room(self, frame_bytes: int, pinned: bool) -> None:
        """Takes each kind of memory when it is first needed."""
        self._described = None
        if frame_bytes > self._slot_bytes:
            self._slot_bytes, self._staging, self._device_address = frame_bytes, _NO_STAGING, 0
            self._frame_memory.free()
        size, on_device = self._max_batch * self._slot_bytes, pinned or not self._mapped
        if not pinned and self._staging is _NO_STAGING:
            self._staging = self._frame_memory.pinned(size)
        if on_device and not self._device_address:
            self._device_address = self._frame_memory.device(size)
        self._pixels_address = self._device_address if on_device else mapped_address(self._staging)

    def _describe(self, plans: list[UploadPlan], selection: Selection) -> None:
        params = self._params[0]
        params["selection"] = (selection.threshold, selection.nms_iou, selection.max_detections)
        params["class_ids"][:] = selection.class_ids
        frames, taps = params["frames"], params["taps"].view(np.int16)  # plain types copy far faster
        for slot, plan in enumerate(plans):
            frames[slot] = plan.params
            taps[slot] = plan.taps.view(np.int16)
        frames["pixels"] = self._pixels_address + self._slot_bytes * np.arange(self._max_batch)
        self._described = (selection, plans)

    def _copies(self, frames: Sequence[Frame], plans: list[UploadPlan]) -> list[RowCopy]:
        copies = []
        for slot, (frame, plan) in enumerate(zip(frames, plans, strict=True)):
            start, step = slot * self._slot_bytes, frame.rows.shape[1]
            target = self._staging[start : start + plan.size].reshape(-1, step)
            pieces = max(1, min(plan.size // _MIN_COPY_BYTES, self._copier.threads // len(frames)))
            share = -(-len(plan.rows) // pieces)
            copies += [
                RowCopy(frame.rows, plan.rows[at : at + share], target[at : at + share], start + at * step)
                for at in range(0, len(plan.rows), share)
            ]
        return copies
