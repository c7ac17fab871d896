"""Reads the points of a `sensor_msgs/PointCloud2`, and when each was measured."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.geometry.stamped import reading
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.sweep import Sweep, gather_returns

MAX_POINTS = 1 << 23
MAX_FIELDS = 256
_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), start=1))  # PointField's datatypes
_TIME_FIELDS = ("t", "time", "timestamp", "offset_time", "time_stamp")
_TIME_UNITS_S = (1.0, 1e-3, 1e-6, 1e-9)
_SWEEP_S = (0.001, 0.6)
"""How long a sweep may last. The two are less than a thousand times apart, so only one unit can fit."""


def read_cloud(cdr: bytes | memoryview) -> Sweep:
    """The returns of a cloud, organised or not."""
    with reading(cdr, "PointCloud2", "bad_cloud") as (header, reader):
        height = reader.number("I")
        width = reader.number("I")
        count = reader.number("I")
        if height * width > MAX_POINTS or count > MAX_FIELDS:
            raise GeometryError(
                "bad_cloud",
                f"the cloud has {height * width} points of {count} fields, and the limits are {MAX_POINTS} and "
                f"{MAX_FIELDS}. Thin it out first, for example with a voxel filter.",
            )
        fields = {}
        for _field in range(count):
            name = reader.string()
            offset = reader.number("I")
            datatype = reader.number("B")
            reader.number("I")  # its count
            if datatype in _TYPES:
                fields[name] = offset, _TYPES[datatype]
        order = ">" if reader.number("B") else "<"
        point_step = reader.number("I")
        row_step = max(reader.number("I"), width * point_step)  # some drivers leave it zero
        data = reader.octets().toreadonly()
    if height * width == 0:
        return Sweep(np.empty((0, 3), np.float32))
    if not all(axis in fields for axis in "xyz"):
        raise GeometryError(
            "bad_cloud",
            f"the cloud needs numbers named x, y and z, but its fields are {str(list(fields))[:200]}. "
            "Use the lidar driver's Cartesian cloud.",
        )

    def column(name: str) -> NDArray[Any]:
        offset, kind = fields[name]
        dtype = np.dtype(order + kind)
        if offset + dtype.itemsize > point_step or len(data) < (height - 1) * row_step + width * point_step:
            raise GeometryError(
                "bad_cloud",
                f"the cloud's {len(data)} bytes do not hold the fields of {width} x {height} points of "
                f"{point_step} bytes. Mend its publisher.",
            )
        return np.ndarray((height, width), dtype, data, offset, (row_step, point_step))

    time_field = next((name for name in _TIME_FIELDS if name in fields), None)
    with np.errstate(all="ignore"):
        x, y, z = (column(axis).astype(np.float32, copy=False) for axis in "xyz")
        times = column(time_field).astype(np.float64, order="C").ravel() if time_field else np.empty(0)
        points = np.empty((height * width, 3), np.float32)
        kept = gather_returns(x, y, z, points, times)
        return Sweep(points[:kept], _seconds_after(header.stamp_ns / 1e9, times[:kept]))


def _seconds_after(stamp_s: float, times: Floats) -> Floats | None:
    """Turns a time field, in place, into seconds after the stamp. None if it cannot be the times of a sweep.

    No message states the unit or the origin, and each driver has its own, so both are taken from the values.
    """
    if not len(times):
        return None
    first = float(times.min())
    last = float(times.max())
    unit = next((unit for unit in _TIME_UNITS_S if _SWEEP_S[0] <= (last - first) * unit <= _SWEEP_S[1]), None)
    if unit is None:
        return None
    # They count from the stamp, from the epoch, or else by the lidar's own clock, and then the stamp is the start.
    start = first * unit
    origin = min(0.0, stamp_s, key=lambda origin: abs(start - origin))
    times -= origin / unit if abs(start - origin) <= _SWEEP_S[1] else first
    times *= unit
    return times
