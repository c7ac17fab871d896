"""A Darknet model: its weights, its layers as ONNX nodes, and the head that [yolo] or [region] describes.

The weights are a `.weights` file, or the folder that tkDNN's Darknet exports. Batch norm is folded.
"""

import hashlib
import json
import logging
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.darknet_cfg import (
    INPUT,
    Architecture,
    Convolution,
    GlobalAveragePooling,
    LayerShape,
    MaxPooling,
    Product,
    Reorg,
    Route,
    Shortcut,
    Upsample,
    Yolo,
    read_architecture,
    read_cfg,
)
from tkdnn_ros.models.exported import ExportedTensors, LayerFolder, Pairing, has_negative_variance, sigmoid
from tkdnn_ros.models.graph_builder import GraphBuilder, fold_batch_norm
from tkdnn_ros.models.head import Activation, Head, HeadLevel, Nms, Tensor, TensorView, grid_priors
from tkdnn_ros.models.labels import read_labels
from tkdnn_ros.models.model import Model, ModelSpec, Network, Preprocess

if TYPE_CHECKING:
    import onnx

log = logging.getLogger(__name__)

_GAINS = {"leaky": 1.3, "relu": 1.3, "relu6": 1.3, "mish": 1.4, "swish": 1.5}

INPUT_NAME = "images"


@dataclass(frozen=True)
class ConvolutionWeights:
    kernel: NDArray[np.float32]
    bias: NDArray[np.float32]
    batch_norm: NDArray[np.float32] | None
    """(3, filters): scale, mean, variance."""


Weights = Mapping[int, ConvolutionWeights]
"""By layer number."""


def convolutions(architecture: Architecture) -> dict[int, Convolution]:
    return {index: layer for index, layer in enumerate(architecture.layers) if isinstance(layer, Convolution)}


def _check_weights(path: Path, architecture: Architecture, cfg: Path) -> int:
    """Refuses a file that does not fit the cfg, by its size alone. Returns the size of its header."""
    try:
        with path.open("rb") as file:
            major, minor = struct.unpack("<2i", file.read(8).ljust(8, b"\0"))
    except OSError as error:
        raise TkdnnError(
            f"{path}: cannot read the weights: {error.strerror}. "
            f"Put them beside {cfg.name}, or name them with the weights option."
        ) from error
    header = 20 if (major, minor) >= (0, 2) else 16
    size = path.stat().st_size
    counts = {index: value_count(layer) for index, layer in convolutions(architecture).items()}
    ends = dict(zip(counts, header + 4 * np.cumsum(list(counts.values())), strict=True))
    needed = header + 4 * sum(counts.values())
    if size < needed:
        layer = next((index for index, end in ends.items() if end > size), 0)
        raise TkdnnError(
            f"{path}: the weights end in layer {layer}: {size} bytes, where {cfg.name} takes {needed}. "
            "Download or copy them again, or use the cfg that they were trained with."
        )
    if size > needed:
        raise TkdnnError(
            f"{path}: {size - needed} bytes are left after the last layer of {cfg.name}. "
            "Use the cfg that the weights were trained with; check its classes and filters."
        )
    return header


def read_weights(path: Path, architecture: Architecture, cfg: Path) -> Weights:
    values = np.fromfile(path, "<f4", offset=_check_weights(path, architecture, cfg))
    weights = {}
    for index, layer in convolutions(architecture).items():
        own, values = np.split(values, [value_count(layer)])
        vectors, kernel = np.split(own, [own.size - math.prod(layer.kernel_shape)])
        vectors = vectors.reshape(-1, layer.shape.channels)
        if not np.isfinite(own).all() or (layer.batch_norm and has_negative_variance(vectors[3])):
            raise TkdnnError(
                f"{path}: layer {index} holds NaN, infinity or a negative variance. The file is damaged, "
                f"its training diverged, or it does not belong to {cfg.name}: use other weights."
            )
        batch_norm = vectors[1:] if layer.batch_norm else None
        weights[index] = ConvolutionWeights(kernel.reshape(layer.kernel_shape), vectors[0], batch_norm)
    return weights


def write_weights(path: Path, weights: Weights) -> None:
    with path.open("wb") as file:
        file.write(struct.pack("<3iq", 0, 2, 5, 0))
        for layer in weights.values():
            for part in (layer.bias, layer.batch_norm, layer.kernel):
                if part is not None:
                    part.astype("<f4").tofile(file)


def seeded_weights(architecture: Architecture, seed: int = 0) -> Weights:
    """Random weights under which the signal neither dies nor explodes, for tests and benchmarks."""
    random = np.random.default_rng(seed)
    weights = {}
    input_sizes = _input_sizes(architecture)
    for index, layer in convolutions(architecture).items():
        filters, *window = layer.kernel_shape
        gain = _GAINS.get(layer.activation, 1.0) / input_sizes[index]
        kernel = random.standard_normal(layer.kernel_shape, np.float32) * (gain / math.sqrt(math.prod(window)))
        bias, scale, mean, variance = random.uniform(-0.2, 0.2, (4, filters)).astype(np.float32)
        batch_norm = np.stack([1 + scale, mean, 1 + variance]) if layer.batch_norm else None
        weights[index] = ConvolutionWeights(kernel, bias, batch_norm)
    return weights


def _input_sizes(architecture: Architecture) -> list[float]:
    """An estimate of each layer's input, where a convolution's output has size 1: sums grow, and gates shrink."""
    inputs = []
    outputs = {INPUT: 1.0}
    for index, layer in enumerate(architecture.layers):
        sizes = [outputs[source] for source in layer.sources]
        inputs.append(sizes[0])
        if isinstance(layer, Shortcut):
            outputs[index] = math.hypot(*sizes)
        elif isinstance(layer, Product):
            outputs[index] = sizes[1] / 2
        else:
            outputs[index] = 1.0 if isinstance(layer, Convolution) else max(sizes)
    return inputs


def value_count(layer: Convolution) -> int:
    return math.prod(layer.kernel_shape) + layer.shape.channels * (4 if layer.batch_norm else 1)


def output_name(layer_index: int) -> str:
    return f"layer{layer_index}_out"


def darknet_head(architecture: Architecture) -> Head:
    heads = architecture.heads
    last = heads[max(heads)]
    logistic = Activation.NONE if last.new_coords else Activation.SIGMOID
    return Head(
        levels=tuple(_level(output_name(index), layer, architecture.input) for index, layer in heads.items()),
        class_ids=tuple(range(last.classes)),
        centre_activation=logistic,
        size_activation=Activation.SQUARE if last.new_coords else Activation.EXP,
        size_gain=2.0 if last.new_coords else 1.0,
        objectness_activation=logistic,
        score_activation=Activation.SOFTMAX if last.softmax else logistic,
        # greedynms is plain IoU here, as in tkDNN. Darknet itself subtracts a distance term there too.
        nms=Nms.DIOU if last.nms_kind == "diounms" else Nms.IOU,
        nms_beta=last.nms_beta,
    )


def _level(output: str, layer: Yolo, image: LayerShape) -> HeadLevel:
    _, rows, columns = layer.shape
    cells = rows * columns

    def view(channel: int) -> TensorView:
        return TensorView(output, channel * cells, channel_stride=cells, anchor_stride=(5 + layer.classes) * cells)

    stride = (image.width / columns, image.height / rows)
    priors = grid_priors(columns, rows, stride, layer.anchors, layer.scale_x_y)
    return HeadLevel(priors, boxes=view(0), objectness=view(4), scores=view(5), anchors=len(layer.anchors))


def to_onnx(name: str, architecture: Architecture, weights: Weights) -> "onnx.ModelProto":
    graph = GraphBuilder(name, {INPUT_NAME: architecture.input})
    tensors = {INPUT: INPUT_NAME}
    outputs = {}
    for index, layer in enumerate(architecture.layers):
        label = f"layer{index}"
        inputs = [(tensors[source], architecture.shape(source).channels) for source in layer.sources]
        result = inputs[0][0]
        match layer:
            case Convolution():
                result = _convolution(graph, label, result, layer, weights[index])
            case MaxPooling():
                before = layer.padding // 2
                after = layer.padding - layer.padding // 2
                result = graph.node(
                    "MaxPool",
                    f"{label}/pool",
                    result,
                    kernel_shape=[layer.size] * 2,
                    strides=[layer.stride] * 2,
                    pads=[before, before, after, after],
                )
            case Route():
                result = _route(graph, label, inputs, layer)
            case Shortcut():
                result = _activate(graph, label, _sum(graph, label, inputs), layer.activation)
            case Upsample():
                scales = np.array([1, 1, layer.stride, layer.stride], np.float32)
                result = graph.node(
                    "Resize",
                    f"{label}/upsample",
                    result,
                    "",
                    graph.constant(f"{label}/scales", scales),
                    mode="nearest",
                    coordinate_transformation_mode="asymmetric",
                    nearest_mode="floor",
                )
            case Reorg():
                result = _reorg(graph, label, result, architecture.shape(layer.sources[0]), layer)
            case GlobalAveragePooling():
                result = graph.node("GlobalAveragePool", f"{label}/average", result)
            case Product():
                product = graph.node("Mul", f"{label}/product", inputs[1][0], result)
                result = _activate(graph, label, product, layer.activation)
            case Yolo():
                outputs[graph.node("Identity", output_name(index), result)] = layer.shape
        tensors[index] = result
    return graph.finish(outputs)


def _convolution(graph: GraphBuilder, label: str, source: str, layer: Convolution, weights: ConvolutionWeights) -> str:
    kernel = weights.kernel
    bias = weights.bias
    if weights.batch_norm is not None:
        kernel, bias = fold_batch_norm(kernel, bias, *weights.batch_norm)
    geometry = {"strides": [layer.stride] * 2, "pads": [layer.padding] * 4, "group": layer.groups}
    return _activate(graph, label, graph.conv(f"{label}/conv", source, kernel, bias, **geometry), layer.activation)


def _activate(graph: GraphBuilder, label: str, source: str, activation: str) -> str:
    name = f"{label}/{activation}"
    match activation:
        case "leaky":
            return graph.node("LeakyRelu", name, source, alpha=0.1)
        case "relu":
            return graph.node("Relu", name, source)
        case "relu6":
            return graph.clip(name, source, 0, 6)
        case "swish":
            return graph.node("Mul", name, source, graph.node("Sigmoid", f"{label}/sigmoid", source))
        case "logistic":
            return graph.node("Sigmoid", name, source)
        case "mish":  # TensorRT 8 has no Mish operator
            gate = graph.node("Tanh", f"{label}/tanh", graph.node("Softplus", f"{label}/softplus", source))
            return graph.node("Mul", name, source, gate)
    return source


def _reorg(graph: GraphBuilder, label: str, source: str, shape: LayerShape, layer: Reorg) -> str:
    """Darknet reads its input's memory as a larger map with fewer channels, and does SpaceToDepth on that."""
    stride = layer.stride
    misread = graph.reshape(
        f"{label}/misread", source, shape.channels // stride**2, shape.height * stride, shape.width * stride
    )
    blocks = graph.node("SpaceToDepth", f"{label}/blocks", misread, blocksize=stride)
    return graph.reshape(f"{label}/reorg", blocks, *layer.shape)


def _route(graph: GraphBuilder, label: str, inputs: list[tuple[str, int]], layer: Route) -> str:
    parts = []
    for number, (tensor, channels) in enumerate(inputs):
        if layer.groups > 1:
            share = channels // layer.groups
            start = share * layer.group_id
            tensor = graph.channels(f"{label}/group{number}", tensor, start, start + share)
        parts.append(tensor)
    return parts[0] if len(parts) == 1 else graph.node("Concat", f"{label}/route", *parts, axis=1)


def _sum(graph: GraphBuilder, label: str, inputs: list[tuple[str, int]]) -> str:
    """Adds the channels that the inputs share, and keeps the first input's count."""
    (total, channels), *others = inputs
    for number, (other, other_channels) in enumerate(others):
        name = f"{label}/add{number}"
        if other_channels > channels:
            other = graph.channels(f"{name}/shared", other, 0, channels)
        if other_channels >= channels:
            total = graph.node("Add", name, total, other)
        else:
            shared = graph.channels(f"{name}/shared", total, 0, other_channels)
            rest = graph.channels(f"{name}/rest", total, other_channels, channels)
            total = graph.node("Concat", f"{name}/all", graph.node("Add", name, shared, other), rest, axis=1)
    return total


def load_darknet(spec: ModelSpec) -> Model:
    cfg = spec.files["cfg"]
    sections = read_cfg(cfg)
    architecture = read_architecture(sections, spec.input_size)
    weights_path = spec.files["weights"]
    folder = LayerFolder(weights_path) if weights_path.is_dir() else None
    if folder:
        _check_folder(folder, architecture)
        architecture = _with_exported_anchors(architecture, folder)
    else:
        _check_weights(weights_path, architecture, cfg)
    labels = _labels(spec, architecture.classes)

    def make_graph() -> "onnx.ModelProto":
        weights = _read_folder(folder, architecture) if folder else read_weights(weights_path, architecture, cfg)
        return to_onnx(spec.name, architecture, weights)

    # Parsed values, so that comments and line ends do not make another model of it.
    layers = [[section.kind, section.values] for section in sections[1:]]
    content = layers, folder.digest() if folder else spec.sha256("weights")
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    channels, height, width = architecture.input
    preprocess = Preprocess(
        width,
        height,
        resize="letterbox" if sections[0].integer("letter_box", 0, minimum=0) else "stretch",
        channels="gray" if channels == 1 else "rgb",
        pad=127.5,
    )
    return Model(
        Network(spec.name, digest, {INPUT_NAME: preprocess.shape}, make_graph),
        preprocess,
        darknet_head(architecture),
        labels,
        exported=lambda: _debug_tensors(folder, architecture) if folder else None,
    )


def _labels(spec: ModelSpec, classes: int) -> tuple[str, ...]:
    cfg = spec.files["cfg"]
    beside = cfg.with_suffix(".names")
    if spec.labels is None and not beside.exists():
        raise TkdnnError(f"{beside}: no class list. Put it beside {cfg.name}, or use the labels option.")
    labels = spec.labels or read_labels(beside)
    if len(labels) != classes:
        origin = spec.labels_origin if spec.labels else beside
        raise TkdnnError(
            f"{origin}: {len(labels)} names, but {cfg.name} has {classes} classes. "
            "Use the class list that the model was trained with."
        )
    return labels


def _check_folder(folder: LayerFolder, architecture: Architecture) -> None:
    for index, layer in convolutions(architecture).items():
        folder.check(f"c{index}", value_count(layer))


def _read_folder(folder: LayerFolder, architecture: Architecture) -> Weights:
    weights = {}
    for index, layer in convolutions(architecture).items():
        vector_count = 4 if layer.batch_norm else 1
        kernel, vectors = folder.read(f"c{index}", layer.kernel_shape, layer.shape.channels, vector_count)
        weights[index] = ConvolutionWeights(kernel, vectors[0], vectors[1:] if layer.batch_norm else None)
    return weights


def _with_exported_anchors(architecture: Architecture, folder: LayerFolder) -> Architecture:
    """tkDNN takes the anchors from the folder and never from the cfg, so its users' cfgs may hold others."""
    layers = list(architecture.layers)
    for index, head in architecture.heads.items():
        path = folder.file(f"g{index}")
        if head.softmax or not path.is_file():
            continue
        mask, sides = np.split(np.fromfile(path, "<f4"), [len(head.anchors)])
        pairs = len(sides) // 2
        if not pairs or len(sides) % 2 or not np.isin(mask, np.arange(pairs)).all() or not np.isfinite(sides).all():
            raise TkdnnError(
                f"{path}: this is not a mask of {len(head.anchors)} and the anchors that it numbers. "
                "Export it again, or use the cfg that the folder was exported from."
            )
        anchors = sides.reshape(-1, 2)[mask.astype(int)]
        if not np.allclose(anchors, head.anchors):
            log.warning("%s has other anchors than the cfg. They are used, as in tkDNN.", path)
            layers[index] = replace(head, anchors=tuple(map(tuple, anchors.tolist())))
    return replace(architecture, layers=layers)


def _debug_tensors(folder: LayerFolder, architecture: Architecture) -> ExportedTensors | None:
    wanted: dict[Path, tuple[int, Pairing]] = {}
    for index, head in architecture.heads.items():
        path = folder.debug / f"layer{index}_out.bin"
        if head.softmax and not path.is_file():  # where tkDNN's YOLOv2 downloads have it
            path = folder.file("output")
        wanted[path] = math.prod(head.shape), partial(_pair, index, head)
    return folder.tensors(architecture.input, wanted)


def _pair(index: int, head: Yolo, outputs: Mapping[str, Tensor], theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Darknet's head has applied its activations and `scale_x_y`; ours leaves them to the decoder."""
    raw = outputs[output_name(index)].reshape(len(head.anchors), 5 + head.classes, -1)
    ours = raw.copy() if head.new_coords else sigmoid(raw)
    ours[:, :2] = ours[:, :2] * head.scale_x_y - (head.scale_x_y - 1) / 2
    ours[:, 2:4] = raw[:, 2:4]
    if head.softmax:
        ours[:, 5:] = np.exp(raw[:, 5:] - np.logaddexp.reduce(raw[:, 5:], axis=1, keepdims=True))
    return ours.ravel(), theirs
