"""Runs a graph on noise, to learn its outputs and to prove that a rewrite keeps them."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from tkdnn_ros.models.onnx_export.survey import Output, Shape

Tensors = dict[str, NDArray[np.float32]]

_BRIGHTNESS = (1.0, 0.5, 2.0)
"""Unlike frames, so that an operator which takes statistics over the batch shows."""


class TrialError(Exception):
    """onnxruntime cannot load or run the graph."""


def noise(shapes: Mapping[str, Shape]) -> list[Tensors]:
    random = np.random.default_rng(0)
    return [
        {name: np.asarray(random.random(shape) * brightness, np.float32) for name, shape in shapes.items()}
        for brightness in _BRIGHTNESS
    ]


def run(model: onnx.ModelProto, feeds: Sequence[Tensors]) -> list[Tensors]:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    names = [value.name for value in model.graph.output]
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
        return [dict(zip(names, session.run(names, feed), strict=True)) for feed in feeds]
    except Exception as error:  # onnxruntime's errors share no base class
        raise TrialError(str(error)) from error


def reproduces(model: onnx.ModelProto, feeds: Sequence[Tensors], expected: Sequence[Tensors]) -> bool:
    try:
        return all(map(_same, run(model, feeds), expected))
    except TrialError:
        return False


def reproduces_in_batches(model: onnx.ModelProto, feeds: Sequence[Tensors], expected: Sequence[Tensors]) -> bool:
    """Whether frames give `expected` alone and together. Results that never vary would prove nothing."""
    frames, results = ([_first_frame(tensors) for tensors in side] for side in (feeds, expected))
    if _same(results[0], results[1]):
        return False
    return reproduces(model, [frames[0], _stacked(frames)], [results[0], _stacked(results)])


def describe(name: str, shape: Shape, results: Sequence[Tensors]) -> Output:
    values = np.nan_to_num(np.stack([np.atleast_1d(tensors[name]) for tensors in results]))
    last = values[..., -1]
    limits = (float(values.min()), float(values.max()))
    return Output(name, shape, *limits, float(values[..., 0].max()), bool((last == np.floor(last)).all()))


def _same(first: Tensors, second: Tensors) -> bool:
    return all(
        tensor.shape == second[name].shape and np.allclose(tensor, second[name], rtol=1e-3, atol=1e-4, equal_nan=True)
        for name, tensor in first.items()
    )


def _first_frame(tensors: Tensors) -> Tensors:
    return {name: tensor[:1] for name, tensor in tensors.items()}


def _stacked(frames: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([frame[name] for frame in frames]) for name in frames[0]}
