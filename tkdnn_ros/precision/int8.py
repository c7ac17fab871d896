"""INT8 in the graph: where QuantizeLinear and DequantizeLinear nodes go, and the scales they take.

TensorRT keeps a tensor in INT8 only if all of its readers take it quantised, with one scale. Anything else makes
the layer before it write floats, and the conversions cost more than INT8 saves. So quantisation is carried through
sums, and through the operators that only move values, on whose two sides the scale is the same.

A layer is a convolution or a sum, and has the name of its output.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper, numpy_helper

from tkdnn_ros.models.model import Network
from tkdnn_ros.models.onnx_export.rewrite import raise_opset

_MOVERS = ("Concat", "Identity", "MaxPool", "Resize", "Slice", "Split")
_DECODERS = ("Gemm", "MatMul", "Softmax", "TopK", "Shape")
"""What feeds only these, or the outputs, is a head."""

_IMAGE_CHANNELS = 3
_WIDEST_STEM = 6

INT8_MAX = 127
_PER_CHANNEL_OPSET = 13
SMALLEST_SCALE = 2.0**-23
"""For dead channels: TensorRT refuses a scale of zero, and this is still above zero in FP16."""

# A bin is a float32's exponent and first five mantissa bits: 3% wide at most, at any magnitude. So the range need not
# be known in advance, and one pass over the frames is enough.
_SHIFT = 18
_BINS = 0x7F800000 >> _SHIFT
_EDGES = (np.arange(_BINS, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
_CLIPPING_WEIGHT = 8
"""The largest values are where the objects are, so an error there counts for more than one in the background."""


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
    """In order. It leaves out all heads but the `raw_heads`, and what says where a deformable convolution samples."""
    heads = raw_heads(graph)
    weights = {tensor.name for tensor in graph.initializer}
    features = _feature_maps(graph)
    feeds_convolution: set[str] = set()
    positions: set[str] = set()
    layers = []
    for node in reversed(graph.node):
        is_inner = not feeds_convolution.isdisjoint(node.output)
        is_convolution = node.op_type == "Conv" and node.input[1] in weights
        is_sum = node.op_type == "Add" and features.issuperset(node.input)
        if not positions.isdisjoint(node.output):
            positions.update(() if node.op_type == "Conv" else node.input)
        elif node.op_type == "GridSample":
            positions.add(node.input[1])
        elif node.output[0] in heads or (is_inner and (is_convolution or is_sum)):
            layers.append(node.output[0])
        if node.op_type == "Conv" or (is_inner and node.op_type not in _DECODERS):
            feeds_convolution.update(node.input)
    return layers[::-1]


def raw_heads(graph: onnx.GraphProto) -> set[str]:
    """The last convolutions whose maps go out as they are, as Darknet's do. Those maps are never rounded.

    TensorRT fuses a convolution with its activation only where Q/DQ follows, so a head in float also has the layer
    before it write floats, which are then copied to another layout. Heads that the graph goes on to decode stay in
    float all the same: in INT8, those of YOLOv8n cost it 0.004 AP.
    """
    weights = {tensor.name for tensor in graph.initializer}
    features = _feature_maps(graph)
    outputs = {output.name for output in graph.output}
    outputs |= {node.input[0] for node in graph.node if node.op_type == "Identity" and node.output[0] in outputs}
    outputs -= {name for node in graph.node if node.op_type != "Identity" for name in node.input}
    last = (node for node in graph.node if node.op_type == "Conv" and node.output[0] in outputs)
    return {node.output[0] for node in last if node.input[0] in features and node.input[1] in weights}


def unfused_stems(graph: onnx.GraphProto) -> set[str]:
    """The outputs of the convolutions over the image that a leaky ReLU follows.

    TensorRT does not fuse the two for so few channels. Left in float, the largest tensor of the network is then
    written in FP32 and copied to another layout, which takes an eighth of YOLOv4-tiny's time.
    """
    return _stems(graph).keys() & {node.input[0] for node in graph.node if node.op_type == "LeakyRelu"}


def wide_stems(graph: onnx.GraphProto) -> list[str]:
    """The convolutions over the image for which TensorRT 8.6 may have no INT8 kernel, as for OSNet's of 7x7."""
    return [name for name, side in _stems(graph).items() if side > _WIDEST_STEM]


def _stems(graph: onnx.GraphProto) -> dict[str, int]:
    """The convolutions over the image, each with the side of its kernel."""
    kernels = {tensor.name: tensor.dims for tensor in graph.initializer}
    features = _feature_maps(graph)
    first = [node for node in graph.node if node.op_type == "Conv" and node.input[0] not in features]
    shapes = {node.output[0]: kernels[node.input[1]] for node in first if node.input[1] in kernels}
    return {name: shape[-1] for name, shape in shapes.items() if shape[1] <= _IMAGE_CHANNELS}


def place(graph: onnx.GraphProto, layers: Collection[str], unmeasured: Collection[str] = ()) -> QdqPlacement:
    """The placement that runs these layers in INT8. Of `unfused_stems`, the `unmeasured` ones give floats."""
    features = _feature_maps(graph)
    chosen = set(layers)
    stems = (unfused_stems(graph) & chosen).difference(unmeasured)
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
        elif node.op_type == "LeakyRelu" and node.input[0] in stems and only_read_quantised(name):
            reads[name] = (node.input[0],)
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


def insert_qdq(graph: onnx.GraphProto, placement: QdqPlacement, scales: Mapping[str, float]) -> None:
    """Symmetric INT8: a scale for each activation tensor, and one for each output channel of a kernel."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    convolutions = set(placement.convolutions)
    nodes: list[onnx.NodeProto] = []
    rounded: dict[str, str] = {}

    def round_trip(name: str, scale: ArrayLike, **axis: Any) -> str:
        if name not in rounded:
            steps = np.maximum(scale, SMALLEST_SCALE).astype(np.float32)
            constants = {f"{name}/int8_scale": steps, f"{name}/int8_zero": np.zeros_like(steps, np.int8)}
            graph.initializer.extend(numpy_helper.from_array(np.asarray(v), key) for key, v in constants.items())
            integers = f"{name}/int8_q"
            rounded[name] = f"{name}/int8_dq"
            for operator, source, target in (("Quantize", name, integers), ("Dequantize", integers, rounded[name])):
                nodes.append(helper.make_node(f"{operator}Linear", [source, *constants], [target], target, **axis))
        return rounded[name]

    for node in graph.node:
        quantised = placement.reads.get(node.output[0], ())
        node.input[:] = [round_trip(name, scales[name]) if name in quantised else name for name in node.input]
        if node.output[0] in convolutions:
            kernel = numpy_helper.to_array(weights[node.input[1]])
            reach = np.abs(kernel).reshape(len(kernel), -1).max(axis=1)
            node.input[1] = round_trip(node.input[1], reach / INT8_MAX, axis=0)
        nodes.append(node)
    ordered = helper.make_graph(nodes, "", [], [])  # copies them, so that they outlive the line below
    del graph.node[:]
    graph.node.extend(ordered.node)


def quantisable_graph(network: Network) -> onnx.ModelProto:
    """The FP32 graph that calibration measures and lowering changes, so both see the same tensor names."""
    model = network.make_graph()
    raise_opset(model, _PER_CHANNEL_OPSET, "int8")
    return model


class Histogram:
    """The magnitudes that a tensor takes, in fixed memory, and the INT8 scale that suits them."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, tensor: NDArray[np.float32]) -> None:
        """Raises ValueError for NaN or infinity."""
        self._counts += np.bincount(np.abs(tensor).reshape(-1).view(np.int32) >> _SHIFT, minlength=_BINS)

    def scale(self) -> float:
        """The step with the least squared error from rounding and clipping together."""
        used = np.flatnonzero(self._counts[1:-1]) + 1  # zero is exact at any scale
        if not len(used):
            return 1 / INT8_MAX
        counts = self._counts[used]
        values = (_EDGES[used] + _EDGES[used + 1]) / 2
        limits = _EDGES[used + 1, None]
        rounding = np.minimum(values**2, (limits / INT8_MAX) ** 2 / 12)
        errors = (rounding + _CLIPPING_WEIGHT * (values - limits).clip(0) ** 2) @ counts
        return max(float(limits[errors.argmin(), 0]) / INT8_MAX, SMALLEST_SCALE)
