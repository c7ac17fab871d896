"""FP16 in the graph itself, for a strongly typed TensorRT."""

import warnings
from collections.abc import Sequence

import onnx
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

# Sums of squares overflow in FP16, and sampling positions need more than its 11 bits.
_KEPT_IN_FP32 = ("GridSample", "LayerNormalization")


def to_half(model: onnx.ModelProto, decoded_outputs: Sequence[str] = ()) -> onnx.ModelProto:
    """The graph in FP16, with its inputs and outputs, but for the decoding of the boxes in `decoded_outputs`."""
    decoding = _decoding_nodes(model.graph, set(decoded_outputs))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of each weight that is too small for FP16
        half = convert_float_to_float16(
            model,
            keep_io_types=list(decoded_outputs),
            op_block_list=[*DEFAULT_OP_BLOCK_LIST, *_KEPT_IN_FP32],
            node_block_list=decoding,
        )
    OnnxModel.graph_topological_sort(half.graph)  # the converter puts its casts last
    OnnxModel(half).remove_cascaded_cast_nodes()  # it goes through FP16 between two nodes that it leaves in FP32
    return half


def _decoding_nodes(graph: onnx.GraphProto, tensors: set[str]) -> list[str]:
    """The nodes between the last convolutions or matrix products and these tensors. Each is given a name of its own."""
    names = []
    for node in reversed(graph.node):
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul") and not tensors.isdisjoint(node.output):
            node.name = f"{node.output[0]}/decoding"
            names.append(node.name)
            tensors.update(node.input if node.op_type != "Shape" else ())
    return names
