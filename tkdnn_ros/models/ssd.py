"""MobileNetV2-SSD-Lite: its loader for tkDNN's exported weights, its priors and its layers.

Every activation is ReLU6, as in training; tkDNN's backbone uses ReLU.
"""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.exported import INPUT_NAME, ExportedGraph, ExportedTensors, FeatureMap, LayerFolder, Pairing
from tkdnn_ros.models.head import IGNORED, Activation, Head, HeadLevel, Tensor, TensorView
from tkdnn_ros.models.labels import without_background
from tkdnn_ros.models.model import Model, ModelSpec, Network, Preprocess

if TYPE_CHECKING:
    import onnx

_LAST_MAP_CHANNELS = 64

_PRIORS_PER_CELL = 6
_MAP_SIDES = {300: (19, 10, 5, 3, 2, 1), 512: (32, 16, 8, 4, 2, 1)}
_STEPS = (16, 32, 64, 100, 150, 300)
_SIZES = (60, 105, 150, 195, 240, 285, 330)
_CENTRE_VARIANCE = 0.1
_SIZE_VARIANCE = 0.2

# Of the backbone: filters, blocks, and the stride of the first block.
_STAGES = ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
_EXPANSION = 6
_TAPPED_BLOCK = 14
# Of the extra layers: hidden channels, and filters.
_EXTRAS = ((256, 512), (128, 256), (128, 256), (64, 64))


def load_ssd(spec: ModelSpec) -> Model:
    folder = LayerFolder(spec.files["weights"])
    size = spec.input_size or (300, 300)
    classes = folder.count("classification_headers-5") // (_PRIORS_PER_CELL * (_LAST_MAP_CHANNELS + 1)) - 1
    labels = spec.labels or ()
    if len(labels) == classes + 1:  # as pytorch-ssd lists them
        labels = without_background(labels)
    if not labels or len(labels) != classes:
        raise TkdnnError(
            f"{folder.path}: the weights have {classes} classes beside the background, but {spec.name} has "
            f"{len(labels)} names. Give the class list that they were trained with, as labels."
        )
    preprocess = ssd_preprocess(*size)

    def make_graph() -> "onnx.ModelProto":
        return to_onnx(ExportedGraph(spec.name, folder, preprocess.shape), classes)

    def exported() -> ExportedTensors | None:
        wanted: dict[Path, tuple[int, Pairing]] = {}
        for level, side in enumerate(_map_sides(size)):
            headers = {"classification": classes + 1, "regression": 4}
            for (kind, values), output in zip(headers.items(), _output_names(level), strict=True):
                count = _PRIORS_PER_CELL * values * side * side
                wanted[folder.debug / f"{kind}_headers-{level}.bin"] = count, partial(_pair, output)
        return folder.tensors(preprocess.shape, wanted)

    head = _ssd_head(size, classes)
    network = Network(spec.name, folder.digest(), {INPUT_NAME: preprocess.shape}, make_graph)
    return Model(network, preprocess, head, labels, exported=exported)


def _pair(output: str, ours: Mapping[str, Tensor], theirs: Tensor) -> tuple[Tensor, Tensor]:
    return ours[output].ravel(), theirs


def ssd_preprocess(width: int, height: int) -> Preprocess:
    return Preprocess(width, height, resize="stretch", channels="rgb", scale=1.0, mean=(127.0,), std=(128.0,))


def _map_sides(size: tuple[int, int]) -> tuple[int, ...]:
    width, height = size
    if width != height or width not in _MAP_SIDES:
        raise TkdnnError(f"MobileNetV2-SSD-Lite has no priors for {width}x{height}. Use 300x300 or 512x512.")
    return _MAP_SIDES[width]


def _output_names(level: int) -> tuple[str, str]:
    """Of the scores and the boxes, in the graph that is built from tkDNN's exported weights."""
    return f"scores{level}", f"boxes{level}"


def _ssd_head(size: tuple[int, int], classes: int) -> Head:
    """For the twelve convolutions as they are, which spares the network any transposing."""
    levels = []
    for level, priors in enumerate(_priors(size)):
        cells = priors.shape[1]
        scores_name, boxes_name = _output_names(level)
        scores = TensorView(scores_name, channel_stride=cells, anchor_stride=(classes + 1) * cells)
        boxes = TensorView(boxes_name, channel_stride=cells, anchor_stride=4 * cells)
        levels.append(HeadLevel(priors.reshape(-1, 6), boxes, scores, anchors=_PRIORS_PER_CELL))
    return _make_head(levels, classes, Activation.SOFTMAX)


def ssd_export_head(scores: str, locations: str, size: tuple[int, int], classes: int, activated: bool) -> Head:
    """For an export with scores [B, N, 1 + classes] and undecoded locations [B, N, 4]."""
    priors = np.concatenate([level.swapaxes(0, 1).reshape(-1, 6) for level in _priors(size)])
    level = HeadLevel(priors, TensorView(locations, cell_stride=4), TensorView(scores, cell_stride=classes + 1))
    return _make_head([level], classes, Activation.NONE if activated else Activation.SOFTMAX)


def _make_head(levels: list[HeadLevel], classes: int, score_activation: Activation) -> Head:
    return Head(
        tuple(levels),
        (IGNORED, *range(classes)),
        size_activation=Activation.EXP,
        size_gain=_SIZE_VARIANCE,
        score_activation=score_activation,
    )


def _priors(size: tuple[int, int]) -> list[NDArray[np.float32]]:
    """For each map: (priors of a cell, cells, 6)."""
    levels: list[Tensor] = []
    for side, step, small, large in zip(_map_sides(size), _STEPS, _SIZES, _SIZES[1:], strict=False):
        shapes = [(small, small), (math.sqrt(small * large),) * 2]
        for root in (math.sqrt(2), math.sqrt(3)):
            shapes += [(small * root, small / root), (small / root, small * root)]
        bases = np.minimum(shapes, size[0])[:, None]
        row, column = np.divmod(np.arange(side * side), side)
        priors = np.empty((_PRIORS_PER_CELL, side * side, 6), np.float32)
        priors[..., 0:2] = np.minimum((np.column_stack([column, row]) + 0.5) * step, size[0])
        priors[..., 2:4] = bases * _CENTRE_VARIANCE
        priors[..., 4:6] = bases
        levels.append(priors)
    return levels


def to_onnx(graph: ExportedGraph, classes: int) -> "onnx.ModelProto":
    maps = _feature_maps(graph)
    outputs = {}
    for level, source in enumerate(maps):
        headers = {"classification": classes + 1, "regression": 4}
        for (kind, values), output in zip(headers.items(), _output_names(level), strict=True):
            name = f"{kind}_headers-{level}"
            result = source
            if source is not maps[-1]:
                result = graph.convolution(f"{name}-0", source, source.channels, 3, groups=source.channels, bias=True)
                name = f"{name}-3"
                result = graph.relu6(result)
            result = graph.convolution(name, result, _PRIORS_PER_CELL * values, norm=False)
            outputs[graph.node("Identity", output, result.name)] = result[1:]
    return graph.finish(outputs)


def _feature_maps(graph: ExportedGraph) -> list[FeatureMap]:
    result = graph.relu6(graph.convolution("base_net-0-0", graph.input, 32, 3, stride=2))
    result = graph.relu6(graph.convolution("base_net-1-conv-0", result, 32, 3, groups=32))
    result = graph.convolution("base_net-1-conv-3", result, 16)
    blocks = [(filters, 1 if repeat else stride) for filters, count, stride in _STAGES for repeat in range(count)]
    maps = []
    for number, (filters, stride) in enumerate(blocks, start=2):
        expanded, result = _block(graph, f"base_net-{number}", result, _EXPANSION * result.channels, filters, stride)
        if number == _TAPPED_BLOCK:
            maps.append(expanded)
    maps.append(graph.relu6(graph.convolution("base_net-18-0", result, 1280)))
    for number, (hidden, filters) in enumerate(_EXTRAS):
        maps.append(_block(graph, f"extras-{number}", maps[-1], hidden, filters, stride=2)[1])
    return maps


def _block(
    graph: ExportedGraph, name: str, source: FeatureMap, hidden: int, filters: int, stride: int
) -> tuple[FeatureMap, FeatureMap]:
    """An inverted residual: its expansion, and its result."""
    expanded = graph.relu6(graph.convolution(f"{name}-conv-0", source, hidden))
    result = graph.relu6(graph.convolution(f"{name}-conv-3", expanded, hidden, 3, stride, groups=hidden))
    result = graph.convolution(f"{name}-conv-6", result, filters)
    if result[1:] == source[1:] and stride == 1:
        result = graph.add(result, source)
    return expanded, result
