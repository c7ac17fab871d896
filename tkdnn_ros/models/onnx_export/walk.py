"""Looking things up in an ONNX graph, and edits that leave its results as they are."""

import graphlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper, numpy_helper

STANDARD_DOMAINS = ("", "ai.onnx")

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.DOUBLE)


def _all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and the bodies of its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_graphs(attribute.g)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for part in _all_graphs(graph) for node in part.node)


def all_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for part in _all_graphs(graph):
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
    known = {tensor.name: tensor for part in _all_graphs(graph) for tensor in part.initializer}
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


def to_float32(graph: onnx.GraphProto) -> None:
    """The precision is the engine's choice, and the kernels read and write float32."""
    for tensor in all_tensors(graph):
        if tensor.data_type in _OTHER_FLOATS:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node in all_nodes(graph):
        for attribute in node.attribute:
            if attribute.name in ("to", "dtype") and attribute.i in _OTHER_FLOATS:
                attribute.i = TensorProto.FLOAT
    # Weights that were stored in FP16 stand behind a Cast, which would hide them from INT8.
    weights = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    for node in graph.node:
        if node.op_type == "Cast" and node.input[0] in weights and attributes(node).get("to") == TensorProto.FLOAT:
            node.op_type = "Identity"
            node.ClearField("attribute")
    for part in _all_graphs(graph):
        part.ClearField("value_info")
        for value in (*part.input, *part.output):
            if value.type.tensor_type.elem_type in _OTHER_FLOATS:
                value.type.tensor_type.elem_type = TensorProto.FLOAT


def remove_no_ops(graph: onnx.GraphProto) -> None:
    """Dropout, Identity and one-input Concat. The outputs keep their names."""
    outputs = {value.name for value in graph.output}
    pinned = {value.name for body in list(_all_graphs(graph))[1:] for value in body.output}
    needed = outputs | {name for node in all_nodes(graph) for name in node.input if name}
    computed = {name for node in graph.node for name in node.output}
    source_of: dict[str, str] = {}
    output_of: dict[str, str] = {}
    for node in graph.node:
        if not _is_no_op(node) or not needed.isdisjoint(node.output[1:]) or node.output[0] in pinned:
            continue
        source = source_of.get(node.input[0], node.input[0])
        result = node.output[0]
        if result not in outputs:
            source_of[result] = source
        elif source in computed and source not in outputs and source not in pinned and source not in output_of:
            source_of[result] = source
            output_of[source] = result
    keep(graph.node, lambda node: not any(name in source_of for name in node.output))
    rename(graph, source_of)
    rename(graph, output_of)


def keep_outputs(graph: onnx.GraphProto, names: Collection[str]) -> None:
    """Drops the other outputs, and the nodes and weights that then lead to none."""
    keep(graph.output, lambda value: value.name in names)
    needed = set(names)
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed |= reads(node)
    keep(graph.node, lambda node: not needed.isdisjoint(node.output))
    keep(graph.initializer, lambda tensor: tensor.name in needed)


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Puts each node after those that it reads from. Half-precision converters append their casts at the end."""
    maker = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    sources = [{maker[name] for name in reads(node) if name in maker} for node in graph.node]
    if any(source >= index for index, some in enumerate(sources) for source in some):
        order = graphlib.TopologicalSorter({index: sorted(some) for index, some in enumerate(sources)})
        nodes = [graph.node[index] for index in order.static_order()]
        graph.ClearField("node")
        graph.node.extend(nodes)


def reads(node: onnx.NodeProto) -> set[str]:
    """The node's inputs, and what the bodies of its branches and loops take from outside."""
    names = set(node.input)
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        names.update(*map(reads, body.node), (value.name for value in body.output))
    return names - {""}


def _is_no_op(node: onnx.NodeProto) -> bool:
    is_copy = node.op_type in ("Dropout", "Identity") or (node.op_type == "Concat" and len(node.input) == 1)
    return is_copy and node.domain in STANDARD_DOMAINS
