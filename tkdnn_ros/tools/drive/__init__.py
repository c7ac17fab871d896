"""`tkdnn drive`: a short generated recording with known truth, and a model that finds the people in it."""

from tkdnn_ros.tools.drive.folder import write_drive
from tkdnn_ros.tools.drive.world import START_NS, distances_from_truth, truth

__all__ = ["START_NS", "distances_from_truth", "truth", "write_drive"]
