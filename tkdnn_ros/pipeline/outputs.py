"""The table of outputs. The node publishes its rows, `replay` and the recorder write them, and `detect` prints them.

A new output is a row in `OUTPUTS`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import Any, NamedTuple

from tkdnn_ros.backends.jpeg import annotated_jpeg
from tkdnn_ros.detections import NO_CLASS, Detections, class_shares, depth_span
from tkdnn_ros.detector import Detector
from tkdnn_ros.drawing import draw
from tkdnn_ros.errors import GeometryError
from tkdnn_ros.images.masks import instances_of, painted
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.results import (
    Header,
    encode_bgr_image,
    encode_detections,
    encode_image,
    encode_jpeg_image,
    encode_keypoints,
    encode_label_info,
    encode_located,
    encode_markers,
    encode_object_states,
    encode_objects,
    encode_obstacles,
    encode_overlay,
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
from tkdnn_ros.models.head import Head, Meaning
from tkdnn_ros.pipeline.batch import FrameResult, Latency


class When(Enum):
    """When an output is made. The first four have a topic for each camera, and encode a `FrameResult`."""

    FIRST = auto()
    """As soon as the early stages are done, since a planner waits for it."""
    AFTER = auto()
    """Once the first outputs of the whole batch are out."""
    LAST = auto()
    """Once the late stages are done with a frame."""
    PREVIEW = auto()
    """On a thread that skips frames to keep up. These are for people to look at, and are not recorded."""
    OBJECTS = auto()
    """Once for each batch, while each required camera has just looked. It encodes `StampedObjects`."""
    SCENE = auto()
    """Just after those, once the obstacles are known too. It encodes a `Scene`."""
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
    needs_locate: bool = False
    help: str = field(kw_only=True)
    """What it holds, for the manual."""


class OutputTopic(NamedTuple):
    """An output's topic, for one camera or for all."""

    output: Output
    camera: Camera | None = None

    def name(self, node: str) -> str:
        """The name under a node's full name, or under `~` inside the node."""
        return f"{node}/{self.camera.name}/{self.output.name}" if self.camera else f"{node}/{self.output.name}"


def _detections(result: FrameResult) -> bytes:
    return encode_detections(result.frame.header, result.detections)


def _located(result: FrameResult) -> bytes | None:
    if result.located is None:
        return None
    return encode_located(result.frame.header.stamp_ns, result.detections, result.located)


def _timing(result: FrameResult) -> bytes:
    frame = result.frame
    latency = result.latency
    if latency is None:
        timing = result.detections.timing
        latency = Latency(timing.upload_ms + timing.device_ms, dropped=frame.dropped, condition=result.condition)
    return encode_timing(frame.header, frame.camera.name, result.detections, *latency)


def _annotated(result: FrameResult) -> bytes:
    drawn = draw(result.frame.decoded(), result.detections, result.config.node.annotated_width)
    return encode_bgr_image(result.frame.header, drawn)


def _annotated_jpeg(result: FrameResult) -> bytes:
    config = result.config
    data = annotated_jpeg(result.frame.decoded(), result.detections, config.node.annotated_width, config.detector)
    return encode_jpeg_image(result.frame.header, data)


def _overlay(result: FrameResult) -> bytes:
    return encode_overlay(result.frame.header, result.detections)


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
    *,
    help: str,
) -> Output:
    """The row of an image with a value for each pixel of the frame."""

    def encode(result: FrameResult) -> bytes:
        return encode_image(result.frame.header, pixels_of(result.detections), MAP_ENCODINGS[name])

    def to_json(result: FrameResult) -> Any:
        return summary(result.detections)

    return Output(name, IMAGE, encode, When.AFTER, to_json, is_for, help=help)


def _instances(found: Detections) -> Any:
    assert found.mask is not None
    return instances_of(found.mask)


def _classes(found: Detections) -> Any:
    return found.class_map if found.mask is None else painted(found.mask, found.class_id.astype("u1"), NO_CLASS)


def _keypoints(result: FrameResult) -> bytes:
    assert result.detections.keypoints is not None
    return encode_keypoints(result.frame.header, result.detections.keypoints)


def _camera_info(result: FrameResult) -> bytes | None:
    """The camera's own, which readers of depth look for beside it. There, no name tells that it is rectified."""
    from tkdnn_ros.messages.geometry import encode_camera_info, read_camera_info  # it brings Numba

    try:
        info = read_camera_info(result.camera_info or b"")
    except GeometryError:  # none has come, or a damaged one, and whoever misses it says so
        return None
    if result.config.geometry.is_rectified:
        info = info.of_rectified()
    return encode_camera_info(result.frame.header, info)


OUTPUTS = [
    Output("label_info", LABEL_INFO, _label_info, When.MODEL, help="The class names and the threshold. It is latched."),
    Output(
        "detections",
        DETECTIONS,
        _detections,
        When.FIRST,
        lambda result: result.detections.to_json(),
        help="Each frame's boxes, by falling score. It is empty when nothing is seen.",
    ),
    Output("timing", TIMING, _timing, help="Each frame's latency. It is a warning if the image or its stamp is bad."),
    Output(
        "keypoints",
        CLOUD,
        _keypoints,
        is_for=lambda head: head.task == "pose",
        help="From `pose`: a row of `x y z score` points for each box, in pixels.",
    ),
    _image(
        "instances",
        _instances,
        lambda head: head.task == "segment",
        help="From `segment`, mono16: k marks box k - 1, and 0 none. The better score wins an overlap.",
    ),
    _image(
        "classes",
        _classes,
        _gives_classes,
        class_shares,
        help="From `segment` or `semantic`, mono8: the class id, or 255 for none.",
    ),
    _image(
        "confidence",
        attrgetter("confidence"),
        _gives_confidence,
        help="From `semantic`, mono8: how likely that class is.",
    ),
    Output(
        "camera_info",
        CAMERA_INFO,
        _camera_info,
        is_for=gives_metres,
        help="Beside `depth`: the camera's own, with the frame's header.",
    ),
    _image("depth", attrgetter("depth"), gives_metres, depth_span, help="From `depth`, 32FC1: metres, or NaN."),
    _image(
        "relative_depth",
        attrgetter("depth"),
        _gives_relative_depth,
        depth_span,
        help="The same where the scale is unknown. Larger is further.",
    ),
    Output(
        "annotated",
        IMAGE,
        _annotated,
        When.PREVIEW,
        help="The image with its results drawn on it. It skips frames to keep up.",
    ),
    Output("annotated/compressed", COMPRESSED_IMAGE, _annotated_jpeg, When.PREVIEW, help="The same as JPEG."),
    Output(
        "overlay",
        IMAGE_MARKER,
        _overlay,
        When.PREVIEW,
        help="The boxes' lines, which Foxglove draws over the camera's image.",
    ),
    Output(
        "located",
        DETECTIONS,
        _located,
        When.LAST,
        needs_locate=True,
        help="The frame's boxes again, each with its object's id and position.",
    ),
    Output(
        "objects",
        OBJECTS,
        encode_objects,
        When.OBJECTS,
        lambda scene: scene.objects.to_json(),
        needs_locate=True,
        help="Each object's id, class, centre, heading, size and covariance.",
    ),
    Output(
        "object_states",
        CLOUD,
        encode_object_states,
        When.OBJECTS,
        needs_locate=True,
        help="The same objects in the same order, with velocities.",
    ),
    Output(
        "obstacles",
        CLOUD,
        encode_obstacles,
        When.SCENE,
        needs_locate=True,
        help="The points that the robot must not touch, as float32 `x y z`.",
    ),
    Output(
        "markers",
        MARKERS,
        encode_markers,
        When.SCENE,
        needs_locate=True,
        help="The objects' boxes, labels and velocity arrows, for rviz.",
    ),
]
PER_FRAME = (When.FIRST, When.AFTER, When.LAST, When.PREVIEW)


def topics_of(cameras: Sequence[Camera], with_scene: bool = False, head: Head | None = None) -> Iterator[OutputTopic]:
    """Every topic of a pipeline with these cameras and this model's head. With no head, those of all tasks."""
    for output in OUTPUTS:
        if head and output.is_for and not output.is_for(head):
            continue
        if output.needs_locate and not with_scene:
            continue
        if output.when in PER_FRAME:
            yield from (OutputTopic(output, camera) for camera in cameras)
        else:
            yield OutputTopic(output)


def recorded_topics(cameras: Sequence[Camera], with_scene: bool = False, head: Head | None = None) -> list[OutputTopic]:
    """The topics that a bag of results holds."""
    return [topic for topic in topics_of(cameras, with_scene, head) if topic.output.when is not When.PREVIEW]
