"""FP16 in the graph itself, for a strongly typed TensorRT."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx

# Sums of squares overflow in FP16, and sampling positions need more than its 11 bits.
_KEPT_IN_FP32 = ("GridSample", "LayerNormalization")


def to_half(model: onnx.ModelProto, decoded_outputs: Sequence[str] = (), fp32_convolutions: int = 0) -> onnx.ModelProto:
    """The graph in FP16, with its inputs and outputs. The other arguments are as for `Network`, and say what is not."""
    float16, editor = _converter("float16"), _converter("onnx_model").OnnxModel
    kept = _decoding_nodes(model.graph, set(decoded_outputs))
    for node in [node for node in reversed(model.graph.node) if node.op_type == "Conv"][:fp32_convolutions]:
        node.name = f"{node.output[0]}/fp32"
        kept.append(node.name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of each weight that is too small for FP16
        half = float16.convert_float_to_float16(
            model,
            keep_io_types=list(decoded_outputs),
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


def _decoding_nodes(graph: onnx.GraphProto, tensors: set[str]) -> list[str]:
    """The nodes between the last convolutions or matrix products and these tensors. Each is given a name of its own."""
    names = []
    for node in reversed(graph.node):
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul") and not tensors.isdisjoint(node.output):
            node.name = f"{node.output[0]}/decoding"
            names.append(node.name)
            tensors.update(node.input if node.op_type != "Shape" else ())
    return names
