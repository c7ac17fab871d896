"""The pixel layouts that a frame can have, under their `sensor_msgs/Image` names."""

from dataclasses import dataclass
from enum import IntEnum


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
    """2 for 16 bits, whose full range is scaled to 8 bits before anything else."""

    @property
    def plane_ratio(self) -> float:
        """The size of all planes over the size of the first."""
        return {Layout.YUV420_PLANES: 1.5, Layout.YUV444_PLANES: 3}.get(self.layout, 1)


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
