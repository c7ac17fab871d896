"""Builds an engine ahead of time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tkdnn_ros.backends.choose import backend_name, has_nvidia_gpu
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options
from tkdnn_ros.system.jetson import is_jetson
from tkdnn_ros.system.params_file import read_detector_arguments


def resolve(given: Mapping[str, Any], params_file: Path | None, node_name: str) -> tuple[Model, Options]:
    """The model and the options that the node would arrive at, but with building allowed."""
    from_file, fallback = read_detector_arguments(params_file, node_name, **given) if params_file else ({}, {})
    return load_model({**from_file, **given, "allow_build": True}, fallback)


def build(model: Model, options: Options) -> dict[str, Any]:
    """Leaves the engine and the kernels in the cache, and proves that they run."""
    if is_jetson():
        backend_name(options)  # which names what keeps its GPU from us
    if options.backend == "cpu" or not has_nvidia_gpu():
        raise TkdnnError(
            "an engine is built on the kind of GPU that will run it, and "
            f"{'backend is cpu' if options.backend == 'cpu' else 'there is no NVIDIA GPU here'}. "
            "Run this on the robot; the CPU backend needs no build."
        )
    from tkdnn_ros.backends.tensorrt.backend import TensorRtBackend

    backend = TensorRtBackend(model, options)
    backend.close()
    runner = backend.runner
    return {
        "model": model.name,
        **runner.identity,
        "max_batch": runner.entry.key.max_batch,
        "built": runner.built,
        "checked": not runner.entry.unchecked,
        "gpu_fallback": runner.entry.gpu_fallback,
    }
