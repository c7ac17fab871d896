"""The ground that objects cover, as points for a costmap."""

import numpy as np

from tkdnn_ros.perception.objects import Floats, Objects

SPACING_M = 0.04
"""Under Nav2's usual cell of 5 cm, so that the cells of an outline touch."""
MAX_POINTS = 65_536
"""Shared equally by the objects. An object that needs more gets fewer copies of its outline, and then wider gaps."""
_COPY_SPACING_M = 0.5
_MAX_HEIGHT_M = 0.5
_CORNERS = np.array([(1, 1), (-1, 1), (-1, -1), (1, -1)]) / 2


def outline_points(objects: Objects, horizon_s: float) -> Floats:
    """N x 3 points around each object's footprint, and around all that it sweeps within the horizon.

    They are at half its height, but at most 0.5 m above its foot, so that a low robot heeds a tall object.
    """
    if not len(objects):
        return np.empty((0, 3))
    budget = MAX_POINTS // len(objects)
    starts, spans, owners = _lines(objects, horizon_s, budget)
    lengths = np.hypot(spans[:, 0], spans[:, 1])
    spare = np.maximum(budget - np.bincount(owners), 1)  # rounding up costs each line a point
    spacing = np.maximum(np.bincount(owners, lengths) / spare, SPACING_M)
    counts = np.ceil(np.nan_to_num(lengths / spacing[owners])).clip(1).astype(int)
    steps = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.repeat(starts, counts, axis=0) + np.repeat(spans / counts[:, None], counts, axis=0) * steps[:, None]


def _lines(objects: Objects, horizon_s: float, budget: int) -> tuple[Floats, Floats, np.ndarray]:
    """The start, the span and the object of each line: the footprint's sides, again on its way, and its corners' paths.

    The copies on the way are for a collision monitor, which would see nothing from inside a bare outline.
    """
    corners = _corners(objects)
    sides = np.roll(corners, -1, axis=1) - corners
    sweeps = np.nan_to_num(objects.velocity * horizon_s * (1, 1, 0), posinf=0, neginf=0)
    distances = np.hypot(sweeps[:, 0], sweeps[:, 1])
    moving = np.flatnonzero(distances)

    per_copy = 2 * objects.size[:, :2].sum(axis=1) / SPACING_M + 4
    affordable = (budget - 4 * (distances / SPACING_M + 1)) // per_copy - 1
    copies = np.fmin(np.ceil(distances / _COPY_SPACING_M), np.fmax(affordable, 1)).astype(int)
    owners = np.repeat(np.arange(len(objects)), copies + 1)
    shares = (np.arange(len(owners)) - np.searchsorted(owners, owners)) / np.maximum(copies, 1)[owners]

    starts = np.concatenate([corners[owners] + (sweeps[owners] * shares[:, None])[:, None], corners[moving]])
    spans = np.concatenate([sides[owners], np.repeat(sweeps[moving, None], 4, axis=1)])
    return starts.reshape(-1, 3), spans.reshape(-1, 3), np.repeat(np.concatenate([owners, moving]), 4)


def _corners(objects: Objects) -> Floats:
    """N x 4 x 3, in order around each footprint."""
    along, across = (_CORNERS * objects.size[:, None, :2]).transpose(2, 0, 1)
    cos, sin = np.cos(objects.heading)[:, None], np.sin(objects.heading)[:, None]
    lower = np.minimum(_MAX_HEIGHT_M - objects.size[:, 2:] / 2, 0).repeat(4, axis=1)
    return objects.position[:, None] + np.stack([along * cos - across * sin, along * sin + across * cos, lower], axis=2)
