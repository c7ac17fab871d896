"""Decodes compressed images, from files and from `sensor_msgs/CompressedImage`."""

import re
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images import jpeg
from tkdnn_ros.images.encodings import DEPTH_ENCODINGS, ENCODINGS, Layout
from tkdnn_ros.images.header import is_whole_png, read_header
from tkdnn_ros.images.video import video_codec, video_refusal

_EXIF_ORIENTATION = 0x112
_TRANSPORT_FORMAT = re.compile(r"(\w+); (\w+) compressed ?(\w*)")
"""As image_transport writes it: the camera's encoding, the codec, and the encoding that was packed if it is another."""


def decode_compressed(data: Any, image_format: str = "", decode_jpeg: jpeg.Decode = jpeg.decode_frame) -> Frame:
    """The image in a message whose `format` is `image_format`, such as "rgb8; jpeg compressed bgr8".

    Boxes refer to the pixels as the camera stored them, so an EXIF rotation is ignored. `decode_jpeg` gets each
    JPEG but that of a Bayer mosaic.
    """
    if is_depth_format(image_format):
        raise BadFrameError("this is a compressed depth image. Use the camera's colour or infrared topic.")
    if codec := video_codec(image_format):
        raise BadFrameError(video_refusal(codec))
    buffer = np.frombuffer(data, np.uint8)
    encoding = _unconverted_encoding(image_format)
    if encoding is None and buffer.data[:2] == jpeg.START:
        return decode_jpeg(buffer.data)
    if encoding is None:
        return Frame.from_array(_decode(buffer, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION))
    is_mosaic = ENCODINGS[encoding].layout is Layout.BAYER
    image = _decode(buffer, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION if is_mosaic else cv2.IMREAD_UNCHANGED)
    if is_mosaic:  # a JPEG holds 8 bits, whatever the camera gave
        image = image[..., 0] if image.ndim == 3 else image
        encoding = f"{encoding[:10]}{8 * image.itemsize}"
    if image[0, 0].nbytes != ENCODINGS[encoding].pixel_bytes:
        raise BadFrameError(f"the picture is not in {encoding}, as its format says. Mend the publisher.")
    return Frame.from_buffer(np.ascontiguousarray(image), image.shape[1], len(image), image[0].nbytes, encoding)


def decode_file(data: bytes) -> Frame:
    """The image in a file, turned as its EXIF tag says, which is how viewers and labelling tools show it."""
    buffer = np.frombuffer(data, np.uint8)
    image = _decode(buffer, cv2.IMREAD_COLOR)
    if data.startswith(jpeg.START) and read_header(data).getexif().get(_EXIF_ORIENTATION, 1) != 1:
        image = _decode_with_opencv(buffer, cv2.IMREAD_COLOR)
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
    if buffer.data[:2] == jpeg.START:
        return jpeg.decode_jpeg(buffer.data)
    data = buffer.tobytes()
    if read_header(data).format == "PNG" and not is_whole_png(data):
        raise BadFrameError("the PNG data is cut off or damaged. Check the publisher and the link.")
    return _decode_with_opencv(buffer, flags)


def _decode_with_opencv(buffer: NDArray[np.uint8], flags: int) -> NDArray[Any]:
    image = cv2.imdecode(buffer, flags)
    if image is None:
        raise BadFrameError("the picture's data is corrupt. Check what wrote it.")
    return image
