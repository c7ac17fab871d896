"""Runs the checks of `verify` on each model, precision and batch size.

Each model runs in a child process, so that not even a crash in native code stops the rest.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tkdnn_ros.backends.choose import open_backend, open_runner
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import ALL_TASKS, Model
from tkdnn_ros.models.onnx_export.load import NoDetectorError, load_network
from tkdnn_ros.options import Options, parse_options
from tkdnn_ros.precision.lower import write_calibration
from tkdnn_ros.system.files import resolve_path
from tkdnn_ros.system.processes import ChildDiedError, Worker
from tkdnn_ros.tools.calibrate.workflow import scales_only
from tkdnn_ros.tools.random_weights import with_random_weights
from tkdnn_ros.tools.samples import generated_frames
from tkdnn_ros.tools.verify.checks import (
    Reference,
    VerifyResult,
    crop_reference,
    model_reference,
    network_reference,
    run_checks,
)

log = logging.getLogger("tkdnn_ros")

_TIME_TO_END_S = 5
_WORTHWHILE_SPEED_UP = 1.03  # anything less is within the noise of timing


@dataclass(frozen=True)
class Request:
    """What `verify` checks of each model: these precisions and batch sizes, on these frames."""

    options: Mapping[str, Any]
    """As the user gave them, with `backend` settled, and without `model`, `precision` and `max_batch`."""
    precisions: Sequence[str]
    batches: Sequence[int]
    frames: Sequence[Frame]
    random_weights: bool = False


class _Subject:
    """One model under test, at one precision after another."""

    def __init__(self, name: str, request: Request) -> None:
        self._name = name
        self._request = request
        self._model: Model | None = None
        given = {**request.options, "model": name}
        try:
            chosen = with_random_weights(given) if request.random_weights else given
            self._model, self._options = load_model(chosen, tasks=ALL_TASKS)
            self._network = self._model.network
        except NoDetectorError:
            if not name.lower().endswith(".onnx"):
                raise
            self._options = options = parse_options(Options, given)
            self._network = load_network(resolve_path(Path(name)), options.input_size, resolve_path(options.model_dir))

    def verify(self, precision: str) -> list[VerifyResult]:
        """A result for each batch size, all from one engine."""
        sizes = self._request.batches
        results = [VerifyResult(self._name, precision, size, skipped=self._obstacle(precision, size)) for size in sizes]
        if runnable := [result for result in results if not result.skipped]:
            largest = max(result.batch for result in runnable)
            if note := self._check(runnable, replace(self._options, precision=precision, max_batch=largest)):
                for result in runnable:
                    result.notes.append(note)
        return results

    @cached_property
    def _reference(self) -> Reference:
        request = self._request
        count = max(*request.batches, len(request.frames))
        if self._model is None:
            return network_reference(self._network, count)
        frames = [*request.frames, *generated_frames(count - len(request.frames))]
        if self._model.head.vector:
            return crop_reference(self._model, frames)
        return model_reference(self._model, self._options, frames, meaningful=not request.random_weights)

    def _check(self, results: list[VerifyResult], options: Options) -> str:
        """Returns what it had to leave out."""
        reference = self._reference
        omission = "the network has no detector's head, so only tensors and batching count"
        if self._model is not None and self._model.head.vector:
            omission = ""
        elif self._model is not None:
            if options.precision != "int8" or not self._request.random_weights:
                with closing(open_backend(self._model, options)) as backend:
                    run_checks(results, backend.runner, backend, reference)
                return ""
            omission = "with random weights, INT8 is calibrated on the spot, and its boxes are not compared"
            options = replace(options, calibration=options.model_dir / "random" / f"{self._network.digest[:16]}.json")
            assert options.calibration is not None
            write_calibration(options.calibration, scales_only(self._model, reference.frames))
        with closing(open_runner(self._network, options)) as runner:
            run_checks(results, runner, None, reference)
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


_loaded: dict[str, _Subject] = {}
"""In the child: its model, whose reference serves each precision."""


class _UnloadableError(TkdnnError):
    """The model itself is at fault, so no other precision is worth a try."""


def verify(
    models: Sequence[str], request: Request, starting: Callable[[str], None] = lambda _: None
) -> list[VerifyResult]:
    """Checks each model, precision and batch size against the FP32 graph on the CPU, as `tkdnn verify` does.

    Args:
        models: Names in the zoo, or paths. An ONNX network with no head has only its tensors checked.
        request: The options, precisions, batch sizes and frames to check with.
        starting: Gets a line such as "yolox_s fp16" before each engine.

    Returns:
        A result for each combination, with its `status` ("pass", "fail" or "skipped"), `reason` and `to_json()`.
        A model that cannot be loaded fails its own.

    Raises:
        TkdnnError: If no model can be loaded.

    Example:
        request = Request({"backend": "cpu"}, ["fp32"], [1, 4], [read_image(Path("street.jpg"))])
        for result in verify(["yolox_s"], request):
            print(result.batch, result.status, result.reason)
    """
    results: list[VerifyResult] = []
    unloadable = []
    for model in models:
        try:
            own = _verify_model(model, request, starting)
        except _UnloadableError as error:
            unloadable.append(str(error))
            own = [
                result for precision in request.precisions for result in _failed(model, precision, request, str(error))
            ]
        note_int8_speed(own)
        results += own
    if len(unloadable) == len(models):
        raise TkdnnError("\n".join(unloadable))
    return results


def note_int8_speed(results: Sequence[VerifyResult]) -> None:
    """Sets each of one model's INT8 timings against FP16's."""
    fp16_ms = {result.batch: result.engine_ms for result in results if result.precision == "fp16"}
    for result in results:
        if result.precision != "int8" or not result.engine_ms:
            continue
        if not (baseline := fp16_ms.get(result.batch)):
            result.notes.append("verify fp16 too, to see whether INT8 is faster")
        elif (speed_up := baseline / result.engine_ms) < _WORTHWHILE_SPEED_UP:
            result.notes.append(f"INT8 is no faster than FP16 here ({speed_up:.2f}x): use fp16")
        else:
            result.notes.append(f"INT8 runs at {speed_up:.2f}x the speed of FP16")


def _verify_model(model: str, request: Request, starting: Callable[[str], None]) -> list[VerifyResult]:
    results: list[VerifyResult] = []
    waiting = list(request.precisions)
    while waiting:  # an error may have ruined the CUDA context, so a new child takes over after each
        with Worker(grace_s=_TIME_TO_END_S) as worker:
            to_send: Request | None = request  # its frames are large, and the child keeps it
            try:
                while waiting:
                    precision = waiting.pop(0)
                    starting(f"{model} {precision}")
                    worker.submit(_verify_in_child, model, precision, to_send, log.getEffectiveLevel())
                    results += worker.result()
                    to_send = None
            except _UnloadableError:
                raise
            except ChildDiedError:
                results += _failed(model, precision, request, "the process crashed, or was killed for lack of memory")
            except TkdnnError as error:
                results += _failed(model, precision, request, str(error))
    return results


def _failed(model: str, precision: str, request: Request, reason: str) -> list[VerifyResult]:
    return [VerifyResult(model, precision, batch, [reason]) for batch in request.batches]


def _verify_in_child(model: str, precision: str, request: Request | None, log_level: int) -> list[VerifyResult]:
    """The first call in a child brings the request, and loads the model."""
    logging.basicConfig(format="%(message)s")
    log.setLevel(log_level)
    try:
        if request is not None:
            _loaded[model] = _Subject(model, request)
        return _loaded[model].verify(precision)
    except TkdnnError as error:
        kind = TkdnnError if model in _loaded else _UnloadableError
        raise kind(str(error)) from error
    except Exception as error:
        raise TkdnnError(f"{type(error).__name__}: {error}") from error
