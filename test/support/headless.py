"""Networks with no detector's head, shaped like tkDNN's `mnist` and `imuodom` tests."""

import numpy as np
import onnx

from tkdnn_ros.models.graph_builder import GraphBuilder


def _weights(*shape):
    return (np.random.default_rng(shape).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def _dense(graph, name, source, inputs, outputs):
    return graph.node("Gemm", name, source, graph.constant(f"{name}/weights", _weights(outputs, inputs)), transB=1)


def write_lenet(folder):
    graph, tensor = GraphBuilder("lenet", {"digit": (1, 28, 28)}), "digit"
    for number, (inputs, filters) in enumerate([(1, 20), (20, 50)]):
        tensor = graph.conv(f"conv{number}", tensor, _weights(filters, inputs, 5, 5), np.zeros(filters))
        tensor = graph.node("MaxPool", f"pool{number}", tensor, kernel_shape=[2, 2], strides=[2, 2])
    tensor = graph.node("Relu", "relu", _dense(graph, "hidden", graph.node("Flatten", "flat", tensor), 800, 500))
    graph.node("Softmax", "classes", _dense(graph, "logits", tensor, 500, 10))
    onnx.save(graph.finish({"classes": (10,)}), folder / "lenet.onnx")
    return folder / "lenet.onnx"


def write_lstm(folder, steps=20, hidden=16):
    """Two sensors in, through a bidirectional LSTM, and a translation and a rotation out."""
    graph = GraphBuilder("lstm", {"gyro": (3, steps), "acceleration": (3, steps)})
    joined = graph.node("Concat", "joined", "gyro", "acceleration", axis=1)
    sequence = graph.node("Transpose", "sequence", joined, perm=[2, 0, 1])
    weights = [graph.constant(name, 8 * _weights(2, 4 * hidden, size)) for name, size in (("W", 6), ("R", hidden))]
    states = graph.node("LSTM", "states", sequence, *weights, hidden_size=hidden, direction="bidirectional")
    flat = graph.node("Flatten", "flat", graph.node("Transpose", "by_batch", states, perm=[2, 0, 1, 3]))
    sizes = {"translation": 3, "rotation": 4}
    outputs = {_dense(graph, name, flat, 2 * steps * hidden, size): (size,) for name, size in sizes.items()}
    onnx.save(graph.finish(outputs), folder / "lstm.onnx")
    return folder / "lstm.onnx"
