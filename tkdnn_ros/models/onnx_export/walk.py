"""Looking things up in an ONNX graph."""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import helper

STANDARD_DOMAINS = ("", "ai.onnx")


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and the bodies of its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for part in all_graphs(graph) for node in part.node)


def all_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for part in all_graphs(graph):
        yield from part.initializer
        yield from (attribute.t for node in part.node for attribute in node.attribute if attribute.HasField("t"))


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The tensors whose values are in the file, by name."""
    known = {tensor.name: tensor for part in all_graphs(graph) for tensor in part.initializer}
    for node in all_nodes(graph):
        if node.op_type == "Constant" and (value := attributes(node).get("value")) is not None:
            known[node.output[0]] = value
    return known


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def opset(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)
