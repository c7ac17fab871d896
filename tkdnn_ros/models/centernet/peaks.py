"""CenterNet's 3x3 peak test as graph nodes, so that the head sees plain scores."""

from itertools import product

import numpy as np
import onnx

from tkdnn_ros.models.centernet.head import BOXES, SCORES
from tkdnn_ros.models.graph_builder import GraphBuilder

_BELOW_ANY_HEAT = -1e4


def append_peaks(
    model: onnx.ModelProto, heat: str, size: str, offset: str, shape: tuple[int, int, int], activated: bool = False
) -> None:
    """Makes SCORES and BOXES the only outputs. `shape` is the heat map's, without the batch. Needs opset 11.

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
    graph.node("Where", SCORES, beaten, graph.node("Neg", "peaks/ruled_out", scores), scores)
    graph.node("Concat", BOXES, offset, graph.node("Relu", "peaks/size", size), axis=1)

    tail = graph.finish({SCORES: shape, BOXES: (4, rows, columns)}).graph
    model.graph.node.extend(tail.node)
    model.graph.initializer.extend(tail.initializer)
    del model.graph.output[:]
    model.graph.output.extend(tail.output)
