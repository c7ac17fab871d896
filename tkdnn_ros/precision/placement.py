"""Where Q/DQ goes.

TensorRT keeps a tensor in INT8 only if all of its readers take it quantised, with one scale. Anything else makes
the layer before it write floats, and the conversions cost more than INT8 saves. So quantisation is carried through
sums, and through the operators that only move values, on whose two sides the scale is the same.

A layer is a convolution or a sum, and has the name of its output.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx

_MOVERS = ("Concat", "Identity", "MaxPool", "Resize", "Slice", "Split")
_DECODERS = ("Gemm", "MatMul", "Softmax", "TopK", "Shape")
"""What feeds only these, or the outputs, is a head."""


@dataclass(frozen=True)
class QdqPlacement:
    convolutions: list[str]
    """The layers whose weights are quantised."""
    reads: Mapping[str, tuple[str, ...]]
    """For a node, named by its first output, the tensors that it takes quantised."""
    groups: list[set[str]]
    """Every quantised tensor, with those that share its scale."""

    def shared(self, scales: Mapping[str, float]) -> dict[str, float]:
        """Each tensor with the largest scale of its group, so that none is clipped more than it asked for."""
        return {name: max(scales[member] for member in group) for group in self.groups for name in group}


def quantisable_layers(graph: onnx.GraphProto) -> list[str]:
    """In order. Heads are left out, and so is what says where a deformable convolution samples."""
    weights = {tensor.name for tensor in graph.initializer}
    features = _feature_maps(graph)
    feeds_convolution: set[str] = set()
    positions: set[str] = set()
    layers = []
    for node in reversed(graph.node):
        is_inner = not feeds_convolution.isdisjoint(node.output)
        is_convolution = node.op_type == "Conv" and node.input[1] in weights
        if not positions.isdisjoint(node.output):
            positions.update(() if node.op_type == "Conv" else node.input)
        elif node.op_type == "GridSample":
            positions.add(node.input[1])
        elif is_inner and (is_convolution or (node.op_type == "Add" and features.issuperset(node.input))):
            layers.append(node.output[0])
        if node.op_type == "Conv" or (is_inner and node.op_type not in _DECODERS):
            feeds_convolution.update(node.input)
    return layers[::-1]


def place(graph: onnx.GraphProto, layers: Collection[str]) -> QdqPlacement:
    """The placement that runs these layers in INT8."""
    features = _feature_maps(graph)
    chosen = set(layers)
    outputs = {output.name for output in graph.output}
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node.output[0])
    convolutions = [node.output[0] for node in graph.node if node.op_type == "Conv"]
    reads: dict[str, tuple[str, ...]] = {}
    group_of: dict[str, set[str]] = {}

    def only_read_quantised(name: str) -> bool:
        return name not in outputs and bool(readers[name]) and all(name in reads.get(r, ()) for r in readers[name])

    for node in reversed(graph.node):
        name = node.output[0]
        moved = _moved_inputs(node)
        if name in chosen and node.op_type == "Conv":
            reads[name] = (node.input[0],)
        elif name in chosen:
            # TensorRT fuses a sum into the convolution just before it, unless Q/DQ stands between them.
            fused = [source for source in node.input if source in convolutions and len(readers[source]) == 1][:1]
            reads[name] = tuple(source for source in node.input if source not in fused)
        elif moved and features.issuperset(moved) and all(map(only_read_quantised, node.output)):
            reads[name] = moved
            merged = set().union(*(group_of.get(member, {member}) for member in (*moved, *node.output)))
            group_of.update(dict.fromkeys(merged, merged))
        for source in reads.get(name, ()):
            group_of.setdefault(source, {source})
    groups = list({id(group): group for group in group_of.values()}.values())
    return QdqPlacement([name for name in convolutions if name in chosen], reads, groups)


def _moved_inputs(node: onnx.NodeProto) -> tuple[str, ...]:
    """The inputs whose values the node passes on unchanged."""
    interpolates = any(attribute.name == "mode" and attribute.s != b"nearest" for attribute in node.attribute)
    if node.op_type not in _MOVERS or interpolates:
        return ()
    return tuple(node.input) if node.op_type == "Concat" else (node.input[0],)


def _feature_maps(graph: onnx.GraphProto) -> set[str]:
    """What convolutions give, and what is made of that. Constants and shape arithmetic are not among them."""
    features: set[str] = set()
    for node in graph.node:
        if node.op_type == "Conv" or (node.op_type not in _DECODERS and not features.isdisjoint(node.input)):
            features.update(node.output)
    return features
