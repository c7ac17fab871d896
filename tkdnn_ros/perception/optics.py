"""The map between an image's pixels and directions, by OpenCV's formulas, in a form that compiled loops can use.

A polynomial describes the lens only as far out as the calibration's target was seen, and then often turns back.
From the knee before that turn, the radius grows in proportion to the angle, so each pixel has one direction.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tkdnn_ros.errors import GeometryError, suggest
from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.objects import Floats, Records

_COEFFICIENTS = {"plumb_bob": 14, "rational_polynomial": 14, "equidistant": 4}  # drivers mix up the first two names
_FISHEYES = ("equidistant", "fisheye")
_WIDEST_PINHOLE = math.radians(89)  # from the axis
_WIDEST_FISHEYE = math.radians(135)
_TABLE_STEP = math.radians(0.04)
_TABLE_ROWS = math.ceil(_WIDEST_FISHEYE / _TABLE_STEP) + 2
_FLATTEST_SLOPE = 0.5
"""Of the radius over the angle, as a share of its mean slope. A flatter polynomial is about to turn back."""
_STEEPEST_SLOPE = 3.0
"""The same, as a multiple of a pinhole's. A steeper polynomial is near a pole."""
_GLITCH_ROWS = 50
"""A rational polynomial's pole may all but cancel a zero. After fewer rows than these, it describes the lens again."""
_REACH_MARGIN = 1.02  # the decentring moves a corner by less
_MAX_ROUNDS = 20
_PRECISION = 1e-7

OPTICS = np.dtype(
    [
        ("matrix", "f8", (3, 3)),  # these three as in `CameraModel`
        ("rotation", "f8", (3, 3)),
        ("origin", "f8", 3),
        ("is_ideal", "?"),  # and then the rest is not used
        ("is_fisheye", "?"),
        ("is_decentred", "?"),
        ("radial", "f8", 6),
        ("decentring", "f8", 6),  # the tangential and thin-prism terms
        ("tilt", "f8", (3, 3)),  # the homography of a sensor that is not square to the axis
        ("untilt", "f8", (3, 3)),
        ("widest", "f8"),  # the angle from the axis beyond which the lens sees nothing
        ("knee", "f8"),
        ("knee_tangent", "f8"),
        ("outer_slope", "f8"),
        ("rows", "i8"),  # in use, of the table of angles and their radii on the image plane
        ("angles", "f8", _TABLE_ROWS),
        ("radii", "f8", _TABLE_ROWS),
    ],
    align=True,
)
"""One camera's matrix and lens. It is passed as an array of one."""


class Lens(NamedTuple):
    """A CameraInfo's `distortion_model`, and its `d`. By default it is a pinhole."""

    model: str = ""
    coefficients: tuple[float, ...] = ()

    @property
    def is_ideal(self) -> bool:
        """Whether it is a pinhole. A fisheye is none even with no coefficients."""
        return self.model not in _FISHEYES and not any(self.coefficients)

    def check(self) -> None:
        """Raises `GeometryError` if its model is not supported."""
        count = _COEFFICIENTS.get("equidistant" if self.model in _FISHEYES else self.model)
        if not self.is_ideal and (count is None or any(self.coefficients[count:])):
            raise GeometryError(
                "bad_camera_info",
                f"the CameraInfo has the distortion model {self.model[:40]!r} with {len(self.coefficients)} "
                "coefficients, which is not supported. Use the rectified image, or calibrate the camera with another "
                "model. " + suggest("", _COEFFICIENTS),
            )


def optics_of(matrix: Floats, rotation: Floats, origin: Floats, lens: Lens, reach: float) -> Records:
    """A camera's `OPTICS`.

    `reach` is how far the image's corners are from the axis, at a focal length of 1. A polynomial that rises all the
    way there is followed all the way.
    """
    optics = np.zeros(1, OPTICS)
    (record,) = optics
    record["matrix"] = matrix
    record["rotation"] = rotation
    record["origin"] = origin
    record["is_ideal"] = lens.is_ideal
    if lens.is_ideal:
        return optics
    d = [*lens.coefficients, *[0.0] * 14]
    is_fisheye = lens.model in _FISHEYES
    record["is_fisheye"] = is_fisheye
    record["radial"] = d[:6] if is_fisheye else [d[0], d[1], *d[4:8]]
    record["decentring"] = 0 if is_fisheye else [d[2], d[3], *d[8:12]]
    record["is_decentred"] = record["decentring"].any()
    record["tilt"] = _sensor_tilt(d[12], d[13])
    record["untilt"] = np.linalg.inv(record["tilt"])
    record["widest"] = _WIDEST_FISHEYE if is_fisheye else _WIDEST_PINHOLE
    with np.errstate(all="ignore"):
        angles, radii = _radius_table(optics, reach * _REACH_MARGIN)
    record["rows"] = len(angles)
    record["angles"][: len(angles)] = angles
    record["radii"][: len(radii)] = radii
    record["knee"] = angles[-2]
    record["knee_tangent"] = math.tan(angles[-2])
    record["outer_slope"] = radii[-2] / angles[-2]
    return optics


def _radius_table(optics: Records, reach: float) -> tuple[Floats, Floats]:
    """Angles and their rising radii up to the knee, and one last row for the widest angle."""
    is_fisheye = optics[0]["is_fisheye"]
    widest = optics[0]["widest"]
    angles = np.arange(_TABLE_STEP, widest, _TABLE_STEP)
    radii = _radii(optics, angles if is_fisheye else np.tan(angles))
    slopes = np.diff(radii, prepend=0.0) / _TABLE_STEP * angles / abs(radii)
    of_pinhole = 1.0 if is_fisheye else 2 * angles / np.sin(2 * angles)
    is_sound = (radii > 0) & (slopes > _FLATTEST_SLOPE) & (slopes < _STEEPEST_SLOPE * of_pinhole)
    is_sound[0] = True
    rising = np.logical_and.accumulate(slopes > 0)
    if (rising & (radii >= reach)).any():
        is_sound[: np.argmax(radii >= reach) + 1] = True
    rows = np.flatnonzero(is_sound)
    gaps = np.flatnonzero(np.diff(rows) > _GLITCH_ROWS)
    rows = rows[: gaps[0] + 1] if len(gaps) else rows
    rows = rows[radii[rows] >= np.maximum.accumulate(radii[rows])]
    outermost = radii[rows[-1]] * widest / angles[rows[-1]]
    return np.r_[0.0, angles[rows], widest], np.r_[0.0, radii[rows], outermost]


def _sensor_tilt(about_x: float, about_y: float) -> Floats:
    """The homography of OpenCV's last two coefficients."""
    cos_x, cos_y = np.cos([about_x, about_y])
    sin_x, sin_y = np.sin([about_x, about_y])
    turn_x = np.array([[1, 0, 0], [0, cos_x, sin_x], [0, -sin_x, cos_x]])
    turn_y = np.array([[cos_y, 0, -sin_y], [0, 1, 0], [sin_y, 0, cos_y]])
    turn = turn_y @ turn_x
    return np.array([[turn[2, 2], 0, -turn[0, 2]], [0, turn[2, 2], -turn[1, 2]], [0, 0, 1]]) @ turn


@compiled
def directions_of(optics: Records, pixels: Floats) -> Floats:
    """A unit vector in the optical frame for each of N x 2 pixels. A fisheye's may point backwards."""
    camera = optics[0]
    matrix = camera.matrix
    turn = camera.rotation
    directions = np.empty((len(pixels), 3))
    for row in range(len(pixels)):
        y = (pixels[row, 1] - matrix[1, 2]) / matrix[1, 1]
        x = (pixels[row, 0] - matrix[0, 2] - matrix[0, 1] * y) / matrix[0, 0]
        z = 1.0
        if not camera.is_ideal:
            x, y, z = _undistort(camera, x, y)
        scale = 1 / math.sqrt(x * x + y * y + z * z)
        for axis in range(3):
            directions[row, axis] = (x * turn[0, axis] + y * turn[1, axis] + z * turn[2, axis]) * scale
    return directions


@compiled
def pixel_of(camera: Any, x: float, y: float, z: float) -> tuple[float, float]:
    """The column and row of a point that is given from `origin` along the image's own axes. NaN behind the lens."""
    if camera.is_ideal:
        scale = 1 / z if z > 0 else np.nan
        x *= scale
        y *= scale
    else:
        x, y = _distort(camera, x, y, z)
    matrix = camera.matrix
    return matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2], matrix[1, 1] * y + matrix[1, 2]


@compiled_helper
def _distort(camera: Any, x: float, y: float, z: float) -> tuple[float, float]:
    """Where a point falls on the image plane, or NaN if the lens cannot see it."""
    off_axis = math.sqrt(x * x + y * y) + 1e-20
    tangent = off_axis / z
    if not camera.is_fisheye and 0 < tangent <= camera.knee_tangent:  # most points, and they need no angle
        radius = _radius(camera, tangent)
    else:
        tangent = camera.knee_tangent
        angle = math.atan2(off_axis, z)
        radius = camera.outer_slope * angle if angle <= camera.widest else np.nan
        if camera.is_fisheye and angle <= camera.knee:
            radius = _radius(camera, angle)
    cosine = x / off_axis
    sine = y / off_axis
    shift_x, shift_y = _shift(camera, tangent, cosine, sine)
    return _warp(camera.tilt, radius * cosine + shift_x, radius * sine + shift_y)


@compiled_helper
def _undistort(camera: Any, x: float, y: float) -> tuple[float, float, float]:
    """The unit vector towards what a place on the image plane shows."""
    x, y = _warp(camera.untilt, x, y)
    angle, cosine, sine = _polar(camera, x, y)
    for _ in range(_MAX_ROUNDS if camera.is_decentred else 0):
        before = angle
        shift_x, shift_y = _shift(camera, math.tan(min(angle, camera.knee)), cosine, sine)
        angle, cosine, sine = _polar(camera, x - shift_x, y - shift_y)
        if not abs(angle - before) > _PRECISION:
            break
    return math.sin(angle) * cosine, math.sin(angle) * sine, math.cos(angle)


@compiled_helper
def _polar(camera: Any, x: float, y: float) -> tuple[float, float, float]:
    """The angle from the axis, and the cosine and sine around it. A table cannot diverge, as an iteration does."""
    radius = math.sqrt(x * x + y * y) + 1e-20
    low = 0
    high = camera.rows - 1
    while high - low > 1:
        middle = (low + high) // 2
        if camera.radii[middle] <= radius:
            low = middle
        else:
            high = middle
    share = (radius - camera.radii[low]) / (camera.radii[high] - camera.radii[low])
    angle = camera.angles[low] + share * (camera.angles[high] - camera.angles[low])
    return camera.widest if angle > camera.widest else angle, x / radius, y / radius


@compiled
def _radii(optics: Records, ideal: Floats) -> Floats:
    radii = np.empty(len(ideal))
    for row in range(len(ideal)):
        radii[row] = _radius(optics[0], ideal[row])
    return radii


@compiled_helper
def _radius(camera: Any, ideal: float) -> float:
    """The radial polynomial. `ideal` is a ray's angle for a fisheye, and else that angle's tangent."""
    k = camera.radial
    s = ideal * ideal
    if camera.is_fisheye:
        return ideal * (1 + s * (k[0] + s * (k[1] + s * (k[2] + s * k[3]))))
    return ideal * (1 + s * (k[0] + s * (k[1] + s * k[2]))) / (1 + s * (k[3] + s * (k[4] + s * k[5])))


@compiled_helper
def _shift(camera: Any, tangent: float, cosine: float, sine: float) -> tuple[float, float]:
    """What the decentring adds. Callers stop `tangent` at the knee's, or this would fold the image too."""
    terms = camera.decentring
    s = tangent * tangent
    shared = 2 * (terms[1] * cosine + terms[0] * sine)
    across = shared * cosine + terms[1] + terms[2] + terms[3] * s
    down = shared * sine + terms[0] + terms[4] + terms[5] * s
    return s * across, s * down


@compiled_helper
def _warp(homography: Floats, x: float, y: float) -> tuple[float, float]:
    depth = homography[2, 0] * x + homography[2, 1] * y + homography[2, 2]
    scale = 1 / depth if depth > 0 else np.nan
    across = homography[0, 0] * x + homography[0, 1] * y + homography[0, 2]
    down = homography[1, 0] * x + homography[1, 1] * y + homography[1, 2]
    return across * scale, down * scale
