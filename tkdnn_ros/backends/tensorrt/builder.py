"""From a lowered ONNX graph to an engine's bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tkdnn_ros.backends.tensorrt import compat
from tkdnn_ros.backends.tensorrt.timing_cache import TimingCache
from tkdnn_ros.errors import TkdnnError

BUILDER_VERSION = 2
"""Raise it when the same graph gives another engine, so that cached engines are rebuilt."""

_WEIGHTED = ("CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY", "FULLY_CONNECTED")


@dataclass(frozen=True)
class BuildSettings:
    precision: str
    max_batch: int = 1
    optimization_level: int | None = None
    dla_core: int | None = None
    decoded_outputs: Sequence[str] = ()
    """As for `Network`."""
    fp32_until: str | None = None
    """All from the inputs to this tensor stays in FP32."""
    timing_caches: Sequence[str] = ()
    """The files of earlier builds' timings. The first is written to."""


@dataclass(frozen=True)
class BuiltEngine:
    plan: bytes
    gpu_fallback: tuple[str, ...] = ()
    """In a DLA engine, the layers that run on the GPU."""


def batch_ranges(max_batch: int) -> list[tuple[int, int]]:
    """One profile for each. A lone frame has its own, since it runs 1.5 to 1.8 times slower in a wide one."""
    return [(1, 1), (2, max_batch)] if max_batch > 1 else [(1, 1)]


def build_engine(trt: Any, onnx_bytes: bytes, settings: BuildSettings) -> BuiltEngine:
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
    outputs = [network.get_output(index) for index in range(network.num_outputs)]

    config = compat.create_config(trt, builder)
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    if settings.precision != "fp32" and not compat.is_strongly_typed(trt):
        config.set_flag(trt.BuilderFlag.FP16)
        if settings.precision == "int8":
            config.set_flag(trt.BuilderFlag.INT8)
        # Our kernels read and write FP16, which saves two conversions.
        for tensor in outputs if settings.fp32_until else inputs + outputs:
            if tensor.name not in settings.decoded_outputs:
                tensor.dtype = trt.float16
        if settings.decoded_outputs or settings.fp32_until:
            config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
            _keep_in_fp32(trt, network, set(settings.decoded_outputs), back_to=_WEIGHTED)
        if settings.fp32_until:
            _keep_in_fp32(trt, network, {settings.fp32_until})

    gpu_fallback: tuple[str, ...] = ()
    if settings.dla_core is not None:
        for tensor in inputs:  # a DLA takes static shapes only
            tensor.shape = (1, *tuple(tensor.shape)[1:])
        gpu_fallback = _use_dla(trt, network, config, settings.dla_core)
    elif any(tensor.shape[0] < 0 for tensor in inputs):
        for low, high in batch_ranges(settings.max_batch):
            profile = builder.create_optimization_profile()
            for tensor in inputs:
                profile.set_shape(tensor.name, *((batch, *tuple(tensor.shape)[1:]) for batch in (low, high, high)))
            config.add_optimization_profile(profile)

    timings = TimingCache(config, list(map(Path, settings.timing_caches))) if settings.timing_caches else None
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise TkdnnError(
            f"TensorRT {trt.__version__} cannot build it in {settings.precision} ({logger.take_errors()}). "
            "Free some memory, or try a smaller max_batch or another precision."
        )
    if timings:
        timings.save()
    return BuiltEngine(bytes(plan), gpu_fallback)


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
