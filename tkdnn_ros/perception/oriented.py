"""The geometry of oriented boxes. Each is centre x and y, width, height, and radians from +x towards +y."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

LEAST_SHARE = 1e-5
"""Boxes that have less than this share of the first in common are apart: that much is left over by rounding."""

_SIGNS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32)


def corners(xywhr: Floats) -> Floats:
    """The four corners of each box, clockwise on the screen, as (..., 4, 2)."""
    along, across = np.moveaxis(_SIGNS * xywhr[..., None, 2:4] / 2, -1, 0)
    cos = np.cos(xywhr[..., 4:])
    sin = np.sin(xywhr[..., 4:])
    return xywhr[..., None, :2] + np.stack([along * cos - across * sin, along * sin + across * cos], axis=-1)


def bounds(xywhr: Floats) -> Floats:
    """The upright box around each, as xyxy."""
    centres = xywhr[..., :2]
    halves = xywhr[..., 2:4] / 2
    radians = xywhr[..., 4:].astype(np.float64)
    # In FP64 and then rounded, so that a GPU gets the same.
    cos = np.cos(radians).astype(np.float32)
    sin = np.sin(radians).astype(np.float32)
    reach = np.abs(halves * cos) + np.abs(halves[..., ::-1] * sin)
    return np.concatenate([centres - reach, centres + reach], axis=-1)


def folded(radians: Floats) -> Floats:
    """Angles from -pi/2 up to pi/2 that give the same boxes."""
    return ((radians.astype(np.float64) + np.pi / 2) % np.pi - np.pi / 2).astype(np.float32)


def shared_area(first: Floats, second: Floats) -> Floats:
    """The exact area that boxes have in common, pair by pair. `kernels/oriented.cuh` is its twin.

    Seen from the first box, pressing the second's outline into that box leaves the outline of the shared part.
    Its area is the integral of x dy around it, which needs no list of vertices.
    """
    first, second = np.broadcast_arrays(first, second)
    dx = second[..., 0] - first[..., 0]
    dy = second[..., 1] - first[..., 1]
    cos = np.cos(first[..., 4])
    sin = np.sin(first[..., 4])
    seen = (dx * cos + dy * sin, dy * cos - dx * sin, second[..., 2], second[..., 3], second[..., 4] - first[..., 4])
    x0, y0 = np.moveaxis(corners(np.stack(seen, axis=-1)), -1, 0)
    x1 = np.roll(x0, -1, axis=-1)
    y1 = np.roll(y0, -1, axis=-1)
    reach_x = first[..., 2:3] / 2
    reach_y = first[..., 3:4] / 2
    with np.errstate(all="ignore"):  # np.where drops each quotient by zero
        y_in = y0.clip(-reach_y, reach_y)
        y_out = y1.clip(-reach_y, reach_y)
        x_in, x_out = (x0 + (x1 - x0) * ((y - y0) / (y1 - y0)) for y in (y_in, y_out))
        start = x_in.clip(-reach_x, reach_x)
        end = x_out.clip(-reach_x, reach_x)
        weighted = (start - x_in) * start + (end - start) * (start + end) / 2 + (x_out - end) * end
        mean_x = np.where(start == end, start, weighted / (x_out - x_in))
        shared = np.where(y_in == y_out, 0, mean_x * (y_out - y_in)).sum(axis=-1)
        return np.where(shared > LEAST_SHARE * first[..., 2] * first[..., 3], shared, 0).astype(np.float32)


def oriented_iou(first: Floats, second: Floats) -> Floats:
    """The exact IoU of boxes, pair by pair. It is NaN for two that have no area."""
    shared = shared_area(first, second)
    with np.errstate(all="ignore"):
        union = first[..., 2] * first[..., 3] + second[..., 2] * second[..., 3] - shared
        return (shared / union).astype(np.float32)


def pairwise_shared_area(first: Floats, second: Floats) -> Floats:
    """`shared_area` of each box in `first` with each in `second`. Most pairs are far apart, and are spared it."""
    ours = bounds(first)[:, None]
    theirs = bounds(second)
    rows, columns = np.nonzero(((ours[..., :2] < theirs[:, 2:]) & (theirs[:, :2] < ours[..., 2:])).all(axis=-1))
    shared = np.zeros((len(first), len(second)), np.float32)
    shared[rows, columns] = shared_area(first[rows], second[columns])
    return shared
