"""A camera's calibration and lens, and the map between an image's pixels and directions that follows from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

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

_SHAPE_TOLERANCE = 0.02  # a scaled copy's sides are rounded, as 848 x 480 is from 1280 x 720
_LARGEST_NUMBER = 1e9
_FOCAL_LENGTHS = (0.08, 200.0)
"""As multiples of the image's longer side: a pinhole's view of 162 degrees, and one of 0.3."""
_MAX_PIXEL_ASPECT = 2.5
_MAX_OFF_CENTRE = 0.11
"""Of the principal point, as a share of each side. A crop moves it along one axis, and a wrong size along both."""
_USUAL_SIZES = (
    *((320, 240), (424, 240), (640, 360), (640, 400), (640, 480), (800, 600), (848, 480), (960, 540), (1024, 768)),
    *((1280, 720), (1280, 800), (1280, 960), (1280, 1024), (1920, 1080), (1920, 1200)),
)
_MAX_BASELINE_M = 2.0
_BASELINES_MM = (30, 1000)
"""A smaller number may as well be centimetres, or squares of the checkerboard."""


class Lens:
    """Maps directions to the image plane at a focal length of 1, and back, by OpenCV's formulas.

    A polynomial describes the lens only as far out as the calibration's target was seen, and then often turns back.
    From the knee before that turn, the radius grows in proportion to the angle, so each pixel has one direction.

    Args:
        model: A CameraInfo's `distortion_model`.
        coefficients: Its `d`.
        reach: How far the image's corners are from the axis, on the image plane. A polynomial that rises all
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
                "is not supported. Use the rectified image, or calibrate the camera with another model. "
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
        """The tangential and thin-prism terms. They stop growing at the knee, or they would fold the image too."""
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


@dataclass(frozen=True)
class CameraInfo:
    """A `sensor_msgs/CameraInfo` without its stamp, so that equal calibrations are equal."""

    frame_id: str
    width: int
    height: int
    distortion_model: str
    d: tuple[float, ...]
    k: tuple[float, ...]
    r: tuple[float, ...]
    p: tuple[float, ...]
    binning: tuple[int, int] = (0, 0)
    roi: tuple[int, int, int, int] = (0, 0, 0, 0)
    """Left, top, width and height, in pixels of the calibrated size. All zero means the whole."""

    def of_rectified(self) -> "CameraInfo":
        """The calibration of the rectified images, for a reader who takes them for raw ones."""
        matrix = (*self.p[0:3], *self.p[4:7], *self.p[8:11]) if self.p[0] else self.k
        return replace(self, distortion_model="plumb_bob", d=(0.0,) * 5, k=matrix)


@dataclass(frozen=True, eq=False)
class CameraModel:
    """The geometry of one camera's images of one size. As in OpenCV, the first pixel's centre is at (0, 0)."""

    frame_id: str
    width: int
    height: int
    matrix: Floats
    """The 3 x 3 pinhole approximation, in this image's pixels."""
    lens: Lens
    rotation: Floats
    """Turns vectors of the optical frame to the image's own axes. Only rectification makes them differ."""
    origin: Floats
    """Where rays start, in the optical frame. Only the baseline of a stereo pair's second camera moves it."""

    @classmethod
    def of(cls, info: CameraInfo, width: int, height: int, is_rectified: bool) -> "CameraModel":
        """The model of a raw or rectified image of this size. Raises `GeometryError` if it cannot be right."""
        uses_projection = bool(info.p[0]) and (is_rectified or not (info.k[0] or any(info.d)))
        calibrated = np.reshape(info.p, (3, 4))[:, :3] if uses_projection else np.reshape(info.k, (3, 3))
        numbers = np.abs([*calibrated.flat, *(() if is_rectified else info.d)])
        if not ((numbers < _LARGEST_NUMBER).all() and calibrated[0, 0] > 0 and calibrated[1, 1] > 0):
            raise _uncalibrated(info, "has no focal length, or a number that is not finite")
        calibrated = np.array([calibrated[0], [0, *calibrated[1, 1:]], [0, 0, 1]], np.float64)
        matrix = _to_image(info, width, height) @ calibrated
        _check_matrix(info, calibrated, width, height)
        lens = Lens() if is_rectified else Lens(info.distortion_model, info.d, _reach(matrix, width, height))
        rotation = _rectification(info) if uses_projection else np.eye(3)
        return cls(info.frame_id, width, height, matrix, lens, rotation, _stereo_origin(info))

    def directions(self, pixels: ArrayLike) -> Floats:
        """A unit vector in the optical frame for each of N x 2 pixels. A fisheye's may point backwards."""
        (fx, skew, cx), (_, fy, cy), _ = self.matrix.tolist()
        at = np.asarray(pixels, np.float64)
        vectors = np.empty((*at.shape[:-1], 3))
        with np.errstate(all="ignore"):
            down = (at[..., 1] - cy) / fy
            x, y, z = self.lens.undistort((at[..., 0] - cx - skew * down) / fx, down)
            length = np.sqrt(x * x + y * y + z * z)
            for axis, part in enumerate((x, y, z)):
                vectors[..., axis] = part / length
        return vectors @ self.rotation

    def rays(self, pixels: ArrayLike) -> Floats:
        """A vector with z = 1 in the optical frame for each of N x 2 pixels, or NaN where there is none."""
        vectors = self.directions(pixels)
        return vectors / np.where(vectors[..., 2:] > 0, vectors[..., 2:], np.nan)

    def project(self, points: ArrayLike) -> Floats:
        """The pixels of N x 3 points of the optical frame: the inverse of `directions`, or NaN behind the lens."""
        with np.errstate(all="ignore"):
            turned = (np.asarray(points) - self.origin) @ self.rotation.T
            return np.stack(self.columns_and_rows(turned[..., 0], turned[..., 1], turned[..., 2]), axis=-1)

    def columns_and_rows(self, x: Floats, y: Floats, z: Floats) -> tuple[Floats, Floats]:
        """The pixels of points that are given from `origin`, along the image's own axes."""
        (fx, skew, cx), (_, fy, cy), _ = self.matrix.tolist()
        x, y = self.lens.distort(x, y, z)
        return fx * x + skew * y + cx, fy * y + cy


def _to_image(info: CameraInfo, width: int, height: int) -> Floats:
    """The 3 x 3 matrix from pixels of the calibrated size to those of the image."""
    left, top, roi_width, roi_height = info.roi
    bin_x, bin_y = (max(binning, 1) for binning in info.binning)
    binned_width = (roi_width or info.width or width * bin_x) // bin_x
    binned_height = (roi_height or info.height or height * bin_y) // bin_y
    if min(width, height, binned_width, binned_height) < 1 or (
        abs(width * binned_height / (height * binned_width) - 1) > _SHAPE_TOLERANCE
    ):
        raise GeometryError(
            "bad_camera_info",
            f"the image is {width} x {height} px, but the CameraInfo of {info.frame_id!r} describes "
            f"{binned_width} x {binned_height} px, which is another shape. Use the CameraInfo that belongs to this "
            "topic, or calibrate the camera at this size.",
        )
    # Binning only divides, as ROS defines it. Scaling keeps the image's outer edges in place, as resizing does.
    x = width / binned_width
    y = height / binned_height
    scaling = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])
    return scaling @ np.array([[1 / bin_x, 0, -left / bin_x], [0, 1 / bin_y, -top / bin_y], [0, 0, 1]])


def _check_matrix(info: CameraInfo, matrix: Floats, width: int, height: int) -> None:
    """Refuses a camera matrix that is a placeholder, or that was made for another size than the CameraInfo states."""
    (fx, _, cx), (_, fy, cy), _ = matrix.tolist()
    left, top, roi_width, roi_height = info.roi
    width = info.width or left + (roi_width or width * max(info.binning[0], 1))
    height = info.height or top + (roi_height or height * max(info.binning[1], 1))
    shortest, longest = (share * max(width, height) for share in _FOCAL_LENGTHS)
    if not shortest <= min(fx, fy) <= max(fx, fy) <= min(longest, _MAX_PIXEL_ASPECT * min(fx, fy)):
        fault = f"has focal lengths of {fx:.4g} and {fy:.4g} px, which no lens has at {width} x {height} px"
        raise _uncalibrated(info, fault)
    is_inside = 0 < cx < width and 0 < cy < height
    is_whole = (roi_width or width, roi_height or height) == (width, height)
    if is_whole and (not is_inside or _is_centre_of_another_size(cx, cy, width, height)):
        raise GeometryError(
            "bad_camera_info",
            f"the CameraInfo of {info.frame_id!r} is for {width} x {height} px, but its principal point "
            f"({cx:.0f}, {cy:.0f}) is the middle of {2 * cx + 1:.0f} x {2 * cy + 1:.0f} px. Calibrate the camera at "
            "this size. If the image is a crop, give the whole image's calibration, and the crop as its roi.",
        )


def _is_centre_of_another_size(cx: float, cy: float, width: int, height: int) -> bool:
    offsets = (cx + 0.5) / width - 0.5, (cy + 0.5) / height - 0.5
    if min(offsets) > _MAX_OFF_CENTRE or max(offsets) < -_MAX_OFF_CENTRE:
        return True
    if (width, height) not in _USUAL_SIZES or max(map(abs, offsets)) < 0.8 * _MAX_OFF_CENTRE:
        return False
    return any(math.hypot(cx - across / 2, cy - down / 2) < 0.01 * across for across, down in _USUAL_SIZES)


def _reach(matrix: Floats, width: int, height: int) -> float:
    """How far the image's furthest corner is from the axis, at a focal length of 1."""
    (fx, _, cx), (_, fy, cy), _ = matrix.tolist()
    return math.hypot(max(cx, width - cx) / fx, max(cy, height - cy) / fy)


def _rectification(info: CameraInfo) -> Floats:
    if not any(info.r):  # some drivers leave it zero
        return np.eye(3)
    rotation = np.reshape(info.r, (3, 3)).astype(np.float64)
    if not ((abs(rotation) < 2).all() and np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-2)):
        raise _uncalibrated(info, "has a matrix r that is no rotation")
    return rotation


def _stereo_origin(info: CameraInfo) -> Floats:
    """Where `p` puts the camera, in metres. That holds for its raw images as for its rectified ones."""
    fx, skew, cx, tx, _, fy, cy, ty, _, _, _, tz = info.p
    if not (fx and fy and (tx or ty or tz)):
        return np.zeros(3)
    down = (ty - cy * tz) / fy
    shift = (tx - skew * down - cx * tz) / fx, down, tz
    baseline = math.hypot(*shift)
    is_millimetres = _BASELINES_MM[0] <= baseline <= _BASELINES_MM[1]
    if not (baseline <= _MAX_BASELINE_M or is_millimetres):
        raise GeometryError(
            "bad_camera_info",
            f"the matrix p in the CameraInfo of {info.frame_id!r} has a stereo baseline of {baseline:.4g} m. "
            "Calibrate the camera again, and give the size of the checkerboard's squares in metres.",
        )
    return -_rectification(info).T @ shift / (1000 if is_millimetres else 1)


def _uncalibrated(info: CameraInfo, fault: str) -> GeometryError:
    return GeometryError(
        "not_calibrated",
        f"the CameraInfo of {info.frame_id!r} {fault}. Calibrate the camera, for example with camera_calibration, "
        "and give the file to its driver.",
    )
