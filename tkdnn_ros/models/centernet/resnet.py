"""ResNet-101, and the three steps that bring it back to stride 4."""

from tkdnn_ros.models.centernet.deformable import deformable
from tkdnn_ros.models.exported_graph import ExportedGraph, Map

# Inner channels, and blocks.
_STAGES = ((64, 3), (128, 4), (256, 23), (512, 3))


def resnet101(graph: ExportedGraph) -> Map:
    result = graph.halve("maxpool", graph.relu(graph.convolution("conv1", graph.input, 64, 7, stride=2)), size=3)
    for stage, (inner, blocks) in enumerate(_STAGES, start=1):
        for block in range(blocks):
            stride = 2 if stage > 1 and block == 0 else 1
            result = _bottleneck(graph, f"layer{stage}-{block}", result, inner, stride)
    for step, filters in enumerate((256, 128, 64)):
        result = deformable(graph, f"deconv_layers-{6 * step}", result, filters)
        result = graph.relu(graph.enlarge(f"deconv_layers-{6 * step + 3}", result, 2, depthwise=False))
    return result


def _bottleneck(graph: ExportedGraph, name: str, source: Map, inner: int, stride: int) -> Map:
    result = graph.relu(graph.convolution(f"{name}-conv1", source, inner))
    result = graph.relu(graph.convolution(f"{name}-conv2", result, inner, 3, stride))
    result = graph.convolution(f"{name}-conv3", result, 4 * inner)
    if source.channels != result.channels:
        source = graph.convolution(f"{name}-downsample-0", source, result.channels, stride=stride)
    return graph.relu(graph.add(result, source))
