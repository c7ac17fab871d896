"""Builds an engine ahead of time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tkdnn_ros.backends.choose import backend_name
from tkdnn_ros.detector import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options
from tkdnn_ros.pipeline.settings import Settings
from tkdnn_ros.pipeline.warm_up import WarmUp
from tkdnn_ros.system.cuda_driver import has_nvidia_gpu
from tkdnn_ros.system.jetson import is_jetson
from tkdnn_ros.system.yaml_files import read_known_parameters


def resolve(given: Mapping[str, Any], params_file: Path | None, node_name: str) -> tuple[Model, Options]:
    """The model and the options that the node would arrive at, but with building allowed."""
    if params_file is None:
        return load_model({**given, "allow_build": True})
    settings = Settings({**read_known_parameters(params_file, node_name), **given, "allow_build": True}, node_name)
    return load_model(*settings.model_arguments(settings.node_cameras()))


def compile_loops(params_file: Path, node_name: str, options: Options) -> None:
    """Fills Numba's cache with what a node with these parameters needs for its tracks and objects."""
    settings = Settings(read_known_parameters(params_file, node_name), node_name)
    WarmUp(settings.camera_options(settings.node_cameras()), options).run()


def build(model: Model, options: Options) -> dict[str, Any]:
    """Builds a model's TensorRT engine and the kernels, leaves them in `engine_dir`, and proves that they run.

    It does the same for the options' `reid_model` and `classifier`.

    Args:
        model: From `load_model`.
        options: From `load_model`. The precision, `max_batch` and the GPU decide which engine this is.

    Returns:
        What `tkdnn build --json` prints. `engine` is the file, `built` is False if the cache had it already, and
        `checked` says whether its results were compared with the CPU's. `reid_model` and `classifier`, where
        they are set, each hold the same for that model.

    Raises:
        TkdnnError: If there is no NVIDIA GPU, `backend` is cpu, or the build fails.

    Example:
        report = build(*load_model({"model": "yolox_s", "precision": "fp16", "max_batch": 2}))
        print(report["engine"])
    """
    if is_jetson():
        backend_name(options)  # which names what keeps its GPU from us
    if options.backend == "cpu" or not has_nvidia_gpu():
        raise TkdnnError(
            "an engine is built on the kind of GPU that will run it, and "
            f"{'backend is cpu' if options.backend == 'cpu' else 'there is no NVIDIA GPU here'}. "
            "Run this on the robot; the CPU backend needs no build. "
            "--no-engine compiles only the code for tracks and objects."
        )
    with Detector.from_model(model, options) as detector:
        report = _describe(model, detector.backend.runner)
        for name, second in detector.second_models.items():
            report[name] = _describe(second.model, second.backend.runner)
    return report


def _describe(model: Model, runner: Any) -> dict[str, Any]:
    """Takes a `TensorRtRunner`."""
    return {
        "model": model.name,
        **runner.identity,
        "max_batch": runner.entry.key.max_batch,
        "built": runner.built,
        "checked": not runner.entry.unchecked,
        "gpu_fallback": runner.entry.gpu_fallback,
    }
