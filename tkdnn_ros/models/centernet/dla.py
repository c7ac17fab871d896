"""DLA-34, and the aggregation that brings it back to stride 4."""

from tkdnn_ros.models.centernet.deformable import deformable
from tkdnn_ros.models.exported_graph import ExportedGraph, Map


def dla34(graph: ExportedGraph) -> Map:
    maps = _backbone(graph)
    # Each round lifts all coarser maps by one level, and its last result has seen them all.
    lifted = [maps[-1]]
    summaries: list[Map] = []
    for number, finer in enumerate(reversed(maps[:-1])):
        lifted = _aggregate(graph, f"dla_up-ida_{number}", [finer, *lifted])
        summaries.insert(0, lifted[-1])
    return _aggregate(graph, "ida_up", summaries)[-1]


def _backbone(graph: ExportedGraph) -> list[Map]:
    """The maps at strides 4, 8, 16 and 32."""
    result = graph.relu(graph.convolution("base-base_layer-0", graph.input, 16, 7))
    result = graph.relu(graph.convolution("base-level0-0", result, 16, 3))
    result = graph.relu(graph.convolution("base-level1-0", result, 32, 3, stride=2))
    maps = []
    for level, filters in enumerate((64, 128, 256, 512), start=2):
        name = f"base-level{level}"
        pooled = graph.halve(f"{name}-pool", result, size=2)
        if level in (3, 4):
            first = _tree(graph, f"{name}-tree1", result, pooled, filters, [])
            result = _tree(graph, f"{name}-tree2", first, first, filters, [pooled, first])
        else:
            result = _tree(graph, name, result, pooled, filters, [pooled] if level == 5 else [])
        maps.append(result)
    return maps


def _tree(graph: ExportedGraph, name: str, source: Map, skip: Map, filters: int, children: list[Map]) -> Map:
    """Two blocks, and a root that joins them with `children`. `skip` is the source at the result's size."""
    if skip.channels != filters:
        skip = graph.convolution(f"{name}-project-0", skip, filters)
    first = _block(graph, f"{name}-tree1", source, skip)
    second = _block(graph, f"{name}-tree2", first, first)
    joined = graph.join(f"{name}-root", [second, first, *children])
    return graph.relu(graph.convolution(f"{name}-root-conv", joined, filters))


def _block(graph: ExportedGraph, name: str, source: Map, skip: Map) -> Map:
    result = graph.relu(graph.convolution(f"{name}-conv1", source, skip.channels, 3, source.width // skip.width))
    return graph.relu(graph.add(graph.convolution(f"{name}-conv2", result, skip.channels, 3), skip))


def _aggregate(graph: ExportedGraph, name: str, maps: list[Map]) -> list[Map]:
    """Brings each map to the first one's shape, and merges it with the result before it."""
    results = maps[:1]
    for number, source in enumerate(maps[1:], start=1):
        _, channels, _, width = results[-1]
        result = deformable(graph, f"{name}-proj_{number}-conv", source, channels)
        result = graph.enlarge(f"{name}-up_{number}", result, width // source.width, depthwise=True)
        results.append(deformable(graph, f"{name}-node_{number}-conv", graph.add(result, results[-1]), channels))
    return results
