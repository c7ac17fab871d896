"""One camera image, read in place, and the pixel layouts that it can have under their `sensor_msgs/Image` names."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import BadFrameError, suggest
from tkdnn_ros.system.cuda_driver import DeviceArray, adopt

MAX_SIDE = 8192
_MAX_STEP = 65536  # padding is uploaded too, into buffers that never shrink

Pixels = NDArray[np.uint8]
Allocate = Callable[[int], Pixels | None]
"""Gives a buffer of this many bytes, or None if it has none to spare."""

_SENSOR_BITS = (10, 12, 14, 16)
_SAMPLED_ROWS = 32

_NAMED_CONVERSIONS = {
    "rgb8": cv2.COLOR_RGB2BGR,
    "bgra8": cv2.COLOR_BGRA2BGR,
    "rgba8": cv2.COLOR_RGBA2BGR,
    "mono8": cv2.COLOR_GRAY2BGR,
    "bayer_rggb8": cv2.COLOR_BayerBG2BGR,
    "bayer_bggr8": cv2.COLOR_BayerRG2BGR,
    "bayer_gbrg8": cv2.COLOR_BayerGR2BGR,
    "bayer_grbg8": cv2.COLOR_BayerGB2BGR,
    "yuv422": cv2.COLOR_YUV2BGR_UYVY,
    "yuyv": cv2.COLOR_YUV2BGR_YUY2,
    "nv12": cv2.COLOR_YUV2BGR_NV12,
    "nv21": cv2.COLOR_YUV2BGR_NV21,
}


class Layout(IntEnum):
    """The ways in which pixels lie in memory. The CUDA kernels are compiled with these numbers."""

    PACKED = 0
    BAYER = 1
    YUV422 = 2
    YUV420_PLANES = 3
    YUV444_PLANES = 4


@dataclass(frozen=True)
class Encoding:
    """How one encoding lays out its pixels."""

    layout: Layout
    pixel_bytes: int
    """Bytes for each pixel of a row; for two planes, of the luma plane."""
    offsets: tuple[int, int, int] = (0, 0, 0)
    """PACKED: where blue, green and red sit in a pixel. YUV: where Y, U and V sit in their group of bytes.
    BAYER: the column and the row of the red site."""
    sample_bytes: int = 1
    """2 for 16 bits, of which those that the camera fills are scaled to 8 before anything else."""

    @property
    def plane_ratio(self) -> float:
        """The size of all planes over the size of the first."""
        return {Layout.YUV420_PLANES: 1.5, Layout.YUV444_PLANES: 3}.get(self.layout, 1)


class YuvMatrix(NamedTuple):
    """What turns YUV into colours: the luma of black, and the weights with 20 bits after the point."""

    black: int
    luma: int
    blue_u: int
    green_u: int
    green_v: int
    red_v: int

    @classmethod
    def of(cls, red: float, blue: float, is_full_range: bool) -> "YuvMatrix":
        """The matrix of a standard in whose luma red and blue have these shares."""
        green = 1 - red - blue
        chroma = 1 if is_full_range else 255 / 224
        blue_u = 2 * (1 - blue) * chroma
        red_v = 2 * (1 - red) * chroma
        weights = (1 if is_full_range else 255 / 219, blue_u, -blue_u * blue / green, -red_v * red / green, red_v)
        # With only 10 bits, `cv2.transform` is exact on every CPU, and so gives the kernel's values.
        return cls(0 if is_full_range else 16, *(round(weight * 1024) << 10 for weight in weights))

    def nv12_to_bgr(self, luma: Pixels, chroma: Pixels) -> Pixels:
        """The colours of a luma plane and a chroma plane, which has U and V side by side."""
        height, width = luma.shape
        chroma = cv2.resize(chroma.reshape(height // 2, -1, 2), (width, height), interpolation=cv2.INTER_NEAREST)
        yuv = np.empty((height, width, 3), np.uint8)
        cv2.mixChannels([np.maximum(luma, self.black), chroma], [yuv], [0, 0, 1, 1, 2, 2])
        rows = [(self.luma, self.blue_u, 0), (self.luma, self.green_u, self.green_v), (self.luma, 0, self.red_v)]
        weights = np.divide(rows, 1 << 20)
        offsets = 2**-12 - weights @ (self.black, 128, 128)  # so that a half is rounded up
        return cv2.transform(yuv, np.column_stack([weights, offsets]))


BT601 = YuvMatrix(16, 1220542, 2116026, -409993, -852492, 1673527)
"""With limited range, as OpenCV has it. A `sensor_msgs/Image` cannot name another."""

_UYVY = Encoding(Layout.YUV422, 2, (1, 0, 2))
_YUY2 = Encoding(Layout.YUV422, 2, (0, 1, 3))

_PACKED = {"bgr": (3, (0, 1, 2)), "rgb": (3, (2, 1, 0)), "bgra": (4, (0, 1, 2)), "rgba": (4, (2, 1, 0))}
_RED_SITES = {"rggb": (0, 0, 0), "grbg": (1, 0, 0), "gbrg": (0, 1, 0), "bggr": (1, 1, 0)}


def _with_samples_of(size: int) -> dict[str, Encoding]:
    bits = 8 * size
    packed = {**_PACKED, "mono": (1, (0, 0, 0))}
    return {
        **{f"{name}{bits}": Encoding(Layout.PACKED, count * size, at, size) for name, (count, at) in packed.items()},
        **{f"bayer_{name}{bits}": Encoding(Layout.BAYER, size, at, size) for name, at in _RED_SITES.items()},
    }


_NAMED = _with_samples_of(1) | _with_samples_of(2)
_AS_IN_OPENCV = {"8UC1": "mono8", "8UC3": "bgr8", "8UC4": "bgra8", "16UC3": "bgr16", "16UC4": "bgra16"}

ENCODINGS = {
    **_NAMED,
    **{name: _NAMED[meaning] for name, meaning in _AS_IN_OPENCV.items()},
    "yuv422": _UYVY,
    "uyvy": _UYVY,
    "yuv422_yuy2": _YUY2,
    "yuyv": _YUY2,
    "nv12": Encoding(Layout.YUV420_PLANES, 1, (0, 0, 1)),
    "nv21": Encoding(Layout.YUV420_PLANES, 1, (0, 1, 0)),
    "nv24": Encoding(Layout.YUV444_PLANES, 1, (0, 0, 1)),
}

DEPTH_ENCODINGS = ("16UC1", "16SC1", "32FC1", "64FC1")
_TO_BGR = {ENCODINGS[name]: code for name, code in _NAMED_CONVERSIONS.items()}


def check_size(width: int, height: int) -> None:
    """Refuses an image that is empty or too large."""
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise BadFrameError(f"the frame is {width}x{height}; each side must be 1 to {MAX_SIDE} px.")


@dataclass(frozen=True, eq=False)
class Frame:
    """One image in a camera's own encoding. Make it with `from_buffer` or `from_array`, which check the data.

    Attributes:
        width: In pixels.
        height: In pixels.
        encoding: As `sensor_msgs/Image` names it, such as "bgr8", "yuv422" or "bayer_rggb8".

    Example:
        frame = Frame.from_array(cv2.imread("street.jpg"))
        print(frame.width, frame.height, frame.to_bgr().shape)
    """

    rows: Pixels
    """The bytes, contiguous and shaped (rows of all planes, step)."""
    width: int
    height: int
    encoding: str
    big_endian: bool = False
    matrix: YuvMatrix = BT601
    """Only the nv12 of a video can have another."""

    @classmethod
    def from_buffer(
        cls, data: Any, width: int, height: int, step: int, encoding: str, big_endian: bool = False
    ) -> "Frame":
        """Wraps the fields of a `sensor_msgs/Image`, without a copy.

        Args:
            data: The bytes, as any buffer or as an array on the GPU.
            width: In pixels.
            height: In pixels.
            step: The bytes from one row to the next.
            encoding: Such as "rgb8", "mono16", "yuv422", "nv12" or "bayer_rggb8".
            big_endian: The byte order of a 16-bit encoding.

        Returns:
            A frame that shares the memory of `data`.

        Raises:
            BadFrameError: If the encoding is unknown, or the sizes do not fit each other or the data.

        Example:
            frame = Frame.from_buffer(bytes(640 * 480 * 2), 640, 480, 1280, "yuv422")
        """
        _check_geometry(width, height, encoding)
        layout = ENCODINGS[encoding]
        data = adopt(data)
        if not isinstance(data, DeviceArray):
            data = np.frombuffer(data, np.uint8)
        elif not data.is_dense():
            raise BadFrameError("the array on the GPU has gaps. Make it contiguous, and give the padding as step.")
        size = math.prod(data.shape)
        if step == width * layout.plane_ratio and size == step * height and layout.plane_ratio > 1:
            step = width  # some drivers count the chroma plane into the step
        if step < width * layout.pixel_bytes:
            raise BadFrameError(
                f"step is {step}, but a row of {width} {encoding} pixels takes "
                f"{width * layout.pixel_bytes} bytes. Fix the publisher."
            )
        row_count = int(height * layout.plane_ratio)
        if size < row_count * step:
            raise BadFrameError(
                f"the data holds {size} bytes, but {width}x{height} {encoding} with step {step} "
                f"takes {row_count * step}. Fix the publisher."
            )
        if step > _MAX_STEP:
            raise BadFrameError(f"step is {step}, and the limit is {_MAX_STEP} bytes. Fix the publisher.")
        if isinstance(data, DeviceArray):
            rows = replace(data, shape=(row_count, step), strides=(step, 1))
            return DeviceFrame(rows, width, height, encoding, big_endian)
        return cls(data[: row_count * step].reshape(row_count, step), width, height, encoding, big_endian)

    @classmethod
    def from_array(cls, image: Any) -> "Frame":
        """Wraps an image as OpenCV holds it: 8-bit BGR, BGRA or grey.

        It is a numpy array, or any other that has DLPack or `__cuda_array_interface__`. One on the GPU stays there.
        """
        image = adopt(image)
        if not isinstance(image, np.ndarray | DeviceArray):
            raise BadFrameError(f"a frame must be a numpy array or a Frame, not {type(image).__name__}.")
        dtype = image.dtype if isinstance(image, np.ndarray) else np.dtype(np.uint8)
        encodings: dict[tuple[int, ...], str] = {(): "mono8", (1,): "mono8", (3,): "bgr8", (4,): "bgra8"}
        encoding = encodings.get(image.shape[2:])
        if dtype != np.uint8 or len(image.shape) < 2 or encoding is None:
            raise BadFrameError(
                f"the array is {dtype} of shape {image.shape}. "
                "Pass a list of uint8 images, each (height, width) or (height, width, 3 or 4)."
            )
        height, width = image.shape[:2]
        check_size(width, height)
        if isinstance(image, DeviceArray):
            return DeviceFrame(_rows_of(image), width, height, encoding)
        return cls(np.ascontiguousarray(image).reshape(height, -1), width, height, encoding)

    def unused_bits(self) -> int:
        """How many high bits of a 16-bit sample the camera leaves empty: 6, 4 or 2 for a sensor of 10, 12 or 14 bits.

        No message says so, and each frame is judged by some of its rows. Mere noise counts as 16 bits, so that a
        camera in the dark is not amplified into one that seems to see.

        Example:
            unused = Frame.from_buffer(bytes(640 * 480 * 2), 640, 480, 1280, "mono16").unused_bits()
        """
        encoding = ENCODINGS[self.encoding]
        if encoding.sample_bytes == 1:
            return 0
        spacing = self.height // _SAMPLED_ROWS | 1  # odd, to meet both kinds of row of a Bayer mosaic
        rows = self._copy_rows(range(0, self.height, spacing), self.width * encoding.pixel_bytes)
        samples = rows.view(">u2" if self.big_endian else "<u2").reshape(len(rows), self.width, -1)[..., :3]
        peak = int(samples.max())
        bits = next(bits for bits in _SENSOR_BITS if peak < 1 << bits)
        return 16 - bits if bits < 16 and _shows_a_scene(samples) else 0

    def _copy_rows(self, rows: range, length: int) -> Pixels:
        """The first `length` bytes of these rows, in host memory."""
        return np.ascontiguousarray(self.rows[rows.start : rows.stop : rows.step, :length])

    def to_bgr(self) -> Pixels:
        """The image as (height, width, 3). May share memory with the frame: copy it before drawing."""
        encoding = ENCODINGS[self.encoding]
        pixels = self.rows[:, : self.width * encoding.pixel_bytes].reshape(len(self.rows), self.width, -1)
        if self.matrix != BT601:
            return self.matrix.nv12_to_bgr(pixels[: self.height, :, 0], pixels[self.height :, :, 0])
        if encoding.sample_bytes == 2:
            wide = np.ascontiguousarray(pixels).view(">u2" if self.big_endian else "<u2")
            samples = wide.astype(np.uint16, copy=False).reshape(len(wide), -1)
            pixels = cv2.convertScaleAbs(samples, alpha=2 ** self.unused_bits() / 257).reshape(wide.shape)
            encoding = replace(encoding, pixel_bytes=encoding.pixel_bytes // 2, sample_bytes=1)
        if encoding.layout is Layout.YUV444_PLANES:
            # OpenCV has no NV24: convert a YUY2 image in which every pixel stands twice.
            luma = pixels[: self.height, :, 0]
            chroma = self.rows[self.height :].reshape(self.height, -1, 2)[:, : self.width]
            doubled = np.dstack([luma, chroma[..., 0], luma, chroma[..., 1]]).reshape(self.height, -1, 2)
            return np.ascontiguousarray(cv2.cvtColor(doubled, cv2.COLOR_YUV2BGR_YUY2)[:, ::2])
        if pixels.shape[:2] == (1, 1):  # OpenCV 4.5 cannot take a lone pixel
            return pixels[..., list(encoding.offsets)]
        if encoding in _TO_BGR:
            return cv2.cvtColor(pixels, _TO_BGR[encoding])
        return pixels


@dataclass(frozen=True, eq=False)
class DeviceFrame(Frame):
    """A frame in a GPU's memory. It must stay as it is until its result has been taken."""

    rows: DeviceArray  # type: ignore[assignment]

    def _copy_rows(self, rows: range, length: int) -> Pixels:
        return self.rows.download(rows, length)

    def to_bgr(self) -> Pixels:
        """A copy of the image in host memory, as (height, width, 3)."""
        count, step = self.rows.shape
        # In a crop of a larger array, the last row's padding may lie outside the memory.
        encoding = ENCODINGS[self.encoding]
        rows = self.rows.download(
            range(count), self.width * encoding.pixel_bytes if encoding.layout is Layout.PACKED else step
        )
        return Frame(rows, self.width, self.height, self.encoding, self.big_endian, self.matrix).to_bgr()


def _shows_a_scene(samples: NDArray[np.uint16]) -> bool:
    """Whether near pixels are much more alike than far ones, as they are in a scene and are not in noise.

    `samples` is (rows, columns, colours). Only pixels of one colour of a Bayer mosaic are compared.
    """
    values = samples.astype(np.int32)
    distance = values.shape[1] // 8 * 2
    if distance <= 2:
        return False
    near = np.abs(values[:, 2:] - values[:, :-2]).mean()
    far = np.abs(values[:, distance:] - values[:, :-distance]).mean()
    return bool(near < 0.75 * far)


def _rows_of(image: DeviceArray) -> DeviceArray:
    height = image.shape[0]
    row_bytes = math.prod(image.shape[1:])
    step = image.strides[0] if height > 1 else row_bytes
    if not (image.is_dense(first_axis=1) and row_bytes <= step <= _MAX_STEP):
        raise BadFrameError(
            f"the array on the GPU has shape {image.shape} and strides {image.strides}, but each row's pixels must "
            "lie side by side, channel by channel. Make it contiguous."
        )
    return replace(image, shape=(height, step), strides=(step, 1))


def _check_geometry(width: int, height: int, encoding: str) -> None:
    if encoding in DEPTH_ENCODINGS:
        raise BadFrameError(f"{encoding} is a depth image. Use the camera's colour or infrared topic.")
    if encoding not in ENCODINGS:
        raise BadFrameError(f"unknown encoding {encoding[:40]!r}. {suggest(encoding[:40], ENCODINGS)}")
    check_size(width, height)
    layout = ENCODINGS[encoding].layout
    if layout is Layout.BAYER and min(width, height) < 3:
        raise BadFrameError(f"the frame is {width}x{height}; {encoding} needs at least 3x3 pixels.")
    if layout is Layout.YUV422 and width % 2:
        raise BadFrameError(f"the frame is {width}x{height}; {encoding} needs an even width.")
    if layout is Layout.YUV420_PLANES and (width % 2 or height % 2):
        raise BadFrameError(f"the frame is {width}x{height}; {encoding} needs an even width and height.")


class Pinner(Protocol):
    """Lets a GPU reach a block of memory with no copy by the CPU, from `pin` until `unpin`."""

    def pin(self, memory: Pixels) -> None: ...

    def unpin(self, memory: Pixels) -> None: ...
