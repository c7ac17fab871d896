"""Batched TensorRT object detection for ROS 2."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tkdnn_ros.detections import Detections
    from tkdnn_ros.detector import Detector
    from tkdnn_ros.errors import TkdnnError
    from tkdnn_ros.frame import Frame
    from tkdnn_ros.options import Options
    from tkdnn_ros.perception.tracker import Tracker

__all__ = ["Detections", "Detector", "Frame", "Options", "TkdnnError", "Tracker"]

# Recent builds of onnxruntime report to Microsoft unless this is set before they load. A robot should not.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "Detections": "detections",
    "Detector": "detector",
    "Frame": "frame",
    "Options": "options",
    "TkdnnError": "errors",
    "Tracker": "perception.tracker",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `tkdnn --help` and the launch files never load numpy.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
