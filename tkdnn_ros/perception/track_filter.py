"""One track: the Kalman filter of its box, and the evidence that confirms and ends it."""

import math

import numpy as np

from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.track_boxes import HEIGHT, WIDTH, Record

# The filter. Its standard deviations are in box sizes and seconds, so that resolution and range do not matter.
NOISE = (0.18, 0.12, 0.14, 0.091)
FIRST_SPEED = (4.4, 0.86, 0.82, 0.82)
_ACCELERATION = (0.94, 0.11, 0.15, 0.15)
PERSPECTIVE = 0.71
"""How much of a box's growth is taken for an approach. The rest is a side that comes into view, or noise."""
_GROWTH_FADES_S = 0.28
"""A lost track stops growing, as its last boxes were often cut by what hid it."""
HORIZON_S = 3.0
"""A track that has been lost for longer waits where it is, and grows no more doubtful."""
_SCORE_GAIN = 0.2

# Confirmation.
_SURE_SCORE = 0.75
"""Two detections with this score confirm a track. Fainter ones count for much less, down to `_LEAST_EVIDENCE`."""
_LEAST_EVIDENCE = 0.15
_STEADY_S = 0.39
_STEADY_DETECTIONS = 3
"""A track of any score is confirmed once it is `_STEADY_S` old, and has this many detections."""
_CLEAR_COVER = 0.36
"""A box that is covered more than this is no detection, but counts `_COVERED_DETECTION`."""
_COVERED_DETECTION = -0.3
_UNCONFIRMED_LIFETIME_S = 0.15
UNCONFIRMED = -1
NEEDS_ID = -2

TRACK = np.dtype(
    [
        ("value", "f8", 4),
        ("rate", "f8", 4),  # the centre's in pixels, and the size's as a share of itself
        ("flow", "f8", 4),  # what the camera's travel last added to that
        ("variance", "f8", 4),  # these three are in box sizes
        ("covariance", "f8", 4),
        ("rate_variance", "f8", 4),
        ("score", "f8"),
        ("evidence", "f8"),
        ("detections", "f8"),
        ("age_s", "f8"),
        ("unseen_s", "f8"),
        ("gap_s", "f8"),  # for how long it had been missed before its last box
        ("misses", "i8"),  # frames in a row
        ("class_id", "i8"),
        ("id", "i8"),
        ("serial", "i8"),  # tells it from its camera's other tracks, from its first box on. 0 until it is numbered
        ("follows_travel", "?"),  # if not, `rate` holds what the camera's travel does to it too
    ],
    align=True,
)


@compiled_helper
def box_variance(box: Record, axis: int) -> float:
    """How far a box strays from its object. A faint one strays further."""
    return float((NOISE[axis] / box["score"]) ** 2)


@compiled
def start_track(track: Record, box: Record) -> None:
    """Makes a track of a box that was seen once, and may be moving in any direction."""
    for axis in range(4):
        track["value"][axis] = box["value"][axis]
        track["rate"][axis] = track["flow"][axis] = 0.0
        track["variance"][axis] = box_variance(box, axis)
        track["covariance"][axis] = 0.0
        track["rate_variance"][axis] = FIRST_SPEED[axis] ** 2
    track["score"] = box["score"]
    track["evidence"] = track["detections"] = track["age_s"] = 0.0
    track["id"] = UNCONFIRMED
    track["misses"] = track["serial"] = 0
    track["follows_travel"] = False


@compiled
def predict(track: Record, seconds: float) -> None:
    """Moves a track ahead at a constant velocity in space: what comes nearer grows, and speeds up in the image."""
    value = track["value"]
    rate = track["rate"]
    if track["misses"]:
        rate[WIDTH] *= math.exp(-seconds / _GROWTH_FADES_S)
        rate[HEIGHT] *= math.exp(-seconds / _GROWTH_FADES_S)
    zoom = 1 / min(max(1 - PERSPECTIVE * rate[HEIGHT] * seconds, 0.5), 2.0)
    for axis in range(2):
        value[axis] += rate[axis] * seconds * zoom
        rate[axis] *= zoom * zoom
        growth = rate[axis + 2] * seconds * math.sqrt(zoom)
        value[axis + 2] *= math.exp(min(max(growth, -1.0), 1.0))
        rate[axis + 2] *= zoom
    for axis in range(4):
        noise = _ACCELERATION[axis] ** 2 * seconds
        drift = track["rate_variance"][axis] * seconds
        track["variance"][axis] += seconds * (2 * track["covariance"][axis] + drift + noise * seconds / 3)
        track["covariance"][axis] += drift + noise * seconds / 2
        track["rate_variance"][axis] += noise


@compiled
def correct(track: Record, box: Record) -> None:
    """Moves a track towards its box, with a Kalman filter for each of x, y and the logarithms of the sides."""
    value = track["value"]
    seen = box["value"]
    for axis in range(4):
        noise = box_variance(box, axis)
        spread = track["variance"][axis] + noise
        gain = track["variance"][axis] / spread
        rate_gain = track["covariance"][axis] / spread
        if axis < 2:
            surprise = seen[axis] - value[axis]
            value[axis] += gain * surprise
        else:
            surprise = math.log(seen[axis] / value[axis])
            value[axis] *= math.exp(gain * surprise)
        track["rate"][axis] += rate_gain * surprise
        track["rate_variance"][axis] -= rate_gain * track["covariance"][axis]
        track["variance"][axis] = gain * noise
        track["covariance"][axis] = rate_gain * noise


@compiled_helper
def count_detection(track: Record, box: Record) -> None:
    """Notes that a track has been seen, and confirms it if its boxes have been sure enough, or steady enough."""
    track["class_id"] = box["class_id"]
    track["score"] += _SCORE_GAIN * (box["score"] - track["score"])
    track["gap_s"] = track["unseen_s"] if track["misses"] else 0.0
    track["unseen_s"] = 0.0
    track["misses"] = 0
    if box["cover"] < _CLEAR_COVER or track["age_s"] == 0:
        track["detections"] += 1.0 if box["is_strong"] else 0.5
    else:
        track["detections"] += _COVERED_DETECTION
    if track["id"] == UNCONFIRMED and box["is_strong"]:
        evidence = min(max(0.5 * (box["score"] / _SURE_SCORE) ** 4, _LEAST_EVIDENCE), 0.9)
        track["evidence"] += evidence * (1 - box["cover"] * (1 - box["score"]))
        is_steady = track["age_s"] >= _STEADY_S and track["detections"] >= _STEADY_DETECTIONS
        if track["evidence"] >= 1 or is_steady:
            track["id"] = NEEDS_ID


@compiled_helper
def is_alive(track: Record, lifetime_s: float) -> bool:
    """Whether a track still waits for a box. An unconfirmed one may miss a frame, but not most frames."""
    if track["id"] == UNCONFIRMED:
        is_lost = track["misses"] > 1 and track["unseen_s"] > _UNCONFIRMED_LIFETIME_S
        if is_lost or track["detections"] <= 0:
            return False
    return bool(track["unseen_s"] <= lifetime_s)
