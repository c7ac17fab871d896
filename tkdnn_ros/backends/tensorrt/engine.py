"""The engine for a network and its options: from the cache, or built."""

import logging
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any

from tkdnn_ros.backends.tensorrt import compat
from tkdnn_ros.backends.tensorrt.build_process import build_in_child
from tkdnn_ros.backends.tensorrt.builder import BUILDER_VERSION, BuildSettings, BuiltEngine
from tkdnn_ros.backends.tensorrt.cache import (
    EngineCache,
    EngineKey,
    Entry,
    UnusableEngineError,
    cache_folders,
    timing_cache_paths,
)
from tkdnn_ros.backends.tensorrt.gpu import Gpu
from tkdnn_ros.backends.tensorrt.run_once import run_once
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.model import CONVERTER_VERSION, Network
from tkdnn_ros.options import Options
from tkdnn_ros.precision.lower import fp32_share, fp32_until, lower, lowering_digest

log = logging.getLogger(__name__)


def engine_batch(network: Network, options: Options) -> int:
    return options.max_batch if network.batchable and options.dla_core is None else 1


def obtain_engine(
    trt: Any, runtime: Any, gpu: Gpu, network: Network, options: Options, cancel: Event
) -> tuple[Any, Entry, bool]:
    """The engine, its entry in the cache, and whether it was built just now."""
    if options.dla_core is not None:
        _check_dla(runtime, gpu, options.dla_core, options.precision)
        runtime.DLA_core = options.dla_core
    settings = BuildSettings(
        options.precision,
        engine_batch(network, options),
        options.optimization_level,
        options.dla_core,
        network.decoded_outputs,
    )
    key = EngineKey(
        model_content=network.digest,
        input_shape=" ".join("x".join(map(str, shape)) for shape in network.inputs.values()),
        calibration=lowering_digest(network, options),
        converter=f"{CONVERTER_VERSION}.{BUILDER_VERSION}"
        + (f" with {share:.0%} in FP32" if (share := fp32_share(network, options)) else ""),
        tensorrt=trt.__version__,
        gpu=gpu.kind,
        **{name: getattr(settings, name) for name in ("precision", "max_batch", "optimization_level", "dla_core")},
    )

    settings = replace(settings, timing_caches=list(map(str, timing_cache_paths(cache_folders(options), key))))

    def load(plan: bytes) -> Any:
        compat.load_plugins(trt)
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise UnusableEngineError(f"is refused by TensorRT ({compat.logger(trt).take_errors()})")
        return engine

    def make_onnx() -> bytes:
        from tkdnn_ros.backends.tensorrt.operators import check_operators

        graph = lower(network, options, typed=compat.is_strongly_typed(trt))
        check_operators(graph, network.name)
        return graph.SerializeToString()

    def build() -> BuiltEngine:
        whole = replace(settings, fp32_until=fp32_until(network, options))  # which a cached engine does without
        return build_in_child(network.name, make_onnx, whole, options.device, cancel)

    def check(engine: Any) -> str:
        from tkdnn_ros.backends.engine_check import check_engine

        builder = f"TensorRT {trt.__version__} on {gpu.kind}"
        return check_engine(partial(run_once, trt, engine), settings.max_batch, network, options, builder)

    cache = EngineCache(cache_folders(options), network.name, key, load, check)
    obtained = cache.obtain(build, options.allow_build, cancel)
    if reason := obtained.entry.unchecked:
        say = log.warning if obtained.built else log.info
        say("The engine for %s is unchecked, since %s. Run `tkdnn verify` on your own pictures.", network.name, reason)
    if options.dla_core is not None:
        on_gpu = ", ".join(obtained.entry.gpu_fallback) or "none"
        log.info("On DLA core %d, frames run in turn. Layers that fall back to the GPU: %s.", options.dla_core, on_gpu)
    return obtained.engine, obtained.entry, obtained.built


def _check_dla(runtime: Any, gpu: Gpu, core: int, precision: str) -> None:
    cores = compat.dla_cores(runtime)
    if core >= cores:
        raise TkdnnError(
            f"dla_core is {core}, but TensorRT finds {cores} DLA cores on {gpu.name}. Leave dla_core out. "
            "AGX Orin and Orin NX have a DLA, which TensorRT 10.8 to 11.3 cannot use."
        )
    if precision != "fp16":
        raise TkdnnError(f"dla_core runs fp16 only, but precision is {precision}. Set it to fp16.")
