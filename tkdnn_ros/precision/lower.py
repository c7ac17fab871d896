"""The graph that a backend runs at a precision."""

from typing import TYPE_CHECKING

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.models.model import Network
from tkdnn_ros.options import Options
from tkdnn_ros.precision.calibration_file import read_calibration

if TYPE_CHECKING:
    import onnx

LOWERING_VERSION = 1
"""Raise it when the same calibration gives another graph, so that cached INT8 engines are rebuilt."""

_HALF_SCALES_OPSET = 19


def lowering_digest(network: Network, options: Options) -> str:
    """Names what `lower` reads beside the network and the precision, for the engine cache. Makes no graph."""
    if options.precision != "int8":
        return ""
    return f"{LOWERING_VERSION}-{read_calibration(options.calibration, network).digest}"


def fp32_share(network: Network, options: Options) -> float:
    """How much of an FP16 network's arithmetic, from its input on, stays in FP32.

    Rounding in a depth model's first layers shifts whole regions of its map by over 1%.
    """
    return 0.1 if options.precision == "fp16" and network.head and network.head.task == "depth" else 0


def fp32_until(network: Network, options: Options) -> str | None:
    """The tensor at which that share ends, or None where the network starts in FP16."""
    from tkdnn_ros.models.evaluate import EvaluationError
    from tkdnn_ros.precision.half import last_layer_within

    share = fp32_share(network, options)
    try:
        return last_layer_within(share, network.make_graph(), network.inputs) if share else None
    except EvaluationError as error:
        raise TkdnnError(
            f"{network.name}: a depth model's first layers stay in FP32, and the run on the CPU that finds them "
            f"failed ({error}). Use precision fp32, or export the model again with opset=17."
        ) from error


def lower(network: Network, options: Options, typed: bool = False) -> "onnx.ModelProto":
    """`typed` is for a strongly typed TensorRT, which takes precisions from the graph and not from flags."""
    model = _quantised(network, options, typed) if options.precision == "int8" else network.make_graph()
    if typed and options.precision != "fp32":
        from tkdnn_ros.precision.half import to_half

        return to_half(model, network.decoded_outputs, fp32_until(network, options))
    return model


def _quantised(network: Network, options: Options, typed: bool) -> "onnx.ModelProto":
    from tkdnn_ros.models.onnx_export.rewrite import raise_opset
    from tkdnn_ros.precision.int8 import insert_qdq, place, quantisable_graph, quantisable_layers, unfused_stems

    calibration = read_calibration(options.calibration, network)
    model = quantisable_graph(network)
    layers = quantisable_layers(model.graph)
    for name in calibration.float_layers:
        if name not in layers:
            raise TkdnnError(
                f"{options.calibration}: float_layers: there is no layer {name!r}. {suggest(name, layers)}"
            )
    unmeasured = unfused_stems(model.graph).difference(calibration.scales)  # earlier releases left them in float
    placement = place(model.graph, set(layers) - set(calibration.float_layers), unmeasured)
    try:
        scales = placement.shared(calibration.scales)
    except KeyError as error:
        raise TkdnnError(f"{options.calibration}: {error} has no scale. Run `tkdnn calibrate` again.") from error
    insert_qdq(model.graph, placement, scales)
    if typed:
        raise_opset(model, _HALF_SCALES_OPSET, "int8")
    return model
