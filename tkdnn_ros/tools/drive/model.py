"""A tiny ONNX detector that takes all that is red for one person, and all that is blue for another."""

from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike

from tkdnn_ros.models.graph_builder import GraphBuilder

LABELS = ("person",)
_MODEL_FILE = """\
version: 1
description: Finds the red and the blue figure of the generated drive. It cannot see real people.
license: Apache-2.0
family: scores_boxes
files: {onnx: NAME}
labels: [LABELS]
preprocess: {mean: [0, 0, 0], std: [1, 1, 1]}
"""
_WHOLE_SCORE = 0.9
_WHOLE_ASPECT = 0.28
"""A figure scores less as it is hidden, by how much narrower than this its box is."""


def write_model(onnx_path: Path, model_file: Path, width: int, height: int) -> None:
    """Writes the network, and the model file that describes it."""
    graph = GraphBuilder("coloured_figures", {"image": (3, height, width)})
    red_and_blue = np.array([[1, -1, -1], [-1, -1, 1]])[:, :, None, None]
    excess = graph.conv("excess", "image", red_and_blue, np.zeros(2))
    is_coloured = graph.node("Greater", "is_coloured", excess, _floats(graph, "least_excess", 0.1))
    mask = graph.node("Cast", "mask", is_coloured, to=onnx.TensorProto.FLOAT)
    left, right = _extent(graph, "x", graph.node("ReduceMax", "columns", mask, axes=[2], keepdims=0), width)
    top, bottom = _extent(graph, "y", graph.node("ReduceMax", "rows", mask, axes=[3], keepdims=0), height)
    graph.node("Concat", "boxes", left, top, right, bottom, axis=2)

    tall = graph.node("Max", "tall", graph.node("Sub", "span", bottom, top), _floats(graph, "one_row", 1 / height))
    aspect = graph.node("Div", "aspect", graph.node("Sub", "wide", right, left), tall)
    gain = _floats(graph, "gain", _WHOLE_SCORE / _WHOLE_ASPECT * width / height)
    graph.clip("scores", graph.node("Mul", "shown", aspect, gain), 0, _WHOLE_SCORE)
    onnx.save(graph.finish({"scores": (2, 1), "boxes": (2, 4)}), onnx_path)
    model_file.write_text(_MODEL_FILE.replace("LABELS", ", ".join(LABELS)).replace("NAME", onnx_path.name))


def _extent(graph: GraphBuilder, name: str, marks: str, count: int) -> tuple[str, str]:
    """Where the marked pixels of an axis start and end, from 0 to 1. With none marked, both are 1."""

    def farthest(side: str, distances: ArrayLike) -> str:
        weighted = graph.node("Mul", f"{name}/{side}/each", marks, _floats(graph, f"{name}/{side}/ramp", distances))
        return graph.node("ReduceMax", f"{name}/{side}", weighted, axes=[2])

    ramp = np.arange(1, count + 1) / count
    start = graph.node("Sub", f"{name}/start", _floats(graph, f"{name}/one", 1), farthest("from_end", ramp[::-1]))
    return start, graph.node("Max", f"{name}/end", start, farthest("from_start", ramp))


def _floats(graph: GraphBuilder, name: str, values: ArrayLike) -> str:
    return graph.constant(name, np.array(values, np.float32))
