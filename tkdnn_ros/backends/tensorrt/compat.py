"""Every difference between TensorRT 8.6, 10 and 11, chosen by feature test. `trt` is the tensorrt module."""

import logging
from functools import cache
from typing import Any

from tkdnn_ros.errors import TkdnnError

log = logging.getLogger(__name__)

_OTHER_DEVICE = "different models of devices"
"""In TensorRT's warning that an engine comes from another GPU, where it can fail or hang."""


def import_tensorrt() -> Any:
    try:
        import tensorrt
    except (ImportError, OSError) as error:
        raise TkdnnError(
            f"there is an NVIDIA GPU, but TensorRT does not load ({error}). On a Jetson, run `sudo apt install "
            "nvidia-jetpack` and make the venv with --system-site-packages. Or use backend cpu."
        ) from error
    if not hasattr(tensorrt.IBuilderConfig, "builder_optimization_level"):
        raise TkdnnError(f"TensorRT {tensorrt.__version__} is too old. Install 8.6 or later (JetPack 6).")
    return tensorrt


@cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it gets, so there is only one. Its `errors` collect for messages."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors = [*self.errors[-4:], message]
            elif int(severity) == int(trt.ILogger.WARNING):
                log.log(logging.WARNING if _OTHER_DEVICE in message else logging.DEBUG, "TensorRT: %s", message)

        def take_errors(self) -> str:
            errors = self.errors
            self.errors = []
            return "; ".join(errors) or "it gave no reason"

    return Logger()


@cache
def load_plugins(trt: Any) -> None:
    """The parser takes TensorRT's own plugins for a few standard operators. Such an engine loads only after this."""
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger(trt), "")


def is_strongly_typed(trt: Any) -> bool:
    """Whether precisions come from the graph alone, with no builder flags for them."""
    return not hasattr(trt.BuilderFlag, "FP16")


def create_network(trt: Any, builder: Any) -> Any:
    flag = getattr(
        trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED" if is_strongly_typed(trt) else "EXPLICIT_BATCH", None
    )
    return builder.create_network(0 if flag is None else 1 << int(flag))


def create_config(trt: Any, builder: Any) -> Any:
    config = builder.create_builder_config()
    if hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)
    if hasattr(config, "set_tactic_sources"):
        # No cuBLAS and no cuDNN, as from TensorRT 10 on: they take several hundred MB and are no faster.
        sources = (getattr(trt.TacticSource, name, None) for name in ("EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS"))
        config.set_tactic_sources(sum(1 << int(source) for source in sources if source is not None))
    # Each batch size has its own context, and before TensorRT 10 two contexts cannot share a profile unasked.
    if hasattr(getattr(trt, "PreviewFeature", None), "PROFILE_SHARING_0806"):
        config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
    return config


def scratch_size(engine: Any) -> int:
    return engine.device_memory_size_v2 if hasattr(engine, "device_memory_size_v2") else engine.device_memory_size


def create_context(trt: Any, engine: Any, scratch: int) -> Any:
    """A context that works in our scratch memory, or None."""
    if hasattr(trt, "ExecutionContextAllocationStrategy"):
        context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    else:
        context = engine.create_execution_context_without_device_memory()
    if hasattr(context, "set_device_memory"):
        context.set_device_memory(scratch, scratch_size(engine))
    elif context is not None:
        context.device_memory = scratch
    return context


def dla_cores(builder_or_runtime: Any) -> int:
    return getattr(builder_or_runtime, "num_DLA_cores", 0)
