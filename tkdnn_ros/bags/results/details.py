"""Reads what other tasks add to a frame's boxes: the images of masks and maps, and the cloud of keypoints."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.images.instances import masks_of
from tkdnn_ros.images.masks import Masks
from tkdnn_ros.messages.clouds import KEYPOINT
from tkdnn_ros.messages.images import Image
from tkdnn_ros.messages.topics import CLOUD, IMAGE, MAP_ENCODINGS

DETAIL_TYPES = {**dict.fromkeys(MAP_ENCODINGS, IMAGE), "keypoints": CLOUD}
"""The type of each such topic, by the last part of its name."""
_PIXEL_TYPES = {"mono8": "u1", "mono16": "u2", "32FC1": "f4"}


def read_detail(name: str, message: Any, boxes: int) -> Masks | NDArray[Any]:
    """What a decoded message holds for a frame with this many boxes. Raises `BadFrameError`."""
    if name == "keypoints":
        return _keypoints(message, boxes)
    pixels = _pixels(message, MAP_ENCODINGS[name])
    if name != "instances":
        return pixels
    if pixels.max() > boxes:
        raise BadFrameError(f"it numbers {pixels.max()} masks, but its frame has {boxes} boxes.")
    return masks_of(pixels, boxes)


def _pixels(image: Image, encoding: str) -> NDArray[Any]:
    kind = np.dtype(_PIXEL_TYPES[encoding])
    is_whole = image.step == image.width * kind.itemsize and 0 < len(image.data) == image.height * image.step
    if image.encoding != encoding or not is_whole:
        raise BadFrameError(f"it is no whole {encoding} image with unpadded rows.")
    stored = np.frombuffer(image.data, kind.newbyteorder(">" if image.is_bigendian else "<"))
    return stored.astype(kind).reshape(image.height, image.width)


def _keypoints(cloud: Any, boxes: int) -> NDArray[np.float32]:
    is_whole = len(cloud.data) == cloud.height * cloud.width * KEYPOINT.itemsize and not cloud.is_bigendian
    if tuple(field.name for field in cloud.fields) != KEYPOINT.names or cloud.height != boxes or not is_whole:
        raise BadFrameError(f"it is no cloud with a row of keypoints for each of its frame's {boxes} boxes.")
    return np.frombuffer(cloud.data.tobytes(), "<f4").reshape(boxes, cloud.width, 4)[..., [0, 1, 3]]
