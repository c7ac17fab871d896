"""Frees the batch size that an exporter wrote into a graph's constants.

The result is only a candidate: the caller runs it against the original.
"""

import onnx
from onnx import numpy_helper

from tkdnn_ros.models.graph_builder import BATCH
from tkdnn_ros.models.onnx_export import walk
from tkdnn_ros.models.onnx_export.boundary import declare, input_shapes

_COPY, _INFER = 0, -1


def free_batch(graph: onnx.GraphProto) -> None:
    shapes = input_shapes(graph)
    batch = next(iter(shapes.values()))[0]
    known = walk.constants(graph)
    varies = set(shapes)
    resizes = []
    for index, node in enumerate(graph.node):
        if node.op_type != "Shape" and not varies.isdisjoint(node.input):
            varies.update(node.output)
        if not node.input or node.input[0] not in varies or node.input[-1] not in known:
            continue
        if node.op_type == "Reshape":
            _free_reshape(graph, node, numpy_helper.to_array(known[node.input[1]]).tolist(), batch)
        elif node.op_type == "Resize" and len(node.input) == 4 and "axes" not in walk.attributes(node):
            name, sizes = f"{node.output[0]}/sizes", numpy_helper.to_array(known[node.input[3]]).tolist()
            resizes.append((index, walk.batch_shape_nodes(graph, name, node.input[0], sizes[1:])))
            node.input[3] = name
    for index, nodes in reversed(resizes):
        walk.insert_nodes(graph, index, nodes)
    declare(graph, {name: shape[1:] for name, shape in shapes.items()}, BATCH)


def _free_reshape(graph: onnx.GraphProto, node: onnx.NodeProto, shape: list[int], batch: int) -> None:
    """The first dimension may be the batch times the heads of an attention, so it is inferred where it can be."""
    if not shape or shape[0] < 1 or (_INFER in shape and shape[0] != batch):
        return
    # A constant of its own, since exporters share equal ones between nodes.
    first = _COPY if _INFER in shape else _INFER
    node.input[1] = walk.add_constant(graph, f"{node.output[0]}/free_shape", [first, *shape[1:]])
    walk.keep(node.attribute, lambda attribute: attribute.name != "allowzero")
