"""DETR with a ResNet backbone, built from the safetensors that `transformers` saves.

Its preprocessing and its head serve its ONNX exports too.
"""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.graph_builder import GraphBuilder, fold_batch_norm
from tkdnn_ros.models.head import IGNORED, Activation, Head, HeadLevel, Nms, TensorView, scaling_priors
from tkdnn_ros.models.model import Model, ModelSpec, Network, Preprocess
from tkdnn_ros.system.yaml_files import read_yaml

if TYPE_CHECKING:
    import onnx

_INPUT_NAME = "pixel_values"
_LOGITS = "logits"
_BOXES = "pred_boxes"
_QUERIES = "model.query_position_embeddings.weight"
_CLASSIFIER = "class_labels_classifier"
_ATTENTION_HEADS = 8

COCO_SLOTS = 91
_EMPTY_COCO_SLOTS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
COCO_CATEGORIES = [slot for slot in range(COCO_SLOTS) if slot not in _EMPTY_COCO_SLOTS]

_MAX_TABLE_BYTES = 1 << 24
_TYPES = {"F32": "<f4", "F16": "<f2"}

_DEFAULT_SIZE = (640, 480)
_MAX_PIXELS = 2048 * 2048
"""Attention takes memory by the square of the area: 0.5 GB a layer at this size."""

_SETTINGS = {
    "model_type": "detr",
    "dilation": False,
    "activation_function": "relu",
    "position_embedding_type": "sine",
    "encoder_attention_heads": _ATTENTION_HEADS,
    "decoder_attention_heads": _ATTENTION_HEADS,
}

_BACKBONE = "model.backbone.conv_encoder.model"
_STRIDE = 32


def detr_preprocess(width: int, height: int) -> Preprocess:
    return Preprocess(width, height, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def detr_head(
    logits: str, boxes: str, shape: tuple[int, ...], size: tuple[int, int], labels: tuple[str, ...] | None
) -> Head:
    """`shape` is that of the logits. Their last channel stands for no object.

    A COCO model has a slot for each of 91 category numbers, which a list of the 80 classes names too.
    """
    queries, channels = shape
    slots = range(channels - 1)
    is_coco = len(slots) == COCO_SLOTS and len(labels or COCO_CATEGORIES) == len(COCO_CATEGORIES)
    class_of = {slot: index for index, slot in enumerate(COCO_CATEGORIES if is_coco else slots)}
    level = HeadLevel(
        scaling_priors(queries, *size), TensorView(boxes, cell_stride=4), TensorView(logits, cell_stride=channels)
    )
    class_ids = tuple(class_of.get(slot, IGNORED) for slot in range(channels))
    return Head((level,), class_ids, score_activation=Activation.SOFTMAX, nms=Nms.NONE)


class _Checkpoint:
    """A safetensors file: a length, a JSON table, then the bytes.

    A tensor is read only when it is asked for, so that a start from a cached engine reads just the table.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                self._table = json.loads(file.read(min(length, _MAX_TABLE_BYTES)))
            self._table.pop("__metadata__", None)
            self._start = 8 + length
            end = self._start + max(entry["data_offsets"][1] for entry in self._table.values())
        except OSError as error:
            raise TkdnnError(f"{path}: cannot read the weights: {error.strerror}. Check the path.") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise TkdnnError(f"{path}: this is no safetensors file. Use DETR's model.safetensors.") from error
        if (size := path.stat().st_size) < end:
            raise TkdnnError(f"{path}: the file is cut short, at {size} of {end} bytes. Download it again.")

    def __contains__(self, name: str) -> bool:
        return name in self._table

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise TkdnnError(
                f"{self.path}: there is no tensor {name}, so this is not DETR with a ResNet backbone. "
                "Export other models to ONNX."
            )
        return tuple(self._table[name]["shape"])

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        shape = self.shape(name)
        entry = self._table[name]
        if entry["dtype"] not in _TYPES:
            raise TkdnnError(f"{self.path}: {name} is of type {entry['dtype']}. Save the model in float32.")
        offset = self._start + entry["data_offsets"][0]
        values = np.fromfile(self.path, _TYPES[entry["dtype"]], math.prod(shape), offset=offset)
        return values.reshape(shape).astype(np.float32, copy=False)

    def numbered(self, prefix: str) -> list[str]:
        """`prefix.0`, `prefix.1` and so on, as far as the file has them."""
        names: list[str] = []
        while any(name.startswith(f"{prefix}.{len(names)}.") for name in self._table):
            names.append(f"{prefix}.{len(names)}")
        return names


def load_detr(spec: ModelSpec) -> Model:
    if "weights" not in spec.files:
        raise TkdnnError(f"{spec.name}: DETR needs its model.safetensors. Name it with the weights option.")
    weights = _Checkpoint(spec.files["weights"])
    _check_settings(weights.path.with_name("config.json"))
    width, height = spec.input_size or _DEFAULT_SIZE
    if width * height > _MAX_PIXELS:
        raise TkdnnError(f"{spec.name}: input_size {width}x{height} is too large for DETR. Stay within 2048x2048.")

    shape = weights.shape(_QUERIES)[0], weights.shape(f"{_CLASSIFIER}.bias")[0]
    head = detr_head(_LOGITS, _BOXES, shape, (width, height), spec.labels)
    if spec.labels is None or len(spec.labels) != head.class_count:
        raise TkdnnError(
            f"{spec.name} has {head.class_count} classes, but {len(spec.labels or ())} names. "
            "Give the class list that it was trained with as the labels option."
        )

    def make_graph() -> "onnx.ModelProto":
        return _to_onnx(spec.name, weights, width, height)

    preprocess = detr_preprocess(width, height)
    network = Network(spec.name, spec.sha256("weights"), {_INPUT_NAME: preprocess.shape}, make_graph)
    return Model(network, preprocess, head, spec.labels)


def _check_settings(config: Path) -> None:
    """Some variants, such as DC5, have the same tensors. Only their config tells them apart."""
    settings = read_yaml(config, "model's config") if config.is_file() else None
    for key, built in _SETTINGS.items():
        if isinstance(settings, dict) and settings.get(key, built) != built:
            raise TkdnnError(
                f"{config}: {key} is {settings[key]!r}, but only {built!r} can be built from safetensors. "
                "Export this model to ONNX."
            )


def _to_onnx(name: str, weights: _Checkpoint, width: int, height: int) -> "onnx.ModelProto":
    graph = GraphBuilder(name, {_INPUT_NAME: (3, height, width)})
    queries, depth = weights.shape(_QUERIES)
    rows = math.ceil(height / _STRIDE)
    columns = math.ceil(width / _STRIDE)
    layers = _Transformer(graph, weights, depth)

    projection = "model.input_projection"
    features = _resnet(graph, weights, _INPUT_NAME)
    features = graph.conv(projection, features, weights[f"{projection}.weight"], weights[f"{projection}.bias"])
    cells = layers.transpose(layers.reshape(features, depth, rows * columns), 0, 2, 1)

    cell_positions = graph.constant("cell_positions", _sine_positions(rows, columns, depth)[None])
    for layer in weights.numbered("model.encoder.layers"):
        placed = graph.node("Add", f"{layer}/placed", cells, cell_positions)
        cells = layers.attention(f"{layer}.self_attn", cells, placed, placed, cells)
        cells = layers.feed_forward(layer, cells)
    placed_cells = graph.node("Add", "model.encoder/placed", cells, cell_positions)

    query_positions = graph.constant("query_positions", weights[_QUERIES][None])
    batch = graph.node("Gather", "frames", graph.node("Shape", "input_shape", _INPUT_NAME), graph.integers("first", 0))
    shape = graph.node("Concat", "objects/shape", batch, graph.integers("objects/size", queries, depth), axis=0)
    objects = graph.node("Expand", "objects", graph.constant("nothing", np.zeros((1, 1, depth), np.float32)), shape)
    for layer in weights.numbered("model.decoder.layers"):
        placed = graph.node("Add", f"{layer}/placed", objects, query_positions)
        objects = layers.attention(f"{layer}.self_attn", objects, placed, placed, objects)
        placed = graph.node("Add", f"{layer}/placed_again", objects, query_positions)
        objects = layers.attention(f"{layer}.encoder_attn", objects, placed, placed_cells, cells)
        objects = layers.feed_forward(layer, objects)
    objects = layers.norm("model.decoder.layernorm", objects)

    layers.linear(_CLASSIFIER, objects, output=_LOGITS)
    *hidden, last = weights.numbered("bbox_predictor.layers")
    for layer in hidden:
        objects = graph.node("Relu", f"{layer}/relu", layers.linear(layer, objects))
    graph.node("Sigmoid", _BOXES, layers.linear(last, objects))
    return graph.finish({_LOGITS: (queries, *weights.shape(f"{_CLASSIFIER}.bias")), _BOXES: (queries, 4)})


class _Transformer:
    """A transformer's parts, on tensors of (batch, tokens, depth)."""

    def __init__(self, graph: GraphBuilder, weights: _Checkpoint, depth: int) -> None:
        self._graph = graph
        self._weights = weights
        self._depth = depth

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
        scale = self._graph.constant(f"{name}.weight", self._weights[f"{name}.weight"])
        shift = self._graph.constant(f"{name}.bias", self._weights[f"{name}.bias"])
        return self._graph.node("LayerNormalization", name, source, scale, shift, axis=-1, epsilon=1e-5)

    def attention(self, name: str, residual: str, query: str, key: str, value: str) -> str:
        graph = self._graph
        head_depth = self._depth // _ATTENTION_HEADS

        def heads(source: str, *order: int) -> str:
            return self.transpose(self.reshape(source, 0, _ATTENTION_HEADS, head_depth), *order)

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


def _resnet(graph: GraphBuilder, weights: _Checkpoint, image: str) -> str:
    """The ResNet's last feature map. Its batch norms are folded into the convolutions."""

    def conv(name: str, norm: str, source: str, stride: int = 1) -> str:
        statistics = (weights[f"{norm}.{part}"] for part in ("bias", "weight", "running_mean", "running_var"))
        shift, scale, mean, variance = statistics
        kernel, bias = fold_batch_norm(weights[f"{name}.weight"], shift, scale, mean, variance)
        return graph.conv(name, source, kernel, bias, strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)

    def relu(source: str) -> str:
        return graph.node("Relu", f"{source}/relu", source)

    stem = relu(conv(f"{_BACKBONE}.conv1", f"{_BACKBONE}.bn1", image, stride=2))
    features = graph.node("MaxPool", f"{_BACKBONE}.pool", stem, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in (1, 2, 3, 4):
        for index, block in enumerate(weights.numbered(f"{_BACKBONE}.layer{stage}")):
            stride = 2 if stage > 1 and index == 0 else 1
            branch = relu(conv(f"{block}.conv1", f"{block}.bn1", features))
            branch = relu(conv(f"{block}.conv2", f"{block}.bn2", branch, stride))
            branch = conv(f"{block}.conv3", f"{block}.bn3", branch)
            if index == 0:
                features = conv(f"{block}.downsample.0", f"{block}.downsample.1", features, stride)
            features = relu(graph.node("Add", block, branch, features))
    return features
