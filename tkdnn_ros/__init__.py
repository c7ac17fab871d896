"""Batched TensorRT object detection for ROS 2.

import cv2
from tkdnn_ros import Detector

with Detector("yolox_s") as detector:
    (found,) = detector.detect([cv2.imread("street.jpg")])
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tkdnn_ros.crop_model import CropModel
    from tkdnn_ros.detections import Attribute, Detections, Timing
    from tkdnn_ros.detector import Detector
    from tkdnn_ros.drawing import draw
    from tkdnn_ros.errors import BadFrameError, CancelledError, GpuError, TkdnnError
    from tkdnn_ros.frame import Frame
    from tkdnn_ros.models.load import load_model
    from tkdnn_ros.options import Options
    from tkdnn_ros.perception.appearance import ReidGallery
    from tkdnn_ros.perception.tracker import Tracker
    from tkdnn_ros.pipeline.stream import StreamTracker
    from tkdnn_ros.sources import SourceFrame, read_frames, read_image

# Recent builds of onnxruntime report to Microsoft unless this is set before they load. A robot should not.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "Attribute": "detections",
    "BadFrameError": "errors",
    "CancelledError": "errors",
    "CropModel": "crop_model",
    "Detections": "detections",
    "Detector": "detector",
    "Frame": "frame",
    "GpuError": "errors",
    "Options": "options",
    "ReidGallery": "perception.appearance",
    "SourceFrame": "sources",
    "StreamTracker": "pipeline.stream",
    "Timing": "detections",
    "TkdnnError": "errors",
    "Tracker": "perception.tracker",
    "draw": "drawing",
    "load_model": "models.load",
    "read_frames": "sources",
    "read_image": "sources",
}
__all__ = [
    "Attribute",
    "BadFrameError",
    "CancelledError",
    "CropModel",
    "Detections",
    "Detector",
    "Frame",
    "GpuError",
    "Options",
    "ReidGallery",
    "SourceFrame",
    "StreamTracker",
    "Timing",
    "TkdnnError",
    "Tracker",
    "draw",
    "load_model",
    "read_frames",
    "read_image",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that `tkdnn --help` and the launch files never load numpy.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
