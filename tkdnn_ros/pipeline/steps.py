"""The steps that each frame's result takes after the backend. A new step is an entry in `STEPS`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tkdnn_ros.pipeline.sample import Result

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.pipeline import Pipeline

Step = Callable[[Result], None]
"""Changes one result. It sees the results in the order of their submission, on one thread."""

STEPS: list[Callable[["Pipeline"], Step | None]] = []
"""Each makes its step for one pipeline, or None where the options leave it off."""
