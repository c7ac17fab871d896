"""A JPEG picture that libjpeg decodes at a half, a quarter or an eighth of its size, which is less work."""

from collections.abc import Callable
from dataclasses import dataclass

from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.images import jpeg

_FACTORS = (8, 4, 2)


@dataclass(frozen=True, eq=False)
class ShrunkFrame(Frame):
    """Its `width` and `height` are the source's, and so are its results. Only `rows` holds the smaller picture."""

    factor: int = 1
    source: bytes = b""

    def to_bgr(self) -> Pixels:
        """The picture at its full size, which is decoded anew."""
        return jpeg.decode_jpeg(memoryview(self.source))

    def small_bgr(self) -> Pixels:
        """The smaller picture, as (height, width, 3)."""
        return self.rows.reshape(len(self.rows), -1, 3)


def decode_shrunk(data: memoryview, largest: Callable[[int, int], float]) -> Frame:
    """The picture, shrunk by at most `largest(width, height)`. Raises `BadFrameError`."""
    if size := jpeg.size_if_tidy(data):
        limit = largest(*size)
        factor = next((each for each in _FACTORS if each <= limit), 1)
        if factor > 1 and (pixels := jpeg.decode_smaller(data, *size, factor)) is not None:
            return ShrunkFrame(pixels.reshape(len(pixels), -1), *size, "bgr8", factor=factor, source=bytes(data))
    return jpeg.decode_frame(data)
