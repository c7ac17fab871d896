"""FP16 in the graph itself, for a strongly typed TensorRT."""

import warnings

import onnx
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

# Sums of squares overflow in FP16, and sampling positions need more than its 11 bits.
_KEPT_IN_FP32 = ("GridSample", "LayerNormalization")


def to_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inputs and outputs become float16 too."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of each weight that is too small for FP16
        half = convert_float_to_float16(model, op_block_list=[*DEFAULT_OP_BLOCK_LIST, *_KEPT_IN_FP32])
    OnnxModel.graph_topological_sort(half.graph)  # the converter puts its casts last
    return half
