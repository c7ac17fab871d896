"""Reads the messages that place boxes in metres. Whatever is wrong with one is a `GeometryError`."""

from tkdnn_ros.messages.geometry.camera_info import read_camera_info
from tkdnn_ros.messages.geometry.cloud import read_cloud
from tkdnn_ros.messages.geometry.depth import read_depth
from tkdnn_ros.messages.geometry.stamped import read_header

__all__ = ["read_camera_info", "read_cloud", "read_depth", "read_header"]
