"""CenterNet on DLA-34 or ResNet-101: its loader for tkDNN's exported weights, its head and its layers."""

from collections.abc import Mapping
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.exported import INPUT_NAME, ExportedGraph, ExportedTensors, FeatureMap, LayerFolder, sigmoid
from tkdnn_ros.models.graph_builder import GraphBuilder
from tkdnn_ros.models.head import Head, HeadLevel, Nms, Tensor, TensorView, grid_priors
from tkdnn_ros.models.model import Model, ModelSpec, Network, Preprocess

if TYPE_CHECKING:
    import onnx

_COARSEST_STRIDE = 32
_FIRST_LAYERS = {"dla34": "base-base_layer-0", "resnet101": "conv1"}

STRIDE = 4
_SCORES = "peak_scores"
_BOXES = "peak_boxes"
_MOST_PEAKS = 100

_BELOW_ANY_HEAT = -1e4

# Inner channels, and blocks.
_RESNET_STAGES = ((64, 3), (128, 4), (256, 23), (512, 3))

_TAPS = 9


def load_centernet(spec: ModelSpec) -> Model:
    folder = LayerFolder(spec.files["weights"])
    backbone = next((name for name, layer in _FIRST_LAYERS.items() if folder.file(layer).is_file()), None)
    if backbone is None:
        raise TkdnnError(
            f"{folder.path}: it holds neither DLA-34's base-base_layer-0.bin nor ResNet-101's conv1.bin. "
            "Give the layers/ folder of an exported CenterNet."
        )
    size = spec.input_size or (512, 512)
    if any(side % _COARSEST_STRIDE for side in size):
        raise TkdnnError(f"input_size cannot be {size[0]}x{size[1]}: give CenterNet multiples of {_COARSEST_STRIDE}.")
    hidden = max(1, folder.count("wh-2") // 2 - 1)
    classes = folder.count("hm-2") // (hidden + 1)
    labels = spec.labels or ()
    if not labels or len(labels) != classes:
        raise TkdnnError(
            f"{folder.path}: the weights have {classes} classes, but {spec.name} has {len(labels)} names. "
            "Give the class list that they were trained with, as labels."
        )
    preprocess = centernet_preprocess(*size)
    head = centernet_head(size, classes)

    def make_graph() -> "onnx.ModelProto":
        return to_onnx(ExportedGraph(spec.name, folder, preprocess.shape), backbone, hidden, classes)

    def exported() -> ExportedTensors | None:
        wanted = {
            folder.debug / "hm.bin": (classes * head.rows, _pair_heat),
            folder.debug / "wh.bin": (2 * head.rows, lambda ours, theirs: (ours[_BOXES][2:].ravel(), theirs.clip(0))),
            folder.debug / "reg.bin": (2 * head.rows, lambda ours, theirs: (ours[_BOXES][:2].ravel(), theirs)),
        }
        return folder.tensors(preprocess.shape, wanted)

    network = Network(spec.name, folder.digest(), {INPUT_NAME: preprocess.shape}, make_graph)
    return Model(network, preprocess, head, labels, exported=exported)


def _pair_heat(outputs: Mapping[str, Tensor], logits: Tensor) -> tuple[Tensor, Tensor]:
    return np.abs(outputs[_SCORES]).ravel(), sigmoid(logits)


def centernet_preprocess(width: int, height: int) -> Preprocess:
    return Preprocess(
        width,
        height,
        resize="letterbox",
        channels="bgr",
        mean=(0.408, 0.447, 0.470),
        std=(0.289, 0.274, 0.278),
        pad=0.0,
    )


def centernet_head(size: tuple[int, int], classes: int) -> Head:
    """Reads the outputs of `append_peaks`."""
    columns = size[0] // STRIDE
    rows = size[1] // STRIDE
    priors = grid_priors(columns, rows, (STRIDE, STRIDE), [(STRIDE, STRIDE)])
    boxes = TensorView(_BOXES, channel_stride=columns * rows)
    scores = TensorView(_SCORES, channel_stride=columns * rows)
    levels = (HeadLevel(priors, boxes, scores),)
    return Head(levels, tuple(range(classes)), nms=Nms.NONE, max_candidates=_MOST_PEAKS, signed_outputs=(_SCORES,))


def to_onnx(graph: ExportedGraph, backbone: str, hidden: int, classes: int) -> "onnx.ModelProto":
    features = _dla34(graph) if backbone == "dla34" else _resnet101(graph)
    branches = []
    for name, filters in (("hm", classes), ("wh", 2), ("reg", 2)):
        result = graph.relu(graph.convolution(f"{name}-0", features, hidden, 3, norm=False))
        branches.append(graph.convolution(f"{name}-2", result, filters, norm=False))
    heat, size, offset = branches
    model = graph.finish({})
    append_peaks(model, heat.name, size.name, offset.name, heat[1:])
    return model


def append_peaks(
    model: "onnx.ModelProto", heat: str, size: str, offset: str, shape: tuple[int, int, int], activated: bool = False
) -> None:
    """Adds the 3x3 peak test, and makes its scores and boxes the only outputs. Needs opset 11.

    `shape` is the heat map's, without the batch.

    A score that is no peak is negated, which no threshold passes, and which leaves the heat map there to be verified.

    A cell is compared with its eight neighbours, and not with a max-pool that includes it: where TensorRT rounds
    only one side to FP16, half of all peaks would fail that test. Of two equal neighbours the first is the peak,
    since FP16 makes such ties common, and no NMS follows.
    """
    _, rows, columns = shape
    graph = GraphBuilder("peaks", {})
    border = graph.constant("peaks/border", np.array(_BELOW_ANY_HEAT, np.float32))
    padded = graph.node("Pad", "peaks/padded", heat, graph.integers("peaks/pads", 0, 0, 1, 1, 0, 0, 1, 1), border)
    axes = graph.integers("peaks/axes", 2, 3)
    neighbours = []
    for row, column in product(range(3), repeat=2):
        if (row, column) != (1, 1):
            name = f"peaks/neighbour{row}{column}"
            starts = graph.integers(f"{name}/starts", row, column)
            ends = graph.integers(f"{name}/ends", row + rows, column + columns)
            neighbours.append(graph.node("Slice", name, padded, starts, ends, axes))
    earlier = graph.node("Max", "peaks/earlier", *neighbours[:4])
    later = graph.node("Max", "peaks/later", *neighbours[4:])
    lower = graph.node("Less", "peaks/lower", heat, graph.node("Max", "peaks/highest", earlier, later))
    beaten = graph.node("Or", "peaks/beaten", lower, graph.node("Equal", "peaks/tied", heat, earlier))
    scores = heat if activated else graph.node("Sigmoid", "peaks/sigmoid", heat)
    graph.node("Where", _SCORES, beaten, graph.node("Neg", "peaks/ruled_out", scores), scores)
    graph.node("Concat", _BOXES, offset, graph.node("Relu", "peaks/size", size), axis=1)

    tail = graph.finish({_SCORES: shape, _BOXES: (4, rows, columns)}).graph
    model.graph.node.extend(tail.node)
    model.graph.initializer.extend(tail.initializer)
    del model.graph.output[:]
    model.graph.output.extend(tail.output)


def _dla34(graph: ExportedGraph) -> FeatureMap:
    """DLA-34, and the aggregation that brings it back to stride 4."""
    maps = _dla_backbone(graph)
    # Each round lifts all coarser maps by one level, and its last result has seen them all.
    lifted = [maps[-1]]
    summaries: list[FeatureMap] = []
    for number, finer in enumerate(reversed(maps[:-1])):
        lifted = _dla_aggregate(graph, f"dla_up-ida_{number}", [finer, *lifted])
        summaries.insert(0, lifted[-1])
    return _dla_aggregate(graph, "ida_up", summaries)[-1]


def _dla_backbone(graph: ExportedGraph) -> list[FeatureMap]:
    """The maps at strides 4, 8, 16 and 32."""
    result = graph.relu(graph.convolution("base-base_layer-0", graph.input, 16, 7))
    result = graph.relu(graph.convolution("base-level0-0", result, 16, 3))
    result = graph.relu(graph.convolution("base-level1-0", result, 32, 3, stride=2))
    maps = []
    for level, filters in enumerate((64, 128, 256, 512), start=2):
        name = f"base-level{level}"
        pooled = graph.halve(f"{name}-pool", result, size=2)
        if level in (3, 4):
            first = _dla_tree(graph, f"{name}-tree1", result, pooled, filters, [])
            result = _dla_tree(graph, f"{name}-tree2", first, first, filters, [pooled, first])
        else:
            result = _dla_tree(graph, name, result, pooled, filters, [pooled] if level == 5 else [])
        maps.append(result)
    return maps


def _dla_tree(
    graph: ExportedGraph, name: str, source: FeatureMap, skip: FeatureMap, filters: int, children: list[FeatureMap]
) -> FeatureMap:
    """Two blocks, and a root that joins them with `children`. `skip` is the source at the result's size."""
    if skip.channels != filters:
        skip = graph.convolution(f"{name}-project-0", skip, filters)
    first = _dla_block(graph, f"{name}-tree1", source, skip)
    second = _dla_block(graph, f"{name}-tree2", first, first)
    joined = graph.join(f"{name}-root", [second, first, *children])
    return graph.relu(graph.convolution(f"{name}-root-conv", joined, filters))


def _dla_block(graph: ExportedGraph, name: str, source: FeatureMap, skip: FeatureMap) -> FeatureMap:
    result = graph.relu(graph.convolution(f"{name}-conv1", source, skip.channels, 3, source.width // skip.width))
    return graph.relu(graph.add(graph.convolution(f"{name}-conv2", result, skip.channels, 3), skip))


def _dla_aggregate(graph: ExportedGraph, name: str, maps: list[FeatureMap]) -> list[FeatureMap]:
    """Brings each map to the first one's shape, and merges it with the result before it."""
    results = maps[:1]
    for number, source in enumerate(maps[1:], start=1):
        _, channels, _, width = results[-1]
        result = _deformable(graph, f"{name}-proj_{number}-conv", source, channels)
        result = graph.enlarge(f"{name}-up_{number}", result, width // source.width, depthwise=True)
        results.append(_deformable(graph, f"{name}-node_{number}-conv", graph.add(result, results[-1]), channels))
    return results


def _resnet101(graph: ExportedGraph) -> FeatureMap:
    """ResNet-101, and the three steps that bring it back to stride 4."""
    result = graph.halve("maxpool", graph.relu(graph.convolution("conv1", graph.input, 64, 7, stride=2)), size=3)
    for stage, (inner, blocks) in enumerate(_RESNET_STAGES, start=1):
        for block in range(blocks):
            stride = 2 if stage > 1 and block == 0 else 1
            result = _resnet_bottleneck(graph, f"layer{stage}-{block}", result, inner, stride)
    for step, filters in enumerate((256, 128, 64)):
        result = _deformable(graph, f"deconv_layers-{6 * step}", result, filters)
        result = graph.relu(graph.enlarge(f"deconv_layers-{6 * step + 3}", result, 2, depthwise=False))
    return result


def _resnet_bottleneck(graph: ExportedGraph, name: str, source: FeatureMap, inner: int, stride: int) -> FeatureMap:
    result = graph.relu(graph.convolution(f"{name}-conv1", source, inner))
    result = graph.relu(graph.convolution(f"{name}-conv2", result, inner, 3, stride))
    result = graph.convolution(f"{name}-conv3", result, 4 * inner)
    if source.channels != result.channels:
        source = graph.convolution(f"{name}-downsample-0", source, result.channels, stride=stride)
    return graph.relu(graph.add(result, source))


def _deformable(graph: ExportedGraph, name: str, source: FeatureMap, filters: int) -> FeatureMap:
    """A modulated deformable 3x3 convolution (DCNv2) in standard operators, with its batch norm and ReLU.

    One GridSample reads all nine taps, and a 1x1 convolution weighs them.
    """
    _, channels, height, width = source
    guide = f"{name}-conv_offset_mask"
    kernel, bias = graph.weights(guide, (3 * _TAPS, channels, 3, 3), norm=False, bias=True)
    # The file has a (y, x) for each tap and then the masks. GridSample takes (x, y).
    order = np.concatenate([np.arange(2 * _TAPS) ^ 1, np.arange(2 * _TAPS, 3 * _TAPS)])
    graph.conv(guide, source.name, kernel[order], bias[order], pads=[1] * 4)

    shifts = graph.channels(f"{name}/shifts", guide, 0, 2 * _TAPS)
    shifts = graph.reshape(f"{name}/by_tap", shifts, _TAPS, 2, height * width)
    shifts = graph.node("Transpose", f"{name}/pairs", shifts, perm=[0, 1, 3, 2])
    shifts = graph.reshape(f"{name}/stacked", shifts, _TAPS * height, width, 2)
    pixel = graph.constant(f"{name}/pixel", np.array([2 / width, 2 / height], np.float32))
    shifts = graph.node("Mul", f"{name}/scaled", shifts, pixel)
    grid = graph.node("Add", f"{name}/grid", shifts, graph.constant(f"{name}/taps", _resting_grid(height, width)))
    samples = graph.node(
        "GridSample", f"{name}/samples", source.name, grid, mode="bilinear", padding_mode="zeros", align_corners=0
    )

    mask = graph.node("Sigmoid", f"{name}/mask", graph.channels(f"{name}/gates", guide, 2 * _TAPS, 3 * _TAPS))
    mask = graph.reshape(f"{name}/mask_stacked", mask, 1, _TAPS * height, width)
    samples = graph.node("Mul", f"{name}/masked", samples, mask)
    columns = graph.reshape(f"{name}/columns", samples, channels * _TAPS, height, width)
    kernel, bias = graph.weights(name, (filters, channels, 3, 3), norm=True, bias=True)
    graph.conv(name, columns, kernel.reshape(filters, -1, 1, 1), bias)
    return graph.relu(FeatureMap(name, filters, height, width))


def _resting_grid(height: int, width: int) -> Tensor:
    """Where each tap of an ordinary convolution reads, from -1 to 1: (1, taps * height, width, 2)."""
    tap_row, tap_column, row, column = np.indices((3, 3, height, width))
    x = (2 * (column + tap_column - 1) + 1) / width - 1
    y = (2 * (row + tap_row - 1) + 1) / height - 1
    return np.stack([x, y], axis=-1).reshape(1, _TAPS * height, width, 2).astype(np.float32)
