"""Finds what TensorRT cannot take, before a build spends minutes on the way to a cryptic error.

Only what neither TensorRT 8.6 nor 10 takes is listed. What differs between versions is left to the parser.
"""

from collections.abc import Mapping

import onnx
from onnx import numpy_helper

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.onnx_export.walk import all_nodes, attributes, constants, is_standard

_MAX_TOP_K = 3840

_USE_FLOAT = "Use the FP32 export of the model; for INT8, run `tkdnn calibrate` on that"
_EXPORT_PLAIN = "Export the model again with standard ONNX operators, and with no NMS or other post-processing"
_INTEGER_OPERATORS = {"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"}
_MISSING_OPERATORS = {
    *("Bernoulli", "BitShift", "Compress", "Det", "MaxRoiPool", "MaxUnpool", "MelWeightMatrix", "Multinomial"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "Unique"),
    *("Optional", "OptionalGetElement", "OptionalHasElement"),
    *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"),
    *("SequenceLength", "SequenceMap", "SplitToSequence"),
    *("ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer"),
}


def check_operators(graph: onnx.ModelProto, model_name: str) -> None:
    """Raises `TkdnnError` with the first node that TensorRT cannot take, the reason and what to do."""
    known = constants(graph.graph)
    functions = {(function.domain, function.name) for function in graph.functions}
    refused = [
        (node, objection)
        for node in all_nodes(graph.graph)
        if (node.domain, node.op_type) not in functions and (objection := _objection(node, known))
    ]
    if not refused:
        return
    first, (reason, fix) = refused[0]
    kinds = ", ".join(sorted({node.op_type for node, _ in refused}))
    others = f" {len(refused)} nodes cannot be built in all ({kinds})." if len(refused) > 1 else ""
    raise TkdnnError(
        f"{model_name}: TensorRT cannot run node {first.name or first.output[0]!r} ({first.op_type}): "
        f"{reason}.{others} {fix}. Or use backend cpu."
    )


def _objection(node: onnx.NodeProto, known: Mapping[str, onnx.TensorProto]) -> tuple[str, str] | None:
    """The reason and the fix."""
    operator = node.op_type
    settings = attributes(node)
    if operator in _INTEGER_OPERATORS or operator.startswith("QLinear"):
        return "the model was quantised for the CPU, with integer operators that TensorRT does not have", _USE_FLOAT
    if operator in ("QuantizeLinear", "DequantizeLinear"):
        zero = known.get(node.input[2]) if len(node.input) > 2 else None
        if zero is not None and (zero.data_type == onnx.TensorProto.UINT8 or numpy_helper.to_array(zero).any()):
            return "TensorRT takes only signed, symmetric quantisation, with a zero point of 0", _USE_FLOAT
        return None
    if not is_standard(node):
        return "it is no standard ONNX operator, and plugins are not loaded", _EXPORT_PLAIN
    if operator in _MISSING_OPERATORS:
        return "TensorRT does not have this operator", _EXPORT_PLAIN
    if operator == "TopK" and len(node.input) > 1 and node.input[1] in known:
        count = numpy_helper.to_array(known[node.input[1]]).item()
        if count > _MAX_TOP_K:
            return f"it keeps {count} values, and the limit is {_MAX_TOP_K}", "Export the model with fewer detections"
    if operator == "MaxPool" and any(node.output[1:]):
        return "TensorRT does not give the indices of a pooling", "Export the model without return_indices"
    if operator == "Resize" and settings.get("antialias"):
        return "TensorRT does not resize with antialiasing", "Export the model with antialias=False"
    if operator == "Resize" and settings.get("coordinate_transformation_mode") == b"tf_crop_and_resize":
        return "TensorRT does not have the mode tf_crop_and_resize", "Export the crop as a Slice"
    return None
