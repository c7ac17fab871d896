"""The backend that turns frames into boxes on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from threading import Lock
from time import perf_counter

import numpy as np

from tkdnn_ros.backends.cpu.decode import decode, read_extras
from tkdnn_ros.backends.cpu.maps import dense_result, with_masks
from tkdnn_ros.backends.cpu.nms import best_boxes, oriented_to_source, to_source
from tkdnn_ros.backends.cpu.preprocess import preprocess_frame
from tkdnn_ros.backends.interface import Runner, Selection, Slot, Tensors
from tkdnn_ros.backends.output_mapper import OutputMapper
from tkdnn_ros.detections import Detections, Timing
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.images.view import WHOLE_FRAME, View
from tkdnn_ros.models.head_values import read_map
from tkdnn_ros.models.model import Model


@dataclass(frozen=True)
class _Finished:
    detections: list[Detections]

    def ready(self) -> bool:
        return True

    def result(self) -> list[Detections]:
        return self.detections


class CpuBackend:
    """Runs a batch at once, in the caller's thread."""

    def __init__(self, model: Model, runner: Runner) -> None:
        self._model = model
        self.runner = runner
        # A new input for each batch would fragment the heap.
        self._input = np.empty((runner.max_batch, *model.preprocess.shape), np.float32)
        self._using_input = Lock()

    def submit(self, items: Sequence[Slot]) -> _Finished:
        """Runs the items, and returns a batch that has finished already."""
        model = self._model
        with self._using_input:
            start = perf_counter()
            batch = self._input[: len(items)]
            for item, tensor in zip(items, batch, strict=True):
                preprocess_frame(item.frame, model.preprocess, tensor, item.view)
            prepared = perf_counter()
            outputs = self.runner.run({model.input_name: batch})
        inferred = perf_counter()
        results = [
            postprocess({name: tensor[place] for name, tensor in outputs.items()}, model, selection, frame, view)
            for place, (frame, selection, view) in enumerate(items)
        ]
        timing = Timing(
            preprocess_ms=(prepared - start) * 1e3,
            inference_ms=(inferred - prepared) * 1e3,
            postprocess_ms=(perf_counter() - inferred) * 1e3,
            batch_size=len(items),
        )
        return _Finished([replace(result, timing=timing) for result in results])

    def pin(self, memory: Pixels) -> None:
        """Does nothing, since the CPU reads all memory alike."""

    def unpin(self, memory: Pixels) -> None:
        pass

    def close(self) -> None:
        self.runner.close()


def postprocess(
    outputs: Tensors, model: Model, selection: Selection, frame: Frame, view: View = WHOLE_FRAME
) -> Detections:
    """One frame's raw outputs as its final result."""
    mapper = OutputMapper(model, view, frame.width, frame.height)
    with np.errstate(all="ignore"):  # what is not finite is dropped and counted
        if model.head.is_dense:
            return dense_result(outputs, mapper, selection)
        return _boxes(outputs, mapper, selection)


def _boxes(outputs: Tensors, mapper: OutputMapper, selection: Selection) -> Detections:
    model = mapper.model
    head = mapper.model.head
    candidates = decode(outputs, head, selection)
    angles = read_extras(outputs, head, candidates.row) if head.task == "obb" else None
    kept = best_boxes(candidates, head, selection, angles)
    boxes = candidates.xyxy[kept]
    rows = candidates.row[kept]
    in_view = to_source(boxes, mapper.place, *mapper.size)
    extras = read_extras(outputs, head, rows)
    if head.task == "obb":
        in_view, extras = oriented_to_source(boxes, extras, mapper.place, *mapper.size)
    found = Detections(
        mapper.view.to_frame(in_view, mapper.width, mapper.height),
        candidates.score[kept],
        candidates.class_id[kept],
        model.labels,
        non_finite=candidates.non_finite,
    )
    if head.map:
        found = with_masks(found, read_map(outputs, head.map), mapper, in_view, rows, extras)
    return mapper.with_extras(found, extras)
