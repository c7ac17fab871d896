"""Opens the backend and the JPEG decoder that the options ask for."""

import logging
from functools import partial
from pathlib import Path
from threading import Event

from tkdnn_ros.backends.inference_config import InferenceConfig
from tkdnn_ros.backends.interface import Backend, CropBackend, Runner
from tkdnn_ros.backends.tensorrt.gpu_jpeg import GpuJpeg, NvJpegError, nvjpeg_library
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.compressed import decode_jpeg_frame, decode_shrunk
from tkdnn_ros.models.model import Model, Network
from tkdnn_ros.models.preprocess import Preprocess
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
        from tkdnn_ros.backends.cpu.backend import CpuRunner

        return CpuRunner(network, options)
    from tkdnn_ros.backends.tensorrt.runner import TensorRtRunner

    return TensorRtRunner(network, options, cancel)


def open_backend(model: Model, options: Options, cancel: Event | None = None) -> Backend:
    """Setting `cancel` ends an engine build with `CancelledError`."""
    if backend_name(options) == "cpu":
        from tkdnn_ros.backends.cpu.backend import CpuBackend, CpuRunner

        return CpuBackend(model, CpuRunner(model.network, options))
    from tkdnn_ros.backends.tensorrt.backend import TensorRtBackend

    return TensorRtBackend(model, options, cancel)


def open_crop_backend(model: Model, options: Options, cancel: Event | None = None) -> CropBackend:
    """As `open_backend`, for a second model."""
    if backend_name(options) == "cpu":
        from tkdnn_ros.backends.cpu.backend import CpuCropBackend, CpuRunner

        return CpuCropBackend(model, CpuRunner(model.network, options))
    from tkdnn_ros.backends.tensorrt.crops import TensorRtCropBackend

    return TensorRtCropBackend(model, options, cancel)


def decoder_name(options: Options) -> str:
    """`gpu`, `cpu` or `cpu_scaled`. For `auto`, a `JpegDecoder` may yet turn from the GPU to the CPU."""
    if options.jpeg_decoder in ("cpu", "cpu_scaled"):
        return options.jpeg_decoder
    if options.backend == "cpu" or not has_nvidia_gpu():
        problem = "the model runs on the CPU. Use"
    elif nvjpeg_library() is None:
        problem = "CUDA's nvJPEG library is not installed. Install the one for the driver's CUDA version, or use"
    else:
        return "gpu"
    if options.jpeg_decoder == "gpu":
        raise TkdnnError(f"jpeg_decoder is gpu, but {problem} jpeg_decoder cpu.")
    return "cpu"


class JpegDecoder:
    """Turns JPEG data into frames for one model. Any thread may use it."""

    def __init__(self, options: Options, preprocess: Preprocess, inference_config: InferenceConfig) -> None:
        self._preprocess = preprocess
        self.inference_config = inference_config
        self.name = decoder_name(options)
        self._gpu: GpuJpeg | None = None
        if self.name == "gpu":
            try:
                self._gpu = GpuJpeg(options.device)
            except NvJpegError as error:
                if options.jpeg_decoder == "gpu":
                    raise TkdnnError(f"nvJPEG does not start ({error}). Use jpeg_decoder cpu.") from error
                log.warning("nvJPEG does not start (%s): decoding JPEG on the CPU.", error)
                self.name = "cpu"
        if self._gpu and not self._gpu.has_hardware and options.jpeg_decoder == "auto":  # it would save no CPU
            self._gpu.close()
            self._gpu = None
            self.name = "cpu"

    def __call__(self, data: bytes | memoryview, inference_config: InferenceConfig | None = None) -> Frame:
        """The image, with enough pixels for each view of this config or the detector's. Raises `BadFrameError`."""
        data = memoryview(data).cast("B")
        if self._gpu:
            return self._gpu(data)
        if self.name == "cpu_scaled":
            return decode_shrunk(data, partial(self._largest_shrink, inference_config or self.inference_config))
        return decode_jpeg_frame(data)

    def close(self) -> None:
        if self._gpu:
            self._gpu.close()

    def _largest_shrink(self, inference_config: InferenceConfig, width: int, height: int) -> float:
        places = [
            self._preprocess.place(*view.size(width, height)) for view in inference_config.views_at(width, height)
        ]
        return min(min(place.scale_x, place.scale_y) for place in places)
