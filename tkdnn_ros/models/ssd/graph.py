"""MobileNetV2-SSD-Lite's layers. Every activation is ReLU6, as in training; tkDNN's backbone uses ReLU."""

import onnx

from tkdnn_ros.models.exported_graph import ExportedGraph, Map
from tkdnn_ros.models.ssd.head import PRIORS_PER_CELL, output_names

# Filters, blocks, and the stride of the first block.
_STAGES = ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
_EXPANSION = 6
_TAPPED_BLOCK = 14
# Hidden channels, and filters.
_EXTRAS = ((256, 512), (128, 256), (128, 256), (64, 64))


def to_onnx(graph: ExportedGraph, classes: int) -> onnx.ModelProto:
    maps = _feature_maps(graph)
    outputs = {}
    for level, source in enumerate(maps):
        headers = {"classification": classes + 1, "regression": 4}
        for (kind, values), output in zip(headers.items(), output_names(level), strict=True):
            name, result = f"{kind}_headers-{level}", source
            if source is not maps[-1]:
                result = graph.convolution(f"{name}-0", source, source.channels, 3, groups=source.channels, bias=True)
                name, result = f"{name}-3", graph.relu6(result)
            result = graph.convolution(name, result, PRIORS_PER_CELL * values, norm=False)
            outputs[graph.node("Identity", output, result.name)] = result[1:]
    return graph.finish(outputs)


def _feature_maps(graph: ExportedGraph) -> list[Map]:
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


def _block(graph: ExportedGraph, name: str, source: Map, hidden: int, filters: int, stride: int) -> tuple[Map, Map]:
    """An inverted residual: its expansion, and its result."""
    expanded = graph.relu6(graph.convolution(f"{name}-conv-0", source, hidden))
    result = graph.relu6(graph.convolution(f"{name}-conv-3", expanded, hidden, 3, stride, groups=hidden))
    result = graph.convolution(f"{name}-conv-6", result, filters)
    return expanded, graph.add(result, source) if result[1:] == source[1:] and stride == 1 else result
