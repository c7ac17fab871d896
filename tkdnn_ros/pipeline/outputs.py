"""The table of outputs. The node publishes its rows, `replay` and the recorder write them, and `detect` prints them.

A new output is a row in `OUTPUTS`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from operator import attrgetter
from typing import Any, NamedTuple

from tkdnn_ros.detections import NO_CLASS, Detections, class_shares, depth_span
from tkdnn_ros.detector import Detector
from tkdnn_ros.drawing import draw
from tkdnn_ros.errors import GeometryError
from tkdnn_ros.images.masks import instances_of, painted
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.clouds import encode_keypoints
from tkdnn_ros.messages.geometry.camera_info import encode_camera_info, read_camera_info
from tkdnn_ros.messages.markers import encode_markers
from tkdnn_ros.messages.objects import encode_located, encode_object_states, encode_objects, encode_obstacles
from tkdnn_ros.messages.results import (
    Header,
    encode_bgr_image,
    encode_detections,
    encode_image,
    encode_label_info,
    encode_timing,
)
from tkdnn_ros.messages.topics import (
    CAMERA_INFO,
    CLOUD,
    COMPRESSED_IMAGE,
    DETECTIONS,
    IMAGE,
    IMAGE_MARKER,
    LABEL_INFO,
    MAP_ENCODINGS,
    MARKERS,
    OBJECTS,
    TIMING,
)
from tkdnn_ros.messages.viewing import encode_jpeg_image, encode_overlay
from tkdnn_ros.models.head import Head, Meaning
from tkdnn_ros.pipeline.sample import Journey, Result


class When(Enum):
    """When an output is made. The first four have a topic for each camera, and encode a `Result`."""

    FIRST = auto()
    """As soon as a frame's result is there, since a planner waits for it."""
    AFTER = auto()
    """Once the first outputs of the whole batch are out."""
    SPARE = auto()
    """On a thread that skips frames to keep up. These are for people to look at, and are not recorded."""
    LOCATED = auto()
    """With `locate`, once a usable frame has been placed in metres."""
    SCENE = auto()
    """With `locate`, once for each batch, while each required camera has just looked. It encodes a `Scene`."""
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
    encode: Callable[[Any], bytes | None]
    """Gives the message as CDR, or None if there is none this time."""
    when: When = When.AFTER
    to_json: Callable[[Any], Any] | None = None
    """Gives the value that `tkdnn detect --json` prints under its name, or None."""
    is_for: Callable[[Head], bool] | None = None
    """Whether a model has this output, for those that only some tasks have."""


class Topic(NamedTuple):
    """An output's topic, for one camera or for all."""

    output: Output
    camera: Camera | None = None

    def name(self, node: str) -> str:
        """The name under a node's full name, or under `~` inside the node."""
        return f"{node}/{self.camera.name}/{self.output.name}" if self.camera else f"{node}/{self.output.name}"


def _detections(result: Result) -> bytes:
    return encode_detections(result.sample.header, result.detections)


def _located(result: Result) -> bytes:
    assert result.located is not None
    return encode_located(result.sample.header.stamp_ns, result.detections, result.located)


def _timing(result: Result) -> bytes:
    sample, stages = result.sample, result.detections.timing
    journey = result.journey or Journey(
        stages.upload_ms + stages.device_ms, dropped=sample.dropped, condition=result.blindness
    )
    return encode_timing(sample.header, sample.camera.name, result.detections, *journey)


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


def gives_metres(head: Head) -> bool:
    """Whether it is the head of a depth model whose scale is known."""
    return head.map is not None and head.map.is_metric


def _gives_relative_depth(head: Head) -> bool:
    return head.task == "depth" and not gives_metres(head)


def _gives_classes(head: Head) -> bool:
    return head.task in ("segment", "semantic") and head.class_count <= NO_CLASS  # an id must fit a byte


def _gives_confidence(head: Head) -> bool:
    return head.task == "semantic" and head.map is not None and head.map.meaning is not Meaning.CLASSES


def _image(
    name: str,
    pixels_of: Callable[[Detections], Any],
    is_for: Callable[[Head], bool],
    summary: Callable[[Detections], Any] = lambda _: None,
) -> Output:
    """The row of an image with a value for each pixel of the frame."""

    def encode(result: Result) -> bytes:
        return encode_image(result.sample.header, pixels_of(result.detections), MAP_ENCODINGS[name])

    def to_json(result: Result) -> Any:
        return summary(result.detections)

    return Output(name, IMAGE, encode, When.AFTER, to_json, is_for)


def _instances(found: Detections) -> Any:
    assert found.mask is not None
    return instances_of(found.mask)


def _classes(found: Detections) -> Any:
    return found.class_map if found.mask is None else painted(found.mask, found.class_id.astype("u1"), NO_CLASS)


def _keypoints(result: Result) -> bytes:
    assert result.detections.keypoints is not None
    return encode_keypoints(result.sample.header, result.detections.keypoints)


def _camera_info(result: Result) -> bytes | None:
    """The camera's own, which readers of depth look for beside it. There, no name tells that it is rectified."""
    sample = result.sample
    try:
        info = read_camera_info(result.camera_info or b"")
    except GeometryError:  # none has come, or a damaged one, and whoever misses it says so
        return None
    return encode_camera_info(sample.header, info.of_rectified() if result.is_rectified else info)


OUTPUTS = [
    Output("label_info", LABEL_INFO, _label_info, When.MODEL),
    Output("detections", DETECTIONS, _detections, When.FIRST, lambda result: result.detections.to_json()),
    Output("timing", TIMING, _timing),
    Output("keypoints", CLOUD, _keypoints, is_for=lambda head: head.task == "pose"),
    _image("instances", _instances, lambda head: head.task == "segment"),
    _image("classes", _classes, _gives_classes, class_shares),
    _image("confidence", attrgetter("confidence"), _gives_confidence),
    Output("camera_info", CAMERA_INFO, _camera_info, is_for=gives_metres),
    _image("depth", attrgetter("depth"), gives_metres, depth_span),
    _image("relative_depth", attrgetter("depth"), _gives_relative_depth, depth_span),
    Output("annotated", IMAGE, _annotated, When.SPARE),
    Output("annotated/compressed", COMPRESSED_IMAGE, _annotated_jpeg, When.SPARE),
    Output("overlay", IMAGE_MARKER, _overlay, When.SPARE),
    Output("located", DETECTIONS, _located, When.LOCATED),
    Output("objects", OBJECTS, encode_objects, When.SCENE, lambda scene: scene.objects.to_json()),
    Output("object_states", CLOUD, encode_object_states, When.SCENE),
    Output("obstacles", CLOUD, encode_obstacles, When.SCENE),
    Output("markers", MARKERS, encode_markers, When.SCENE),
]
PER_FRAME = (When.FIRST, When.AFTER, When.SPARE, When.LOCATED)
WITH_LOCATE = (When.LOCATED, When.SCENE)


def topics_of(cameras: Sequence[Camera], with_scene: bool = False, head: Head | None = None) -> Iterator[Topic]:
    """Every topic of a pipeline with these cameras and this model's head. With no head, those of all tasks."""
    for output in OUTPUTS:
        if head and output.is_for and not output.is_for(head):
            continue
        if output.when in WITH_LOCATE and not with_scene:
            continue
        if output.when in PER_FRAME:
            yield from (Topic(output, camera) for camera in cameras)
        else:
            yield Topic(output)


def recorded_topics(cameras: Sequence[Camera], with_scene: bool = False, head: Head | None = None) -> list[Topic]:
    """The topics that a bag of results holds."""
    return [topic for topic in topics_of(cameras, with_scene, head) if topic.output.when is not When.SPARE]
