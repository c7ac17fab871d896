"""Takes out of an export what its maker added after the network: NMS, and a rounding that wipes out the scores."""

from pathlib import Path

import onnx
from onnx import TensorProto, helper, numpy_helper

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.onnx_export import walk
from tkdnn_ros.models.onnx_export.probe import EXPORT_WITHOUT_NMS, holds_oriented_nms

_SELECTORS = ("ArgMax", "Greater", "GreaterOrEqual", "NonZero", "TopK")
"""With these, post-processing starts to pick among the predictions."""
_MOVERS = ("Concat", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_QUANTISERS = ("QuantizeLinear", "DequantizeLinear")

_COARSEST_SCORE_STEP = 0.1
"""Scores alone get a step of 1/255. In one tensor with boxes in pixels, they get one of 1 or more."""


def cut_before_nms(graph: onnx.GraphProto, metadata: dict[str, str], path: Path) -> None:
    """Ends a graph that does its own NMS at the table of all predictions, so that `threshold` and `nms_iou` count.

    That table is the last join that every path from the convolutions to the NMS leads through. Outputs that
    the NMS has no part in, such as the prototypes of masks, stay. The nodes must be sorted.
    """
    nms = next(filter(_is_nms, walk.all_nodes(graph)), None)
    if nms is None and not holds_oriented_nms(metadata):
        return
    selected = _made_by_nms(graph) if nms else {value.name for value in graph.output}
    ends = [value.name for value in graph.output if value.name in selected]
    table = _last_common_join(graph, ends)
    if table is None:
        subject = f"node {nms.name!r} ({nms.op_type})" if nms else "it"
        raise TkdnnError(
            f"{path}: {subject} does NMS inside the graph, where threshold and nms_iou cannot reach it, "
            f"and no one table of predictions comes before that. {EXPORT_WITHOUT_NMS}"
        )
    if "task" not in metadata:  # Ultralytics' plain export ends at the join, and YOLOX's one step later
        table = _after_transpose(graph, table)
    walk.keep(graph.output, lambda value: value.name not in ends and value.name != table)
    graph.output.insert(0, helper.make_tensor_value_info(table, TensorProto.FLOAT, None))
    walk.keep_outputs(graph, [value.name for value in graph.output])


def _is_nms(node: onnx.NodeProto) -> bool:
    return node.op_type == "NonMaxSuppression" or "NMS" in node.op_type


def _made_by_nms(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on an NMS, which may stand in a loop or a branch."""
    tensors: set[str] = set()
    for node in graph.node:
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        inner = [each for body in bodies for each in walk.all_nodes(body)]
        if any(map(_is_nms, [node, *inner])) or not tensors.isdisjoint(walk.reads(node)):
            tensors.update(node.output)
    return tensors


def _last_common_join(graph: onnx.GraphProto, ends: list[str]) -> str | None:
    """The last Concat of predictions that lies on every path to these tensors, with no selection before it."""
    # For each tensor that depends on the pixels: the joins that all of its paths lead through, in order.
    joins: dict[str, list[str]] = {value.name: [] for value in graph.input[:1]}
    selected: set[str] = set()
    for node in graph.node:
        sources = [name for name in walk.reads(node) if name in joins]
        if not sources or node.op_type == "Shape":
            continue
        common = []
        if "Conv" not in node.op_type:
            common = _common([joins[name] for name in sources])
            if node.op_type in _SELECTORS or _is_nms(node) or not selected.isdisjoint(sources):
                selected.update(node.output)
            elif node.op_type == "Concat" and len(sources) > 1:
                common.append(node.output[0])
        joins.update(dict.fromkeys(node.output, common))
    common = _common([joins[name] for name in ends if name in joins] or [[]])
    return common[-1] if common else None


def _common(lists: list[list[str]]) -> list[str]:
    return [name for name in lists[0] if all(name in other for other in lists[1:])]


def _after_transpose(graph: onnx.GraphProto, table: str) -> str:
    readers = [node for node in graph.node if table in node.input and node.op_type != "Shape"]
    return readers[0].output[0] if [node.op_type for node in readers] == ["Transpose"] else table


def spare_scores(graph: onnx.GraphProto) -> None:
    """Takes out each pair of QuantizeLinear and DequantizeLinear that would round probabilities to nothing.

    A static quantiser gives a YOLO's table one scale for boxes and scores alike. The nodes must be sorted.
    """
    known = walk.constants(graph)
    probabilities: set[str] = set()
    unrounded: dict[str, str] = {}
    for node in graph.node:
        is_passed_on = node.op_type in (*_MOVERS, *_QUANTISERS) and not probabilities.isdisjoint(node.input)
        if is_passed_on or node.op_type in ("Sigmoid", "Softmax"):
            probabilities.update(node.output)
        if is_passed_on and node.op_type == "QuantizeLinear" and _is_coarse(known.get(node.input[1])):
            unrounded[node.output[0]] = node.input[0]
        elif node.op_type == "DequantizeLinear" and node.input[0] in unrounded:
            node.CopyFrom(walk.make_node("Identity", node.output[0], unrounded[node.input[0]]))
    if unrounded:
        walk.keep_outputs(graph, [value.name for value in graph.output])


def rounds_scores_away(graph: onnx.GraphProto, output: str) -> bool:
    """Whether an output of probabilities comes from whole numbers, with a step that is too coarse for them."""
    makers = {name: node for node in graph.node for name in node.output}
    node = makers.get(output)
    while node is not None and node.op_type in _MOVERS and node.op_type != "Concat":
        node = makers.get(node.input[0])
    if node is None or node.op_type != "DequantizeLinear":
        return False
    return _is_coarse(walk.constants(graph).get(node.input[1]))


def _is_coarse(scale: onnx.TensorProto | None) -> bool:
    return scale is not None and float(numpy_helper.to_array(scale).min()) > _COARSEST_SCORE_STEP
