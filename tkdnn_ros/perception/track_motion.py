"""How tracked boxes move in the picture: a constant-velocity Kalman filter for each of x, y, width and height.

A state is an array of shape (5, 4, tracks). Its planes are the value, its rate, and their three covariances.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

VALUE, RATE, VALUE_VARIANCE, COVARIANCE, RATE_VARIANCE = range(5)

# Standard deviations in box sizes, so that neither the resolution nor the distance matters.
_DETECTOR_NOISE = np.array([[0.06], [0.06], [0.12], [0.12]])
_FIRST_SPEED = np.array([[2.0], [0.5], [0.3], [0.3]])
_ACCELERATION = np.array([[0.6], [0.2], [0.1], [0.1]])


def centred(xyxy: NDArray[np.floating]) -> Floats:
    """Turns rows of corners into columns of x, y, width and height, each side being at least a pixel."""
    corners = xyxy.T.astype(np.float64)
    return np.concatenate([(corners[:2] + corners[2:]) / 2, np.maximum(corners[2:] - corners[:2], 1.0)])


def detector_variance(boxes: Floats) -> Floats:
    """How far the detector's boxes stray from the objects."""
    return _DETECTOR_NOISE**2 * (boxes[2] * boxes[3])


def start(boxes: Floats) -> Floats:
    """The state of boxes that were seen once, and may be moving in any direction."""
    state = np.zeros((5, *boxes.shape))
    state[VALUE] = boxes
    state[VALUE_VARIANCE] = detector_variance(boxes)
    state[RATE_VARIANCE] = _FIRST_SPEED**2 * (boxes[2] * boxes[3])
    return state


def predict(state: Floats, seconds: float) -> None:
    """Moves the state ahead in time."""
    value, rate, value_variance, covariance, rate_variance = state
    noise = _ACCELERATION**2 * seconds * (value[2] * value[3])
    value += seconds * rate
    np.maximum(value[2:], 1.0, out=value[2:])
    value_variance += seconds * (2 * covariance + seconds * (rate_variance + noise / 3))
    covariance += seconds * (rate_variance + noise / 2)
    rate_variance += noise


def corrected(state: Floats, boxes: Floats) -> Floats:
    """The state after each track has seen its box."""
    value, rate, value_variance, covariance, rate_variance = state
    spread = value_variance + detector_variance(boxes)
    gain, rate_gain, surprise = value_variance / spread, covariance / spread, boxes - value
    value += gain * surprise
    rate += rate_gain * surprise
    rate_variance -= rate_gain * covariance
    covariance *= 1 - gain
    value_variance *= 1 - gain
    return state


def turn(state: Floats, warp: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Moves the state through a homography, and tells which tracks are still in front of the camera."""
    x, y, width, height = state[VALUE]
    none = np.zeros_like(x)
    # The middles of the sides, since the bounds of turned corners would grow with every roll.
    points = np.array(
        [x + [-width / 2, width / 2, none, none], y + [none, none, -height / 2, height / 2], [none + 1] * 4]
    )
    # A homography's sign is free. That of a rotation has a positive determinant.
    moved = np.tensordot(warp * np.sign(np.linalg.det(warp)), points, 1)
    with np.errstate(all="ignore"):
        left, right, top, bottom = (moved[:2] / moved[2]).swapaxes(0, 1)
        sizes = np.maximum([np.hypot(*(right - left)), np.hypot(*(bottom - top))], 1.0)
        state[VALUE] = np.concatenate([(left + right + top + bottom) / 4, sizes])
        return (moved[2] > 0).all(0) & (np.abs(state[VALUE]) < 1e6).all(0)
