"""Rewrites of an exported graph: the inputs and outputs of a `Network`, a variable batch, and another opset.

They also take out what its maker added after the network: NMS, and a rounding that wipes out the scores.
"""

import copy
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.graph_builder import BATCH, IR_VERSION, OPSET
from tkdnn_ros.models.onnx_export import walk
from tkdnn_ros.models.onnx_export.probe import EXPORT_WITHOUT_NMS, Shape, holds_oriented_nms
from tkdnn_ros.options.kinds import MAX_INPUT_SIDE

_MAX_INPUT_VALUES = 16 * MAX_INPUT_SIDE**2
_TARGET_SIZES = "orig_target_sizes"
_PIXEL_MASK = "pixel_mask"

# In a Reshape's target shape:
_COPY = 0
_INFER = -1

_NEW_SETTINGS = ("num_outputs", "noop_with_empty_axes")
_GRID_SAMPLE_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}

_SELECTORS = ("ArgMax", "Greater", "GreaterOrEqual", "NonZero", "TopK")
"""With these, post-processing starts to pick among the predictions."""
_MOVERS = ("Concat", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")

_COARSEST_SCORE_STEP = 0.1
"""Scores alone get a step of 1/255. In one tensor with boxes in pixels, they get one of 1 or more."""


def input_shapes(graph: onnx.GraphProto) -> dict[str, Shape]:
    return {value.name: tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in graph.input}


def put_channels_first(graph: onnx.GraphProto) -> bool:
    """Makes a lone image input NCHW, if it is NHWC as TensorFlow's are. Returns whether it was."""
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
        walk.keep_outputs(graph, node.input[:1])


def show_class_scores(graph: onnx.GraphProto) -> bool:
    """Makes an output of what each ArgMax, and each Softmax at the end, reads. Returns whether there was one."""
    outputs = {each.name for each in graph.output}
    names = {node.input[0] for node in graph.node if node.op_type == "ArgMax"}
    names |= {node.input[0] for node in graph.node if node.op_type == "Softmax" and node.output[0] in outputs}
    names -= outputs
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
    """A variable batch becomes 1. An image's variable size becomes `asked`, or else its `own`, as (width, height)."""
    for value in (*graph.input, *graph.output):
        if not value.type.HasField("tensor_type"):
            raise TkdnnError(f"{path}: {value.name!r} is no tensor. Export the model with tensors in and out.")
    images = [value.name for value in graph.input if len(value.type.tensor_type.shape.dim) == 4]
    if asked and not images:
        raise TkdnnError(f"{path}: the network takes no image, so input_size has no meaning. Leave it out.")
    helpers = [value for value in graph.input if images and value.name in (_TARGET_SIZES, _PIXEL_MASK)]
    walk.keep(graph.input, lambda value: value not in helpers)

    size = asked or own
    for value in graph.input:
        dims = value.type.tensor_type.shape.dim
        free = {0: 1}
        if value.name in images:
            free[1] = 3
            if size:
                free |= {2: size[1], 3: size[0]}
        for axis, dim in enumerate(dims):
            if dim.dim_value < 1:
                if axis not in free and BATCH not in dim.dim_param.lower():
                    fix = "Set input_size, such as 640x640" if value.name in images else "Export it at one size"
                    raise TkdnnError(f"{path}: the size of the input {value.name!r} is variable. {fix}.")
                dim.dim_value = free.get(axis, 1)
        if math.prod(dim.dim_value for dim in dims) > _MAX_INPUT_VALUES:
            raise TkdnnError(f"{path}: the input {value.name!r} is too large. Export the model at a smaller size.")

    if images:
        height, width = input_shapes(graph)[images[0]][2:]
        if asked and asked != (width, height):
            raise TkdnnError(
                f"{path}: the export is fixed at {width}x{height}, but input_size is {asked[0]}x{asked[1]}. "
                "Leave input_size out, or export the model at that size or with a dynamic one."
            )
        for value in helpers:
            _bind(graph, value, images[0], width, height)


def _bind(graph: onnx.GraphProto, value: onnx.ValueInfoProto, image: str, width: int, height: int) -> None:
    """Makes a constant of an input that describes the image: all of it is valid, and boxes are in its pixels."""
    name = value.name
    tensor = value.type.tensor_type
    if name == _TARGET_SIZES:
        values = np.array([[width, height]])
    else:
        declared = [dim.dim_value for dim in tensor.shape.dim[1:]]
        values = np.ones([1, *(declared if min(declared, default=0) > 0 else (height, width))])
    one = walk.add_constant(graph, f"{name}/one", values, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    shape = walk.batch_shape_nodes(graph, f"{name}/shape", image, values.shape[1:])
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


def free_batch(graph: onnx.GraphProto) -> None:
    """Frees the batch size that an exporter wrote into constants. The caller must test the result."""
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
            name = f"{node.output[0]}/sizes"
            sizes = numpy_helper.to_array(known[node.input[3]]).tolist()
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


def lower_opset(model: onnx.ModelProto) -> None:
    """To 17, the newest that TensorRT 8.6 documents. The caller runs the result against the original.

    onnx's own converter has no way down for the Split that every new YOLO has.
    """
    known = walk.constants(model.graph)
    version = walk.opset(model)
    for node in walk.all_nodes(model.graph):
        if walk.is_standard(node):
            _lower_node(node, known, version)
    for index, node in reversed(list(enumerate(model.graph.node))):
        if parts := _spelt_out(model.graph, node):
            del model.graph.node[index]
            walk.insert_nodes(model.graph, index, parts)
    for entry in model.opset_import:
        if entry.domain in walk.STANDARD_DOMAINS:
            entry.version = OPSET
    model.ir_version = IR_VERSION


def raise_opset(model: onnx.ModelProto, version: int, purpose: str) -> None:
    """To this opset, unless it has a later one. `purpose` says in an error what needs it."""
    if walk.opset(model) >= version:
        return
    try:
        model.CopyFrom(version_converter.convert_version(model, version))
    except (RuntimeError, version_converter.ConvertError) as error:
        raise TkdnnError(
            f"{purpose} needs opset {version}, and onnx cannot convert from {walk.opset(model)} ({error}). "
            "Export the model with opset=17."
        ) from error
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True))


def _lower_node(node: onnx.NodeProto, known: Mapping[str, onnx.TensorProto], version: int) -> None:
    operator = node.op_type
    try:
        old = onnx.defs.get_schema(operator, OPSET).attributes
        new = onnx.defs.get_schema(operator, version).attributes
    except onnx.defs.SchemaError:  # an operator that opset 17 lacks
        return

    def is_needed(attribute: onnx.AttributeProto) -> bool:
        if attribute.name in old or attribute.name not in new:
            return True
        default = helper.get_attribute_value(new[attribute.name].default_value)
        return attribute.name not in _NEW_SETTINGS and helper.get_attribute_value(attribute) != default

    walk.keep(node.attribute, is_needed)
    if operator.startswith("Reduce") and "axes" in old and len(node.input) > 1 and node.input[1] in known:
        axes = numpy_helper.to_array(known[node.input.pop()])
        node.attribute.append(helper.make_attribute("axes", axes.tolist()))
    if operator == "GridSample":
        for attribute in node.attribute:
            if attribute.name == "mode":
                attribute.s = _GRID_SAMPLE_MODES.get(attribute.s, attribute.s)


def _spelt_out(graph: onnx.GraphProto, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The activations that became operators after opset 17."""
    if node.op_type not in ("Mish", "Gelu") or walk.attributes(node).get("approximate") == b"tanh":
        return []
    source = node.input[0]
    name = node.output[0]

    def number(key: str, value: float) -> str:
        return walk.add_constant(graph, f"{name}/{key}", value, "float32")

    if node.op_type == "Mish":
        gate = [
            walk.make_node("Softplus", f"{name}/softplus", source),
            walk.make_node("Tanh", f"{name}/gate", f"{name}/softplus"),
        ]
    else:
        gate = [
            walk.make_node("Div", f"{name}/scaled", source, number("root", 2**0.5)),
            walk.make_node("Erf", f"{name}/erf", f"{name}/scaled"),
            walk.make_node("Add", f"{name}/shifted", f"{name}/erf", number("one", 1)),
            walk.make_node("Mul", f"{name}/gate", f"{name}/shifted", number("half", 0.5)),
        ]
    return [*gate, walk.make_node("Mul", name, source, f"{name}/gate")]


def cut_before_nms(graph: onnx.GraphProto, metadata: dict[str, str], path: Path) -> None:
    """Ends a graph that does its own NMS at the table of all predictions, so that `threshold` and `nms_iou` count.

    That table is the last join that every path from the convolutions to the NMS leads through. Outputs that
    the NMS has no part in, such as the prototypes of masks, stay. The nodes must be sorted.
    """
    nms = next(filter(_is_nms, walk.all_nodes(graph)), None)
    if nms is None and not holds_oriented_nms(metadata):
        return
    selected = _made_by_nms(graph) if nms else {value.name for value in graph.output}
    ends = [value.name for value in graph.output if value.name in selected]
    table = _last_common_join(graph, ends)
    if table is None:
        subject = f"node {nms.name!r} ({nms.op_type})" if nms else "it"
        raise TkdnnError(
            f"{path}: {subject} does NMS inside the graph, where threshold and nms_iou cannot reach it, "
            f"and no one table of predictions comes before that. {EXPORT_WITHOUT_NMS}"
        )
    if "task" not in metadata:  # Ultralytics' plain export ends at the join, and YOLOX's one step later
        table = _after_transpose(graph, table)
    walk.keep(graph.output, lambda value: value.name not in ends and value.name != table)
    graph.output.insert(0, helper.make_tensor_value_info(table, TensorProto.FLOAT, None))
    walk.keep_outputs(graph, [value.name for value in graph.output])


def _is_nms(node: onnx.NodeProto) -> bool:
    return node.op_type == "NonMaxSuppression" or "NMS" in node.op_type


def _made_by_nms(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on an NMS, which may stand in a loop or a branch."""
    tensors: set[str] = set()
    for node in graph.node:
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        inner = [each for body in bodies for each in walk.all_nodes(body)]
        if any(map(_is_nms, [node, *inner])) or not tensors.isdisjoint(walk.reads(node)):
            tensors.update(node.output)
    return tensors


def _last_common_join(graph: onnx.GraphProto, ends: list[str]) -> str | None:
    """The last Concat of predictions that lies on every path to these tensors, with no selection before it."""
    # For each tensor that depends on the pixels: the joins that all of its paths lead through, in order.
    joins: dict[str, list[str]] = {value.name: [] for value in graph.input[:1]}
    selected: set[str] = set()
    for node in graph.node:
        sources = [name for name in walk.reads(node) if name in joins]
        if not sources or node.op_type == "Shape":
            continue
        common = []
        if "Conv" not in node.op_type:
            common = _common([joins[name] for name in sources])
            if node.op_type in _SELECTORS or _is_nms(node) or not selected.isdisjoint(sources):
                selected.update(node.output)
            elif node.op_type == "Concat" and len(sources) > 1:
                common.append(node.output[0])
        joins.update(dict.fromkeys(node.output, common))
    common = _common([joins[name] for name in ends if name in joins] or [[]])
    return common[-1] if common else None


def _common(lists: list[list[str]]) -> list[str]:
    return [name for name in lists[0] if all(name in other for other in lists[1:])]


def _after_transpose(graph: onnx.GraphProto, table: str) -> str:
    readers = [node for node in graph.node if table in node.input and node.op_type != "Shape"]
    return readers[0].output[0] if [node.op_type for node in readers] == ["Transpose"] else table


def spare_scores(graph: onnx.GraphProto) -> None:
    """Takes out each pair of QuantizeLinear and DequantizeLinear that would round probabilities to nothing.

    A static quantiser gives a YOLO's table one scale for boxes and scores alike. The nodes must be sorted.
    """
    known = walk.constants(graph)
    probabilities: set[str] = set()
    unrounded: dict[str, str] = {}
    for node in graph.node:
        is_passed_on = node.op_type in (*_MOVERS, *_QUANTISERS) and not probabilities.isdisjoint(node.input)
        if is_passed_on or node.op_type in ("Sigmoid", "Softmax"):
            probabilities.update(node.output)
        if is_passed_on and node.op_type == "QuantizeLinear" and _is_coarse(known.get(node.input[1])):
            unrounded[node.output[0]] = node.input[0]
        elif node.op_type == "DequantizeLinear" and node.input[0] in unrounded:
            node.CopyFrom(walk.make_node("Identity", node.output[0], unrounded[node.input[0]]))
    if unrounded:
        walk.keep_outputs(graph, [value.name for value in graph.output])


def rounds_scores_away(graph: onnx.GraphProto, output: str) -> bool:
    """Whether an output of probabilities comes from whole numbers, with a step that is too coarse for them."""
    makers = {name: node for node in graph.node for name in node.output}
    node = makers.get(output)
    while node is not None and node.op_type in _MOVERS and node.op_type != "Concat":
        node = makers.get(node.input[0])
    if node is None or node.op_type != "DequantizeLinear":
        return False
    return _is_coarse(walk.constants(graph).get(node.input[1]))


def _is_coarse(scale: onnx.TensorProto | None) -> bool:
    return scale is not None and float(numpy_helper.to_array(scale).min()) > _COARSEST_SCORE_STEP
