"""QuantizeLinear and DequantizeLinear nodes, and the scales that they take."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from tkdnn_ros.models.model import Network
from tkdnn_ros.models.onnx_export.rewrite import raise_opset
from tkdnn_ros.precision.placement import QdqPlacement

INT8_MAX = 127
_PER_CHANNEL_OPSET = 13
SMALLEST_SCALE = 2.0**-23
"""For dead channels: TensorRT refuses a scale of zero, and this is still above zero in FP16."""

# A bin is a float32's exponent and first five mantissa bits: 3% wide at most, at any magnitude. So the range need not
# be known in advance, and one pass over the frames is enough.
_SHIFT = 18
_BINS = 0x7F800000 >> _SHIFT
_EDGES = (np.arange(_BINS, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
_CLIPPING_WEIGHT = 8
"""The largest values are where the objects are, so an error there counts for more than one in the background."""


def insert_qdq(graph: onnx.GraphProto, placement: QdqPlacement, scales: Mapping[str, float]) -> None:
    """Symmetric INT8: a scale for each activation tensor, and one for each output channel of a kernel."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    convolutions = set(placement.convolutions)
    nodes: list[onnx.NodeProto] = []
    rounded: dict[str, str] = {}

    def round_trip(name: str, scale: ArrayLike, **axis: Any) -> str:
        if name not in rounded:
            steps = np.maximum(scale, SMALLEST_SCALE).astype(np.float32)
            constants = {f"{name}/int8_scale": steps, f"{name}/int8_zero": np.zeros_like(steps, np.int8)}
            graph.initializer.extend(numpy_helper.from_array(np.asarray(v), key) for key, v in constants.items())
            integers = f"{name}/int8_q"
            rounded[name] = f"{name}/int8_dq"
            for operator, source, target in (("Quantize", name, integers), ("Dequantize", integers, rounded[name])):
                nodes.append(helper.make_node(f"{operator}Linear", [source, *constants], [target], target, **axis))
        return rounded[name]

    for node in graph.node:
        quantised = placement.reads.get(node.output[0], ())
        node.input[:] = [round_trip(name, scales[name]) if name in quantised else name for name in node.input]
        if node.output[0] in convolutions:
            kernel = numpy_helper.to_array(weights[node.input[1]])
            reach = np.abs(kernel).reshape(len(kernel), -1).max(axis=1)
            node.input[1] = round_trip(node.input[1], reach / INT8_MAX, axis=0)
        nodes.append(node)
    ordered = helper.make_graph(nodes, "", [], [])  # copies them, so that they outlive the line below
    del graph.node[:]
    graph.node.extend(ordered.node)


def quantisable_graph(network: Network) -> onnx.ModelProto:
    """The FP32 graph that calibration measures and lowering changes, so both see the same tensor names."""
    model = network.make_graph()
    raise_opset(model, _PER_CHANNEL_OPSET, "int8")
    return model


class Histogram:
    """The magnitudes that a tensor takes, in fixed memory, and the INT8 scale that suits them."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, tensor: NDArray[np.float32]) -> None:
        """Raises ValueError for NaN or infinity."""
        self._counts += np.bincount(np.abs(tensor).reshape(-1).view(np.int32) >> _SHIFT, minlength=_BINS)

    def scale(self) -> float:
        """The step with the least squared error from rounding and clipping together."""
        used = np.flatnonzero(self._counts[1:-1]) + 1  # zero is exact at any scale
        if not len(used):
            return 1 / INT8_MAX
        counts = self._counts[used]
        values = (_EDGES[used] + _EDGES[used + 1]) / 2
        limits = _EDGES[used + 1, None]
        rounding = np.minimum(values**2, (limits / INT8_MAX) ** 2 / 12)
        errors = (rounding + _CLIPPING_WEIGHT * (values - limits).clip(0) ** 2) @ counts
        return max(float(limits[errors.argmin(), 0]) / INT8_MAX, SMALLEST_SCALE)
