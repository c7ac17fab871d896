"""The Kalman filter of objects that keep their velocity. A state is x, y, z, vx, vy, vz, with a row for each object."""

import numpy as np

from tkdnn_ros.perception.objects import Floats

_AXES = np.diag([1.0, 1.0, 0.1])  # things move along the ground far more than up and down
_ACCELERATION = 0.15
"""For each metre of an object's length: how much its velocity's variance grows in a second, in m2/s2."""
_FIRST_SPEED = 2.5
"""For each metre of its length: the standard deviation of a new object's velocity, in m/s."""


def start(position: Floats, noise: Floats, size: Floats, lag_s: float) -> tuple[Floats, Floats]:
    """The mean and covariance of objects that were first seen `lag_s` ago."""
    covariance = np.zeros((len(position), 6, 6))
    covariance[:, :3, :3] = noise
    covariance[:, 3:, 3:] = (_FIRST_SPEED * _length(size)) ** 2 * _AXES
    return predict(np.hstack([position, np.zeros_like(position)]), covariance, size, lag_s)


def predict(mean: Floats, covariance: Floats, size: Floats, seconds: float) -> tuple[Floats, Floats]:
    """The states some seconds later."""
    step = np.eye(6) + seconds * np.eye(6, k=3)
    growth = np.kron([[seconds**3 / 3, seconds**2 / 2], [seconds**2 / 2, seconds]], _AXES)
    return mean @ step.T, step @ covariance @ step.T + _ACCELERATION * _length(size) * growth


def earlier_position(mean: Floats, covariance: Floats, lag_s: float) -> tuple[Floats, Floats]:
    """Where the objects were `lag_s` ago, and the covariance of that."""
    look_back = _look_back(lag_s)
    return mean @ look_back.T, look_back @ covariance @ look_back.T


def correct(mean: Floats, covariance: Floats, position: Floats, noise: Floats, lag_s: float) -> tuple[Floats, Floats]:
    """The states, given where the objects were seen `lag_s` ago."""
    expected, spread = earlier_position(mean, covariance, lag_s)
    shared = covariance @ _look_back(lag_s).T
    gain = shared @ np.linalg.inv(spread + noise)
    corrected = covariance - gain @ shared.transpose(0, 2, 1)
    return mean + (gain @ (position - expected)[..., None])[..., 0], (corrected + corrected.transpose(0, 2, 1)) / 2


def body_spread(size: Floats) -> Floats:
    """The covariance between the centres that two views of one body give."""
    return (0.25 * size.max(axis=1, initial=0.4)[:, None, None]) ** 2 * np.diag([0.25, 0.25, 1.0])


def squared_distance(offset: Floats, covariance: Floats) -> Floats:
    """The squared Mahalanobis length of each offset."""
    return (offset * np.linalg.solve(covariance, offset[..., None])[..., 0]).sum(axis=1)


def _look_back(lag_s: float) -> Floats:
    return np.eye(3, 6) - lag_s * np.eye(3, 6, k=3)


def _length(size: Floats) -> Floats:
    """Longer things are faster. Anything small counts as a metre long."""
    return np.maximum(size[:, 0], 1.0)[:, None, None]
