"""One model under test, at one precision after another."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tkdnn_ros.backends.choose import open_backend, open_runner
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import Model
from tkdnn_ros.models.onnx_export.identify import NoDetectorError
from tkdnn_ros.models.onnx_export.network import load_network
from tkdnn_ros.models.package_path import resolve_path
from tkdnn_ros.options import Options, parse_options
from tkdnn_ros.precision.calibration_file import write_calibration
from tkdnn_ros.tools.calibrate.workflow import scales_only
from tkdnn_ros.tools.shared.random_weights import with_random_weights
from tkdnn_ros.tools.shared.sample_pictures import made_up_frames
from tkdnn_ros.tools.verify.cell import Cell
from tkdnn_ros.tools.verify.checks import check_cells
from tkdnn_ros.tools.verify.reference import Reference, model_reference, network_reference


@dataclass(frozen=True)
class Request:
    options: Mapping[str, Any]
    """As the user gave them, with `backend` settled, and without `model`, `precision` and `max_batch`."""
    precisions: Sequence[str]
    batches: Sequence[int]
    frames: Sequence[Frame]
    random_weights: bool = False


class Subject:
    def __init__(self, name: str, request: Request) -> None:
        self._name, self._request = name, request
        self._model: Model | None = None
        given = {**request.options, "model": name}
        try:
            self._model, self._options = load_model(with_random_weights(given) if request.random_weights else given)
            self._network = self._model.network
        except NoDetectorError:
            if not name.lower().endswith(".onnx"):
                raise
            self._options = options = parse_options(Options, given)
            self._network = load_network(resolve_path(Path(name)), options.input_size, resolve_path(options.model_dir))

    def verify(self, precision: str) -> list[Cell]:
        """A cell for each batch size, all from one engine."""
        sizes = self._request.batches
        cells = [Cell(self._name, precision, size, skipped=self._obstacle(precision, size)) for size in sizes]
        if runnable := [cell for cell in cells if not cell.skipped]:
            largest = max(cell.batch for cell in runnable)
            if note := self._check(runnable, replace(self._options, precision=precision, max_batch=largest)):
                for cell in runnable:
                    cell.notes.append(note)
        return cells

    @cached_property
    def _reference(self) -> Reference:
        request = self._request
        count = max(*request.batches, len(request.frames))
        if self._model is None:
            return network_reference(self._network, count)
        frames = [*request.frames, *made_up_frames(count - len(request.frames))]
        return model_reference(self._model, self._options, frames, meaningful=not request.random_weights)

    def _check(self, cells: list[Cell], options: Options) -> str:
        """Returns what it had to leave out."""
        reference, omission = self._reference, "the network has no detector's head, so only tensors and batching count"
        if self._model is not None:
            if options.precision != "int8" or not self._request.random_weights:
                with closing(open_backend(self._model, options)) as backend:
                    check_cells(cells, backend.runner, backend, reference)
                return ""
            omission = "with random weights, INT8 is calibrated on the spot, and its boxes are not compared"
            options = replace(options, calibration=options.model_dir / "random" / f"{self._network.digest[:16]}.json")
            assert options.calibration is not None
            write_calibration(options.calibration, scales_only(self._model, reference.frames))
        with closing(open_runner(self._network, options)) as runner:
            check_cells(cells, runner, None, reference)
        return omission

    def _obstacle(self, precision: str, batch: int) -> str:
        if precision == "fp16" and self._options.backend == "cpu":
            return "the CPU runs fp16 as FP32, so it needs TensorRT"
        if precision == "int8" and self._model is None:
            return "int8 is calibrated on boxes, and this network has no head"
        if precision == "int8" and self._options.calibration is None and not self._request.random_weights:
            return "int8 needs --calibration, a file from `tkdnn calibrate`"
        if batch > 1 and not self._network.batchable:
            return "the graph is fixed at batch 1"
        return ""
