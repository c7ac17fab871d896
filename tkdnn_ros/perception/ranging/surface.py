"""Finds the object among the points in its box, which also show the ground, the background and things before it."""

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.ranging.guess import Guess
from tkdnn_ros.perception.ranging.sightings import Sightings
from tkdnn_ros.perception.ranging.sources import CloudSource, DepthSource

GROUND_NOISE_M, GROUND_TILT = 0.03, 0.015  # how far the true ground is from the plane: metres, and radians more
_MOST_GROUND_M, _MOST_GROUND_SHARE = 0.2, 0.3  # no more of a body's height is taken for ground
_ODD_SIZE = 0.1  # the likelihood that is left for a body far from its class's size
_LEAST_SCORE = 0.03  # a few points are enough where the class's size expects them, and a third of the box elsewhere
_OCCLUDED = 0.3  # the weight that is left for a point inside a nearer object's box
_MEAN_WEIGHT = 4 / 9  # over a whole box
_NEAR_QUANTILE = 0.15
_DEFAULT_DISTANCE_M, _FARTHEST_M = 3.0, 1000.0


def near_surface(boxes: Sightings, guess: Guess, source: DepthSource | CloudSource) -> tuple[Floats, Floats]:
    """The range along `boxes.away` at which each body begins, and its noise. NaN where the sensor does not show it."""
    points, sought = source.sample(boxes, np.where(guess.distance > 0, guess.distance, _DEFAULT_DISTANCE_M))
    ranges, weights = _weighed(boxes, guess, points)
    rows = np.arange(len(boxes))[:, None]
    order = ranges.argsort(axis=1) + rows * ranges.shape[1]
    ranges, weights = ranges.take(order), weights.take(order)

    # Each point opens a window as deep as half the body. One search serves all boxes, laid end to end.
    half_depth = np.fmax(guess.depth[:, None], 0) / 2
    ends = np.minimum(ranges * (1 + half_depth) + source.noise(ranges), _FARTHEST_M)
    offsets = rows * 2 * _FARTHEST_M
    stops = np.searchsorted((ranges + offsets).ravel(), ends + offsets, "right")
    before = np.concatenate([[0], weights.cumsum()])
    shares = (before[stops] - before[:-1].reshape(stops.shape)) / (_MEAN_WEIGHT * sought[:, None])

    # A mask's stray pixels must not win for lying where the class's size expects the body.
    masked = list(boxes.silhouettes)
    shares[masked] *= shares[masked] / np.fmax(shares[masked].max(axis=1, keepdims=True), 1e-9)

    surprise = np.log(ranges * ((1 + half_depth) * (boxes.slant / guess.distance)[:, None])) / guess.spread[:, None]
    scores = shares * (_ODD_SIZE + np.exp(np.fmax(surprise**2, 0) / -2))
    # Further off than where its foot meets the ground, a body would stand under the ground.
    sinking = (boxes.slant * boxes.drop - 3 * GROUND_TILT)[:, None]
    scores[ranges * sinking > boxes.camera_height + 3 * GROUND_NOISE_M] *= _ODD_SIZE

    best = scores.argmax(axis=1) + rows[:, 0] * ranges.shape[1]
    top_score = scores.take(best)
    near = ranges.take(best + (_NEAR_QUANTILE * (stops.take(best) - best)).astype(int))
    near[~(top_score > _LEAST_SCORE)] = np.nan
    # A window that scores nearly as well may be the body instead.
    doubt = (scores**2 * abs(ranges - near[:, None])).max(axis=1) / top_score**2 / 2
    return near, np.hypot(source.noise(near), doubt)


def _weighed(boxes: Sightings, guess: Guess, points: Floats) -> tuple[Floats, Floats]:
    """The range of each point, and how likely its place is to show the body. Ground and gaps weigh nothing."""
    occluders = _occluders(boxes, guess)
    axes = np.concatenate([boxes.away[:, None], boxes.normals, boxes.normals[occluders]], axis=1)
    along = np.ascontiguousarray((axes @ points).transpose(1, 0, 2))
    ranges, foot, left, head, right = along[:5]
    weights = 16 * left * right * foot * head / ((left + right) * (foot + head)) ** 2  # 1 in the box's middle
    weights[(along[5:].min(axis=0) > 0) & (occluders != np.arange(len(boxes)))[:, None]] *= _OCCLUDED
    weights[list(boxes.silhouettes)] = _MEAN_WEIGHT  # a mask has chosen these points already
    tolerance = np.minimum(GROUND_NOISE_M + GROUND_TILT * ranges, _MOST_GROUND_SHARE * boxes.openings[:, :1] * ranges)
    is_ground = abs(points[:, 2] + boxes.camera_height) < np.minimum(tolerance, _MOST_GROUND_M)
    is_usable = (along[:5].min(axis=0) > 0) & (ranges < _FARTHEST_M) & ~is_ground
    return np.where(is_usable, ranges, _FARTHEST_M), np.where(is_usable, weights, 0)


def _occluders(boxes: Sightings, guess: Guess) -> NDArray[np.intp]:
    """For each box, the nearer one that covers most of it."""
    left, top, right, bottom = boxes.xyxy.T
    width = np.minimum.outer(right, right) - np.maximum.outer(left, left)
    height = np.minimum.outer(bottom, bottom) - np.maximum.outer(top, top)
    covered = np.fmax(width, 0) * np.fmax(height, 0) * np.greater.outer(guess.distance, guess.distance)
    np.fill_diagonal(covered, 1e-9)
    return covered.argmax(axis=1)
