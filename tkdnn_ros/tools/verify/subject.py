"""One model under test, at one precision after another."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tkdnn_ros.backends.choose import open_backend, open_runner
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options, parse_options
from tkdnn_ros.tools.pictures import made_up_frames
from tkdnn_ros.tools.verify.cell import Cell
from tkdnn_ros.tools.verify.checks import check_cells
from tkdnn_ros.tools.verify.reference import Reference, model_reference, network_reference

_MADE_UP_SAMPLES = 4


@dataclass(frozen=True)
class Request:
    options: Mapping[str, Any]
    """As the user gave them, with `backend` settled, and without `model`, `precision` and `max_batch`."""
    precisions: Sequence[str]
    batches: Sequence[int]
    frames: Sequence[Frame] = ()
    random_weights: bool = False


class Subject:
    def __init__(self, name: str, request: Request) -> None:
        self.name, self._request = name, request
        self._notes: list[str] = []
        self._model: Model | None = None
        given = {**request.options, "model": name}
        if request.random_weights:
            from tkdnn_ros.tools.random_weights import with_random_weights

            given = with_random_weights(given)
        try:
            self._model, self._options = load_model(given)
            self._network = self._model.network
        except TkdnnError as error:
            if not name.lower().endswith(".onnx") or "family" in given:
                raise
            from pathlib import Path

            from tkdnn_ros.models.onnx_export.network import load_network

            self._network, self._options = load_network(Path(name).expanduser()), parse_options(Options, given)
            self._notes.append(f"no head, so tensors and batching only ({error})")

    @cached_property
    def _reference(self) -> Reference:
        request = self._request
        count = max(*request.batches, len(request.frames) or _MADE_UP_SAMPLES)
        if self._model is None:
            return network_reference(self._network, count)
        frames = [*request.frames, *made_up_frames(count - len(request.frames))]
        return model_reference(self._model, self._options, frames, self._is_meaningful)

    @property
    def _is_meaningful(self) -> bool:
        return bool(self._request.frames) and not self._request.random_weights

    def verify(self, precision: str) -> list[Cell]:
        """A cell for each batch size, all from one engine."""
        cells = [
            Cell(self.name, precision, size, skipped=self._obstacle(precision, size)) for size in self._request.batches
        ]
        if runnable := [cell for cell in cells if not cell.skipped]:
            self._check(runnable, replace(self._options, precision=precision, max_batch=max(c.batch for c in runnable)))
        return cells

    def _check(self, cells: list[Cell], options: Options) -> None:
        notes = list(self._notes)
        if self._model is None:
            with closing(open_runner(self._network, options)) as runner:
                check_cells(cells, runner, None, self._reference)
        else:
            # Where no score stands out, INT8's noise reorders the boxes of a sound engine.
            with_boxes = self._is_meaningful or options.precision != "int8"
            if not with_boxes:
                notes.append("INT8 boxes are compared only with trained weights and --images")
            with closing(open_backend(self._model, options)) as backend:
                check_cells(cells, backend.runner, backend if with_boxes else None, self._reference)
        for cell in cells:
            cell.notes += notes

    def _obstacle(self, precision: str, batch: int) -> str:
        if precision == "fp16" and self._options.backend == "cpu":
            return "the CPU runs fp16 as FP32, so it needs TensorRT"
        if precision == "int8" and self._model is None:
            return "int8 is calibrated on boxes, and this network has no head"
        if precision == "int8" and self._options.calibration is None:
            return "int8 needs --calibration, a file from `tkdnn calibrate`"
        if batch > 1 and not self._network.batchable:
            return "the graph is fixed at batch 1"
        return ""
