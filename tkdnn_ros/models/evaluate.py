"""Runs a graph a few times on the CPU: with onnxruntime, or with numpy where onnxruntime cannot."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from onnx.reference.op_run import OpRun

from tkdnn_ros.system.onnx_runtime import import_onnxruntime, onnxruntime_problem, session_options

log = logging.getLogger(__name__)


Tensors = dict[str, NDArray[np.float32]]
_Feeds = Sequence[Mapping[str, NDArray[np.float32]]]

# The onnxruntime that works on JetPack 6 is older than some exports.
_TOO_NEW = re.compile("Unsupported model IR version|official support for domain ai.onnx is till opset")

_Array = NDArray[Any]


class EvaluationError(Exception):
    """The graph cannot be loaded or run."""


def evaluate(model: onnx.ModelProto, feeds: _Feeds) -> list[Tensors]:
    """The outputs for each feed."""
    names = [value.name for value in model.graph.output]
    try:
        results = _with_onnxruntime(model, names, feeds) or _with_numpy(model, names, feeds)
    except Exception as error:  # neither library's errors share a base class
        problem = onnxruntime_problem()
        note = f" (numpy ran it, since onnxruntime {problem}: see `tkdnn doctor`)" if problem else ""
        raise EvaluationError(f"{error}{note}") from error
    return [dict(zip(names, tensors, strict=True)) for tensors in results]


def _with_onnxruntime(
    model: onnx.ModelProto, names: list[str], feeds: _Feeds
) -> list[list[NDArray[np.float32]]] | None:
    if problem := onnxruntime_problem():
        _say_once(f"onnxruntime {problem}")
        return None
    onnxruntime = import_onnxruntime()
    settings = session_options()
    settings.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    except Exception as error:
        if not _TOO_NEW.search(str(error)):
            raise
        _say_once(f"The model is newer than onnxruntime {onnxruntime.__version__}")
        return None
    return [session.run(names, dict(feed)) for feed in feeds]


def _with_numpy(model: onnx.ModelProto, names: list[str], feeds: _Feeds) -> list[list[NDArray[np.float32]]]:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model, new_ops=list(_OPERATORS))
    with np.errstate(all="ignore"):
        return [list(map(np.asarray, evaluator.run(names, dict(feed)))) for feed in feeds]


@cache
def _say_once(cause: str) -> None:
    log.warning("%s, so numpy examines the model. That is slower, but happens only at its first start.", cause)


# Operators for onnx's reference evaluator, whose own loop over each pixel, or train an old batch norm.
# Each class has its operator's name. What it does not cover goes to onnx's own.


def _is_plain(x: _Array, settings: dict[str, Any]) -> bool:
    """Whether a window slides over an image with stated padding, and never past it."""
    if x.ndim != 4 or settings.get("auto_pad") not in (None, "NOTSET"):
        return False
    pads = settings.get("pads") or [0] * 4
    strides = settings.get("strides") or [1, 1]
    return not settings.get("ceil_mode") or not any(
        (x.shape[2 + axis] + pads[axis] + pads[2 + axis] - settings["kernel_shape"][axis]) % strides[axis]
        for axis in (0, 1)
    )


def _taps(x: _Array, size: Any, settings: dict[str, Any], fill: float = 0) -> list[_Array]:
    """For each place in the window, the values that it passes over."""
    top, left, bottom, right = settings.get("pads") or [0] * 4
    down, across = settings.get("strides") or [1, 1]
    gaps = settings.get("dilations") or [1, 1]
    padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)], constant_values=fill)
    reach = tuple((side - 1) * gap + 1 for side, gap in zip(size, gaps, strict=True))
    # The stubs of numpy 2.2 allow only one axis.
    axes: Any = (2, 3)
    windows = sliding_window_view(padded, reach, axes)[:, :, ::down, ::across, :: gaps[0], :: gaps[1]]
    return [windows[..., row, column] for row, column in np.ndindex(*size)]


class _Operator(OpRun):
    op_domain = ""

    def run_onnx_own(self, *inputs: _Array | None) -> Any:
        """Runs the node with the operator that this one replaces."""
        from onnx.reference.ops import load_op  # slow to import

        operator = load_op("", self.op_type, self.run_params["opsets"][""])
        return operator(self.onnx_node, self.run_params).run(*inputs)


class Conv(_Operator):
    def _run(self, x: _Array, kernel: _Array, bias: _Array | None = None, **settings: Any) -> Any:
        if not _is_plain(x, settings):
            return self.run_onnx_own(x, kernel, bias)
        groups = settings.get("group") or 1
        filters, depth, *size = kernel.shape
        taps = _taps(x, size, settings)
        columns = np.stack(taps, axis=2).reshape(len(x), groups, depth * len(taps), -1)
        products = kernel.reshape(groups, filters // groups, -1) @ columns
        result = products.reshape(len(x), filters, *taps[0].shape[2:])
        return (result if bias is None else result + bias[:, None, None],)


class MaxPool(_Operator):
    def _run(self, x: _Array, **settings: Any) -> Any:
        if not _is_plain(x, settings) or len(self.output) > 1 or x.dtype.kind != "f":
            return self.run_onnx_own(x)
        return (np.max(_taps(x, settings["kernel_shape"], settings, -np.inf), axis=0),)


class AveragePool(_Operator):
    def _run(self, x: _Array, **settings: Any) -> Any:
        if not _is_plain(x, settings):
            return self.run_onnx_own(x)
        size = settings["kernel_shape"]
        ones = np.ones_like(x[:1, :1])
        counts = sum(_taps(ones, size, settings, settings["count_include_pad"]))
        return (sum(_taps(x, size, settings)) / counts,)


class GridSample(_Operator):
    def _run(self, x: _Array, grid: _Array, **settings: Any) -> Any:
        if (x.ndim, settings["mode"].removeprefix("bi"), settings["padding_mode"]) != (4, "linear", "zeros"):
            return self.run_onnx_own(x, grid)
        size = np.array(x.shape[:1:-1], np.float32)
        spot = (grid + 1) * (size - 1) / 2 if settings["align_corners"] else ((grid + 1) * size - 1) / 2
        frames = np.arange(len(x))[:, None, None]
        result = np.zeros((*grid.shape[:3], x.shape[1]), x.dtype)
        for step in np.ndindex(2, 2):
            corner = np.floor(spot) + step
            weight = ((1 - np.abs(spot - corner)) * (corner >= 0) * (corner < size)).prod(axis=-1, keepdims=True)
            index = np.nan_to_num(corner).clip(0, size - 1).astype(int)
            result += weight * x[frames, :, index[..., 1], index[..., 0]]
        return (result.transpose(0, 3, 1, 2),)


class BatchNormalization(_Operator):
    def _run(self, x: _Array, *statistics: _Array, **settings: Any) -> Any:
        scale, shift, mean, variance = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in statistics)
        return ((x - mean) * (scale / np.sqrt(variance + settings["epsilon"])) + shift,)


_OPERATORS = (Conv, MaxPool, AveragePool, GridSample, BatchNormalization)
