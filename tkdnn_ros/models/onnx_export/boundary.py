"""Gives a graph the inputs and outputs of a `Network`: float32, of fixed sizes, with the batch first."""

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
from tkdnn_ros.models.onnx_export.survey import Shape
from tkdnn_ros.options.kinds import MAX_INPUT_SIDE

_MAX_INPUT_VALUES = 16 * MAX_INPUT_SIDE**2
_TARGET_SIZES, _PIXEL_MASK = "orig_target_sizes", "pixel_mask"


def input_shapes(graph: onnx.GraphProto) -> dict[str, Shape]:
    return {value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in graph.input}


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
    """For whole numbers, such as RT-DETR's labels."""
    for value in graph.input:
        if (kind := value.type.tensor_type.elem_type) != TensorProto.FLOAT:
            _after_input(graph, value.name, "Cast", to=kind)
            value.type.tensor_type.elem_type = TensorProto.FLOAT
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
