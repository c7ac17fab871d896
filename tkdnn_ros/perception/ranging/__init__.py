"""Places boxes in metres, from depth, from a cloud, or from the ground and their class's size."""

from tkdnn_ros.perception.ranging.body import Located
from tkdnn_ros.perception.ranging.locating import locate
from tkdnn_ros.perception.ranging.sources import CloudSource, DepthSource

__all__ = ["CloudSource", "DepthSource", "Located", "locate"]
