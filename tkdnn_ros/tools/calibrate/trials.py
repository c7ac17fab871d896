"""The runs that calibration makes: in FP32 for the scales, and quantised on other frames for the loss."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import onnx

from tkdnn_ros.backends.cpu.backend import CpuRunner, postprocess, preprocess_frame
from tkdnn_ros.backends.interface import NmsConfig, Tensors
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.head import Nms
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options
from tkdnn_ros.perception.matching import match_boxes
from tkdnn_ros.precision.int8 import Histogram, insert_qdq, place
from tkdnn_ros.tools.shared.agreement import Agreement, measure_agreement, object_likeness, vector_agreement, widened

_DIGITS = 5

_PROBE_FRAMES = 4
_PROBE_BOXES = 200
_PROBE_SIDE = 160


class _GraphRunner:
    """Runs a variant of a model's graph on frames, with the preprocessing that inference uses."""

    def __init__(self, model: Model, graph: onnx.ModelProto) -> None:
        self._model = model
        self._runner = CpuRunner(replace(model.network, make_graph=lambda: graph), Options(precision="fp32"))

    def run(self, frame: Frame) -> Tensors:
        """The outputs, and the input too."""
        inputs = {self._model.input_name: preprocess_frame(frame, self._model.preprocess)[None]}
        return {**inputs, **self._runner.run(inputs)}


class Observer:
    """Gathers a histogram of each of these tensors in FP32, and derives their scales."""

    def __init__(self, model: Model, graph: onnx.ModelProto, tensors: Iterable[str]) -> None:
        self._name = model.name
        self._histograms = {name: Histogram() for name in tensors}
        self._runner = _GraphRunner(model, _exposing(graph, self._histograms))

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


def _quantised(
    model: Model, graph: onnx.ModelProto, layers: Collection[str], scales: Mapping[str, float]
) -> _GraphRunner:
    lowered = deepcopy(graph)
    placement = place(lowered.graph, layers)
    insert_qdq(lowered.graph, placement, placement.shared(scales))
    return _GraphRunner(model, lowered)


class CropTrials:
    """As `Trials`, for a model that embeds or classifies."""

    def __init__(
        self, model: Model, graph: onnx.ModelProto, scales: Mapping[str, float], crops: Sequence[Frame]
    ) -> None:
        self._model = model
        self._graph = graph
        self._scales = scales
        self._crops = crops
        self._expected = list(map(_GraphRunner(model, graph).run, crops))

    def agreement(self, layers: Collection[str]) -> Agreement:
        return self._compare(layers, self._scales, len(self._crops))

    def sensitivity(self, layer: str, scales: Mapping[str, float]) -> float:
        return self._compare([layer], scales, _PROBE_FRAMES).loss ** 2

    def _compare(self, layers: Collection[str], scales: Mapping[str, float], count: int) -> Agreement:
        found = map(_quantised(self._model, self._graph, layers, scales).run, self._crops[:count])
        return vector_agreement(list(zip(self._expected[:count], found, strict=True)), self._model.head)


class Trials:
    """The quantised model against FP32, on frames that the scales were not taken from."""

    def __init__(
        self,
        model: Model,
        graph: onnx.ModelProto,
        scales: Mapping[str, float],
        frames: Sequence[Frame],
        nms_config: NmsConfig,
    ) -> None:
        self._model = model
        self._graph = graph
        self._scales = scales
        self._frames = frames
        self._nms_config = nms_config
        exact = _GraphRunner(model, graph)
        self._expected = self._results(exact)
        if not any(_finds_something(each, nms_config) for each in self._expected):
            other_fix = "" if model.head.is_dense else ", or a lower --threshold"
            raise TkdnnError(
                f"{model.name} finds nothing in the {len(frames)} frames held aside, so INT8's loss cannot be "
                f"measured. Give frames that show its objects{other_fix}."
            )
        richest = sorted(range(len(frames)), key=lambda index: -_class_count(self._expected[index]))
        self._probes = [(frames[index], _probe_frame(frames[index], model)) for index in richest[:_PROBE_FRAMES]]
        self._probe_expected = self._candidates(exact)

    def agreement(self, layers: Collection[str]) -> Agreement:
        """With these layers in INT8, on the very graph that lowering makes."""
        found = self._results(_quantised(self._model, self._graph, layers, self._scales))
        return measure_agreement(list(zip(self._expected, found, strict=True)), self._nms_config)

    def sensitivity(self, layer: str, scales: Mapping[str, float]) -> float:
        """The squared error that this layer alone causes in the best candidates, or in a map.

        Candidates are compared before NMS, whose sudden choices would drown the effect of one layer.
        """
        runner = _quantised(self._model, self._graph, [layer], scales)
        pairs = list(zip(self._probe_expected, self._candidates(runner), strict=True))
        if self._model.head.is_dense:
            return measure_agreement(pairs, self._nms_config).loss ** 2
        total = 0.0
        for expected, found in pairs:
            matches = match_boxes(expected, found)
            floor = float(expected.score[-1]) if len(expected) == _PROBE_BOXES else self._nms_config.threshold / 4
            for first, second, iou in matches.pairs:
                score = float(expected.score[first])
                overlap = min(iou, object_likeness(expected, first, found, second))
                total += (score - float(found.score[second])) ** 2 + (score * (1 - overlap)) ** 2
            for scores in (expected.score[matches.missed], found.score[matches.extra]):
                total += float(((scores - floor) ** 2).sum())
        return total

    def _results(self, runner: _GraphRunner) -> list[Detections]:
        return [postprocess(runner.run(frame), self._model, widened(self._nms_config), frame) for frame in self._frames]

    def _candidates(self, runner: _GraphRunner) -> list[Detections]:
        model = replace(self._model, head=replace(self._model.head, nms=Nms.NONE))
        nms_config = replace(self._nms_config, threshold=self._nms_config.threshold / 4, max_detections=_PROBE_BOXES)
        return [postprocess(runner.run(frame), model, nms_config, target) for frame, target in self._probes]


def _probe_frame(frame: Frame, model: Model) -> Frame:
    """The frame in whose pixels a probe's results are made: a small one for masks and maps, which cost by the pixel."""
    factor = _PROBE_SIDE / max(frame.width, frame.height)
    if model.head.map is None or factor >= 1:
        return frame
    size = math.ceil(frame.width * factor), math.ceil(frame.height * factor)
    return Frame.from_array(np.zeros(size[::-1], np.uint8))


def _class_count(result: Detections) -> int:
    return len(np.unique(result.class_id if result.class_map is None else result.class_map))


def _finds_something(result: Detections, nms_config: NmsConfig) -> bool:
    """A class map of one class shows as little of INT8's loss as a frame with no box."""
    if result.depth is not None:
        return bool(np.isfinite(result.depth).any())
    if result.class_map is not None:
        return _class_count(result) > 1
    return bool((result.score >= nms_config.threshold).any())
