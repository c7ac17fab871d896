"""Rigid motions as 4 x 4 matrices, for compiled loops. Numba's own products would need SciPy."""

import numpy as np

from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.objects import Floats


@compiled
def inverse_pose(pose: Floats) -> Floats:
    """The motion that undoes one."""
    inverse = np.zeros((4, 4))
    inverse[3, 3] = 1
    for row in range(3):
        for column in range(3):
            inverse[row, column] = pose[column, row]
            inverse[row, 3] -= pose[column, row] * pose[column, 3]
    return inverse


@compiled_helper
def product(outer: Floats, inner: Floats) -> Floats:
    """`outer @ inner`. Of `inner`, it takes as many rows as `outer` has columns."""
    result = np.zeros((len(outer), inner.shape[1]))
    for row in range(len(outer)):
        for column in range(inner.shape[1]):
            for step in range(outer.shape[1]):
                result[row, column] += outer[row, step] * inner[step, column]
    return result


@compiled_helper
def moved_point(pose: Floats, x: float, y: float, z: float) -> Floats:
    """A point in the frame into which a pose leads."""
    point = np.empty(3)
    for axis in range(3):
        point[axis] = pose[axis, 0] * x + pose[axis, 1] * y + pose[axis, 2] * z + pose[axis, 3]
    return point


@compiled_helper
def placed_at(pose: Floats, origin: Floats) -> Floats:
    """The pose of a frame with the same axes, and another origin."""
    placed = pose.copy()
    for axis in range(3):
        placed[axis, 3] = origin[axis]
    return placed
