"""Darknet's layers as ONNX nodes, with batch norm folded, and the head that [yolo] or [region] describes."""

from typing import TYPE_CHECKING

import numpy as np

from tkdnn_ros.models.darknet import layers
from tkdnn_ros.models.darknet.layers import Architecture, LayerShape, Yolo
from tkdnn_ros.models.darknet.weights import ConvolutionWeights, Weights
from tkdnn_ros.models.graph_builder import GraphBuilder, fold_batch_norm
from tkdnn_ros.models.head import Activation, Head, HeadLevel, Nms, TensorView, grid_priors

if TYPE_CHECKING:
    import onnx

INPUT_NAME = "images"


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
    tensors = {layers.INPUT: INPUT_NAME}
    outputs = {}
    for index, layer in enumerate(architecture.layers):
        label = f"layer{index}"
        inputs = [(tensors[source], architecture.shape(source).channels) for source in layer.sources]
        result = inputs[0][0]
        match layer:
            case layers.Convolution():
                result = _convolution(graph, label, result, layer, weights[index])
            case layers.MaxPooling():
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
            case layers.Route():
                result = _route(graph, label, inputs, layer)
            case layers.Shortcut():
                result = _activate(graph, label, _sum(graph, label, inputs), layer.activation)
            case layers.Upsample():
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
            case layers.Reorg():
                result = _reorg(graph, label, result, architecture.shape(layer.sources[0]), layer)
            case layers.GlobalAveragePooling():
                result = graph.node("GlobalAveragePool", f"{label}/average", result)
            case layers.Product():
                product = graph.node("Mul", f"{label}/product", inputs[1][0], result)
                result = _activate(graph, label, product, layer.activation)
            case layers.Yolo():
                outputs[graph.node("Identity", output_name(index), result)] = layer.shape
        tensors[index] = result
    return graph.finish(outputs)


def _convolution(
    graph: GraphBuilder, label: str, source: str, layer: layers.Convolution, weights: ConvolutionWeights
) -> str:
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


def _reorg(graph: GraphBuilder, label: str, source: str, shape: layers.LayerShape, layer: layers.Reorg) -> str:
    """Darknet reads its input's memory as a larger map with fewer channels, and does SpaceToDepth on that."""
    stride = layer.stride
    misread = graph.reshape(
        f"{label}/misread", source, shape.channels // stride**2, shape.height * stride, shape.width * stride
    )
    blocks = graph.node("SpaceToDepth", f"{label}/blocks", misread, blocksize=stride)
    return graph.reshape(f"{label}/reorg", blocks, *layer.shape)


def _route(graph: GraphBuilder, label: str, inputs: list[tuple[str, int]], layer: layers.Route) -> str:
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
