"""Getting large frames through DDS: the node's own profile, and the way out of a collapse of reliable delivery."""

import os
import shutil
from pathlib import Path

from tkdnn_ros.node import fast_dds
from tkdnn_ros.system.files import share_dir

_PROFILE_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
_USERS_VARIABLES = (
    _PROFILE_VARIABLE,
    "FASTDDS_DEFAULT_PROFILES_FILE",
    "FASTDDS_BUILTIN_TRANSPORTS",
    "FASTDDS_ENVIRONMENT_FILE",
    "ROS_DISCOVERY_SERVER",
    "RMW_FASTRTPS_USE_QOS_FROM_XML",
)
_USERS_FILE = Path("DEFAULT_FASTRTPS_PROFILES.xml")  # Fast DDS looks for it in the working folder
_SHARED_MEMORY = Path("/dev/shm")
_LEAST_FREE_BYTES = 48 << 20  # so that the profile's segment leaves room for others

_WINDOW_S = 1.0
_WINDOW_FRAMES = 6
_COLLAPSED_SHARE = 0.3
_COLLAPSED_WINDOWS = 2  # a single stall is no collapse
_LOSSY_SHARE = 0.1
_LOSSY_WINDOWS = 30
_RETRY_S = (30.0, 600.0)


def use_own_profile() -> Path | None:
    """Names the node's profile in the environment, and returns it, unless the user has DDS settings or it cannot serve.

    Call it once the middleware is loaded, and before the first node is made.
    """
    profile = share_dir() / "config" / "fastdds_node.xml"
    has_settings = any(map(os.environ.get, _USERS_VARIABLES)) or _USERS_FILE.exists()
    is_confined = os.environ.get("ROS_LOCALHOST_ONLY") == "1"  # which would not bind the profile's UDP transport
    is_version_2 = fast_dds.version()[:1] == (2,)  # 3 has other names for some of the profile's tags
    if has_settings or is_confined or not (profile.is_file() and is_version_2 and _has_room()):
        return None
    os.environ[_PROFILE_VARIABLE] = str(profile)
    return profile


def _has_room() -> bool:
    return os.access(_SHARED_MEMORY, os.W_OK) and shutil.disk_usage(_SHARED_MEMORY).free > _LEAST_FREE_BYTES


class ReliabilityTrial:
    """Decides whether a camera that offers reliable delivery is better heard without it.

    Lost pieces are sent again, and on a busy machine that traffic causes the next losses. Best effort ends that. But
    a camera with too little shared memory delivers next to nothing without the repairs. So best effort is tried when
    many frames are lost, and is kept only while it brings more of them.
    """

    def __init__(self, now: float) -> None:
        self.is_reliable = True
        self._collapsed_hz = 0.0
        """The rate at which frames came before best effort was tried."""
        self._collapsed_window_s = _WINDOW_S
        self._has_helped = False
        self._bad_windows = 0
        self._retry_s = _RETRY_S[0]
        self._retry_at = now
        self._begin_window(now)

    def count(self, lost: int) -> None:
        """Takes each frame that comes, with the number that were lost just before it."""
        self._received += 1
        self._lost += lost

    def review(self, now: float) -> None:
        """Updates `is_reliable`. Call it several times a second."""
        seconds = now - self._window_start
        published = self._received + self._lost
        if self.is_reliable:
            if seconds < _WINDOW_S or published < _WINDOW_FRAMES:
                return
            self._review_reliable(now, seconds, self._lost / published)
        else:
            if seconds < self._collapsed_window_s:
                return
            self._review_best_effort(now, seconds, self._lost / max(1, published))
        self._begin_window(now)

    def _review_reliable(self, now: float, seconds: float, lost_share: float) -> None:
        self._bad_windows = self._bad_windows + 1 if lost_share > _COLLAPSED_SHARE else 0
        if self._bad_windows >= _COLLAPSED_WINDOWS and now >= self._retry_at:
            self.is_reliable = False
            self._collapsed_hz = self._received / seconds
            self._collapsed_window_s = min(seconds, _WINDOW_FRAMES * _WINDOW_S)
            self._has_helped = False
            self._bad_windows = 0

    def _review_best_effort(self, now: float, seconds: float, lost_share: float) -> None:
        self._bad_windows = self._bad_windows + 1 if lost_share > _LOSSY_SHARE else 0
        if self._received / seconds > self._collapsed_hz and self._bad_windows < _LOSSY_WINDOWS:
            self._has_helped = True
            self._retry_s = _RETRY_S[0]
            return
        self.is_reliable = True
        self._bad_windows = 0
        if not self._has_helped:
            self._retry_at = now + self._retry_s
            self._retry_s = min(2 * self._retry_s, _RETRY_S[1])

    def _begin_window(self, now: float) -> None:
        self._window_start = now
        self._received = 0
        self._lost = 0
