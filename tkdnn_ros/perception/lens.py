"""Lens distortion, in the three models that a CameraInfo can name."""

import math
from collections.abc import Sequence

import numpy as np

from tkdnn_ros.errors import GeometryError, suggest
from tkdnn_ros.perception.objects import Floats

_COEFFICIENTS = {"plumb_bob": 14, "rational_polynomial": 14, "equidistant": 4}  # drivers mix up the first two names
_WIDEST_PINHOLE = math.radians(89)  # from the axis
_WIDEST_FISHEYE = math.radians(135)
_TABLE_STEP = math.radians(0.04)
_FLATTEST_SLOPE = 0.5
"""Of the radius over the angle, as a share of its mean slope. A flatter polynomial is about to turn back."""
_STEEPEST_SLOPE = 3.0
"""The same, as a multiple of a pinhole's. A steeper polynomial is near a pole."""
_GLITCH_ROWS = 50
"""A rational polynomial's pole may all but cancel a zero. After fewer rows than these, it describes the lens again."""
_REACH_MARGIN = 1.02  # the decentring moves a corner by less
_MAX_ROUNDS = 20
_PRECISION = 1e-7


class Lens:
    """Maps directions to the image plane at a focal length of 1, and back, by OpenCV's formulas.

    A polynomial describes the lens only as far out as the calibration's target was seen, and then often turns back.
    From the knee before that turn, the radius grows in proportion to the angle, so each pixel has one direction.

    Args:
        model: A CameraInfo's `distortion_model`.
        coefficients: Its `d`.
        reach: How far the picture's corners are from the axis, on the image plane. A polynomial that rises all
            the way there is followed all the way.
    """

    def __init__(self, model: str = "", coefficients: Sequence[float] = (), reach: float = 0.0) -> None:
        self._is_fisheye = model in ("equidistant", "fisheye")
        self.is_ideal = not has_distortion(model, coefficients)
        if self.is_ideal:
            return
        count = _COEFFICIENTS.get("equidistant" if self._is_fisheye else model)
        if count is None or any(coefficients[count:]):
            raise GeometryError(
                "bad_camera_info",
                f"the CameraInfo has the distortion model {model[:40]!r} with {len(coefficients)} coefficients, which "
                "is not supported. Use the rectified picture, or calibrate the camera with another model. "
                + suggest("", _COEFFICIENTS),
            )
        d = [*coefficients, *[0.0] * 14]
        self._radial = d[:4] if self._is_fisheye else [d[0], d[1], *d[4:8]]
        self._decentring = [] if self._is_fisheye else [d[2], d[3], *d[8:12]]
        self._tilt = _sensor_tilt(d[12], d[13]) if any(d[12:14]) else None
        self._widest = _WIDEST_FISHEYE if self._is_fisheye else _WIDEST_PINHOLE
        with np.errstate(all="ignore"):
            self._angles, self._radii = self._radius_table(reach * _REACH_MARGIN)
        self._knee = float(self._angles[-2])
        self._outer_slope = float(self._radii[-2]) / self._knee

    def distort(self, x: Floats, y: Floats, z: Floats) -> tuple[Floats, Floats]:
        """Where points fall on the image plane, or NaN for those that the lens cannot see."""
        if self.is_ideal:
            z = np.where(z > 0, z, np.nan)
            return x / z, y / z
        off_axis = np.sqrt(x * x + y * y) + 1e-20
        angle = np.arctan2(off_axis, z)
        angle = np.where(angle <= self._widest, angle, np.nan)
        radius = np.where(angle <= self._knee, self._radius(angle), self._outer_slope * angle)
        cosine = x / off_axis
        sine = y / off_axis
        x = radius * cosine
        y = radius * sine
        if any(self._decentring):
            shift_x, shift_y = self._shift(angle, cosine, sine)
            x += shift_x
            y += shift_y
        return (x, y) if self._tilt is None else _warp(self._tilt, x, y)

    def undistort(self, x: Floats, y: Floats) -> tuple[Floats, Floats, Floats | float]:
        """A vector, of any length, towards what each place on the image plane shows."""
        if self.is_ideal:
            return x, y, 1.0
        if self._tilt is not None:
            x, y = _warp(np.linalg.inv(self._tilt).astype(float), x, y)
        angle, cosine, sine = self._polar(x, y)
        for _ in range(_MAX_ROUNDS if any(self._decentring) else 0):
            before = angle
            shift_x, shift_y = self._shift(angle, cosine, sine)
            angle, cosine, sine = self._polar(x - shift_x, y - shift_y)
            if not (abs(angle - before) > _PRECISION).any():
                break
        off_axis = np.sin(angle)
        return off_axis * cosine, off_axis * sine, np.cos(angle)

    def _polar(self, x: Floats, y: Floats) -> tuple[Floats, Floats, Floats]:
        """The angle from the axis, and the cosine and sine around it. A table cannot diverge, as an iteration does."""
        radius = np.sqrt(x * x + y * y) + 1e-20
        return np.interp(radius, self._radii, self._angles), x / radius, y / radius

    def _radius(self, angle: Floats) -> Floats:
        """The radial polynomial: how far from the axis a ray at this angle meets the image plane."""
        k = self._radial
        if self._is_fisheye:
            s = angle * angle
            return angle * (1 + s * (k[0] + s * (k[1] + s * (k[2] + s * k[3]))))
        ideal = np.tan(angle)
        s = ideal * ideal
        radius = ideal * (1 + s * (k[0] + s * (k[1] + s * k[2])))
        return radius / (1 + s * (k[3] + s * (k[4] + s * k[5]))) if any(k[3:]) else radius

    def _shift(self, angle: Floats, cosine: Floats, sine: Floats) -> tuple[Floats, Floats]:
        """The tangential and thin-prism terms. They stop growing at the knee, or they would fold the picture too."""
        p1, p2, s1, s2, s3, s4 = self._decentring
        s = np.tan(np.minimum(angle, self._knee)) ** 2
        shared = 2 * (p2 * cosine + p1 * sine)
        return s * (shared * cosine + p2 + s1 + s2 * s), s * (shared * sine + p1 + s3 + s4 * s)

    def _radius_table(self, reach: float) -> tuple[Floats, Floats]:
        """Angles and their rising radii up to the knee, and one last row for the widest angle."""
        angles = np.arange(_TABLE_STEP, self._widest, _TABLE_STEP)
        radii = self._radius(angles)
        slopes = np.diff(radii, prepend=0.0) / _TABLE_STEP * angles / abs(radii)
        of_pinhole = 1.0 if self._is_fisheye else 2 * angles / np.sin(2 * angles)
        is_sound = (radii > 0) & (slopes > _FLATTEST_SLOPE) & (slopes < _STEEPEST_SLOPE * of_pinhole)
        is_sound[0] = True
        rising = np.logical_and.accumulate(slopes > 0)
        if (rising & (radii >= reach)).any():
            is_sound[: np.argmax(radii >= reach) + 1] = True
        rows = np.flatnonzero(is_sound)
        gaps = np.flatnonzero(np.diff(rows) > _GLITCH_ROWS)
        rows = rows[: gaps[0] + 1] if len(gaps) else rows
        rows = rows[radii[rows] >= np.maximum.accumulate(radii[rows])]
        outermost = radii[rows[-1]] * self._widest / angles[rows[-1]]
        return np.r_[0.0, angles[rows], self._widest], np.r_[0.0, radii[rows], outermost]


def has_distortion(model: str, coefficients: Sequence[float]) -> bool:
    """Whether a lens differs from a pinhole. A fisheye does even with no coefficients."""
    return model in ("equidistant", "fisheye") or any(coefficients)


def _sensor_tilt(about_x: float, about_y: float) -> Floats:
    """The homography of a sensor that is not square to the axis: OpenCV's last two coefficients."""
    cos_x, cos_y = np.cos([about_x, about_y])
    sin_x, sin_y = np.sin([about_x, about_y])
    turn_x = np.array([[1, 0, 0], [0, cos_x, sin_x], [0, -sin_x, cos_x]])
    turn_y = np.array([[cos_y, 0, -sin_y], [0, 1, 0], [sin_y, 0, cos_y]])
    turn = turn_y @ turn_x
    return np.array([[turn[2, 2], 0, -turn[0, 2]], [0, turn[2, 2], -turn[1, 2]], [0, 0, 1]]) @ turn


def _warp(homography: Floats, x: Floats, y: Floats) -> tuple[Floats, Floats]:
    across, down, scale = (a * x + b * y + c for a, b, c in homography.tolist())
    scale = np.where(scale > 0, scale, np.nan)
    return across / scale, down / scale
