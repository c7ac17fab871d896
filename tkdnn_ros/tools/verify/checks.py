"""Holds one engine to the FP32 graph on the CPU: its tensors, its batching and its results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tkdnn_ros.backends.cpu import CpuRunner, postprocess, preprocess_frame
from tkdnn_ros.backends.engine_check import (
    full_batches,
    has_ranked_rows,
    noise_samples,
    output_errors,
    paired_queries,
    relative_error,
    stacked,
    unstacked,
)
from tkdnn_ros.backends.interface import Backend, BatchItem, NmsConfig, Runner, Tensors
from tkdnn_ros.detections import Detections
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.exported import ExportedTensors
from tkdnn_ros.models.head import IGNORED, Activation, Head, Nms
from tkdnn_ros.models.model import Model, Network
from tkdnn_ros.options import Options
from tkdnn_ros.tools.agreement import Agreement, measure_agreement, spoken, vector_agreement, widened
from tkdnn_ros.tools.reports import Case
from tkdnn_ros.tools.samples import as_crop

_BEST_FEW = 10
_LOWEST_THRESHOLD = 0.01
_LEAST_SCORE_SPREAD = 1 / 3
"""With it, FP16's limit for tensors is its limit for the drift of scores."""

_EXPORTED_ERROR = 0.01
"""Another framework computed those, perhaps in TF32 and with another epsilon in its batch norm."""


@dataclass(frozen=True)
class Tolerance:
    """The limits that one precision is held to."""

    tensor_error: float
    unmatched: float
    """The share of boxes, on either side, that may have no partner."""
    iou: float
    """For the likeness of masks, keypoints and maps too."""
    score_drift: float


TOLERANCES = {
    "fp32": Tolerance(tensor_error=0.001, unmatched=0.01, iou=0.995, score_drift=0.001),
    "fp16": Tolerance(tensor_error=0.03, unmatched=0.05, iou=0.97, score_drift=0.01),
    "int8": Tolerance(tensor_error=0.4, unmatched=0.15, iou=0.85, score_drift=0.07),
}


@dataclass
class VerifyResult:
    """What came of one model, in one precision and at one batch size."""

    model: str
    precision: str
    batch: int
    failures: list[str] = field(default_factory=list)
    skipped: str = ""
    notes: list[str] = field(default_factory=list)
    tensor_error: float | None = None
    batch_error: float | None = None
    agreement: Agreement | None = None
    engine_ms: float | None = None
    identity: dict[str, str] = field(default_factory=dict)

    @property
    def status(self) -> str:
        if self.failures:
            return "fail"
        return "skipped" if self.skipped else "pass"

    @property
    def reason(self) -> str:
        return "; ".join(self.failures) or self.skipped

    def to_json(self) -> dict[str, Any]:
        plain = ("model", "precision", "batch", "status", "reason", "notes", "tensor_error", "batch_error", "engine_ms")
        agreement: dict[str, Any] = {"boxes": None}
        if self.agreement:
            agreement[self.agreement.subject] = self.agreement.to_json()
        return {**{name: getattr(self, name) for name in plain}, **agreement, "identity": self.identity}

    def to_junit(self) -> Case:
        return Case(self.model, f"{self.precision} batch {self.batch}", "; ".join(self.failures), self.skipped)


@dataclass(frozen=True)
class Reference:
    """What a model should give for each sample. A network with no head has no frames and no results."""

    inputs: list[Tensors]
    outputs: list[Tensors]
    ranks_rows: bool
    head: Head | None = None
    frames: Sequence[Frame] = ()
    results: Sequence[Detections] = ()
    nms_config: NmsConfig | None = None
    exported: ExportedTensors | None = None
    query_logits: str | None = None
    """For a head like DETR's, the output whose last channel says that a query holds no object."""

    def worst_error(self, actual: Tensors, expected: Tensors) -> tuple[float, str]:
        """The largest error among one sample's outputs, and that output's name."""
        actual = self._in_fixed_order(actual)
        expected = self._in_fixed_order(expected)
        if self.query_logits:
            actual = paired_queries(actual, expected, self.query_logits)
        errors = output_errors(actual, expected, self.head)
        if (scores := self._ranked_scores()) and all(map(math.isfinite, errors.values())):
            difference = math.sqrt(np.mean(np.square(actual[scores] - expected[scores])))
            return min(errors[scores], difference / _LEAST_SCORE_SPREAD), scores
        return max((error, name) for name, error in errors.items())

    def _ranked_scores(self) -> str | None:
        """The output that holds just the scores of the graph's best rows, if there is one, as in D-FINE's.

        Most of those rows are empty, and rounding decides which empty ones make the list. So their classes and boxes
        mean nothing, and their scores have hardly any spread. The rows that hold objects are compared as boxes.
        """
        if not (self.ranks_rows and self.head and self.head.nms is Nms.NONE and self.head.task == "detect"):
            return None
        level = self.head.levels[0]
        return level.scores.output if level.class_index and level.scores.output != level.boxes.output else None

    def _in_fixed_order(self, outputs: Tensors) -> Tensors:
        """Ranked rows are sorted, since rounding reorders them. The sign that marks a peak has no say in that."""
        if not self.ranks_rows:
            return outputs
        signed = self.head.signed_outputs if self.head else ()
        sizes = {name: np.abs(tensor) if name in signed else tensor for name, tensor in outputs.items()}
        return {name: np.sort(np.atleast_1d(tensor), axis=0) for name, tensor in sizes.items()}


def run_batch(runner: Runner, samples: Sequence[Tensors]) -> list[Tensors]:
    """Each sample's outputs, from one batch."""
    return unstacked(runner.run(stacked(samples)))


def network_reference(network: Network, count: int) -> Reference:
    """The reference of a network with no head, on `count` samples of noise."""
    return _run_reference(network, noise_samples(network, count))


def model_reference(model: Model, options: Options, frames: Sequence[Frame], meaningful: bool = True) -> Reference:
    """The reference of a model, from its FP32 graph on the CPU, a frame at a time.

    `meaningful` is false for random weights, where no score stands out. Near ties then decide what passes the
    threshold and NMS, so the best few boxes are compared, without NMS.
    """
    reference = _run_reference(
        model.network, [{model.input_name: preprocess_frame(frame, model.preprocess)} for frame in frames]
    )
    nms_config = NmsConfig.of(model, options)
    if not meaningful:
        nms_config = replace(nms_config, threshold=_LOWEST_THRESHOLD, nms_iou=1.0, max_detections=_BEST_FEW)
    results = [
        postprocess(outputs, model, widened(nms_config), frame)
        for outputs, frame in zip(reference.outputs, frames, strict=True)
    ]
    head = model.head
    has_queries = head.nms is Nms.NONE and head.score_activation is Activation.SOFTMAX
    if meaningful and has_queries and head.class_ids[-1] == IGNORED:
        reference = replace(reference, query_logits=head.levels[0].scores.output)
    return replace(
        reference, head=head, frames=frames, results=results, nms_config=nms_config, exported=model.exported()
    )


def crop_reference(model: Model, crops: Sequence[Frame]) -> Reference:
    """The reference of a model that embeds or classifies. Each image stands for a box."""
    preprocess = model.preprocess
    inputs = (preprocess_frame(as_crop(crop, preprocess), preprocess) for crop in crops)
    reference = _run_reference(model.network, [{model.input_name: each} for each in inputs])
    return replace(reference, head=model.head)


def _run_reference(network: Network, inputs: list[Tensors]) -> Reference:
    graph = network.make_graph()
    ranks_rows = has_ranked_rows(graph)
    runner = CpuRunner(replace(network, make_graph=lambda: graph), Options(precision="fp32"))
    return Reference(inputs, [run_batch(runner, [sample])[0] for sample in inputs], ranks_rows)


def batches(count: int, size: int) -> list[list[int]]:
    """Full batches that cover all samples, then a partial one in which each place gets another sample."""
    full = full_batches(count, size)
    return [*full, full[-1][1:]] if size > 1 else full


def _check_tensors(result: VerifyResult, runner: Runner, reference: Reference, singles: Sequence[Tensors]) -> None:
    """`singles` holds the runner's own result for each sample at batch 1."""
    limit = TOLERANCES[result.precision].tensor_error

    errors = []
    batch_errors = []
    mix_ups = []
    for batch in batches(len(singles), result.batch):
        samples = [reference.inputs[sample] for sample in batch]
        actuals = run_batch(runner, samples) if result.batch > 1 else [singles[batch[0]]]
        for position, (sample, actual) in enumerate(zip(batch, actuals, strict=True)):
            errors.append(reference.worst_error(actual, reference.outputs[sample]))
            if result.batch > 1:
                place = f"slot {position} of {len(batch)}"
                distances = [reference.worst_error(actual, singles[other])[0] for other in batch]
                batch_errors.append((distances[position], place))
                # Similar images can lie within INT8's tolerance of each other, so a mix-up needs its own test.
                if distances[position] > 2 * min(distances) + TOLERANCES["fp32"].tensor_error:
                    mix_ups.append(f"batching: {place} holds the result of slot {np.argmin(distances)}")

    result.tensor_error, output = max(errors)
    if not all(np.isfinite(outputs[output]).all() for outputs in reference.outputs):
        result.failures.append(f"tensors: the FP32 reference itself has NaN or infinity in {output}")
    elif math.isinf(result.tensor_error):
        result.failures.append(f"tensors: {output} has NaN, infinity or the wrong shape")
    elif result.tensor_error > limit:
        result.failures.append(f"tensors: {output} is off by {result.tensor_error:.3g} (limit {limit:g})")
    if batch_errors:
        result.batch_error, place = max(batch_errors)
        if mix_ups:
            result.failures.append(mix_ups[0])
        elif result.batch_error > limit:
            result.failures.append(f"batching: {place} is off its batch-1 result by {result.batch_error:.3g}")


def _check_results(result: VerifyResult, backend: Backend, reference: Reference) -> None:
    """From frames to boxes or maps, so the backend's own preprocessing, decoding and NMS are checked too."""
    assert reference.nms_config is not None
    pairs: list[tuple[Detections, Detections]] = []
    for batch in batches(len(reference.frames), result.batch):
        found = backend.submit(
            [BatchItem(reference.frames[sample], widened(reference.nms_config)) for sample in batch]
        ).result()
        pairs += zip([reference.results[sample] for sample in batch], found, strict=True)
    agreement = measure_agreement(pairs, reference.nms_config)
    limits = TOLERANCES[result.precision]
    subject = agreement.subject
    if dropped := sum(found.non_finite for _, found in pairs):
        result.failures.append(f"{subject}: {dropped} predictions are NaN or infinite")
    if not agreement.expected and not agreement.reported and agreement.is_of_boxes:
        result.notes.append("no boxes to compare: give --images that show objects")
        return
    result.agreement = agreement
    if all(expected.class_map is not None and not np.ptp(expected.class_map) for expected, _ in pairs):
        result.notes.append("each class map has one class only: give --images that show more")
    # Rounding may tip one near tie in NMS, however few boxes there are.
    spare = 0 if result.precision == "fp32" or agreement.missed == agreement.expected else 1
    if agreement.missed > max(spare, limits.unmatched * agreement.expected):
        result.failures.append(f"boxes: {agreement.missed} of the reference's {agreement.expected} are missing")
    if agreement.extra > max(spare, limits.unmatched * agreement.reported):
        result.failures.append(f"boxes: {agreement.extra} of {agreement.reported} are not in the reference")
    if agreement.iou < limits.iou:
        result.failures.append(f"boxes: mean IoU is {agreement.iou:.3f} (limit {limits.iou:g})")
    _check_likeness(result, agreement)
    if agreement.score_drift > limits.score_drift:
        result.failures.append(f"{subject}: scores drift by {agreement.score_drift:.3g} (limit {limits.score_drift:g})")


def _check_likeness(result: VerifyResult, agreement: Agreement) -> None:
    limit = TOLERANCES[result.precision].iou
    if agreement.likeness < limit:
        measure = spoken(agreement.measure)
        result.failures.append(f"{agreement.subject}: {measure} is {agreement.likeness:.3f} (limit {limit:g})")


def _check_exported(result: VerifyResult, runner: Runner, reference: Reference) -> None:
    """Against the tensors that tkDNN's exporter saved, which checks our reading of the weights as well."""
    assert reference.exported is not None
    outputs = runner.run(dict.fromkeys(reference.inputs[0], reference.exported.input))
    error, file = max((relative_error(*pair), file) for file, pair in reference.exported.pairs(outputs).items())
    limit = max(TOLERANCES[result.precision].tensor_error, _EXPORTED_ERROR)
    if error > limit:
        result.failures.append(f"exported tensors: {file} is off by {error:.3g} (limit {limit:g})")
    else:
        result.notes.append(f"agrees with tkDNN's exported debug tensors, within {error:.1e}")


def run_checks(results: Sequence[VerifyResult], runner: Runner, backend: Backend | None, reference: Reference) -> None:
    """Fills in the results of one engine. Without a backend, only tensors and vectors are compared."""
    singles = [run_batch(runner, [sample])[0] for sample in reference.inputs]
    for result in results:
        result.identity = runner.identity
        _check_tensors(result, runner, reference, singles)
        if backend is not None:
            _check_results(result, backend, reference)
        elif reference.head and reference.head.vector:
            result.agreement = vector_agreement(list(zip(reference.outputs, singles, strict=True)), reference.head)
            _check_likeness(result, result.agreement)
        if reference.exported:
            _check_exported(result, runner, reference)
        if runner.identity["backend"] != "cpu":  # which only simulates INT8
            result.engine_ms = runner.time_engine(result.batch, stacked(reference.inputs[: result.batch]))
