"""The checks of one cell: tensors, batching and results."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.interface import Backend, Runner, Slot, Tensors
from tkdnn_ros.detections import Detections
from tkdnn_ros.tools.shared.agreement import measure_agreement, widened
from tkdnn_ros.tools.shared.likeness import spoken
from tkdnn_ros.tools.verify.cell import TOLERANCES, Cell
from tkdnn_ros.tools.verify.reference import Reference, run_batch, stacked

_EXPORTED_ERROR = 0.01
"""Another framework computed those, perhaps in TF32 and with another epsilon in its batch norm."""


def relative_error(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    """The RMS difference over the spread of `expected`; infinite for a NaN or another shape.

    A detector's logits lie far below zero, so their plain size would hide errors that the spread shows.
    """
    if actual.shape != expected.shape or not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return math.inf
    exact = expected.astype(np.float64)
    spread = max(exact.std(), 0.25 * _rms(exact), 1e-12)  # a nearly constant tensor has no spread to speak of
    return float(_rms(actual - exact) / spread)


def worst_error(actual: Tensors, expected: Tensors, class_numbers: str | None = None) -> tuple[float, str]:
    """The largest error among one sample's outputs, and that output's name.

    Class numbers are equal or not, but never near, so that output's error is the share that differs.
    """
    errors = {name: relative_error(actual[name], tensor) for name, tensor in expected.items()}
    if class_numbers and math.isfinite(errors[class_numbers]):
        errors[class_numbers] = float((actual[class_numbers] != expected[class_numbers]).mean())
    return max((error, name) for name, error in errors.items())


def batches(count: int, size: int) -> list[list[int]]:
    """Full batches that cover all samples, then a partial one that fills each slot anew."""
    full = [[(start + slot) % count for slot in range(size)] for start in range(0, count, size)]
    return [*full, full[-1][1:]] if size > 1 else full


def check_tensors(cell: Cell, runner: Runner, reference: Reference, singles: Sequence[Tensors]) -> None:
    """`singles` holds the runner's own result for each sample at batch 1, made comparable."""
    limit = TOLERANCES[cell.precision].tensor_error

    def error(actual: Tensors, expected: Tensors) -> tuple[float, str]:
        return worst_error(reference.aligned(actual, expected), expected, reference.class_numbers)

    errors, slot_errors, mix_ups = [], [], []
    for batch in batches(len(singles), cell.batch):
        samples = [reference.inputs[sample] for sample in batch]
        results = map(reference.comparable, run_batch(runner, samples)) if cell.batch > 1 else [singles[batch[0]]]
        for slot, (sample, result) in enumerate(zip(batch, results, strict=True)):
            errors.append(error(result, reference.comparable(reference.outputs[sample])))
            if cell.batch > 1:
                place = f"slot {slot} of {len(batch)}"
                distances = [error(result, singles[other])[0] for other in batch]
                slot_errors.append((distances[slot], place))
                # Similar pictures can lie within INT8's tolerance of each other, so a mix-up needs its own test.
                if distances[slot] > 2 * min(distances) + TOLERANCES["fp32"].tensor_error:
                    mix_ups.append(f"batching: {place} holds the result of slot {np.argmin(distances)}")

    cell.tensor_error, output = max(errors)
    if not all(np.isfinite(outputs[output]).all() for outputs in reference.outputs):
        cell.failures.append(f"tensors: the FP32 reference itself has NaN or infinity in {output}")
    elif math.isinf(cell.tensor_error):
        cell.failures.append(f"tensors: {output} has NaN, infinity or the wrong shape")
    elif cell.tensor_error > limit:
        cell.failures.append(f"tensors: {output} is off by {cell.tensor_error:.3g} (limit {limit:g})")
    if slot_errors:
        cell.batch_error, place = max(slot_errors)
        if mix_ups:
            cell.failures.append(mix_ups[0])
        elif cell.batch_error > limit:
            cell.failures.append(f"batching: {place} is off its batch-1 result by {cell.batch_error:.3g}")


def check_results(cell: Cell, backend: Backend, reference: Reference) -> None:
    """From frames to boxes or maps, so the backend's own preprocessing, decoding and NMS are checked too."""
    assert reference.selection is not None
    pairs: list[tuple[Detections, Detections]] = []
    for batch in batches(len(reference.frames), cell.batch):
        found = backend.submit(
            [Slot(reference.frames[sample], widened(reference.selection)) for sample in batch]
        ).result()
        pairs += zip([reference.results[sample] for sample in batch], found, strict=True)
    boxes, limits = measure_agreement(pairs, reference.selection), TOLERANCES[cell.precision]
    subject = "map" if boxes.is_of_maps else "boxes"
    if dropped := sum(found.non_finite for _, found in pairs):
        cell.failures.append(f"{subject}: {dropped} predictions are NaN or infinite")
    if not boxes.expected and not boxes.reported and not boxes.is_of_maps:
        cell.notes.append("no boxes to compare: give --images that show objects")
        return
    cell.results = boxes
    if all(expected.class_map is not None and not np.ptp(expected.class_map) for expected, _ in pairs):
        cell.notes.append("each class map has one class only: give --images that show more")
    # Rounding may tip one near tie in NMS, however few boxes there are.
    spare = 0 if cell.precision == "fp32" or boxes.missed == boxes.expected else 1
    if boxes.missed > max(spare, limits.unmatched * boxes.expected):
        cell.failures.append(f"boxes: {boxes.missed} of the reference's {boxes.expected} are missing")
    if boxes.extra > max(spare, limits.unmatched * boxes.reported):
        cell.failures.append(f"boxes: {boxes.extra} of {boxes.reported} are not in the reference")
    if boxes.iou < limits.iou:
        cell.failures.append(f"boxes: mean IoU is {boxes.iou:.3f} (limit {limits.iou:g})")
    if boxes.likeness < limits.iou:
        cell.failures.append(f"{subject}: {spoken(boxes.measure)} is {boxes.likeness:.3f} (limit {limits.iou:g})")
    if boxes.score_drift > limits.score_drift:
        cell.failures.append(f"{subject}: scores drift by {boxes.score_drift:.3g} (limit {limits.score_drift:g})")


def check_exported(cell: Cell, runner: Runner, reference: Reference) -> None:
    """Against the tensors that tkDNN's exporter saved, which checks our reading of the weights as well."""
    assert reference.exported is not None
    outputs = runner.run(dict.fromkeys(reference.inputs[0], reference.exported.input))
    error, file = max((relative_error(*pair), file) for file, pair in reference.exported.pairs(outputs).items())
    limit = max(TOLERANCES[cell.precision].tensor_error, _EXPORTED_ERROR)
    if error > limit:
        cell.failures.append(f"exported tensors: {file} is off by {error:.3g} (limit {limit:g})")
    else:
        cell.notes.append(f"agrees with tkDNN's exported debug tensors, within {error:.1e}")


def check_cells(cells: Sequence[Cell], runner: Runner, backend: Backend | None, reference: Reference) -> None:
    """Fills in the cells of one engine. Without a backend, only tensors are compared."""
    singles = [reference.comparable(run_batch(runner, [sample])[0]) for sample in reference.inputs]
    for cell in cells:
        cell.identity = runner.identity
        check_tensors(cell, runner, reference, singles)
        if backend is not None:
            check_results(cell, backend, reference)
        if reference.exported:
            check_exported(cell, runner, reference)
        if runner.identity["backend"] != "cpu":  # which only simulates INT8
            cell.engine_ms = runner.time_engine(cell.batch, stacked(reference.inputs[: cell.batch]))


def _rms(values: NDArray[np.float64]) -> float:
    return math.sqrt(np.mean(np.square(values)))
