"""Writes `sensor_msgs/PointCloud2`, straight to CDR."""

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.messages.cdr import CdrWriter
from tkdnn_ros.messages.results import Header

KEYPOINT = np.dtype([(name, "<f4") for name in ("x", "y", "z", "score")])
_POINT_FIELD_TYPES = {"u": 6, "f": 7}  # PointField's UINT32 and FLOAT32, by numpy's kind


def encode_cloud(header: Header, layout: np.dtype, points: NDArray[np.generic]) -> bytes:
    """A cloud, from four-byte values of the shape (height, width, fields)."""
    names, (height, width) = layout.names or (), points.shape[:2]
    writer = CdrWriter()
    writer.raw(header.encode(), 4)
    writer.pack("I", height, width, len(names))
    for index, name in enumerate(names):
        writer.string(name)
        writer.pack("I", 4 * index)
        writer.pack("B", _POINT_FIELD_TYPES[layout[name].kind])
        writer.pack("I", 1)
    writer.pack("?", False)  # is_bigendian
    writer.pack("I", layout.itemsize, width * layout.itemsize, points.nbytes)  # the two steps, and the data's length
    writer.raw(points.tobytes(), 1)
    writer.pack("?", True)  # is_dense
    return writer.finish()


def encode_keypoints(header: Header, keypoints: NDArray[np.float32]) -> bytes:
    """An organised cloud with a row for each detection. x and y are pixels, and z is 0."""
    return encode_cloud(header, KEYPOINT, np.insert(keypoints, 2, 0, axis=2).astype("<f4"))
