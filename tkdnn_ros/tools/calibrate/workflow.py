"""From frames to a calibration: observe, measure, and keep the most sensitive layers in float.

It runs the model in FP32 for the scales, and quantised on other frames for the loss.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import onnx

from tkdnn_ros.backends.cpu import CpuRunner, postprocess, preprocess_frame
from tkdnn_ros.backends.inference_config import InferenceConfig
from tkdnn_ros.backends.interface import NmsConfig, Tensors
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.view import WHOLE_FRAME
from tkdnn_ros.models.head import Nms
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options
from tkdnn_ros.perception.matching import match_boxes
from tkdnn_ros.precision.half import multiplications
from tkdnn_ros.precision.int8 import (
    Histogram,
    insert_qdq,
    place,
    quantisable_graph,
    quantisable_layers,
    raw_heads,
    wide_stems,
)
from tkdnn_ros.precision.lower import Calibration
from tkdnn_ros.tools.agreement import Agreement, measure_agreement, object_likeness, vector_agreement, widened
from tkdnn_ros.tools.calibrate import Goal
from tkdnn_ros.tools.reports import ProgressCallback
from tkdnn_ros.tools.samples import Reservoir, as_crop

_DIGITS = 5

_PROBE_FRAMES = 4
_PROBE_BOXES = 200
_PROBE_SIDE = 160

_MOST_HELD_ASIDE = 32
_HELD_ASIDE_SHARE = 3
_LAYER_OVERHEAD = 0.25
"""A float layer costs its arithmetic and its conversions, which are counted as this much of a mean layer."""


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


@dataclass(frozen=True)
class CalibrationResult:
    """A calibration, and what was measured with it."""

    calibration: Calibration
    agreement: Agreement
    loss_before: float
    """With every layer in INT8 that can be."""
    int8_share: float
    layer_count: int
    calibration_frames: int
    held_aside_frames: int


def calibrate(
    model: Model, options: Options, frames: Iterable[Frame], goal: Goal, report: ProgressCallback = lambda *_: None
) -> CalibrationResult:
    """Finds a model's INT8 scales, and the layers that must stay in float. It runs on the CPU.

    Args:
        model: From `load_model`.
        options: From `load_model`. Their threshold, classes, crop, rotation and tiles apply, as in detection.
        frames: Unlabelled frames like those that the robot will see. They are read once, and up to 32 are held
            aside to measure the loss on. For a model that embeds or classifies, each is the image of one box.
        goal: How much may be lost against FP32.
        report: Gets a step's name, how much of it is done, and its total if that is known.

    Returns:
        The calibration, and its agreement with FP32. If no choice of layers meets the goal, it is the closest one.

    Raises:
        TkdnnError: If there are under 2 frames, the model finds nothing in them, or it cannot be quantised.

    Example:
        model, options = load_model({"model": "yolox_s"})
        frames = (item.frame for item in read_frames([Path("drive.mp4")]))
        result = calibrate(model, options, frames, DEFAULT_GOAL)  # from tkdnn_ros.tools.calibrate
        print(result.agreement.loss, result.calibration.float_layers)
    """
    graph, layers, stems, observer = _prepare(model)
    held, seen = _observe(observer, _as_seen(frames, model, options), report)
    scales = observer.scales()
    del observer

    trials: Trials | CropTrials
    if model.head.vector:
        trials = CropTrials(model, graph, scales, held)
    else:
        trials = Trials(model, graph, scales, held, InferenceConfig(model, options).nms_config)
    work = multiplications(graph, model.network.inputs)

    def share_of(chosen: Iterable[str]) -> float:
        return sum(work.get(layer, 0) for layer in chosen) / sum(work.values())

    float_layers: Sequence[str] = ()
    before = trials.agreement(layers)
    agreement = before
    if agreement.loss > goal.aim:
        # No later layer evens out a head's error. So the heads give way first, and come back only if the aim allows.
        heads = raw_heads(graph.graph)
        inner = [layer for layer in layers if layer not in heads]
        ranking = _by_sensitivity(trials, inner, place(graph.graph, inner).shared(scales), work, report)
        without_heads = trials.agreement(inner) if heads else before
        float_layers, agreement = _fewest_float_layers(trials, ranking, without_heads, goal, share_of, report)
        with_heads = trials.agreement(set(layers).difference(float_layers)) if heads else agreement
        if with_heads.loss <= goal.aim:
            agreement = with_heads
        else:
            float_layers = [*float_layers, *heads]

    kept = set(float_layers)
    share = share_of(set(layers) - kept)
    measured = {
        "input_size": f"{model.preprocess.width}x{model.preprocess.height}",
        "calibration_frames": seen - len(held),
        "held_aside_frames": len(held),
        "threshold": options.threshold,
        "int8_share": round(share, 4),
        **{name: round(value, 4) for name, value in agreement.to_json().items()},
    }
    in_order = (*stems, *(layer for layer in layers if layer in kept))
    calibration = Calibration(model.name, model.network.digest, scales, in_order, measured, model.preprocess.recipe())
    layer_count = len(stems) + len(layers)
    return CalibrationResult(calibration, agreement, before.loss, share, layer_count, seen - len(held), len(held))


def scales_only(model: Model, frames: Iterable[Frame]) -> Calibration:
    """Every layer in INT8 that can be, with nothing measured: for random weights, whose boxes mean nothing."""
    _, _, stems, observer = _prepare(model)
    for frame in frames:
        observer.add(frame)
    return Calibration(model.name, model.network.digest, observer.scales(), stems, preprocess=model.preprocess.recipe())


def _as_seen(frames: Iterable[Frame], model: Model, options: Options) -> Iterator[Frame]:
    """Each view of each frame, as an image of its own."""
    if model.head.vector:
        yield from (as_crop(frame, model.preprocess) for frame in frames)
        return
    inference_config = InferenceConfig(model, options)
    for frame in frames:
        views = inference_config.views(frame)
        if views == [WHOLE_FRAME]:
            yield frame
        else:
            pixels = frame.to_bgr()
            yield from (Frame.from_array(view.of(pixels)) for view in views)


def _prepare(model: Model) -> tuple[onnx.ModelProto, list[str], tuple[str, ...], Observer]:
    """The FP32 graph, the layers to try in INT8, the wide stems that stay in float, and an observer for the former."""
    graph = quantisable_graph(model.network)
    if any("QuantizeLinear" in node.op_type for node in graph.graph.node):
        raise TkdnnError(f"{model.name} is quantised already. Calibrate its FP32 export.")
    layers = quantisable_layers(graph.graph)
    stems = tuple(stem for stem in wide_stems(graph.graph) if stem in layers) if model.head.vector else ()
    layers = [layer for layer in layers if layer not in stems]
    if raw_heads(graph.graph).issuperset(layers):
        raise TkdnnError(f"{model.name} has no convolution but its heads, so INT8 has nothing to do. Use fp16.")
    quantised = set().union(*place(graph.graph, layers).groups)
    in_order = [name for node in graph.graph.node for name in node.input if name in quantised]
    return graph, layers, stems, Observer(model, graph, in_order)


def _observe(observer: Observer, frames: Iterable[Frame], report: ProgressCallback) -> tuple[list[Frame], int]:
    """The frames held aside, and how many there were in all."""
    aside: Reservoir[Frame] = Reservoir(_MOST_HELD_ASIDE)
    for frame in frames:
        if (passed_on := aside.offer(frame)) is not None:
            observer.add(passed_on)
        report("Reading frames", aside.offered, None)
    if aside.offered < 2:
        raise TkdnnError("calibration needs at least 2 frames, one of them to hold aside. Give some hundreds.")
    held: Reservoir[Frame] = Reservoir(max(1, aside.offered // _HELD_ASIDE_SHARE))
    for frame in aside.items:
        if (passed_on := held.offer(frame)) is not None:
            observer.add(passed_on)
    report("Reading frames", aside.offered, aside.offered)
    return held.items, aside.offered


def _by_sensitivity(
    trials: Trials | CropTrials,
    layers: Sequence[str],
    scales: Mapping[str, float],
    work: Mapping[str, int],
    report: ProgressCallback,
) -> list[str]:
    """First the layers that give back the most accuracy for what they cost in float."""
    overhead = _LAYER_OVERHEAD * sum(work.values()) / len(work)
    worth = {}
    for done, layer in enumerate(layers, 1):
        worth[layer] = trials.sensitivity(layer, scales) / (work.get(layer, 0) + overhead)
        report("Trying each layer", done, len(layers))
    return sorted(layers, key=lambda layer: -worth[layer])


def _fewest_float_layers(
    trials: Trials | CropTrials,
    ranking: Sequence[str],
    before: Agreement,
    goal: Goal,
    share_of: Callable[[Iterable[str]], float],
    report: ProgressCallback,
) -> tuple[Sequence[str], Agreement]:
    """Bisects the ranking. Some arithmetic always stays in INT8, or the engine would be FP16 under another name."""
    tried = {0: before}
    failing = -1
    passing = max(count for count in range(len(ranking)) if share_of(ranking[count:])) + 1
    while passing - failing > 1:
        count = (failing + passing) // 2
        if count not in tried:
            tried[count] = trials.agreement(ranking[count:])
        if goal.is_met(tried[count].loss, share_of(ranking[count + 1 :])):
            passing = count
        else:
            failing = count
        report("Choosing float layers", len(tried) - 1, len(ranking).bit_length())
    report("Choosing float layers", len(tried) - 1, len(tried) - 1)
    best = passing if passing in tried else min(tried, key=lambda count: tried[count].loss)
    return ranking[:best], tried[best]
