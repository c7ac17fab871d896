"""Lens distortion, in the three models that a CameraInfo can name."""

from collections.abc import Sequence

import numpy as np

from tkdnn_ros.errors import GeometryError, suggest
from tkdnn_ros.perception.objects import Floats

_COEFFICIENTS = {"plumb_bob": 8, "rational_polynomial": 8, "equidistant": 4}  # drivers pad plumb_bob with k4 to k6
_WIDEST_PINHOLE, _WIDEST_FISHEYE = np.radians(85), np.radians(135)  # from the axis
_TABLE_ROWS = 2048
_TANGENTIAL_ROUNDS = 3


class Lens:
    """Maps directions to the image plane at a focal length of 1, and back.

    A polynomial folds back outside the view that it was fitted to. Both ways give NaN from there on.
    """

    def __init__(self, model: str = "", coefficients: Sequence[float] = ()) -> None:
        self._is_fisheye = model in ("equidistant", "fisheye")
        self._is_ideal = not self._is_fisheye and not any(coefficients)
        if self._is_ideal:
            return
        count = _COEFFICIENTS.get("equidistant" if self._is_fisheye else model)
        if count is None or any(coefficients[count:]):
            raise GeometryError(
                "bad_camera_info",
                f"the CameraInfo has the distortion model {model[:40]!r} with {len(coefficients)} coefficients, which "
                "is not supported. Use the rectified picture, or calibrate the camera with another model. "
                + suggest("", _COEFFICIENTS),
            )
        d = [*coefficients, *[0.0] * 8]
        self._radial = d[:4] if self._is_fisheye else [d[0], d[1], *d[4:8]]
        self._tangential = 0j if self._is_fisheye else complex(d[3], d[2])
        # The radial part is inverted by table, which cannot diverge as an iteration does near the fold.
        angles = np.linspace(0, _WIDEST_FISHEYE if self._is_fisheye else _WIDEST_PINHOLE, _TABLE_ROWS)
        ideal = angles if self._is_fisheye else np.tan(angles)
        with np.errstate(all="ignore"):
            gains = self._gain(ideal**2)
            rising = np.append(np.diff(ideal * gains) > 0, False)
        rows = int(rising.argmin()) + 1
        self._widest, self._radii, self._gains = ideal[rows - 1], (ideal * gains)[:rows], gains[:rows]

    def distort(self, x: Floats, y: Floats, z: Floats) -> tuple[Floats, Floats]:
        """Where points in front of the lens fall on the image plane."""
        z = np.where(z > 0, z, np.nan)
        x, y = x / z, y / z
        if self._is_ideal:
            return x, y
        squared = x * x + y * y
        if self._is_fisheye:
            radius = np.sqrt(squared) + 1e-12
            angle = np.arctan(radius)
            gain = np.where(angle <= self._widest, self._gain(angle * angle) * angle / radius, np.nan)
            return x * gain, y * gain
        gain = np.where(squared <= self._widest**2, self._gain(squared), np.nan)
        p2, p1 = self._tangential.real, self._tangential.imag
        gain += 2 * p2 * x + 2 * p1 * y
        return x * gain + p2 * squared, y * gain + p1 * squared

    def undistort(self, x: Floats, y: Floats) -> tuple[Floats, Floats, Floats | float]:
        """A vector, of any length, towards what each place on the image plane shows."""
        if self._is_ideal:
            return x, y, 1.0
        seen, tangential = x + 1j * y, self._tangential  # as complex numbers, both axes cost one operation
        ideal = seen / np.interp(abs(seen), self._radii, self._gains, right=np.nan)
        if self._is_fisheye:
            angle = abs(ideal) + 1e-12
            return ideal.real, ideal.imag, angle / np.tan(angle)
        for _ in range(_TANGENTIAL_ROUNDS if tangential else 0):
            radial = seen - ideal * (2 * tangential * ideal.conj() + tangential.conjugate() * ideal)
            ideal = radial / np.interp(abs(radial), self._radii, self._gains, right=np.nan)
        return ideal.real, ideal.imag, 1.0

    def _gain(self, s: Floats) -> Floats:
        """The factor by which the lens stretches a radius whose square is `s`."""
        k = self._radial
        if self._is_fisheye:
            return 1 + s * (k[0] + s * (k[1] + s * (k[2] + s * k[3])))
        gain = 1 + s * (k[0] + s * (k[1] + s * k[2]))
        return gain / (1 + s * (k[3] + s * (k[4] + s * k[5]))) if any(k[3:]) else gain
