"""Opens the JPEG decoder that the options ask for."""

import logging
from functools import partial

from tkdnn_ros.backends.choose import has_nvidia_gpu
from tkdnn_ros.backends.look import Look
from tkdnn_ros.backends.tensorrt.gpu_jpeg import GpuJpeg, NvJpegError, nvjpeg_library
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images import jpeg
from tkdnn_ros.images.jpeg import decode_shrunk
from tkdnn_ros.models.preprocess import Preprocess
from tkdnn_ros.options import Options

log = logging.getLogger(__name__)


def decoder_name(options: Options) -> str:
    """`gpu`, `cpu` or `cpu_scaled`. For `auto`, a `JpegDecoder` may yet turn from the GPU to the CPU."""
    if options.jpeg_decoder in ("cpu", "cpu_scaled"):
        return options.jpeg_decoder
    if options.backend == "cpu" or not has_nvidia_gpu():
        problem = "the model runs on the CPU. Use"
    elif nvjpeg_library() is None:
        problem = "CUDA's nvJPEG library is not installed. Install it (libnvjpeg.so.12 or .13), or use"
    else:
        return "gpu"
    if options.jpeg_decoder == "gpu":
        raise TkdnnError(f"jpeg_decoder is gpu, but {problem} jpeg_decoder cpu.")
    return "cpu"


class JpegDecoder:
    """Turns JPEG data into frames for one model. Any thread may use it."""

    def __init__(self, options: Options, preprocess: Preprocess, look: Look) -> None:
        self._preprocess = preprocess
        self.look = look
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

    def __call__(self, data: bytes | memoryview, look: Look | None = None) -> Frame:
        """The image, with enough pixels for each view of this config or the detector's. Raises `BadFrameError`."""
        data = memoryview(data).cast("B")
        if self._gpu:
            return self._gpu(data)
        if self.name == "cpu_scaled":
            return decode_shrunk(data, partial(self._largest_shrink, look or self.look))
        return jpeg.decode_frame(data)

    def close(self) -> None:
        if self._gpu:
            self._gpu.close()

    def _largest_shrink(self, look: Look, width: int, height: int) -> float:
        places = [self._preprocess.place(*view.size(width, height)) for view in look.views_at(width, height)]
        return min(min(place.scale_x, place.scale_y) for place in places)
