"""Gives a graph the inputs and outputs of a `Network`: float32, of fixed sizes, with the batch first."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.graph_builder import BATCH
from tkdnn_ros.models.onnx_export import walk
from tkdnn_ros.models.onnx_export.simplify import keep_outputs
from tkdnn_ros.models.onnx_export.survey import Shape
from tkdnn_ros.options.kinds import MAX_INPUT_SIDE

_MAX_INPUT_VALUES = 16 * MAX_INPUT_SIDE**2
_TARGET_SIZES, _PIXEL_MASK = "orig_target_sizes", "pixel_mask"


def input_shapes(graph: onnx.GraphProto) -> dict[str, Shape]:
    return {value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in graph.input}


def put_channels_first(graph: onnx.GraphProto) -> bool:
    """Makes a lone picture input NCHW, if it is NHWC as TensorFlow's are. Returns whether it was."""
    dims = graph.input[0].type.tensor_type.shape.dim
    if len(graph.input) > 1 or len(dims) != 4 or dims[3].dim_value not in (1, 3) or dims[1].dim_value in (1, 3):
        return False
    reordered = [copy.deepcopy(dims[axis]) for axis in (0, 3, 1, 2)]
    del dims[:]
    dims.extend(reordered)
    _after_input(graph, graph.input[0].name, "Transpose", perm=(0, 2, 3, 1))
    return True


def expose_logits(graph: onnx.GraphProto) -> None:
    """Ends Ultralytics' semantic export before it picks the best class, so that there is a confidence too."""
    makers = {name: node for node in graph.node for name in node.output}
    node = makers.get(graph.output[0].name)
    while node is not None and node.op_type == "Cast":
        node = makers.get(node.input[0])
    if node is not None and _picks_classes(graph, node):
        graph.output[0].CopyFrom(helper.make_tensor_value_info(node.input[0], TensorProto.FLOAT, None))
        keep_outputs(graph, node.input[:1])


def show_class_scores(graph: onnx.GraphProto) -> bool:
    """Makes an output of what each ArgMax reads. Returns whether there was one."""
    names = {node.input[0] for node in graph.node if node.op_type == "ArgMax"} - {each.name for each in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(names))
    return bool(names)


def _picks_classes(graph: onnx.GraphProto, node: onnx.NodeProto) -> bool:
    """Whether it takes the best channel, or compares the only one with 0."""
    if node.op_type == "ArgMax":
        return any(each.name == "axis" and each.i == 1 for each in node.attribute)
    constants = {each.name: each for each in graph.initializer}
    constants |= {each.output[0]: each.attribute[0].t for each in graph.node if each.op_type == "Constant"}
    limit = constants.get(node.input[-1])
    return node.op_type == "Greater" and limit is not None and not onnx.numpy_helper.to_array(limit).any()


def fix_input_sizes(graph: onnx.GraphProto, path: Path, asked: Shape | None, own: Shape | None) -> None:
    """A variable batch becomes 1. A picture's variable size becomes `asked`, or else its `own`, as (width, height)."""
    for value in (*graph.input, *graph.output):
        if not value.type.HasField("tensor_type"):
            raise TkdnnError(f"{path}: {value.name!r} is no tensor. Export the model with tensors in and out.")
    pictures = [value.name for value in graph.input if len(value.type.tensor_type.shape.dim) == 4]
    if asked and not pictures:
        raise TkdnnError(f"{path}: the network takes no picture, so input_size has no meaning. Leave it out.")
    helpers = [value for value in graph.input if pictures and value.name in (_TARGET_SIZES, _PIXEL_MASK)]
    walk.keep(graph.input, lambda value: value not in helpers)

    size = asked or own
    for value in graph.input:
        dims = value.type.tensor_type.shape.dim
        free = {0: 1}
        if value.name in pictures:
            free |= {1: 3} | ({2: size[1], 3: size[0]} if size else {})
        for axis, dim in enumerate(dims):
            if dim.dim_value < 1:
                if axis not in free and BATCH not in dim.dim_param.lower():
                    fix = "Set input_size, such as 640x640" if value.name in pictures else "Export it at one size"
                    raise TkdnnError(f"{path}: the size of the input {value.name!r} is variable. {fix}.")
                dim.dim_value = free.get(axis, 1)
        if math.prod(dim.dim_value for dim in dims) > _MAX_INPUT_VALUES:
            raise TkdnnError(f"{path}: the input {value.name!r} is too large. Export the model at a smaller size.")

    if pictures:
        height, width = input_shapes(graph)[pictures[0]][2:]
        if asked and asked != (width, height):
            raise TkdnnError(
                f"{path}: the export is fixed at {width}x{height}, but input_size is {asked[0]}x{asked[1]}. "
                "Leave input_size out, or export the model at that size or with a dynamic one."
            )
        for value in helpers:
            _bind(graph, value, pictures[0], width, height)


def _bind(graph: onnx.GraphProto, value: onnx.ValueInfoProto, picture: str, width: int, height: int) -> None:
    """Makes a constant of an input that describes the picture: all of it is valid, and boxes are in its pixels."""
    name, tensor = value.name, value.type.tensor_type
    if name == _TARGET_SIZES:
        values = np.array([[width, height]])
    else:
        declared = [dim.dim_value for dim in tensor.shape.dim[1:]]
        values = np.ones([1, *(declared if min(declared, default=0) > 0 else (height, width))])
    one = walk.add_constant(graph, f"{name}/one", values, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    shape = walk.batch_shape_nodes(graph, f"{name}/shape", picture, values.shape[1:])
    walk.insert_nodes(graph, 0, [*shape, walk.make_node("Expand", name, one, f"{name}/shape")])


def cast_to_float32(graph: onnx.GraphProto) -> None:
    """For whole numbers, such as RT-DETR's labels or a class map."""
    for value in graph.input:
        if (kind := value.type.tensor_type.elem_type) != TensorProto.FLOAT:
            _after_input(graph, value.name, "Cast", to=kind)
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    outputs = {value.name for value in graph.output}
    for node in graph.node:
        if node.op_type == "Cast" and node.output[0] in outputs:
            for each in node.attribute:
                if each.name == "to" and each.i == TensorProto.UINT8:  # TensorRT computes nothing in UINT8
                    each.i = TensorProto.INT32
    for value in graph.output:
        if value.type.tensor_type.elem_type != TensorProto.FLOAT:
            _before_output(graph, value.name, "Cast", to=TensorProto.FLOAT)
        value.CopyFrom(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, None))


def add_batch_axis(graph: onnx.GraphProto, outputs: Mapping[str, Shape]) -> None:
    """For a graph that runs one frame at a time: each input that does not start with a 1 gains one.

    `outputs` are those that have no batch.
    """
    for name, shape in input_shapes(graph).items():
        if shape[:1] != (1,):
            _after_input(graph, name, "Reshape", walk.add_constant(graph, f"{name}/own_shape", shape))
    for name, shape in outputs.items():
        _before_output(graph, name, "Reshape", walk.add_constant(graph, f"{name}/batch_shape", (1, *shape)))


def declare(graph: onnx.GraphProto, shapes: Mapping[str, Shape], batch: int | str) -> None:
    """Writes the shape of each input and output that `shapes` names."""
    for value in (*graph.input, *graph.output):
        if value.name in shapes:
            value.CopyFrom(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, [batch, *shapes[value.name]]))


def _after_input(graph: onnx.GraphProto, name: str, operator: str, *inputs: str, **settings: Any) -> None:
    inner = f"{name}/{operator}"
    walk.rename(graph, {name: inner})
    graph.node.insert(0, walk.make_node(operator, inner, name, *inputs, **settings))


def _before_output(graph: onnx.GraphProto, name: str, operator: str, *inputs: str, **settings: Any) -> None:
    inner = f"{name}/before_{operator}"
    walk.rename(graph, {name: inner})
    graph.node.append(helper.make_node(operator, [inner, *inputs], [name], f"{name}/{operator}", **settings))
