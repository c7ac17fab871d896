"""Tells a camera that cannot see from an empty scene."""

import numpy as np

from tkdnn_ros.frame import Pixels
from tkdnn_ros.options import PipelineOptions

FIXES = {
    "dark": "Check the light, the lens cap and the exposure, or lower dark_level.",
    "washed_out": "Check the exposure and whether it faces the sun, or raise bright_level.",
    "covered": "They show one flat shade. Clean the lens, or lower min_contrast.",
    "frozen": "The same pixels come under new stamps. Restart the driver; for a still simulation, set frozen_s to 0.",
    "late": "Their stamps are older than late_ms. Check the driver's queue and the clocks. A bag needs use_sim_time.",
    "future": "Their stamps are ahead of the node's clock, so max_frame_age_ms cannot work. Synchronise the clocks.",
}
"""Each condition that a frame can be in, and what to do about it. Only the node knows of the last two."""


class Blindness:
    """Judges one camera's frames."""

    def __init__(self) -> None:
        self._last = b""
        self._same_since = 0.0
        self.unchanged_s = 0.0
        """For how long the pixels had stayed the same at the last frame."""

    def judge(self, levels: Pixels, seconds: float, options: PipelineOptions) -> str:
        """The condition of a frame with this `sample_pixels` and this stamp, or nothing if it is good."""
        if (pixels := levels.tobytes()) != self._last or seconds < self._same_since:
            self._last, self._same_since = pixels, seconds
        self.unchanged_s = seconds - self._same_since
        ordered = np.sort(levels, kind="stable").tobytes()  # numpy's own numbers are slow to compare
        few = len(levels) // 100  # a few hot or dead pixels say nothing
        if ordered[-1 - few] < options.dark_level:
            return "dark"
        if ordered[len(levels) // 10] > options.bright_level:
            return "washed_out"
        if ordered[-1 - few] - ordered[few] < options.min_contrast:
            return "covered"
        return "frozen" if 0 < options.frozen_s < self.unchanged_s else ""
