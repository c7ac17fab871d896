"""What the FP32 network's tensors hold."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace

import onnx

from tkdnn_ros.backends.cpu.preprocess import preprocess_frame
from tkdnn_ros.backends.cpu.runner import CpuRunner
from tkdnn_ros.backends.interface import Tensors
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options
from tkdnn_ros.precision.histogram import Histogram

_DIGITS = 5


class GraphRunner:
    """Runs a variant of a model's graph on frames, with the preprocessing that inference uses."""

    def __init__(self, model: Model, graph: onnx.ModelProto) -> None:
        self._model = model
        self._runner = CpuRunner(replace(model.network, make_graph=lambda: graph), Options(precision="fp32"))

    def run(self, frame: Frame) -> Tensors:
        """The outputs, and the input too."""
        inputs = {self._model.input_name: preprocess_frame(frame, self._model.preprocess)[None]}
        return {**inputs, **self._runner.run(inputs)}


class Observer:
    def __init__(self, model: Model, graph: onnx.ModelProto, tensors: Iterable[str]) -> None:
        self._name = model.name
        self._histograms = {name: Histogram() for name in tensors}
        self._runner = GraphRunner(model, _exposing(graph, self._histograms))

    def add(self, frame: Frame) -> None:
        values = self._runner.run(frame)
        for name, histogram in self._histograms.items():
            try:
                histogram.add(values[name])
            except ValueError as error:
                raise TkdnnError(f"{self._name}: {name} holds NaN or infinity in FP32. Check the weights.") from error

    def scales(self) -> dict[str, float]:
        return {name: float(f"{histogram.scale():.{_DIGITS}g}") for name, histogram in self._histograms.items()}


def _exposing(graph: onnx.ModelProto, tensors: Iterable[str]) -> onnx.ModelProto:
    probe = deepcopy(graph)
    visible = {entry.name for entry in (*probe.graph.input, *probe.graph.output)}
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors if name not in visible)
    return probe
