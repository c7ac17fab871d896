"""What goes into the pipeline, and what comes out of it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tkdnn_ros.backends.inference_config import InferenceConfig
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import BadFrameError, GeometryError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.compressed import JpegDecode, decode_jpeg_frame
from tkdnn_ros.messages.cameras import Camera, frame_of
from tkdnn_ros.messages.images import ImageMessage
from tkdnn_ros.messages.results import Header
from tkdnn_ros.perception.scene import LocatedBoxes, Scene


@dataclass(slots=True, eq=False)
class Sample:
    """One picture, with its camera and its header."""

    camera: Camera
    header: Header
    picture: Frame | ImageMessage | None
    """A frame, or a message that is not decoded yet. None once nothing needs its pixels any more."""
    time: float = 0.0
    """When it came, in seconds on the clock of whoever feeds the pipeline."""
    dropped: int = 0
    """How many of its camera's frames before it gave no result."""
    origin: Any = None
    """Whatever that feeder wants back with the result."""
    wants_near_miss: bool = False
    ends_batch: bool = True
    """Offline: whether a node would have sent off its batch after this frame."""

    @property
    def seconds(self) -> float:
        """Its stamp, or its `time` if the camera leaves the stamp zero."""
        return self.header.stamp_ns / 1e9 or self.time

    def frame(self, decode_jpeg: JpegDecode = decode_jpeg_frame) -> Frame:
        """The picture, which is decoded by whichever thread asks first. Raises `BadFrameError`."""
        if not isinstance(self.picture, Frame):
            assert self.picture is not None
            self.picture = frame_of(self.picture, self.camera.topic, decode_jpeg)
        return self.picture


class Journey(NamedTuple):
    """How long a frame took to get through, as `~/NAME/timing` reports it, in the order of `encode_timing`."""

    total_ms: float
    queue_ms: float = 0.0
    age_ms: float = math.nan
    dropped: int = 0
    condition: str = ""
    """A key of `blindness.FIXES`, or nothing for a good frame."""


@dataclass(slots=True)
class Result:
    """A sample, and what the pipeline has made of it so far."""

    sample: Sample
    detections: Detections
    inference_config: InferenceConfig
    size: tuple[int, int] = (0, 0)
    """Its frame's width and height."""
    rejection: BadFrameError | None = None
    """Why its camera's crop or mask does not fit. It then takes no step, and has no outputs."""
    blindness: str = ""
    """Why its picture shows nothing of the scene, if so: a key of `blindness.FIXES`."""
    annotated_width: int = 0
    """The most pixels across its annotated picture, or 0."""
    camera_info: bytes | None = None
    """Beside depth in metres: the newest CameraInfo of its camera, as CDR."""
    is_rectified: bool = False
    journey: Journey | None = None
    """The node fills it in, once the boxes are out. Offline, a frame's wait says nothing about the detector."""
    unchanged_s: float = 0.0
    """For how long its camera's pixels have stayed the same."""
    all_boxes: Detections | None = None
    """Its boxes with those that `classes` leaves out, where they are needed as obstacles."""
    located: LocatedBoxes | None = None
    """With `locate`: where its boxes are, if the frame was usable."""
    scene: Scene | None = None
    """Offline: what all cameras have found, if each required one has just looked."""
    problem: GeometryError | None = None
    """Why it is not usable or gave no scene, or what it falls short in."""
