"""What the tree of transforms says of the frame that a camera names: which way its axes point, and whose it is.

An optical frame has x right, y down and z forward. Simulators and some drivers name the camera's body frame in its
place, which has x forward, y left and z up. Taken for an optical frame, that is a camera that looks at the ceiling.
"""

import math
import re
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.transforms import Relative

OPTICAL_IN_BODY = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
"""The pose of a camera's optical frame in its body frame."""

_SAME_TURN = math.radians(10)
_HOUSING_M = 0.3
"""The frames of one camera are no further apart."""
_MAX_ROLL = math.sin(math.radians(25))
_LOOKS_UP = math.cos(math.radians(60))
_LOOKS_LEVEL = 0.2
"""To a level camera on its side, a wall ahead looks as the floor does to a body frame that faces down."""
_LOOKS_DOWN = -0.2
_BASELINE_TOLERANCE = 0.15
_OPTICAL_NAME = re.compile(r"optic|(?<![a-z])opt(?![a-z])")
_BODY_NAME = re.compile(r"link|body|base|mount")
_UPWARD_NAME = re.compile(r"ceiling|sky|zenith|upward|(?<![a-z])up(?![a-z])")


class Axes(Enum):
    """What is known of a frame's axes before any reading."""

    SETTLED = auto()
    """`CameraFrame.optical` holds, whatever the readings show."""
    LIKELY_OPTICAL = auto()
    LIKELY_BODY = auto()
    UNKNOWN = auto()


class CameraFrame:
    """The frame that a camera's messages name.

    Args:
        name: The frame.
        relatives: The rest of its tree.
    """

    def __init__(self, name: str, relatives: Sequence[Relative]) -> None:
        self.name = name
        self.optical: Floats | None = None
        """The pose of the camera's optical frame in this one, or None if this is the optical frame."""
        self.axes = Axes.UNKNOWN
        self.is_untried = True
        """Whether no depth image has been searched for the floor yet."""
        self._relatives = relatives
        self._words = name.lower().rpartition("/")[2]
        self._is_decided = False
        self._baselines: dict[bytes, bool] = {}
        if any(each.is_parent and _is_turned_by(each.pose.T, OPTICAL_IN_BODY) for each in relatives):
            self.axes = Axes.SETTLED
        elif not _OPTICAL_NAME.search(self._words) and (child := self._optical_child()):
            self.axes = Axes.SETTLED
            self.optical = child.pose
        self._mount = next((each.pose for each in relatives if each.is_parent), np.eye(4)), _or_identity(self.optical)

    def in_tree(self, relatives: Sequence[Relative]) -> "CameraFrame":
        """The frame after a change of its tree. What was learnt holds unless its own mount has changed."""
        renewed = CameraFrame(self.name, relatives)
        if not all(map(np.array_equal, renewed._mount, self._mount)):
            return renewed
        self._relatives = relatives
        self._baselines.clear()
        return self

    def observe(self, up: Floats) -> None:
        """Judges the axes by the way that the frame stands. `up` is the ground's normal, in this frame."""
        if self.axes is Axes.SETTLED or self.optical is not None:
            return
        _, sideways, upright = up
        if abs(sideways) > _MAX_ROLL or upright < _LOOKS_DOWN:  # nobody mounts a camera's body so
            self.axes = Axes.SETTLED
        elif not self._is_decided:
            self.axes = self._guess(upright)
            if self.axes is Axes.LIKELY_OPTICAL and upright < _LOOKS_LEVEL:
                self.axes = Axes.SETTLED
            self.decide(self.axes is Axes.LIKELY_BODY)
            self._is_decided = self.axes is not Axes.UNKNOWN

    def decide(self, is_body: bool) -> None:
        """Takes the verdict of a depth image."""
        self.optical = OPTICAL_IN_BODY if is_body else None
        self._is_decided = True

    @property
    def is_known(self) -> bool:
        """Whether `optical` may be used."""
        return self._is_decided or self.axes is Axes.SETTLED

    def optical_pose(self, pose: Floats) -> Floats:
        """The pose of the optical frame, from the pose of this one. Raises `GeometryError` if nothing tells."""
        if not self.is_known:
            raise GeometryError(
                "frame_not_optical",
                f"the z axis of {self.name!r} points up, so it is either the camera's body frame or the optical "
                "frame of a camera that looks up. Give the driver an optical frame (x right, y down, z forward) "
                "with `optical` in its name, and publish its transform.",
            )
        return pose if self.optical is None else pose @ self.optical

    def holds_baseline(self, origin: Floats) -> bool:
        """Whether this frame already lies at a stereo pair's second camera, which `p` puts at `origin`.

        By the message's definition it is the first camera's frame, but a ZED's right camera names its own.
        """
        key = origin.tobytes()
        if key not in self._baselines:
            self._baselines = {key: self._is_second_camera(origin)}
        return self._baselines[key]

    def _is_second_camera(self, origin: Floats) -> bool:
        has_first = self._has_camera_at(-origin)
        has_second = self._has_camera_at(origin)
        if has_first != has_second:
            return has_first
        sides = re.findall("left|right", self._words)
        return sides[-1:] == ["right" if origin[0] > 0 else "left"]

    def _guess(self, upright: float) -> Axes:
        if _OPTICAL_NAME.search(self._words) or _UPWARD_NAME.search(self._words):
            return Axes.LIKELY_OPTICAL
        if _BODY_NAME.search(self._words):
            return Axes.LIKELY_BODY
        return Axes.UNKNOWN if upright > _LOOKS_UP else Axes.LIKELY_OPTICAL

    def _optical_child(self) -> Relative | None:
        """The optical frame that hangs from this one: the nearest in its housing, or else the only one."""
        turned = [each for each in self._relatives if each.is_descendant and _is_turned_by(each.pose, OPTICAL_IN_BODY)]
        housed = [each for each in turned if _distance(each) < _HOUSING_M]
        named = [each for each in turned if _OPTICAL_NAME.search(each.name.lower())]
        if housed:
            return min(housed, key=lambda each: (_distance(each), each.name))
        return named[0] if len(named) == 1 else None

    def _has_camera_at(self, place: Floats) -> bool:
        optical = _or_identity(self.optical)
        expected = optical[:3, :3] @ place + optical[:3, 3]
        tolerance = _BASELINE_TOLERANCE * np.linalg.norm(place)
        near = (each for each in self._relatives if np.linalg.norm(each.pose[:3, 3] - expected) < tolerance)
        return any(_is_turned_by(each.pose, optical) for each in near)


def _is_turned_by(pose: Floats, other: Floats) -> bool:
    """Whether two poses have nearly the same rotation."""
    trace = float((pose[:3, :3] * other[:3, :3]).sum())
    return trace > 1 + 2 * math.cos(_SAME_TURN)


def _or_identity(pose: Floats | None) -> Floats:
    return np.eye(4) if pose is None else pose


def _distance(relative: Relative) -> float:
    return float(np.linalg.norm(relative.pose[:3, 3]))
