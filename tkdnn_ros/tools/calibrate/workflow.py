"""From frames to a calibration: observe, measure, and keep the most sensitive layers in float."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from tkdnn_ros.backends.inference_config import InferenceConfig
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.view import WHOLE_FRAME
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options
from tkdnn_ros.precision.calibration_file import Calibration
from tkdnn_ros.precision.half import multiplications
from tkdnn_ros.precision.int8 import place, quantisable_graph, quantisable_layers
from tkdnn_ros.tools.calibrate import Goal
from tkdnn_ros.tools.calibrate.trials import CropTrials, Observer, Trials
from tkdnn_ros.tools.shared.agreement import Agreement
from tkdnn_ros.tools.shared.reports import ProgressCallback
from tkdnn_ros.tools.shared.samples import Reservoir, as_crop

_MOST_HELD_ASIDE = 32
_HELD_ASIDE_SHARE = 3
_LAYER_OVERHEAD = 0.25
"""A float layer costs its arithmetic and its conversions, which are counted as this much of a mean layer."""


@dataclass(frozen=True)
class CalibrationResult:
    """A calibration, and what was measured with it."""

    calibration: Calibration
    agreement: Agreement
    loss_before: float
    """With every layer but the heads in INT8."""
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
    graph, layers, observer = _prepare(model)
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
        shared = place(graph.graph, layers).shared(scales)
        ranking = _by_sensitivity(trials, layers, shared, work, report)
        float_layers, agreement = _fewest_float_layers(trials, ranking, before, goal, share_of, report)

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
    in_order = tuple(layer for layer in layers if layer in kept)
    calibration = Calibration(model.name, model.network.digest, scales, in_order, measured, model.preprocess.recipe())
    return CalibrationResult(calibration, agreement, before.loss, share, len(layers), seen - len(held), len(held))


def scales_only(model: Model, frames: Iterable[Frame]) -> Calibration:
    """Every layer in INT8, with nothing measured: for random weights, whose boxes mean nothing."""
    _, _, observer = _prepare(model)
    for frame in frames:
        observer.add(frame)
    return Calibration(model.name, model.network.digest, observer.scales(), preprocess=model.preprocess.recipe())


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


def _prepare(model: Model) -> tuple[onnx.ModelProto, list[str], Observer]:
    """The FP32 graph, its quantisable layers, and an observer of the tensors that those read."""
    graph = quantisable_graph(model.network)
    if any("QuantizeLinear" in node.op_type for node in graph.graph.node):
        raise TkdnnError(f"{model.name} is quantised already. Calibrate its FP32 export.")
    layers = quantisable_layers(graph.graph)
    if not layers:
        raise TkdnnError(f"{model.name} has no convolution but its heads, so INT8 has nothing to do. Use fp16.")
    quantised = set().union(*place(graph.graph, layers).groups)
    in_order = [name for node in graph.graph.node for name in node.input if name in quantised]
    return graph, layers, Observer(model, graph, in_order)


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
