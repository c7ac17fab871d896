"""Where a network's arithmetic is."""

import math
from collections.abc import Mapping
from copy import deepcopy
from itertools import accumulate

import numpy as np
import onnx

from tkdnn_ros.models.evaluate import evaluate
from tkdnn_ros.models.onnx_export.walk import make_node

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def multiplications(model: onnx.ModelProto, inputs: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Those of one frame in each convolution and matrix product, by the name of its output, in the graph's order."""
    nodes = [node for node in model.graph.node if node.op_type in WEIGHTED]
    shapes = _shapes(model, inputs, {name for node in nodes for name in (*node.input[:2], node.output[0])})
    counts = {}
    for node in nodes:
        source, weights, result = (shapes[name] for name in (*node.input[:2], node.output[0]))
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
