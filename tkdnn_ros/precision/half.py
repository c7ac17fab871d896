"""FP16 in the graph itself, for a strongly typed TensorRT."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx

from tkdnn_ros.precision.arithmetic import WEIGHTED

# Sums of squares overflow in FP16, and sampling positions need more than its 11 bits.
_KEPT_IN_FP32 = ("GridSample", "LayerNormalization")


def to_half(
    model: onnx.ModelProto, decoded_outputs: Sequence[str] = (), fp32_until: str | None = None
) -> onnx.ModelProto:
    """The graph in FP16, with its inputs and outputs.

    `decoded_outputs` stay in FP32 from the last convolutions on, and so does all from the inputs to `fp32_until`.
    """
    float16, editor = _converter("float16"), _converter("onnx_model").OnnxModel
    kept, kept_ends = _nodes_before(model.graph, set(decoded_outputs), back_to=WEIGHTED), list(decoded_outputs)
    if fp32_until:
        kept += _nodes_before(model.graph, {fp32_until})
        kept_ends += [tensor.name for tensor in model.graph.input]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of each weight that is too small for FP16
        half = float16.convert_float_to_float16(
            model,
            keep_io_types=kept_ends,
            op_block_list=[*float16.DEFAULT_OP_BLOCK_LIST, *_KEPT_IN_FP32],
            node_block_list=kept,
        )
    editor.graph_topological_sort(half.graph)  # the converter puts its casts last
    editor(half).remove_cascaded_cast_nodes()  # it goes through FP16 between two nodes that it leaves in FP32
    return half


def _converter(module: str) -> Any:
    """A module of `onnxruntime.transformers`. Those are plain Python, and the package around them can abort."""
    package = find_spec("onnxruntime")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("onnxruntime is not installed")
    folder = str(Path(package.origin).with_name("transformers"))
    if folder not in sys.path:
        sys.path.append(folder)  # as that package does itself
    return import_module(module)


def _nodes_before(graph: onnx.GraphProto, tensors: set[str], back_to: Sequence[str] = ()) -> list[str]:
    """The nodes that lead to these tensors, from the inputs or the `back_to` operators on. Each gets its own name."""
    names = []
    for node in reversed(graph.node):
        if node.op_type not in back_to and not tensors.isdisjoint(node.output):
            node.name = f"{node.output[0]}/fp32"
            names.append(node.name)
            tensors.update(node.input if node.op_type != "Shape" else ())
    return names
