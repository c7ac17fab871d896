"""DETR as an ONNX graph of one fixed input size."""

import math

import numpy as np
import onnx
from numpy.typing import NDArray

from tkdnn_ros.models.detr.backbone import STRIDE, resnet
from tkdnn_ros.models.detr.checkpoint import Checkpoint
from tkdnn_ros.models.detr.head import ATTENTION_HEADS, BOXES, CLASSIFIER, INPUT_NAME, LOGITS, QUERIES
from tkdnn_ros.models.graph_builder import GraphBuilder


def to_onnx(name: str, weights: Checkpoint, width: int, height: int) -> onnx.ModelProto:
    graph = GraphBuilder(name, {INPUT_NAME: (3, height, width)})
    queries, depth = weights.shape(QUERIES)
    rows, columns = math.ceil(height / STRIDE), math.ceil(width / STRIDE)
    layers = _Layers(graph, weights, depth)

    projection = "model.input_projection"
    features = resnet(graph, weights, INPUT_NAME)
    features = graph.conv(projection, features, weights[f"{projection}.weight"], weights[f"{projection}.bias"])
    cells = layers.transpose(layers.reshape(features, depth, rows * columns), 0, 2, 1)

    cell_positions = graph.constant("cell_positions", _sine_positions(rows, columns, depth)[None])
    for layer in weights.numbered("model.encoder.layers"):
        placed = graph.node("Add", f"{layer}/placed", cells, cell_positions)
        cells = layers.attention(f"{layer}.self_attn", cells, placed, placed, cells)
        cells = layers.feed_forward(layer, cells)
    placed_cells = graph.node("Add", "model.encoder/placed", cells, cell_positions)

    query_positions = graph.constant("query_positions", weights[QUERIES][None])
    batch = graph.node("Gather", "frames", graph.node("Shape", "input_shape", INPUT_NAME), graph.integers("first", 0))
    shape = graph.node("Concat", "objects/shape", batch, graph.integers("objects/size", queries, depth), axis=0)
    objects = graph.node("Expand", "objects", graph.constant("nothing", np.zeros((1, 1, depth), np.float32)), shape)
    for layer in weights.numbered("model.decoder.layers"):
        placed = graph.node("Add", f"{layer}/placed", objects, query_positions)
        objects = layers.attention(f"{layer}.self_attn", objects, placed, placed, objects)
        placed = graph.node("Add", f"{layer}/placed_again", objects, query_positions)
        objects = layers.attention(f"{layer}.encoder_attn", objects, placed, placed_cells, cells)
        objects = layers.feed_forward(layer, objects)
    objects = layers.norm("model.decoder.layernorm", objects)

    layers.linear(CLASSIFIER, objects, output=LOGITS)
    *hidden, last = weights.numbered("bbox_predictor.layers")
    for layer in hidden:
        objects = graph.node("Relu", f"{layer}/relu", layers.linear(layer, objects))
    graph.node("Sigmoid", BOXES, layers.linear(last, objects))
    return graph.finish({LOGITS: (queries, *weights.shape(f"{CLASSIFIER}.bias")), BOXES: (queries, 4)})


class _Layers:
    """A transformer's parts, on tensors of (batch, tokens, depth)."""

    def __init__(self, graph: GraphBuilder, weights: Checkpoint, depth: int) -> None:
        self._graph, self._weights, self._depth = graph, weights, depth

    def reshape(self, source: str, *shape: int) -> str:
        target = self._graph.integers(f"{source}/shape", 0, *shape)
        return self._graph.node("Reshape", f"{source}/reshaped", source, target)

    def transpose(self, source: str, *order: int) -> str:
        return self._graph.node("Transpose", f"{source}/transposed", source, perm=order)

    def linear(self, name: str, source: str, gain: float = 1.0, output: str | None = None) -> str:
        graph = self._graph
        matrix = graph.constant(f"{name}.weight", self._weights[f"{name}.weight"].T * np.float32(gain))
        bias = graph.constant(f"{name}.bias", self._weights[f"{name}.bias"] * np.float32(gain))
        return graph.node("Add", output or name, graph.node("MatMul", f"{name}/product", source, matrix), bias)

    def norm(self, name: str, source: str) -> str:
        # TensorRT computes this one operator in FP32. Spelt out, its sum of squares overflows in FP16.
        scale, shift = (self._graph.constant(part, self._weights[part]) for part in (f"{name}.weight", f"{name}.bias"))
        return self._graph.node("LayerNormalization", name, source, scale, shift, axis=-1, epsilon=1e-5)

    def attention(self, name: str, residual: str, query: str, key: str, value: str) -> str:
        graph, head_depth = self._graph, self._depth // ATTENTION_HEADS

        def heads(source: str, *order: int) -> str:
            return self.transpose(self.reshape(source, 0, ATTENTION_HEADS, head_depth), *order)

        # Scaling the weights, and not the product, keeps the product small in FP16.
        query = heads(self.linear(f"{name}.q_proj", query, gain=head_depth**-0.5), 0, 2, 1, 3)
        key = heads(self.linear(f"{name}.k_proj", key), 0, 2, 3, 1)
        value = heads(self.linear(f"{name}.v_proj", value), 0, 2, 1, 3)
        shares = graph.node("Softmax", f"{name}/shares", graph.node("MatMul", f"{name}/affinity", query, key), axis=-1)
        mixed = self.transpose(graph.node("MatMul", f"{name}/mixed", shares, value), 0, 2, 1, 3)
        update = self.linear(f"{name}.out_proj", self.reshape(mixed, 0, self._depth))
        return self.norm(f"{name}_layer_norm", graph.node("Add", f"{name}/sum", residual, update))

    def feed_forward(self, layer: str, source: str) -> str:
        hidden = self._graph.node("Relu", f"{layer}.fc1/relu", self.linear(f"{layer}.fc1", source))
        total = self._graph.node("Add", f"{layer}/sum", source, self.linear(f"{layer}.fc2", hidden))
        return self.norm(f"{layer}.final_layer_norm", total)


def _sine_positions(rows: int, columns: int, depth: int) -> NDArray[np.float32]:
    """(cells, depth): the row's code, then the column's, each as sine and cosine in turn."""
    frequencies = 10000.0 ** (-np.arange(depth // 4) / (depth // 4))
    row, column = np.divmod(np.arange(rows * columns), columns)
    turns = np.column_stack([(row + 1) / rows, (column + 1) / columns])
    angles = 2 * np.pi * turns[:, :, None] * frequencies
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(-1, depth).astype(np.float32)
