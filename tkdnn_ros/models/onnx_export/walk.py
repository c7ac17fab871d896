"""Looking things up in an ONNX graph, and small edits to it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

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
        settings = [attribute for node in part.node for attribute in node.attribute]
        yield from (each.t for each in settings if each.HasField("t"))
        for sparse in (
            *part.sparse_initializer,
            *(each.sparse_tensor for each in settings if each.HasField("sparse_tensor")),
        ):
            yield from (sparse.values, sparse.indices)


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The tensors whose values are in the file, by name."""
    known = {tensor.name: tensor for part in all_graphs(graph) for tensor in part.initializer}
    for node in all_nodes(graph):
        if node.op_type == "Constant" and (value := attributes(node).get("value")) is not None:
            known[node.output[0]] = value
    return known


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def is_standard(node: onnx.NodeProto) -> bool:
    return node.domain in STANDARD_DOMAINS and onnx.defs.has(node.op_type)


def opset(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Changes what the nodes read and write. The graph's inputs and outputs keep their names."""
    for node in all_nodes(graph):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]


def keep(entries: Any, wanted: Callable[[Any], bool]) -> None:
    """Filters a list of a graph in place, without copying the weights."""
    for index in reversed(range(len(entries))):
        if not wanted(entries[index]):
            del entries[index]


def add_constant(graph: onnx.GraphProto, name: str, values: ArrayLike, dtype: DTypeLike = np.int64) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
    return name


def make_node(operator: str, name: str, *inputs: str, **settings: Any) -> onnx.NodeProto:
    return helper.make_node(operator, inputs, [name], name, **settings)


def insert_nodes(graph: onnx.GraphProto, at: int, nodes: Sequence[onnx.NodeProto]) -> None:
    for index, node in enumerate(nodes, at):
        graph.node.insert(index, node)


def batch_shape_nodes(graph: onnx.GraphProto, name: str, source: str, rest: Sequence[int]) -> list[onnx.NodeProto]:
    """Nodes that make `name` a shape: the batch of `source`, then `rest`."""
    return [
        make_node("Shape", f"{name}/source", source),
        make_node("Gather", f"{name}/batch", f"{name}/source", add_constant(graph, f"{name}/first", [0])),
        make_node("Concat", name, f"{name}/batch", add_constant(graph, f"{name}/rest", rest), axis=0),
    ]
