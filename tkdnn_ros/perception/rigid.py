"""Rigid motions as seven plain floats, which are far quicker than numpy for one at a time."""

import math

import numpy as np

from tkdnn_ros.perception.objects import Floats

Rigid = tuple[float, ...]
"""A translation x, y, z, and then a unit quaternion x, y, z, w."""


def interpolate(first: Rigid, second: Rigid, share: float) -> Rigid:
    """The motion `share` of the way from `first` to `second`, along a straight line and the shorter arc."""
    ax, ay, az, ai, aj, ak, aw = first
    bx, by, bz, bi, bj, bk, bw = second
    cosine = ai * bi + aj * bj + ak * bk + aw * bw
    of_a, of_b = 1 - share, share
    if abs(cosine) < 1 - 1e-12:
        angle = math.acos(abs(cosine))
        of_a, of_b = math.sin(of_a * angle) / math.sin(angle), math.sin(of_b * angle) / math.sin(angle)
    of_b = math.copysign(of_b, cosine)  # a quaternion and its negative are the same rotation
    return (
        *(ax + (bx - ax) * share, ay + (by - ay) * share, az + (bz - az) * share),
        *(of_a * ai + of_b * bi, of_a * aj + of_b * bj, of_a * ak + of_b * bk, of_a * aw + of_b * bw),
    )


def compose(outer: Rigid, inner: Rigid) -> Rigid:
    """The motion that applies `inner`, and then `outer`."""
    ax, ay, az, ai, aj, ak, aw = outer
    x, y, z, bi, bj, bk, bw = inner
    cross_x, cross_y, cross_z = 2 * (aj * z - ak * y), 2 * (ak * x - ai * z), 2 * (ai * y - aj * x)
    return (
        ax + x + aw * cross_x + aj * cross_z - ak * cross_y,
        ay + y + aw * cross_y + ak * cross_x - ai * cross_z,
        az + z + aw * cross_z + ai * cross_y - aj * cross_x,
        aw * bi + ai * bw + aj * bk - ak * bj,
        aw * bj + aj * bw + ak * bi - ai * bk,
        aw * bk + ak * bw + ai * bj - aj * bi,
        aw * bw - ai * bi - aj * bj - ak * bk,
    )


def invert(motion: Rigid) -> Rigid:
    """The motion that undoes this one."""
    x, y, z, i, j, k, w = motion
    return compose((0, 0, 0, -i, -j, -k, w), (-x, -y, -z, 0, 0, 0, 1))


def to_matrix(motion: Rigid) -> Floats:
    """The motion as a 4 x 4 matrix."""
    x, y, z, i, j, k, w = motion
    return np.array(
        [
            [1 - 2 * (j * j + k * k), 2 * (i * j - k * w), 2 * (i * k + j * w), x],
            [2 * (i * j + k * w), 1 - 2 * (i * i + k * k), 2 * (j * k - i * w), y],
            [2 * (i * k - j * w), 2 * (j * k + i * w), 1 - 2 * (i * i + j * j), z],
            [0, 0, 0, 1],
        ],
        np.float64,
    )
