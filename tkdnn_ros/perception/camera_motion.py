"""Takes a camera's own motion out of its tracks: its turn, its travel, and the step on which the boxes agree."""

import math
from typing import NamedTuple

from tkdnn_ros.perception.compiled import compiled_helper
from tkdnn_ros.perception.track_filter import (
    FAR_OUTSIDE_PX,
    FIRST_SPEED,
    HEIGHT,
    NOISE,
    PERSPECTIVE,
    WIDTH,
    Floats,
    Indices,
    Record,
    Records,
    X,
    Y,
    box_variance,
)

_VOTE_TAILS = 0.66
_VOTE_DOUBT = 4.0
"""How much disagreement among the pairs shrinks their common step."""
_STILL_VOTE = 0.46


class Travel(NamedTuple):
    """How a camera has moved from its place since the last frame, and what tells how far away its boxes are."""

    parallax: Floats
    """K t / fy, where K is the camera matrix, and t the last frame's origin in this one's optical frame."""
    heights_m: Floats
    """The usual height of each class, or NaN."""


@compiled_helper
def follow_turn(value: Floats, warp: Floats) -> bool:
    """Moves a box through a homography, and tells whether it is still in front of the camera."""
    determinant = 0.0
    for i in range(3):
        j = (i + 1) % 3
        k = (i + 2) % 3
        determinant += warp[0, i] * (warp[1, j] * warp[2, k] - warp[1, k] * warp[2, j])
    if not math.isfinite(determinant):
        return True
    x = value[X]
    y = value[Y]
    depth = warp[2, 0] * x + warp[2, 1] * y + warp[2, 2]
    for axis in range(2):
        value[axis] = (warp[axis, 0] * x + warp[axis, 1] * y + warp[axis, 2]) / depth
    # Each side is stretched as at the centre, since the bounds of the corners would grow with every roll.
    for axis in range(2):
        across = warp[0, axis] - value[X] * warp[2, axis]
        down = warp[1, axis] - value[Y] * warp[2, axis]
        value[axis + 2] *= math.hypot(across, down) / abs(depth)
    # A homography's sign is free. That of a rotation has a positive determinant.
    return bool(depth * determinant > 0 and abs(value[X]) + abs(value[Y]) < FAR_OUTSIDE_PX)


@compiled_helper
def follow_travel(track: Record, parallax: Floats, nearness: float, seconds: float) -> None:
    """Moves a track as the camera's travel moves a thing that stands still. `nearness` is its pixels to a metre."""
    value = track["value"]
    zoom = 1 / max(1 + parallax[2] * nearness, 0.4)
    for axis in range(2):
        moved = (value[axis] + parallax[axis] * nearness) * zoom
        track["flow"][axis] = (moved - value[axis]) / seconds
        track["flow"][axis + 2] = math.log(zoom) / seconds
        value[axis] = moved
        value[axis + 2] *= zoom
        track["rate"][axis] *= zoom ** (2 * PERSPECTIVE)
        track["rate"][axis + 2] *= zoom**PERSPECTIVE


@compiled_helper
def stop_following_travel(track: Record) -> None:
    """Leaves a track's motion to its filter. What the border leaves of a box does not move as its object does."""
    track["follows_travel"] = False
    for axis in range(4):
        track["rate"][axis] += track["flow"][axis]
    for axis in (Y, HEIGHT):  # it soon stops growing. Doubt about x would let it take its neighbour's box
        track["variance"][axis] = NOISE[axis] ** 2
        track["covariance"][axis] = 0.0
        track["rate_variance"][axis] = FIRST_SPEED[axis] ** 2


@compiled_helper
def travel_shows(value: Floats, parallax: Floats, nearness: float) -> bool:
    """Whether `follow_travel` would change a box by more than its noise."""
    growth = -parallax[2] * nearness
    step = parallax[X] * nearness + value[X] * growth
    return bool(abs(growth) > NOISE[HEIGHT] or abs(step) > 2 * NOISE[X] * value[WIDTH])


@compiled_helper
def common_step(tracks: Records, boxes: Records, chosen: Indices, axis: int) -> float:
    """The step in pixels from track to box on which the pairs agree, as after a pan or a jolt of the camera."""
    mean = disagreement = 0.0
    others = 0
    for _ in range(3):  # each round gives less weight to the pairs that disagree with the last
        total = squares = weights = 0.0
        others = -1
        for index in range(len(tracks)):
            if chosen[index] < 0:
                continue
            track = tracks[index]
            box = boxes[chosen[index]]
            step = box["value"][axis] - track["value"][axis]
            size = track["value"][axis + 2]
            spread = (track["variance"][axis] + box_variance(box, axis)) * size * size
            weight = math.sqrt(size) / (spread + (step - mean) ** 2 / _VOTE_TAILS)
            total += weight * step
            squares += weight * step * step
            weights += weight
            others += 1
        if others < 1:  # a lone object must not pass for the camera
            return 0.0
        mean = total / weights
        disagreement = max(squares / weights - mean * mean, 0.0)
    agreement = mean * mean / max(mean * mean + _VOTE_DOUBT * disagreement / others, 1e-12)
    return mean * agreement * others / (others + _STILL_VOTE)
