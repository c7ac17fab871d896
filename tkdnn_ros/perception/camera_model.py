"""A camera's calibration, its checks, and the geometry of its images that follows from it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.objects import Floats, Records
from tkdnn_ros.perception.optics import Lens, directions_of, optics_of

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

    @property
    def lens(self) -> Lens:
        """That of its raw images."""
        return Lens(self.distortion_model, self.d)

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
        lens = Lens() if is_rectified else info.lens
        lens.check()
        rotation = _rectification(info) if uses_projection else np.eye(3)
        return cls(info.frame_id, width, height, matrix, lens, rotation, _stereo_origin(info))

    @cached_property
    def optics(self) -> Records:
        """All of it for compiled loops. Tracks do without."""
        reach = _reach(self.matrix, self.width, self.height)
        return optics_of(self.matrix, self.rotation, self.origin, self.lens, reach)

    def directions(self, pixels: ArrayLike) -> Floats:
        """A unit vector in the optical frame for each of N x 2 pixels. A fisheye's may point backwards."""
        at = np.array(pixels, np.float64, order="C")
        return directions_of(self.optics, at.reshape(-1, 2)).reshape(*at.shape[:-1], 3)

    def rays(self, pixels: ArrayLike) -> Floats:
        """A vector with z = 1 in the optical frame for each of N x 2 pixels, or NaN where there is none."""
        vectors = self.directions(pixels)
        return vectors / np.where(vectors[..., 2:] > 0, vectors[..., 2:], np.nan)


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
