"""Chooses between the CPU and the GPU for a network, and opens that backend."""

import logging
from pathlib import Path
from threading import Event

from tkdnn_ros.backends.interface import Backend, CropBackend, Runner
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.model import Model, Network
from tkdnn_ros.options import Options
from tkdnn_ros.system.cuda_driver import has_nvidia_gpu
from tkdnn_ros.system.jetson import is_jetson, why_no_gpu

log = logging.getLogger(__name__)


def backend_name(options: Options, root: Path = Path("/")) -> str:
    """`tensorrt` or `cpu`. Every Jetson has a GPU, so there `auto` never means the CPU."""
    if options.backend != "cpu" and has_nvidia_gpu():
        return "tensorrt"
    if options.backend != "cpu" and is_jetson(root):
        raise TkdnnError(f"this is a Jetson, but CUDA finds no GPU. {why_no_gpu(root)} Or use backend cpu.")
    if options.backend == "tensorrt":
        raise TkdnnError("backend is tensorrt, but there is no NVIDIA GPU. Check the driver, or use backend cpu.")
    if options.dla_core is not None:
        raise TkdnnError("dla_core needs TensorRT on a Jetson with a DLA, but this runs on the CPU. Leave it out.")
    if options.backend == "auto":
        log.warning("There is no NVIDIA GPU: running on the CPU.")
    return "cpu"


def open_runner(network: Network, options: Options, cancel: Event | None = None) -> Runner:
    if backend_name(options) == "cpu":
        from tkdnn_ros.backends.cpu import CpuRunner

        return CpuRunner(network, options)
    from tkdnn_ros.backends.tensorrt.runner import TensorRtRunner

    return TensorRtRunner(network, options, cancel)


def open_backend(model: Model, options: Options, cancel: Event | None = None) -> Backend:
    """Setting `cancel` ends an engine build with `CancelledError`."""
    if backend_name(options) == "cpu":
        from tkdnn_ros.backends.cpu import CpuBackend, CpuRunner

        return CpuBackend(model, CpuRunner(model.network, options))
    from tkdnn_ros.backends.tensorrt.backend import TensorRtBackend

    return TensorRtBackend(model, options, cancel)


def open_crop_backend(model: Model, options: Options, cancel: Event | None = None) -> CropBackend:
    """As `open_backend`, for a second model."""
    if backend_name(options) == "cpu":
        from tkdnn_ros.backends.cpu import CpuCropBackend, CpuRunner

        return CpuCropBackend(model, CpuRunner(model.network, options))
    from tkdnn_ros.backends.tensorrt.crops import TensorRtCropBackend

    return TensorRtCropBackend(model, options, cancel)
