"""How tracked boxes move in the picture: a constant-velocity Kalman filter for each of x, y, width and height.

A numpy call costs more than its arithmetic here, so all tracks share one array of the shape (6, 4, tracks), which one
call can gather from. A frame's boxes are laid out as its first three planes.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

VALUE, VARIANCE, NOTES, RATE, COVARIANCE, RATE_VARIANCE = range(6)
CLASS, TRUST, EVIDENCE, UNSEEN_S = range(4)
"""The rows of the plane `NOTES`. `TRUST` follows the scores, and an `EVIDENCE` of 1 confirms a track."""

# These are in box sizes and seconds, so that resolution, distance and frame rate do not matter.
DETECTOR_NOISE = 0.2**2
_FIRST_SPEED = np.array([[5.0], [2.0], [0.4], [0.4]]) ** 2
_ACCELERATION = np.array([[0.8], [0.2], [0.1], [0.1]]) ** 2
_GROWTH_FADES_S = 0.3
_SHIFT_FADES_S = 0.7

_CENTRE_AND_SIZE = np.array([[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [-1, 0, 1, 0], [0, -1, 0, 1]])
_SIDES = np.array([2, 3, 2, 3])
_SIDE_MIDDLES = np.array([[-0.5, 0.5, 0, 0], [0, 0, -0.5, 0.5]])[..., None]
_FAR_OUTSIDE = 1e6


def squared_size(boxes: Floats) -> Floats:
    """The square of each coordinate's unit of length, which lies between its own side and the mean of both."""
    return boxes.take(_SIDES, 0) * np.sqrt(boxes[2] * boxes[3])


def measure(xyxy: NDArray[np.floating], score: Floats) -> Floats:
    """The first three planes for a frame's boxes, with empty notes. Weak boxes stray further from their objects."""
    seen = np.zeros((3, 4, len(score)))
    seen[VALUE] = _CENTRE_AND_SIZE.dot(xyxy.T)
    sides = seen[VALUE, 2:]
    np.maximum(sides, 1.0, out=sides)
    seen[VARIANCE] = squared_size(seen[VALUE]) * (DETECTOR_NOISE / score)
    return seen


def start(seen: Floats) -> Floats:
    """The state of boxes that were seen once, and may be moving in any direction."""
    state = np.zeros((6, *seen.shape[1:]))
    state[:RATE], state[RATE_VARIANCE] = seen, _FIRST_SPEED * squared_size(seen[VALUE])
    return state


def predict(state: Floats, seconds: float) -> None:
    """Moves the state ahead in time. A lost track stops growing, as its last boxes were often cut by what hid it."""
    noise = squared_size(state[VALUE]) * (_ACCELERATION * seconds)
    state[RATE, 2:] *= np.where(state[NOTES, UNSEEN_S], np.exp(-seconds / _GROWTH_FADES_S), 1.0)
    transition = np.eye(6)
    transition[VALUE, RATE] = transition[COVARIANCE, RATE_VARIANCE] = seconds
    transition[VARIANCE, COVARIANCE], transition[VARIANCE, RATE_VARIANCE] = 2 * seconds, seconds**2
    noise_share = np.array([0, seconds**2 / 3, 0, 0, seconds / 2, 1])
    state[:] = (transition.dot(state.reshape(6, -1)) + noise_share[:, None] * noise.ravel()).reshape(state.shape)
    sides = state[VALUE, 2:]
    np.maximum(sides, 1.0, out=sides)


def correct(state: Floats, seen: Floats) -> None:
    """Moves each track towards its box."""
    variance, covariance = state[VARIANCE], state[COVARIANCE]
    spread, surprise = variance + seen[VARIANCE], seen[VALUE] - state[VALUE]
    gain, rate_gain = variance / spread, covariance / spread
    state[VALUE] += gain * surprise
    state[RATE] += rate_gain * surprise
    state[RATE_VARIANCE] -= rate_gain * covariance
    state[VARIANCE], state[COVARIANCE] = gain * seen[VARIANCE], rate_gain * seen[VARIANCE]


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
