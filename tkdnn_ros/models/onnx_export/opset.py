"""Moves a graph to another opset."""

from collections.abc import Mapping

import onnx
from onnx import helper, numpy_helper, version_converter

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.graph_builder import IR_VERSION, OPSET
from tkdnn_ros.models.onnx_export import walk

_NEW_SETTINGS = ("num_outputs", "noop_with_empty_axes")
_GRID_SAMPLE_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}


def lower_opset(model: onnx.ModelProto) -> None:
    """To 17, the newest that TensorRT 8.6 documents. The caller runs the result against the original.

    onnx's own converter has no way down for the Split that every new YOLO has.
    """
    known, version = walk.constants(model.graph), walk.opset(model)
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
        old, new = (onnx.defs.get_schema(operator, at).attributes for at in (OPSET, version))
    except onnx.defs.SchemaError:  # an operator that opset 17 lacks
        return

    def is_needed(attribute: onnx.AttributeProto) -> bool:
        if attribute.name in old or attribute.name not in new:
            return True
        default = helper.get_attribute_value(new[attribute.name].default_value)
        return attribute.name not in _NEW_SETTINGS and helper.get_attribute_value(attribute) != default

    walk.keep(node.attribute, is_needed)
    if operator.startswith("Reduce") and "axes" in old and len(node.input) > 1 and node.input[1] in known:
        node.attribute.append(helper.make_attribute("axes", numpy_helper.to_array(known[node.input.pop()]).tolist()))
    if operator == "GridSample":
        for attribute in node.attribute:
            if attribute.name == "mode":
                attribute.s = _GRID_SAMPLE_MODES.get(attribute.s, attribute.s)


def _spelt_out(graph: onnx.GraphProto, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The activations that became operators after opset 17."""
    if node.op_type not in ("Mish", "Gelu") or walk.attributes(node).get("approximate") == b"tanh":
        return []
    source, name = node.input[0], node.output[0]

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
