"""Decodes a camera's JPEG images and encodes annotated ones, on the GPU where that pays and else on the CPU."""

import logging
import threading
from contextlib import suppress
from functools import partial

import cv2

from tkdnn_ros.backends.inference_config import InferenceConfig
from tkdnn_ros.backends.tensorrt.cache import cache_folders
from tkdnn_ros.backends.tensorrt.gpu_jpeg import (
    GpuJpeg,
    GpuJpegEncoder,
    NvJpegError,
    has_jpeg_hardware,
    nvjpeg_library,
    shared_decoder,
)
from tkdnn_ros.detections import Detections
from tkdnn_ros.drawing import draw, draw_on, drawn_size, figure_of
from tkdnn_ros.errors import GpuError, TkdnnError
from tkdnn_ros.frame import Allocate, Frame, Pixels
from tkdnn_ros.images.compressed import decode_jpeg_frame, decode_shrunk
from tkdnn_ros.models.model import Preprocess
from tkdnn_ros.options import Options
from tkdnn_ros.system.cuda_driver import has_nvidia_gpu

log = logging.getLogger(__name__)

_QUALITY = 80
_LEAST_PIXELS_FOR_GPU = 500_000  # for fewer, the calls cost as much as libjpeg does


def decoder_name(options: Options) -> str:
    """`gpu`, `cpu` or `cpu_scaled`. Without JPEG hardware, the GPU would save little and slow the model."""
    if options.jpeg_decoder in ("cpu", "cpu_scaled"):
        return options.jpeg_decoder
    problem = _why_no_nvjpeg(options)
    if options.jpeg_decoder == "auto":
        return "gpu" if not problem and has_jpeg_hardware(options.device) else "cpu"
    if problem:
        raise TkdnnError(f"jpeg_decoder is gpu, but {problem} jpeg_decoder cpu.")
    return "gpu"


def _why_no_nvjpeg(options: Options) -> str:
    if options.backend == "cpu" or not has_nvidia_gpu():
        return "the model runs on the CPU. Use"
    if nvjpeg_library() is None:
        return "CUDA's nvJPEG library is not installed. Install the one for the driver's CUDA version, or use"
    return ""


class JpegDecoder:
    """Turns JPEG data into frames for one model. Any thread may use it.

    The CPU decodes into memory from `allocate`, from which a GPU fetches the frame with no further copy.
    """

    def __init__(
        self,
        options: Options,
        preprocess: Preprocess,
        inference_config: InferenceConfig,
        allocate: Allocate | None = None,
    ) -> None:
        self._preprocess = preprocess
        self._allocate = allocate
        self.inference_config = inference_config
        self.name = decoder_name(options)
        self._gpu: GpuJpeg | None = None
        if self.name == "gpu":
            try:
                self._gpu = shared_decoder(options.device)
            except NvJpegError as error:
                if options.jpeg_decoder == "gpu":
                    raise TkdnnError(f"nvJPEG does not start ({error}). Use jpeg_decoder cpu.") from error
                log.warning("nvJPEG does not start (%s): decoding JPEG on the CPU.", error)
                self.name = "cpu"

    def __call__(self, data: bytes | memoryview, inference_config: InferenceConfig | None = None) -> Frame:
        """The image, with enough pixels for each view of this config or the detector's. Raises `BadFrameError`."""
        data = memoryview(data).cast("B")
        if gpu := self._gpu:
            return gpu(data)
        if self.name == "cpu_scaled":
            return decode_shrunk(data, partial(self._largest_shrink, inference_config or self.inference_config))
        return decode_jpeg_frame(data, self._pinned)

    def close(self) -> None:
        """Lets go of the GPU's decoder. Later images go to the CPU."""
        self._gpu = None

    def _pinned(self, size: int) -> Pixels | None:
        with suppress(TkdnnError):  # a reload has just closed the backend
            return self._allocate(size) if self._allocate else None
        return None

    def _largest_shrink(self, inference_config: InferenceConfig, width: int, height: int) -> float:
        places = [
            self._preprocess.place(*view.size(width, height)) for view in inference_config.views_at(width, height)
        ]
        return min(min(place.scale_x, place.scale_y) for place in places)


class _ThreadsEncoder(threading.local):
    """Each camera's previews have a thread, whose encoder ends with it."""

    encoder: GpuJpegEncoder | None = None
    has_failed = False


_own = _ThreadsEncoder()


def annotated_jpeg(frame: Frame, detections: Detections, max_width: int, options: Options) -> bytes:
    """What `draw` gives, as a JPEG. The model's GPU draws and encodes it, as far as it can."""
    width, height = drawn_size(frame, max_width)
    has_gpu = _own.encoder or not (_own.has_failed or _why_no_nvjpeg(options))
    if has_gpu and width * height >= _LEAST_PIXELS_FOR_GPU:
        try:
            if _own.encoder is None or _own.encoder.canvas.shape != (height, width, 3):
                _own.encoder = GpuJpegEncoder(options.device, width, height, _QUALITY, cache_folders(options))
            encoder = _own.encoder
            is_unscaled = width == frame.width and encoder.annotator.takes(frame)
            if is_unscaled and (figure := figure_of(encoder.canvas, detections)):
                return encoder.encode((frame, figure))
            draw_on(encoder.canvas, frame, detections)
            return encoder.encode()
        except (NvJpegError, GpuError) as error:
            log.warning("nvJPEG does not encode (%s): making annotated images on the CPU.", error)
            _own.has_failed = True
            _own.encoder = None
    return cv2.imencode(".jpg", draw(frame, detections, max_width), [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1].tobytes()
