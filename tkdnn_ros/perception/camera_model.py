"""A camera's calibration, and the map between a picture's pixels and directions that follows from it."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.lens import Lens
from tkdnn_ros.perception.objects import Floats

_SHAPE_TOLERANCE = 0.02  # a scaled copy's sides are rounded, as 848 x 480 is from 1280 x 720
_LARGEST_NUMBER = 1e9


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
        """The calibration of the rectified pictures, for a reader who takes them for raw ones."""
        matrix = (*self.p[0:3], *self.p[4:7], *self.p[8:11]) if self.p[0] else self.k
        return replace(self, distortion_model="plumb_bob", d=(0.0,) * 5, k=matrix)


@dataclass(frozen=True, eq=False)
class CameraModel:
    """The geometry of one camera's pictures of one size. As in OpenCV, the first pixel's centre is at (0, 0)."""

    frame_id: str
    width: int
    height: int
    matrix: Floats
    """The 3 x 3 pinhole approximation, in this picture's pixels."""
    lens: Lens
    rotation: Floats
    """Turns vectors of the optical frame to the picture's own axes. Only rectification makes them differ."""
    origin: Floats
    """Where rays start, in the optical frame. Only the baseline of a stereo pair's second camera moves it."""

    @classmethod
    def of(cls, info: CameraInfo, width: int, height: int, is_rectified: bool) -> "CameraModel":
        """The model of a raw or rectified picture of this size."""
        matrix, projection = np.reshape(info.k, (3, 3)), np.reshape(info.p, (3, 4))
        rotation, origin = np.eye(3), np.zeros(3)
        uses_projection = bool(projection[0, 0]) and (is_rectified or not (matrix[0, 0] or any(info.d)))
        if uses_projection:
            matrix = projection[:, :3]
        numbers = np.abs(
            [*matrix.flat, *(info.r + info.p if uses_projection else ()), *(() if is_rectified else info.d)]
        )
        if not ((numbers < _LARGEST_NUMBER).all() and matrix[0, 0] >= 1 and matrix[1, 1] >= 1):
            raise _uncalibrated(info, "has no focal length, or a number that is not finite")
        matrix = np.array([matrix[0], [0, *matrix[1, 1:]], [0, 0, 1]], np.float64)
        if uses_projection:
            if any(info.r):  # some drivers leave it zero
                rotation = np.reshape(info.r, (3, 3)).astype(np.float64)
            if not np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-2):
                raise _uncalibrated(info, "has a matrix r that is no rotation")
            origin = -rotation.T @ np.linalg.solve(matrix, projection[:, 3])
        lens = Lens() if is_rectified else Lens(info.distortion_model, info.d)
        return cls(info.frame_id, width, height, _to_picture(info, width, height) @ matrix, lens, rotation, origin)

    def directions(self, pixels: ArrayLike) -> Floats:
        """A unit vector in the optical frame for each of N x 2 pixels. A fisheye's may point backwards."""
        (fx, skew, cx), (_, fy, cy), _ = self.matrix.tolist()
        at = np.asarray(pixels, np.float64)
        vectors = np.empty((*at.shape[:-1], 3))
        with np.errstate(all="ignore"):
            down = (at[..., 1] - cy) / fy
            x, y, z = self.lens.undistort((at[..., 0] - cx - skew * down) / fx, down)
            length = np.sqrt(x * x + y * y + z * z)
            vectors[..., 0], vectors[..., 1], vectors[..., 2] = x / length, y / length, z / length
        return vectors @ self.rotation

    def rays(self, pixels: ArrayLike) -> Floats:
        """A vector with z = 1 in the optical frame for each of N x 2 pixels, or NaN where there is none."""
        vectors = self.directions(pixels)
        return vectors / np.where(vectors[..., 2:] > 0, vectors[..., 2:], np.nan)

    def project(self, points: ArrayLike) -> Floats:
        """The pixels of N x 3 points of the optical frame: NaN behind the camera, or where distortion folds back."""
        with np.errstate(all="ignore"):
            turned = (np.asarray(points) - self.origin) @ self.rotation.T
            return np.stack(self.columns_and_rows(turned[..., 0], turned[..., 1], turned[..., 2]), axis=-1)

    def columns_and_rows(self, x: Floats, y: Floats, z: Floats) -> tuple[Floats, Floats]:
        """The pixels of points that are given from `origin`, along the picture's own axes."""
        (fx, skew, cx), (_, fy, cy), _ = self.matrix.tolist()
        x, y = self.lens.distort(x, y, z)
        return fx * x + skew * y + cx, fy * y + cy


def _to_picture(info: CameraInfo, width: int, height: int) -> Floats:
    """The 3 x 3 matrix from pixels of the calibrated size to those of the picture."""
    left, top, roi_width, roi_height = info.roi
    bin_x, bin_y = (max(binning, 1) for binning in info.binning)
    binned_width = (roi_width or info.width or width * bin_x) // bin_x
    binned_height = (roi_height or info.height or height * bin_y) // bin_y
    if min(width, height, binned_width, binned_height) < 1 or (
        abs(width * binned_height / (height * binned_width) - 1) > _SHAPE_TOLERANCE
    ):
        raise GeometryError(
            "bad_camera_info",
            f"the picture is {width} x {height} px, but the CameraInfo of {info.frame_id!r} describes "
            f"{binned_width} x {binned_height} px, which is another shape. Use the CameraInfo that belongs to this "
            "topic, or calibrate the camera at this size.",
        )
    # Binning only divides, as ROS defines it. Scaling keeps the picture's outer edges in place, as resizing does.
    x, y = width / binned_width, height / binned_height
    scaling = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])
    return scaling @ np.array([[1 / bin_x, 0, -left / bin_x], [0, 1 / bin_y, -top / bin_y], [0, 0, 1]])


def _uncalibrated(info: CameraInfo, fault: str) -> GeometryError:
    return GeometryError(
        "not_calibrated",
        f"the CameraInfo of {info.frame_id!r} {fault}. Calibrate the camera, for example with camera_calibration, "
        "and give the file to its driver.",
    )
