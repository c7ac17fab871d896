"""Writes ONNX graphs node by node.

onnx is imported at first use: it is slow to import, and a start from a cached engine writes no graph.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import onnx

OPSET = 17  # the newest that TensorRT 8.6 documents
IR_VERSION = 8
BATCH = "batch"


class GraphBuilder:
    """Each node has the name of its output. Calibration files store these names, so they never change."""

    def __init__(self, name: str, inputs: Mapping[str, Sequence[int]]) -> None:
        from onnx import helper

        graph = helper.make_graph([], name, _tensors(inputs), [])
        self._model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)

    def constant(self, name: str, value: NDArray[Any]) -> str:
        from onnx import numpy_helper

        self._model.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def integers(self, name: str, *values: int) -> str:
        return self.constant(name, np.array(values, np.int64))

    def node(self, operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        from onnx import helper

        self._model.graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def conv(self, name: str, source: str, kernel: NDArray[Any], bias: NDArray[Any], **attributes: Any) -> str:
        weights = self.constant(f"{name}/kernel", kernel.astype(np.float32, copy=False))
        offsets = self.constant(f"{name}/bias", bias.astype(np.float32, copy=False))
        return self.node("Conv", name, source, weights, offsets, kernel_shape=kernel.shape[2:], **attributes)

    def channels(self, name: str, source: str, start: int, end: int) -> str:
        limits = (("start", start), ("end", end), ("axis", 1))
        return self.node("Slice", name, source, *(self.integers(f"{name}/{key}", at) for key, at in limits))

    def reshape(self, name: str, source: str, *shape: int) -> str:
        """`shape` is without the batch."""
        return self.node("Reshape", name, source, self.integers(f"{name}/shape", 0, *shape))

    def clip(self, name: str, source: str, low: float, high: float) -> str:
        limits = (("low", low), ("high", high))
        bounds = (self.constant(f"{name}/{key}", np.array(at, np.float32)) for key, at in limits)
        return self.node("Clip", name, source, *bounds)

    def finish(self, outputs: Mapping[str, Sequence[int]]) -> "onnx.ModelProto":
        """`outputs` gives each output's shape without the batch."""
        self._model.graph.output.extend(_tensors(outputs))
        return self._model


def fold_batch_norm(
    kernel: NDArray[Any],
    shift: NDArray[Any],
    scale: NDArray[Any],
    mean: NDArray[Any],
    variance: NDArray[Any],
    epsilon: float = 1e-5,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The kernel and bias of one convolution that does the work of a convolution and its batch norm."""
    gain = scale / np.sqrt(variance + epsilon)
    return kernel * gain[:, None, None, None], shift - mean * gain


def _tensors(shapes: Mapping[str, Sequence[int]]) -> list["onnx.ValueInfoProto"]:
    from onnx import TensorProto, helper

    return [helper.make_tensor_value_info(name, TensorProto.FLOAT, [BATCH, *shape]) for name, shape in shapes.items()]
