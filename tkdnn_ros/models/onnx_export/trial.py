"""Runs a graph on noise, to learn its outputs and to prove that a rewrite keeps them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from numpy.typing import NDArray

from tkdnn_ros.models.evaluate import EvaluationError, evaluate
from tkdnn_ros.models.onnx_export.survey import Output, Shape

Tensors = dict[str, NDArray[np.float32]]

_FRAMES = 3
_NEARLY_ALL = 0.98


class TrialError(Exception):
    """The graph cannot be loaded or run."""


def noise(shapes: Mapping[str, Shape]) -> list[Tensors]:
    """Each frame has its own colour and brightness, so that an operator which mixes frames shows."""
    random = np.random.default_rng(0)

    def tinted(shape: Shape, frame: int) -> NDArray[np.float32]:
        channel = np.indices(shape, sparse=True)[1] if len(shape) > 1 else 0
        gain = np.where(channel % _FRAMES == frame, 1, 0.2) * (1 - frame / 4)
        return np.asarray(random.random(shape) * gain, np.float32)

    return [{name: tinted(shape, frame) for name, shape in shapes.items()} for frame in range(_FRAMES)]


def run(model: onnx.ModelProto, feeds: Sequence[Tensors]) -> list[Tensors]:
    try:
        results = evaluate(model, feeds)
    except EvaluationError as error:
        raise TrialError(str(error)) from error
    return [{name: _finite(tensor) for name, tensor in tensors.items()} for tensors in results]


def reproduces(model: onnx.ModelProto, feeds: Sequence[Tensors], expected: Sequence[Tensors]) -> bool:
    return _gives(model, feeds, expected, _slack(expected))


def reproduces_in_batches(model: onnx.ModelProto, feeds: Sequence[Tensors], expected: Sequence[Tensors]) -> bool:
    """Whether frames give `expected` alone and together. Results that never vary would prove nothing."""
    frames, results = ([_first_frame(tensors) for tensors in side] for side in (feeds, expected))
    slack = _slack(results)
    if all(_same(results[0], other, slack) for other in results[1:]):
        return False
    return _gives(model, [frames[0], _stacked(frames)], [results[0], _stacked(results)], slack)


def describe(name: str, shape: Shape, results: Sequence[Tensors]) -> Output:
    """What one output's values were like."""
    values = np.stack([np.atleast_1d(tensors[name]) for tensors in results])
    transposed = _described(name, shape[::-1], values.swapaxes(-1, -2)) if len(shape) == 2 else None
    return replace(_described(name, shape, values), transposed=transposed)


def _described(name: str, shape: Shape, values: NDArray[np.float32]) -> Output:
    first, last = values[..., 0], values[..., -1]
    return Output(
        name,
        shape,
        lowest=float(values.min()),
        highest=float(values.max()),
        is_whole=bool((values == np.floor(values)).all()),
        first_column_peak=float(first.max()),
        last_column_whole=bool((last == np.floor(last)).all()),
        first_column_lowest=float(first.min()),
        last_column_peak=float(last.max()),
        holds_corners=values.shape[-1] >= 4 and bool((values[..., 2:4] > values[..., :2]).mean() > _NEARLY_ALL),
    )


def _gives(model: onnx.ModelProto, feeds: Sequence[Tensors], expected: Sequence[Tensors], slack: Tensors) -> bool:
    try:
        return all(_same(ours, theirs, slack) for ours, theirs in zip(run(model, feeds), expected, strict=True))
    except TrialError:
        return False


def _slack(results: Sequence[Tensors]) -> Tensors:
    """For each value, room for rounding. On noise, scores are tiny, so it stays well under what frames differ by."""
    spreads = {name: np.ptp([tensors[name] for tensors in results], axis=0) for name in results[0]}
    # A keypoint near 0 is a difference of pixel coordinates, and has their rounding.
    peaks = {name: np.abs(tensor).max(initial=1) for name, tensor in results[0].items()}
    return {name: np.clip(spread / 20, 2e-7, 1e-4 * peaks[name]) for name, spread in spreads.items()}


def _same(first: Tensors, second: Tensors, slack: Tensors) -> bool:
    return all(
        tensor.shape == second[name].shape
        and (np.abs(tensor - second[name]) <= 1e-3 * np.abs(tensor) + slack[name]).all()
        for name, tensor in first.items()
    )


def _finite(tensor: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(np.nan_to_num(tensor, posinf=1e30, neginf=-1e30))


def _first_frame(tensors: Tensors) -> Tensors:
    return {name: tensor[:1] for name, tensor in tensors.items()}


def _stacked(frames: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([frame[name] for frame in frames]) for name in frames[0]}
