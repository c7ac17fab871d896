"""Decodes compressed images, from files and from `sensor_msgs/CompressedImage`.

An image that is huge or lacks rows is refused.
"""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import DEPTH_ENCODINGS, ENCODINGS, MAX_SIDE, Allocate, Frame, Layout, Pixels, check_size
from tkdnn_ros.images.bitstream import codec_title, video_codec

JPEG_START = b"\xff\xd8"
_END = b"\xff\xd9"
_START_OF_SCAN = b"\xff\xda"
_RESTART_INTERVAL = b"\xff\xdd\x00\x04"
_MOST_PADDING = 4096  # some cameras fill a packet up with zeros
_BLOCK = 8
_GREY = 128
_LOSS = ("premature end of data", "instead of RST", "bad Huffman code", "bad arithmetic code")
"""The warnings of libjpeg that mean lost pixels. Its others, as of stray bytes, do not."""
_CUT_OFF = "the JPEG data is cut off, or lacks rows. Check the publisher and the link."

JpegDecode = Callable[[memoryview], Frame]
"""Turns a JPEG's data into a frame, or raises `BadFrameError`."""

_COLOUR = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH

_FACTORS = (8, 4, 2)

_EXIF_ORIENTATION = 0x112
_TRANSPORT_FORMAT = re.compile(r"(\w+); (\w+) compressed ?(\w*)")
"""As image_transport writes it: the camera's encoding, the codec, and the encoding that was packed if it is another."""

_UNREADABLE = (OSError, ValueError, SyntaxError, struct.error)
"""What Pillow raises for data that it cannot read."""
_PNG_CHUNK = struct.Struct(">I4s4x")  # its length and its kind, and room for its checksum


def decode_jpeg_frame(data: memoryview, allocate: Allocate | None = None) -> Frame:
    """The image as a frame in host memory."""
    return Frame.from_array(decode_jpeg(data, allocate))


def size_if_tidy(data: memoryview) -> tuple[int, int] | None:
    """The width and height of a colour or grey JPEG whose header is sound, and which ends as it should."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    check_size(width, height)
    has_end = bytes(data[-_MOST_PADDING:]).rstrip(b"\0").endswith(_END)
    return (width, height) if has_end and colours in ("YCbCr", "Gray") else None


def decode_smaller(data: memoryview, width: int, height: int, factor: int) -> Pixels | None:
    """The image as BGR, with its sides divided by 2, 4 or 8 and rounded up. None if libjpeg complains at all."""
    rows = -(-height // factor)
    columns = -(-width // factor)
    try:
        pixels = simplejpeg.decode_jpeg(data, "BGR", min_height=rows, min_width=columns)
    except ValueError:
        return None
    return pixels if pixels.shape[:2] == (rows, columns) else None


def decode_jpeg(data: memoryview, allocate: Allocate | None = None) -> Pixels:
    """The image as BGR, as it is stored. It lies in memory from `allocate`, if that has some."""
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(data)
        check_size(width, height)
        return simplejpeg.decode_jpeg(data, "BGR", buffer=allocate(3 * width * height) if allocate else None)
    except (ValueError, KeyError) as complaint:
        if any(words in str(complaint) for words in _LOSS):
            raise BadFrameError(_CUT_OFF) from complaint
    return _decode_untidy(bytes(data))


def _decode_untidy(data: bytes) -> Pixels:
    """Decodes a JPEG that has a harmless flaw. libjpeg reports only its first warning, which may hide a loss."""
    is_progressive = read_header(data).info.get("progressive")
    end = data.find(_END, data.rfind(_START_OF_SCAN))
    if end < 0 and is_progressive:  # its last scans may be gone, and no pixel would show that
        raise BadFrameError(_CUT_OFF)
    body = data if end < 0 else data[:end]
    pixels = _decode_leniently(body + _END)
    # libjpeg paints what it lacks grey. Unlike real grey, that changes when it is given more data.
    has_grey = (pixels[:, -_BLOCK // 2 :] == _GREY).all(axis=(1, 2))[_BLOCK // 2 :: _BLOCK].any()
    if (has_grey or end < 0) and not np.array_equal(pixels, _decode_leniently(body + b"\x55" * 256 + _END)):
        raise BadFrameError(_CUT_OFF)
    if has_grey and _RESTART_INTERVAL in body:  # with restart markers, the gap can be in the middle
        raise BadFrameError(_CUT_OFF)
    return pixels


def _decode_leniently(data: bytes) -> Pixels:
    try:
        return np.ascontiguousarray(np.asarray(Image.open(BytesIO(data)).convert("RGB"))[..., ::-1])
    except _UNREADABLE as error:
        raise BadFrameError("the JPEG data is corrupt. Check the publisher and the link.") from error


@dataclass(frozen=True, eq=False)
class ShrunkFrame(Frame):
    """Its `width` and `height` are the source's, and so are its results. Only `rows` holds the smaller image."""

    factor: int = 1
    source: bytes = b""

    def to_bgr(self) -> Pixels:
        """The image at its full size, which is decoded anew."""
        return decode_jpeg(memoryview(self.source))

    def small_bgr(self) -> Pixels:
        """The smaller image, as (height, width, 3)."""
        return self.rows.reshape(len(self.rows), -1, 3)


def decode_shrunk(data: memoryview, largest: Callable[[int, int], float]) -> Frame:
    """The image, shrunk by at most `largest(width, height)`. Raises `BadFrameError`."""
    if size := size_if_tidy(data):
        limit = largest(*size)
        factor = next((each for each in _FACTORS if each <= limit), 1)
        if factor > 1 and (pixels := decode_smaller(data, *size, factor)) is not None:
            return ShrunkFrame(pixels.reshape(len(pixels), -1), *size, "bgr8", factor=factor, source=bytes(data))
    return decode_jpeg_frame(data)


def decode_compressed(data: Any, image_format: str = "", decode_jpeg: JpegDecode = decode_jpeg_frame) -> Frame:
    """The image in a message whose `format` is `image_format`, such as "rgb8; jpeg compressed bgr8".

    Boxes refer to the pixels as the camera stored them, so an EXIF rotation is ignored. `decode_jpeg` gets each
    JPEG but that of a Bayer mosaic.
    """
    if is_depth_format(image_format):
        raise BadFrameError("this is a compressed depth image. Use the camera's colour or infrared topic.")
    if codec := video_codec(image_format):
        raise BadFrameError(f"this is a packet of {codec_title(codec)} video, and no image by itself.")
    buffer = np.frombuffer(data, np.uint8)
    encoding = _unconverted_encoding(image_format)
    if encoding is None and buffer.data[:2] == JPEG_START:
        return decode_jpeg(buffer.data)
    if encoding is None:
        return _colour_frame(_decode(buffer, _COLOUR | cv2.IMREAD_IGNORE_ORIENTATION))
    is_mosaic = ENCODINGS[encoding].layout is Layout.BAYER
    image = _decode(buffer, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION if is_mosaic else cv2.IMREAD_UNCHANGED)
    if is_mosaic:  # a JPEG holds 8 bits, whatever the camera gave
        image = image[..., 0] if image.ndim == 3 else image
        encoding = f"{encoding[:10]}{8 * image.itemsize}"
    if image[0, 0].nbytes != ENCODINGS[encoding].pixel_bytes:
        raise BadFrameError(f"the image is not in {encoding}, as its format says. Fix the publisher.")
    return Frame.from_buffer(np.ascontiguousarray(image), image.shape[1], len(image), image[0].nbytes, encoding)


def decode_file(data: bytes) -> Frame:
    """The image in a file, turned as its EXIF tag says, which is how viewers and labelling tools show it."""
    buffer = np.frombuffer(data, np.uint8)
    image = _decode(buffer, _COLOUR)
    if data.startswith(JPEG_START) and read_header(data).getexif().get(_EXIF_ORIENTATION, 1) != 1:
        image = _decode_with_opencv(buffer, cv2.IMREAD_COLOR)
    return _colour_frame(image)


def _colour_frame(image: NDArray[Any]) -> Frame:
    """A decoded BGR image as a frame. One of 16 bits keeps them, since a camera may fill only the lower ones."""
    if image.dtype == np.uint16:
        return Frame.from_buffer(np.ascontiguousarray(image), image.shape[1], len(image), image[0].nbytes, "bgr16")
    if image.dtype != np.uint8:
        raise BadFrameError(f"the image's samples are {image.dtype}. Save it with 8 or 16 unsigned bits.")
    return Frame.from_array(image)


def is_depth_format(image_format: str) -> bool:
    """Whether a message's encoding or format says that it holds depth."""
    return "compressedDepth" in image_format or image_format.startswith(DEPTH_ENCODINGS)


def _unconverted_encoding(image_format: str) -> str | None:
    """The camera's encoding, where image_transport packed its pixels with no conversion to BGR or grey.

    It does that for every TIFF, and for a Bayer mosaic unless the format ends in bgr8 or mono8.
    """
    parts = _TRANSPORT_FORMAT.fullmatch(image_format.strip())
    if parts is None or parts[1] not in ENCODINGS or parts[3] not in ("", parts[1]):
        return None
    return parts[1] if parts[2] == "tiff" or ENCODINGS[parts[1]].layout is Layout.BAYER else None


def _decode(buffer: NDArray[np.uint8], flags: int) -> NDArray[Any]:
    """Decodes with these flags of `cv2.imdecode`, but a JPEG always as BGR and as it is stored."""
    if buffer.data[:2] == JPEG_START:
        return decode_jpeg(buffer.data)
    data = buffer.tobytes()
    if read_header(data).format == "PNG" and not is_whole_png(data):
        raise BadFrameError("the PNG data is cut off or damaged. Check the publisher and the link.")
    return _decode_with_opencv(buffer, flags)


def _decode_with_opencv(buffer: NDArray[np.uint8], flags: int) -> NDArray[Any]:
    image = cv2.imdecode(buffer, flags)
    if image is None:
        raise BadFrameError("the image's data is corrupt. Check what wrote it.")
    return image


def read_header(data: bytes) -> Image.Image:
    """The image's format, size and tags. Its pixels are not decoded."""
    try:
        header = Image.open(BytesIO(data))
    except Image.DecompressionBombError as error:
        raise BadFrameError(f"the image is too large; each side must be 1 to {MAX_SIDE} px.") from error
    except _UNREADABLE as error:
        raise BadFrameError("the data is no image, or is cut off in its header. Use JPEG, PNG or TIFF.") from error
    check_size(*header.size)
    return header


def is_whole_png(data: bytes | memoryview) -> bool:
    """Whether the chunks lead to the last one. OpenCV allocates what a damaged length claims, up to 4 GB."""
    at = 8
    while at + _PNG_CHUNK.size <= len(data):
        length, kind = _PNG_CHUNK.unpack_from(data, at)
        if kind == b"IEND":
            return length == 0
        at += _PNG_CHUNK.size + length
    return False
