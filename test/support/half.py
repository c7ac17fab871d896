"""FP16 on the CPU: a graph in which every weight and every result is rounded, but for those that stay in FP32."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tkdnn_ros.models.evaluate import evaluate

_EXACT = ("Concat", "Constant", "Expand", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def rounded(network, kept=()):
    """The network's graph, in which each node reads and writes FP16 unless its first output is in `kept`."""
    model = network.make_graph()
    floats = _float_tensors(network)
    nodes = []
    halves = {}

    def add_rounding(source, target):
        nodes.append(helper.make_node("Clip", [source, "half/low", "half/high"], [f"{target}/clipped"]))
        nodes.append(helper.make_node("Cast", [f"{target}/clipped"], [f"{target}/16"], to=TensorProto.FLOAT16))
        nodes.append(helper.make_node("Cast", [f"{target}/16"], [target], to=TensorProto.FLOAT))

    for node in model.graph.node:
        is_rounded = node.output[0] not in kept and node.op_type not in _EXACT and node.output[0] in floats
        if not is_rounded:
            nodes.append(node)
            continue
        for index, name in enumerate(node.input):
            if name in floats and (index == 0 or node.op_type != "Resize"):
                if name not in halves:
                    halves[name] = f"{name}/half"
                    add_rounding(name, halves[name])
                node.input[index] = halves[name]
        result = node.output[0]
        node.output[0] = f"{result}/exact"
        nodes.append(node)
        add_rounding(node.output[0], result)
        halves[result] = result
    # The clip changes no FP16 value, and keeps onnxruntime from taking the two casts out.
    limits = {"half/low": -1e9, "half/high": 1e9}
    weights = [*model.graph.initializer, *(numpy_helper.from_array(np.float32(v), k) for k, v in limits.items())]
    model.graph.CopyFrom(helper.make_graph(nodes, "half", model.graph.input, model.graph.output, weights))
    return model


def _float_tensors(network):
    model = network.make_graph()
    ends = {value.name for value in model.graph.output}
    names = [name for node in model.graph.node for name in node.output if name and name not in ends]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    (values,) = evaluate(model, [{name: np.zeros((1, *shape), np.float32) for name, shape in network.inputs.items()}])
    weights = {tensor.name for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT}
    return {name for name, value in values.items() if value.dtype == np.float32} | weights | set(network.inputs)
