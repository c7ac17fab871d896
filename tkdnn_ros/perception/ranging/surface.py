"""Finds the object among the points in its box, which also show the ground, the background and things before it."""

import numpy as np

from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.ranging.guess import Guess
from tkdnn_ros.perception.ranging.sightings import Sightings
from tkdnn_ros.perception.ranging.sources import CloudSource, DepthSource

GROUND_NOISE_M, GROUND_TILT = 0.03, 0.02  # how far the true ground is from the plane: metres, and radians more
_GROUND_SHARE = 0.3  # of the box's height: no more than this is ever taken for ground
_ODD_SIZE = 0.1  # the likelihood that is left for a body far from its class's size
_LEAST_SCORE = 0.03
_MEAN_WEIGHT = 4 / 9
_NEAR_QUANTILE = 0.15
_DEFAULT_DISTANCE_M, _FARTHEST_M = 3.0, 1000.0


def near_surface(boxes: Sightings, guess: Guess, source: DepthSource | CloudSource) -> Floats:
    """The range along `boxes.away` at which each body begins, or NaN where the sensor does not show it."""
    points, sought = source.sample(boxes, np.where(guess.distance > 0, guess.distance, _DEFAULT_DISTANCE_M))
    axes = np.concatenate([boxes.normals, boxes.away[:, None]], axis=1)
    left, top, right, bottom, ranges = (axes @ points.transpose(0, 2, 1)).transpose(1, 0, 2)
    # The middle of a box is the likeliest to show the object.
    weights = 16 * left * right * top * bottom / ((left + right) * (top + bottom)) ** 2
    is_inside = (np.minimum(np.minimum(left, right), np.minimum(top, bottom)) > 0) & (ranges > 0)
    slant = 1 / (boxes.away * boxes.centre).sum(axis=1, keepdims=True)
    tolerance = np.minimum(GROUND_NOISE_M + GROUND_TILT * ranges, _GROUND_SHARE * boxes.openings()[:, :1] * ranges)
    is_usable = is_inside & (ranges < _FARTHEST_M) & ~(abs(points[..., 2] + boxes.camera_height) < tolerance)

    ranges = np.where(is_usable, ranges, _FARTHEST_M)
    rows = np.arange(len(boxes))[:, None]
    order = ranges.argsort(axis=1) + rows * ranges.shape[1]
    ranges, weights = ranges.take(order), np.where(is_usable, weights, 0).take(order)
    # Each point opens a window as deep as half the body. One search serves all boxes, laid end to end.
    ends = np.minimum(ranges * (1 + guess.depth[:, None] / 2) + source.noise(ranges), _FARTHEST_M)
    offsets = rows * 2 * _FARTHEST_M
    stops = np.searchsorted((ranges + offsets).ravel(), ends + offsets, "right")
    before = np.concatenate([[0], weights.cumsum()])
    shares = (before[stops] - before[:-1].reshape(stops.shape)) / (_MEAN_WEIGHT * sought[:, None])

    distances = ranges * slant * (1 + guess.depth[:, None] / 2)
    surprise = np.log(distances / guess.distance[:, None]) / guess.spread[:, None]
    likelihood = np.where(np.isnan(surprise), 1, _ODD_SIZE + np.exp(-(surprise**2) / 2))
    # A body further off than where its foot meets the ground would stand under the ground.
    sunk = boxes.camera_height * (ranges * slant / boxes.ground_distance()[:, None] - 1)
    likelihood[sunk > 3 * (GROUND_NOISE_M + GROUND_TILT * ranges)] *= _ODD_SIZE
    scores = shares * likelihood
    best = scores.argmax(axis=1) + rows[:, 0] * ranges.shape[1]
    near = best + (_NEAR_QUANTILE * (stops.take(best) - best)).astype(int)
    return np.where(scores.take(best) > _LEAST_SCORE, ranges.take(near), np.nan)
