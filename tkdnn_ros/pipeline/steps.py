"""The steps that each frame's result takes after the backend. A new step is an entry in `STEPS`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tkdnn_ros.pipeline.sample import Result

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.pipeline import Pipeline

Step = Callable[[Result], object]
"""Changes one result. It sees the results in the order of their submission, on one thread."""


def _tracking(pipeline: "Pipeline") -> Step | None:
    if pipeline.geometry is None:
        return None
    from tkdnn_ros.pipeline.tracking import Tracking  # scipy is slow to import

    tracking = Tracking(pipeline.geometry, pipeline.settings.common.target_frame, pipeline.ids)
    return lambda result: tracking.track(result, pipeline.detector.options.threshold)


STEPS: list[Callable[["Pipeline"], Step | None]] = [_tracking]
"""Each makes its step for one pipeline, or None where the options leave it off."""
