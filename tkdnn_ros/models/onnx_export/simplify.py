"""Changes to a graph that leave its results as they are."""

import graphlib
from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from tkdnn_ros.models.onnx_export.walk import (
    STANDARD_DOMAINS,
    all_graphs,
    all_nodes,
    all_tensors,
    attributes,
    keep,
    rename,
)

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.DOUBLE)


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
    for part in all_graphs(graph):
        part.ClearField("value_info")
        for value in (*part.input, *part.output):
            if value.type.tensor_type.elem_type in _OTHER_FLOATS:
                value.type.tensor_type.elem_type = TensorProto.FLOAT


def remove_no_ops(graph: onnx.GraphProto) -> None:
    """Dropout, Identity and one-input Concat. The outputs keep their names."""
    outputs = {value.name for value in graph.output}
    pinned = {value.name for body in list(all_graphs(graph))[1:] for value in body.output}
    needed = outputs | {name for node in all_nodes(graph) for name in node.input if name}
    computed = {name for node in graph.node for name in node.output}
    source_of: dict[str, str] = {}
    output_of: dict[str, str] = {}
    for node in graph.node:
        if not _is_no_op(node) or not needed.isdisjoint(node.output[1:]) or node.output[0] in pinned:
            continue
        source, result = source_of.get(node.input[0], node.input[0]), node.output[0]
        if result not in outputs:
            source_of[result] = source
        elif source in computed and source not in outputs and source not in pinned and source not in output_of:
            source_of[result], output_of[source] = source, result
    keep(graph.node, lambda node: not any(name in source_of for name in node.output))
    rename(graph, source_of)
    rename(graph, output_of)


def keep_outputs(graph: onnx.GraphProto, names: Collection[str]) -> None:
    """Drops the other outputs, and the nodes and weights that then lead to none."""
    keep(graph.output, lambda value: value.name in names)
    needed = set(names)
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed |= _reads(node)
    keep(graph.node, lambda node: not needed.isdisjoint(node.output))
    keep(graph.initializer, lambda tensor: tensor.name in needed)


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Puts each node after those that it reads from. Half-precision converters append their casts at the end."""
    maker = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    sources = [{maker[name] for name in _reads(node) if name in maker} for node in graph.node]
    if any(source >= index for index, some in enumerate(sources) for source in some):
        order = graphlib.TopologicalSorter({index: sorted(some) for index, some in enumerate(sources)})
        nodes = [graph.node[index] for index in order.static_order()]
        graph.ClearField("node")
        graph.node.extend(nodes)


def _reads(node: onnx.NodeProto) -> set[str]:
    """The node's inputs, and what the bodies of its branches and loops take from outside."""
    names = set(node.input)
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        names.update(*map(_reads, body.node), (value.name for value in body.output))
    return names - {""}


def _is_no_op(node: onnx.NodeProto) -> bool:
    is_copy = node.op_type in ("Dropout", "Identity") or (node.op_type == "Concat" and len(node.input) == 1)
    return is_copy and node.domain in STANDARD_DOMAINS
