"""Builds an engine from a lowered ONNX graph.

A build runs in a child process, which can be cancelled, cannot crash its parent, and gives its memory back.
"""

import logging
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

import onnx
from onnx import numpy_helper

from tkdnn_ros.backends.tensorrt import compat
from tkdnn_ros.backends.tensorrt.cache import BuiltEngine, batch_ranges, read_timings
from tkdnn_ros.errors import CancelledError, TkdnnError
from tkdnn_ros.models.onnx_export.walk import all_nodes, attributes, constants, is_standard
from tkdnn_ros.system.processes import ChildDiedError, Worker

log = logging.getLogger(__name__)

_WEIGHTED = ("CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY", "FULLY_CONNECTED")

_HEARTBEAT_S = 15
_POLL_S = 0.05

_MAX_TOP_K = 3840

_USE_FLOAT = "Use the FP32 export of the model; for INT8, run `tkdnn calibrate` on that"
_EXPORT_PLAIN = "Export the model again with standard ONNX operators, and with no NMS or other post-processing"
_INTEGER_OPERATORS = {"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"}
_MISSING_OPERATORS = {
    *("Bernoulli", "BitShift", "Compress", "Det", "MaxRoiPool", "MaxUnpool", "MelWeightMatrix", "Multinomial"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "Unique"),
    *("Optional", "OptionalGetElement", "OptionalHasElement"),
    *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"),
    *("SequenceLength", "SequenceMap", "SplitToSequence"),
    *("ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer"),
}


@dataclass(frozen=True)
class BuildSettings:
    """All but the graph that a build needs."""

    precision: str
    max_batch: int = 1
    optimization_level: int | None = None
    dla_core: int | None = None
    decoded_outputs: Sequence[str] = ()
    """As for `Network`."""
    fp32_until: str | None = None
    """All from the inputs to this tensor stays in FP32."""
    fp32_tensors: Sequence[str] = ()
    """The layer that makes each of these stays in FP32."""
    timing_caches: Sequence[str] = ()
    """The files of earlier builds' timings."""


def build_engine(trt: Any, onnx_bytes: bytes, settings: BuildSettings) -> BuiltEngine:
    """Builds in this process, in which a GPU must be current. `trt` is the tensorrt module."""
    logger = compat.logger(trt)
    builder = trt.Builder(logger)
    network = compat.create_network(trt, builder)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(onnx_bytes):
        causes = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
        raise TkdnnError(
            f"TensorRT {trt.__version__} cannot read the graph ({causes}; {logger.take_errors()[:1500]}). "
            "Export it with opset 17 and standard operators, or use backend cpu."
        )
    inputs = [network.get_input(index) for index in range(network.num_inputs)]

    config = compat.create_config(trt, builder)
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    if settings.precision != "fp32" and not compat.is_strongly_typed(trt):
        _lower_precision(trt, network, config, inputs, settings)

    gpu_fallback: tuple[str, ...] = ()
    if settings.dla_core is not None:
        for tensor in inputs:  # a DLA takes static shapes only
            tensor.shape = (1, *tuple(tensor.shape)[1:])
        gpu_fallback = _use_dla(trt, network, config, settings.dla_core)
    elif any(tensor.shape[0] < 0 for tensor in inputs):
        _add_profiles(builder, config, inputs, settings.max_batch)

    timings = config.create_timing_cache(b"") if settings.timing_caches else None
    if timings is not None:
        _add_timings(config, timings, settings.timing_caches)
        config.set_timing_cache(timings, False)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise TkdnnError(
            f"TensorRT {trt.__version__} cannot build it in {settings.precision} ({logger.take_errors()}). "
            "Free some memory, or try a smaller max_batch or another precision."
        )
    if timings is None:
        return BuiltEngine(bytes(plan), gpu_fallback)
    _add_timings(config, timings, settings.timing_caches[:1])  # a build of another model may have ended meanwhile
    return BuiltEngine(bytes(plan), gpu_fallback, bytes(timings.serialize()))


def _add_timings(config: Any, cache: Any, paths: Sequence[str]) -> None:
    """Adds what these files hold to one of TensorRT's timing caches."""
    for path in paths:
        if (timings := read_timings(Path(path))) and (stored := config.create_timing_cache(timings)) is not None:
            cache.combine(stored, False)  # it refuses what another device or release has measured


def _lower_precision(trt: Any, network: Any, config: Any, inputs: list[Any], settings: BuildSettings) -> None:
    """Asks a weakly typed TensorRT for FP16 or INT8, but for the layers that must stay in FP32."""
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    config.set_flag(trt.BuilderFlag.FP16)
    if settings.precision == "int8":
        config.set_flag(trt.BuilderFlag.INT8)
    # Our kernels read and write FP16, which saves two conversions.
    for tensor in outputs if settings.fp32_until else inputs + outputs:
        if tensor.name not in settings.decoded_outputs:
            tensor.dtype = trt.float16
    if settings.decoded_outputs or settings.fp32_until or settings.fp32_tensors:
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
        _keep_in_fp32(trt, network, set(settings.decoded_outputs), back_to=_WEIGHTED)
    if settings.fp32_until:
        _keep_in_fp32(trt, network, {settings.fp32_until})
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.num_outputs == 1 and layer.get_output(0).name in settings.fp32_tensors:
            layer.precision = trt.float32
            layer.set_output_type(0, trt.float32)


def _add_profiles(builder: Any, config: Any, inputs: list[Any], max_batch: int) -> None:
    for low, high in batch_ranges(max_batch):
        profile = builder.create_optimization_profile()
        for tensor in inputs:
            shape = tuple(tensor.shape)[1:]
            profile.set_shape(tensor.name, (low, *shape), (high, *shape), (high, *shape))
        config.add_optimization_profile(profile)


def _keep_in_fp32(trt: Any, network: Any, tensors: set[str], back_to: Sequence[str] = ()) -> None:
    """Keeps the layers in FP32 that lead to these tensors, from the inputs or the `back_to` kinds of layer on."""
    for layer in map(network.get_layer, reversed(range(network.num_layers))):
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        if layer.type.name in (*back_to, "SHAPE") or tensors.isdisjoint(each.name for each in outputs):
            continue
        inputs = [each for each in map(layer.get_input, range(layer.num_inputs)) if each is not None]
        tensors.update(each.name for each in inputs)
        if all(each.dtype == trt.float32 for each in (*inputs[:1], *outputs)):
            layer.precision = trt.float32
            for index in range(layer.num_outputs):
                layer.set_output_type(index, trt.float32)


def _use_dla(trt: Any, network: Any, config: Any, core: int) -> tuple[str, ...]:
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = core
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    layers = (network.get_layer(index) for index in range(network.num_layers))
    return tuple(
        layer.name for layer in layers if layer.type != trt.LayerType.CONSTANT and not config.can_run_on_DLA(layer)
    )


def build_in_child(
    name: str, make_onnx: Callable[[], bytes], settings: BuildSettings, device: int, cancel: Event
) -> BuiltEngine:
    """`build_engine` in a child process. Setting `cancel` ends it with `CancelledError`."""
    with Worker(is_quiet=True) as worker:
        worker.submit(_build_on_device, make_onnx(), settings, device)
        _wait(worker, name, cancel)
        try:
            return worker.result()
        except ChildDiedError as death:
            raise TkdnnError(f"{name}: {_cause_of(death)}") from None
        except TkdnnError as error:
            raise TkdnnError(f"{name}: {error}") from None


def _build_on_device(onnx_bytes: bytes, settings: BuildSettings, device: int) -> BuiltEngine:
    from tkdnn_ros.backends.tensorrt.gpu import Gpu

    with Gpu(device).current():
        return build_engine(compat.import_tensorrt(), onnx_bytes, settings)


def _wait(worker: Worker, name: str, cancel: Event) -> None:
    start = reported = time.monotonic()
    while not worker.wait(0):
        if cancel.wait(_POLL_S):
            raise CancelledError(f"the engine build for {name} was cancelled.")
        if time.monotonic() - reported >= _HEARTBEAT_S:
            reported = time.monotonic()
            log.info("Still building the engine for %s: %.0f s so far.", name, reported - start)


def _cause_of(death: ChildDiedError) -> str:
    if death.status == -signal.SIGKILL:
        return "the engine build was killed, most likely for lack of memory. Add swap, or lower max_batch."
    return (
        f"TensorRT crashed in the engine build, with status {death.status} ({' '.join(death.last_lines)}). "
        "Try another optimization_level or precision."
    )


def check_operators(graph: onnx.ModelProto, model_name: str) -> None:
    """Raises `TkdnnError` with the first node that TensorRT cannot take, before a build spends minutes on it.

    Only what neither TensorRT 8.6 nor 10 takes is refused. What differs between versions is left to the parser.
    """
    known = constants(graph.graph)
    functions = {(function.domain, function.name) for function in graph.functions}
    refused = [
        (node, objection)
        for node in all_nodes(graph.graph)
        if (node.domain, node.op_type) not in functions and (objection := _objection(node, known))
    ]
    if not refused:
        return
    first, (reason, fix) = refused[0]
    kinds = ", ".join(sorted({node.op_type for node, _ in refused}))
    others = f" {len(refused)} nodes cannot be built in all ({kinds})." if len(refused) > 1 else ""
    raise TkdnnError(
        f"{model_name}: TensorRT cannot run node {first.name or first.output[0]!r} ({first.op_type}): "
        f"{reason}.{others} {fix}. Or use backend cpu."
    )


def _objection(node: onnx.NodeProto, known: Mapping[str, onnx.TensorProto]) -> tuple[str, str] | None:
    """The reason and the fix."""
    operator = node.op_type
    settings = attributes(node)
    if operator in _INTEGER_OPERATORS or operator.startswith("QLinear"):
        return "the model was quantised for the CPU, with integer operators that TensorRT does not have", _USE_FLOAT
    if operator in ("QuantizeLinear", "DequantizeLinear"):
        zero = known.get(node.input[2]) if len(node.input) > 2 else None
        if zero is not None and (zero.data_type == onnx.TensorProto.UINT8 or numpy_helper.to_array(zero).any()):
            return "TensorRT takes only signed, symmetric quantisation, with a zero point of 0", _USE_FLOAT
        return None
    if not is_standard(node):
        return "it is no standard ONNX operator, and plugins are not loaded", _EXPORT_PLAIN
    if operator in _MISSING_OPERATORS:
        return "TensorRT does not have this operator", _EXPORT_PLAIN
    if operator == "TopK" and len(node.input) > 1 and node.input[1] in known:
        count = numpy_helper.to_array(known[node.input[1]]).item()
        if count > _MAX_TOP_K:
            return f"it keeps {count} values, and the limit is {_MAX_TOP_K}", "Export the model with fewer detections"
    if operator == "MaxPool" and any(node.output[1:]):
        return "TensorRT does not give the indices of a pooling", "Export the model without return_indices"
    if operator == "Resize" and settings.get("antialias"):
        return "TensorRT does not resize with antialiasing", "Export the model with antialias=False"
    if operator == "Resize" and settings.get("coordinate_transformation_mode") == b"tf_crop_and_resize":
        return "TensorRT does not have the mode tf_crop_and_resize", "Export the crop as a Slice"
    return None
