"""Reads the points of a `sensor_msgs/PointCloud2`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.geometry.stamped import reading

MAX_POINTS = 1 << 23
MAX_FIELDS = 256
_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), start=1))  # PointField's datatypes


def read_cloud(cdr: bytes | memoryview) -> NDArray[np.float32]:
    """The N x 3 finite points of a cloud, organised or not."""
    with reading(cdr, "PointCloud2", "bad_cloud") as (_, reader):
        height, width, count = reader.number("I"), reader.number("I"), reader.number("I")
        if height * width > MAX_POINTS or count > MAX_FIELDS:
            raise GeometryError(
                "bad_cloud",
                f"the cloud has {height * width} points of {count} fields, and the limits are {MAX_POINTS} and "
                f"{MAX_FIELDS}. Thin it out first, for example with a voxel filter.",
            )
        fields = {}
        for _field in range(count):
            name, offset, datatype, _count = reader.string(), reader.number("I"), reader.number("B"), reader.number("I")
            fields[name] = offset, datatype
        order = ">" if reader.number("B") else "<"
        point_step, row_step, data = reader.number("I"), reader.number("I"), reader.octets()
    if height * width == 0:
        return np.empty((0, 3), np.float32)
    if not all(axis in fields and fields[axis][1] in _TYPES for axis in "xyz"):
        raise GeometryError(
            "bad_cloud",
            f"the cloud needs numbers named x, y and z, but its fields are {str(list(fields))[:200]}. "
            "Use the lidar driver's Cartesian cloud.",
        )
    row_step = max(row_step, width * point_step)  # some drivers leave it zero
    layout: list[tuple[int, np.dtype[Any]]] = [(fields[a][0], np.dtype(order + _TYPES[fields[a][1]])) for a in "xyz"]
    is_inside = all(offset + dtype.itemsize <= point_step for offset, dtype in layout)
    if not is_inside or len(data) < (height - 1) * row_step + width * point_step:
        raise GeometryError(
            "bad_cloud",
            f"the cloud's {len(data)} bytes do not hold the fields of {width} x {height} points of {point_step} bytes. "
            "Mend its publisher.",
        )
    axes = np.empty((3, height, width), np.float32)
    with np.errstate(all="ignore"):
        for axis, (offset, dtype) in zip(axes, layout, strict=True):
            axis[:] = np.ndarray((height, width), dtype, data, offset, (row_step, point_step))
    points = axes.reshape(3, -1)
    is_finite = np.isfinite(points).all(axis=0)
    return (points if is_finite.all() else points.compress(is_finite, axis=1)).T
