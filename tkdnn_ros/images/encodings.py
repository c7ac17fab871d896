"""The pixel layouts that a frame can have, under their `sensor_msgs/Image` names."""

from dataclasses import dataclass
from enum import IntEnum


class Layout(IntEnum):
    """The CUDA kernels are compiled with these numbers."""

    PACKED = 0
    MONO16 = 1
    BAYER = 2
    YUV422 = 3
    YUV420_PLANES = 4
    YUV444_PLANES = 5


@dataclass(frozen=True)
class Encoding:
    layout: Layout
    pixel_bytes: int
    """Bytes for each pixel of a row; for two planes, of the luma plane."""
    offsets: tuple[int, int, int] = (0, 0, 0)
    """PACKED: where blue, green and red sit in a pixel. YUV: where Y, U and V sit in their group of bytes.
    BAYER: the column and the row of the red site."""

    @property
    def plane_ratio(self) -> float:
        """The size of all planes over the size of the first."""
        return {Layout.YUV420_PLANES: 1.5, Layout.YUV444_PLANES: 3}.get(self.layout, 1)


_UYVY = Encoding(Layout.YUV422, 2, (1, 0, 2))
_YUY2 = Encoding(Layout.YUV422, 2, (0, 1, 3))

ENCODINGS = {
    "bgr8": Encoding(Layout.PACKED, 3, (0, 1, 2)),
    "rgb8": Encoding(Layout.PACKED, 3, (2, 1, 0)),
    "bgra8": Encoding(Layout.PACKED, 4, (0, 1, 2)),
    "rgba8": Encoding(Layout.PACKED, 4, (2, 1, 0)),
    "mono8": Encoding(Layout.PACKED, 1),
    "mono16": Encoding(Layout.MONO16, 2),
    "8UC1": Encoding(Layout.PACKED, 1),
    "8UC3": Encoding(Layout.PACKED, 3, (0, 1, 2)),
    "bayer_rggb8": Encoding(Layout.BAYER, 1, (0, 0, 0)),
    "bayer_grbg8": Encoding(Layout.BAYER, 1, (1, 0, 0)),
    "bayer_gbrg8": Encoding(Layout.BAYER, 1, (0, 1, 0)),
    "bayer_bggr8": Encoding(Layout.BAYER, 1, (1, 1, 0)),
    "yuv422": _UYVY,
    "uyvy": _UYVY,
    "yuv422_yuy2": _YUY2,
    "yuyv": _YUY2,
    "nv12": Encoding(Layout.YUV420_PLANES, 1, (0, 0, 1)),
    "nv21": Encoding(Layout.YUV420_PLANES, 1, (0, 1, 0)),
    "nv24": Encoding(Layout.YUV444_PLANES, 1, (0, 0, 1)),
}

DEPTH_ENCODINGS = ("16UC1", "32FC1")
