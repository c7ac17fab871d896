"""The checks of one engine: tensors, batching and results."""

import math
from collections.abc import Sequence

import numpy as np

from tkdnn_ros.backends.engine_check import full_batches, relative_error, stacked
from tkdnn_ros.backends.interface import Backend, Runner, Slot, Tensors
from tkdnn_ros.detections import Detections
from tkdnn_ros.tools.shared.agreement import measure_agreement, widened
from tkdnn_ros.tools.shared.likeness import spoken
from tkdnn_ros.tools.verify.cell import TOLERANCES, Cell
from tkdnn_ros.tools.verify.reference import Reference, run_batch

_EXPORTED_ERROR = 0.01
"""Another framework computed those, perhaps in TF32 and with another epsilon in its batch norm."""


def batches(count: int, size: int) -> list[list[int]]:
    """Full batches that cover all samples, then a partial one in which each place gets another sample."""
    full = full_batches(count, size)
    return [*full, full[-1][1:]] if size > 1 else full


def check_tensors(result: Cell, runner: Runner, reference: Reference, singles: Sequence[Tensors]) -> None:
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


def check_results(result: Cell, backend: Backend, reference: Reference) -> None:
    """From frames to boxes or maps, so the backend's own preprocessing, decoding and NMS are checked too."""
    assert reference.selection is not None
    pairs: list[tuple[Detections, Detections]] = []
    for batch in batches(len(reference.frames), result.batch):
        found = backend.submit(
            [Slot(reference.frames[sample], widened(reference.selection)) for sample in batch]
        ).result()
        pairs += zip([reference.results[sample] for sample in batch], found, strict=True)
    agreement = measure_agreement(pairs, reference.selection)
    limits = TOLERANCES[result.precision]
    subject = "map" if agreement.is_of_maps else "boxes"
    if dropped := sum(found.non_finite for _, found in pairs):
        result.failures.append(f"{subject}: {dropped} predictions are NaN or infinite")
    if not agreement.expected and not agreement.reported and not agreement.is_of_maps:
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
    if agreement.likeness < limits.iou:
        result.failures.append(
            f"{subject}: {spoken(agreement.measure)} is {agreement.likeness:.3f} (limit {limits.iou:g})"
        )
    if agreement.score_drift > limits.score_drift:
        result.failures.append(f"{subject}: scores drift by {agreement.score_drift:.3g} (limit {limits.score_drift:g})")


def check_exported(result: Cell, runner: Runner, reference: Reference) -> None:
    """Against the tensors that tkDNN's exporter saved, which checks our reading of the weights as well."""
    assert reference.exported is not None
    outputs = runner.run(dict.fromkeys(reference.inputs[0], reference.exported.input))
    error, file = max((relative_error(*pair), file) for file, pair in reference.exported.pairs(outputs).items())
    limit = max(TOLERANCES[result.precision].tensor_error, _EXPORTED_ERROR)
    if error > limit:
        result.failures.append(f"exported tensors: {file} is off by {error:.3g} (limit {limit:g})")
    else:
        result.notes.append(f"agrees with tkDNN's exported debug tensors, within {error:.1e}")


def check_cells(results: Sequence[Cell], runner: Runner, backend: Backend | None, reference: Reference) -> None:
    """Fills in the results of one engine. Without a backend, only tensors are compared."""
    singles = [run_batch(runner, [sample])[0] for sample in reference.inputs]
    for result in results:
        result.identity = runner.identity
        check_tensors(result, runner, reference, singles)
        if backend is not None:
            check_results(result, backend, reference)
        if reference.exported:
            check_exported(result, runner, reference)
        if runner.identity["backend"] != "cpu":  # which only simulates INT8
            result.engine_ms = runner.time_engine(result.batch, stacked(reference.inputs[: result.batch]))
