"""How tracked boxes move in the picture: a constant-velocity Kalman filter for each of x, y, width and height.

Boxes are arrays of shape (4, boxes). A state has the shape (5, 4, tracks): values, their rates, and three covariances.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

VALUE, RATE, VALUE_VARIANCE, COVARIANCE, RATE_VARIANCE = range(5)

# Standard deviations in box sizes and seconds, so that resolution, distance and frame rate do not matter.
_DETECTOR_NOISE = 0.2
_FIRST_SPEED = np.array([[5.0], [2.0], [0.4], [0.4]])
_ACCELERATION = np.array([[0.8], [0.2], [0.1], [0.1]])
_GROWTH_FADES_S = 0.3
_SHIFT_FADES_S = 1.0
_SIDE_MIDDLES = np.array([[-0.5, 0.5, 0, 0], [0, 0, -0.5, 0.5]])[..., None]
_FAR_OUTSIDE = 1e6


def centred(xyxy: NDArray[np.floating]) -> Floats:
    """Turns rows of corners into columns of x, y, width and height. Each side is at least a pixel."""
    corners = xyxy.T.astype(np.float64, order="C")
    return np.concatenate([(corners[:2] + corners[2:]) / 2, np.maximum(corners[2:] - corners[:2], 1.0)])


def detector_variance(boxes: Floats, score: Floats | float) -> Floats:
    """How far the detector's boxes stray from their objects. Weak boxes stray further."""
    return _squared_size(boxes) * (_DETECTOR_NOISE**2 / score)


def start(boxes: Floats, variance: Floats) -> Floats:
    """The state of boxes that were seen once, and may be moving in any direction."""
    state = np.zeros((5, *boxes.shape))
    state[VALUE], state[VALUE_VARIANCE], state[RATE_VARIANCE] = boxes, variance, _FIRST_SPEED**2 * _squared_size(boxes)
    return state


def predict(state: Floats, seconds: float, is_lost: NDArray[np.bool_]) -> None:
    """Moves the state ahead in time. A lost track stops growing, as its last boxes were often cut by what hid it."""
    value, rate, value_variance, covariance, rate_variance = state
    noise = _ACCELERATION**2 * seconds * _squared_size(value)
    rate[2:] *= np.exp(is_lost * (-seconds / _GROWTH_FADES_S))
    value += seconds * rate
    np.maximum(value[2:], 1.0, out=value[2:])
    value_variance += seconds * (2 * covariance + seconds * (rate_variance + noise / 3))
    covariance += seconds * (rate_variance + noise / 2)
    rate_variance += noise


def correct(state: Floats, tracks: NDArray[np.intp], boxes: Floats, variance: Floats) -> None:
    """Moves some tracks towards their boxes."""
    value, rate, value_variance, covariance, rate_variance = chosen = state.take(tracks, 2)
    spread, surprise = value_variance + variance, boxes - value
    gain, rate_gain = value_variance / spread, covariance / spread
    value += gain * surprise
    rate += rate_gain * surprise
    rate_variance -= rate_gain * covariance
    chosen[VALUE_VARIANCE:RATE_VARIANCE] *= 1 - gain
    state[..., tracks] = chosen


def shift(state: Floats, pixels: Floats, seconds: float) -> None:
    """Moves all tracks alike. A part goes into their speed, since a camera that turns tends to go on turning."""
    state[VALUE, :2] += pixels
    state[RATE, :2] += pixels / (_SHIFT_FADES_S + seconds)


def turn(state: Floats, warp: Floats) -> NDArray[np.bool_]:
    """Moves the state through a homography, and tells which tracks are still in front of the camera."""
    # The middles of the sides are moved, since the bounds of the corners would grow with every roll.
    x, y = state[VALUE, :2, None] + _SIDE_MIDDLES * state[VALUE, 2:, None]
    # A homography's sign is free. That of a rotation has a positive determinant.
    columns = (warp * np.sign(np.linalg.det(warp))).T[..., None, None]
    moved = columns[0] * x + columns[1] * y + columns[2]
    with np.errstate(all="ignore"):
        points = moved[:2] / moved[2]
        state[VALUE, :2] = points.sum(1) / 4
        state[VALUE, 2:] = np.maximum(np.hypot(*(points[:, 1::2] - points[:, ::2])), 1.0)
        return (moved[2] > 0).all(0) & (np.abs(state[VALUE]) < _FAR_OUTSIDE).all(0)


def _squared_size(boxes: Floats) -> Floats:
    """The square of each coordinate's unit of length, which lies between its own side and the mean of both."""
    sides = boxes[2:] * np.sqrt(boxes[2] * boxes[3])
    return np.concatenate([sides, sides])
