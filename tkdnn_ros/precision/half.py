"""FP16 in the graph itself, for a strongly typed TensorRT, and the count of arithmetic that says what stays in FP32."""

import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tkdnn_ros.models.evaluate import evaluate
from tkdnn_ros.models.onnx_export.walk import make_node

# Sums of squares overflow in FP16, and sampling positions need more than its 11 bits.
_KEPT_IN_FP32 = ("GridSample", "LayerNormalization")

_UNDER_THE_ROOT = ("Add", "Cast", "ReduceMean", "ReduceSum")

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def to_half(
    model: onnx.ModelProto, decoded_outputs: Sequence[str] = (), fp32_until: str | None = None
) -> onnx.ModelProto:
    """The graph in FP16, with its inputs and outputs.

    `decoded_outputs` stay in FP32 from the last convolutions on, and so does all from the inputs to `fp32_until`.
    """
    float16 = _converter("float16")
    editor = _converter("onnx_model").OnnxModel
    kept = _nodes_before(model.graph, set(decoded_outputs), back_to=_WEIGHTED)
    squares = set(sums_of_squares(model.graph))
    kept += [_name_as_kept(node) for node in model.graph.node if node.output[0] in squares]
    kept_ends = list(decoded_outputs)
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
            names.append(_name_as_kept(node))
            tensors.update(node.input if node.op_type != "Shape" else ())
    return names


def _name_as_kept(node: onnx.NodeProto) -> str:
    node.name = f"{node.output[0]}/fp32"
    return str(node.name)


def sums_of_squares(graph: onnx.GraphProto) -> list[str]:
    """The tensors from the square to the root, in each layer norm or RMS norm that an export spells out.

    In FP16 the square of any value over 256 is infinite, and the norm then gives zeros with no sign of a fault.
    """
    makers = {node.output[0]: node for node in graph.node if node.op_type != "Constant"}
    tensors = []
    for root in (node for node in graph.node if node.op_type == "Sqrt"):
        chain = [root]
        while sources := [makers[name] for name in chain[-1].input if name in makers]:
            chain.append(sources[0])
            if sources[0].op_type not in _UNDER_THE_ROOT:
                break
        last = chain[-1]
        is_square = last.op_type == "Pow" or (last.op_type == "Mul" and last.input[0] == last.input[1])
        if is_square:
            tensors += [each.output[0] for each in chain if each.op_type != "Cast"]
    return tensors


def multiplications(model: onnx.ModelProto, inputs: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Those of one frame in each convolution and matrix product, by the name of its output, in the graph's order."""
    nodes = [node for node in model.graph.node if node.op_type in _WEIGHTED]
    shapes = _shapes(model, inputs, {name for node in nodes for name in (*node.input[:2], node.output[0])})
    counts = {}
    for node in nodes:
        source = shapes[node.input[0]]
        weights = shapes[node.input[1]]
        result = shapes[node.output[0]]
        if node.op_type in ("Gemm", "MatMul"):
            counts[node.output[0]] = math.prod(result) * source[-1]
        else:
            counts[node.output[0]] = math.prod(result if node.op_type == "Conv" else source) * math.prod(weights[1:])
    return counts


def last_layer_within(share: float, model: onnx.ModelProto, inputs: Mapping[str, tuple[int, ...]]) -> str | None:
    """The output of the last layer up to which the network has done at most this share of its multiplications."""
    counts = multiplications(model, inputs)
    limit = share * sum(counts.values())
    within = [name for name, so_far in zip(counts, accumulate(counts.values()), strict=True) if so_far <= limit]
    return within[-1] if within else None


def _shapes(model: onnx.ModelProto, inputs: Mapping[str, tuple[int, ...]], tensors: set[str]) -> dict[str, list[int]]:
    """These come from a run, since ONNX's shape inference loses them at a reshape that the graph computes."""
    probe = deepcopy(model)
    probe.graph.node.extend(make_node("Shape", f"{name}/probed", name) for name in tensors)
    probe.graph.output.extend(onnx.ValueInfoProto(name=f"{name}/probed") for name in tensors)
    (outputs,) = evaluate(probe, [{name: np.zeros((1, *shape), np.float32) for name, shape in inputs.items()}])
    return {name: outputs[f"{name}/probed"].tolist() for name in tensors}
