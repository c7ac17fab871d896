"""The table of outputs. The node publishes its rows, `replay` and the recorder write them, and `detect` prints them.

A new output is a row in `OUTPUTS`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from tkdnn_ros.detector import Detector
from tkdnn_ros.drawing import draw
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.markers import encode_markers
from tkdnn_ros.messages.objects import encode_object_states, encode_objects, encode_obstacles
from tkdnn_ros.messages.results import Header, encode_bgr_image, encode_detections, encode_label_info, encode_timing
from tkdnn_ros.messages.topics import (
    CLOUD,
    COMPRESSED_IMAGE,
    DETECTIONS,
    IMAGE,
    IMAGE_MARKER,
    LABEL_INFO,
    MARKERS,
    OBJECTS,
    TIMING,
)
from tkdnn_ros.messages.viewing import encode_jpeg_image, encode_overlay
from tkdnn_ros.pipeline.sample import Journey, Result


class When(Enum):
    """When an output is made. The first three have a topic for each camera, and encode a `Result`."""

    FIRST = auto()
    """As soon as a frame's result is there, since a planner waits for it."""
    AFTER = auto()
    """Once the first outputs of the whole batch are out."""
    SPARE = auto()
    """On a thread that skips frames to keep up. These are for people to look at, and are not recorded."""
    SCENE = auto()
    """With `locate`, after each frame of any camera that could be placed in metres. It encodes a `Scene`."""
    MODEL = auto()
    """When the model or its options change. It is latched, and encodes a `ModelState`."""


class ModelState(NamedTuple):
    """What runs, as of some moment."""

    header: Header
    detector: Detector


@dataclass(frozen=True, eq=False)
class Output:
    """One kind of topic."""

    name: str
    type: str
    encode: Callable[[Any], bytes]
    """Gives the message as CDR."""
    when: When = When.AFTER
    to_json: Callable[[Any], Any] | None = None
    """Gives the value that `tkdnn detect --json` prints under its name."""


class Topic(NamedTuple):
    """An output's topic, for one camera or for all."""

    output: Output
    camera: Camera | None = None

    def name(self, node: str) -> str:
        """The name under a node's full name, or under `~` inside the node."""
        return f"{node}/{self.camera.name}/{self.output.name}" if self.camera else f"{node}/{self.output.name}"


def _detections(result: Result) -> bytes:
    return encode_detections(result.sample.header, result.detections)


def _timing(result: Result) -> bytes:
    sample, stages = result.sample, result.detections.timing
    journey = result.journey or Journey(
        stages.upload_ms + stages.device_ms, dropped=sample.dropped, condition=result.blindness
    )
    return encode_timing(sample.header, sample.camera.name, result.detections, **journey._asdict())


def _annotated(result: Result) -> bytes:
    return encode_bgr_image(
        result.sample.header, draw(result.sample.frame(), result.detections, result.annotated_width)
    )


def _annotated_jpeg(result: Result) -> bytes:
    return encode_jpeg_image(
        result.sample.header, draw(result.sample.frame(), result.detections, result.annotated_width)
    )


def _overlay(result: Result) -> bytes:
    return encode_overlay(result.sample.header, result.detections)


def _label_info(state: ModelState) -> bytes:
    return encode_label_info(state.header, state.detector.labels, state.detector.options.threshold)


OUTPUTS = [
    Output("label_info", LABEL_INFO, _label_info, When.MODEL),
    Output("detections", DETECTIONS, _detections, When.FIRST, lambda result: result.detections.to_json()),
    Output("timing", TIMING, _timing),
    Output("annotated", IMAGE, _annotated, When.SPARE),
    Output("annotated/compressed", COMPRESSED_IMAGE, _annotated_jpeg, When.SPARE),
    Output("overlay", IMAGE_MARKER, _overlay, When.SPARE),
    Output("objects", OBJECTS, encode_objects, When.SCENE, lambda scene: scene.objects.to_json()),
    Output("object_states", CLOUD, encode_object_states, When.SCENE),
    Output("obstacles", CLOUD, encode_obstacles, When.SCENE),
    Output("markers", MARKERS, encode_markers, When.SCENE),
]
PER_FRAME = (When.FIRST, When.AFTER, When.SPARE)


def topics_of(cameras: Sequence[Camera], with_scene: bool = False) -> Iterator[Topic]:
    """Every topic of a pipeline with these cameras."""
    for output in OUTPUTS:
        if output.when in PER_FRAME:
            yield from (Topic(output, camera) for camera in cameras)
        elif with_scene or output.when is not When.SCENE:
            yield Topic(output)


def recorded_topics(cameras: Sequence[Camera], with_scene: bool = False) -> list[Topic]:
    """The topics that a bag of results holds."""
    return [topic for topic in topics_of(cameras, with_scene) if topic.output.when is not When.SPARE]
