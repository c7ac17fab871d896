"""Runs every frame of a bag through the detector, and writes the node's topics to a new bag."""

from tkdnn_ros.tools.replay.job import CameraSummary, Job, Summary
from tkdnn_ros.tools.replay.run import replay

__all__ = ["CameraSummary", "Job", "Summary", "replay"]
