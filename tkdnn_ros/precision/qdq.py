"""Writes a placement into a graph, as QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from tkdnn_ros.models.model import Network
from tkdnn_ros.models.onnx_export.opset import raise_opset
from tkdnn_ros.precision.placement import Placement

INT8_MAX = 127
_PER_CHANNEL_OPSET = 13
SMALLEST_SCALE = 2.0**-23
"""For dead channels: TensorRT refuses a scale of zero, and this is still above zero in FP16."""


def insert_qdq(graph: onnx.GraphProto, placement: Placement, scales: Mapping[str, float]) -> None:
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
            integers, rounded[name] = f"{name}/int8_q", f"{name}/int8_dq"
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
