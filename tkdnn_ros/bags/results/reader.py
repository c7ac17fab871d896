"""Each camera's results, as a replay or a recording of the live node holds them: boxes, masks, keypoints and maps."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.results.provenance import read_provenance
from tkdnn_ros.detections import Attribute, Detections
from tkdnn_ros.errors import BadFrameError, TkdnnError, suggest
from tkdnn_ros.images.masks import Masks, masks_of
from tkdnn_ros.messages.cameras import Image, header_of
from tkdnn_ros.messages.results import KEYPOINT
from tkdnn_ros.messages.topics import (
    CLOUD,
    DEFAULT_NODE,
    DETECTIONS,
    IMAGE,
    LABEL_INFO,
    MAP_ENCODINGS,
    TIMING,
    label_info_topic,
    timing_topic,
)
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.perception.oriented import bounds

LATENCIES = ("total_ms", "inference_ms", "age_ms")
DETAIL_TYPES = {**dict.fromkeys(MAP_ENCODINGS, IMAGE), "keypoints": CLOUD}
"""The type of each topic that other tasks add to a frame's boxes, by the last part of its name."""
_PIXEL_TYPES = {"mono8": "u1", "mono16": "u2", "32FC1": "f4"}
_MOST_UNFINISHED = 100  # a message that is so many frames late is taken as lost


@dataclass(frozen=True)
class FrameKey:
    """Names one frame in any bag."""

    camera: str
    stamp_ns: int
    repeat: int
    """How many frames of this camera had this stamp before."""


@dataclass(frozen=True)
class RecordedFrame:
    """One frame's results, as a bag holds them. A mask is what no better one covers."""

    key: FrameKey
    index: int
    """Its number among its camera's results."""
    seconds: float
    """When it was recorded, from the start of the bag."""
    detections: Detections
    threshold: float | None
    """The detector's at that time, if the bag tells."""
    ids: tuple[str, ...] = ()
    """Each box's track, or an empty text."""
    maps: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Its class map, confidence or depth, by the last part of the topic."""
    class_names: dict[int, str] = field(default_factory=dict)
    """What the numbers in a class map stand for, if the bag tells."""
    details: frozenset[str] = frozenset()
    """The topics of `DETAIL_TYPES` that it was given."""


class ResultsReader:
    """One detector's results in a bag, frame by frame. Iterate over it once; its attributes are whole after that.

    Args:
        bag: An open bag.
        node: The detector's full name, where the bag holds several.
        classes: The classes whose boxes are read. Empty for all.
    """

    def __init__(self, bag: Bag, node: str | None = None, classes: Collection[str] = ()) -> None:
        self.bag = bag
        self._classes = set(map(coco_spelling, classes))
        self.known_classes: set[str] = set()
        """The model's, and those of all boxes, even if `classes` leaves them out."""
        self.provenance = read_provenance(bag)
        nodes = {topic: _node_of(topic, bag) for topic in _detections_topics(bag)}
        self.node = _choose_node(bag, sorted(set(nodes.values())), node)
        self.cameras = {topic: _camera_of(topic, self.node) for topic in nodes if nodes[topic] == self.node}
        """Names, by detections topic."""
        self.total = sum(bag.topics[topic].count for topic in self.cameras)
        self.latencies: dict[tuple[str, str], list[float]] = defaultdict(list)
        """By camera and key of `LATENCIES`."""
        self.has_ids = self.provenance.options.get("track") is True
        self._details = {camera: _detail_topics(bag, f"{self.node}/{camera}") for camera in self.cameras.values()}

    def __iter__(self) -> Iterator[RecordedFrame]:
        """Each frame, once all its messages are there. A recorder takes them in any order, and can lose some."""
        frames: dict[FrameKey, RecordedFrame] = {}
        details: dict[FrameKey, dict[str, Any]] = defaultdict(dict)
        for key, name, content in self._parts():
            if isinstance(content, RecordedFrame):
                frames[key] = content
            else:
                details[key][name] = content
            if key in frames and len(details[key]) == len(self._details[key.camera]):
                yield self._finished(frames.pop(key), details.pop(key))
            elif len(frames) > _MOST_UNFINISHED:
                oldest = next(iter(frames))
                yield self._finished(frames.pop(oldest), details.pop(oldest))
        for key, frame in frames.items():
            yield self._finished(frame, details.pop(key))

    def is_chosen(self, class_name: str) -> bool:
        """Whether a class is to be read. It is known from then on."""
        self.known_classes.add(class_name)
        return not self._classes or coco_spelling(class_name) in self._classes

    def _parts(self) -> Iterator[tuple[FrameKey, str, Any]]:
        """Each frame's boxes as a `RecordedFrame`, and its other messages under the last part of their topic."""
        timings = {timing_topic(self.node, name): name for name in self.cameras.values()}
        owners = self.cameras | {topic: camera for camera, topics in self._details.items() for topic in topics}
        threshold = self.provenance.options.get("threshold")
        names: dict[int, str] = {}
        repeats: Counter[tuple[str, int]] = Counter()
        counts: Counter[str] = Counter()
        for message in self.bag.messages({*owners, *timings, label_info_topic(self.node)}):
            try:
                content = message.decode()
            except BadFrameError as error:
                problem = f"{self.bag.path}, {message.topic}: {error} It must be of Humble or later."
                self.bag.warn(problem, is_damage=True)
                continue
            if message.type == LABEL_INFO:
                names = {each.class_id: each.class_name for each in content.class_map}
                self.known_classes.update(names.values())
                threshold = round(content.threshold, 6)
            elif message.type == TIMING:
                self._note_latencies(timings[message.topic], content)
            elif message.topic in owners:
                header = content.header if message.type == IMAGE else header_of(content)
                key = FrameKey(owners[message.topic], header.stamp_ns, repeats[message.topic, header.stamp_ns])
                repeats[message.topic, header.stamp_ns] += 1
                if message.topic in self.cameras:
                    content = RecordedFrame(
                        key,
                        index=counts[key.camera],
                        seconds=(message.time_ns - self.bag.start_ns) / 1e9,
                        detections=detections_of(content),
                        threshold=threshold,
                        ids=tuple(detection.id for detection in content.detections),
                        class_names=names,
                    )
                    counts[key.camera] += 1
                yield key, message.topic.rpartition("/")[2], content

    def _finished(self, frame: RecordedFrame, messages: dict[str, Any]) -> RecordedFrame:
        """The frame with its other messages, and with only the chosen classes."""
        details: dict[str, Any] = {}
        for name, message in messages.items():
            try:
                details[name] = _read_detail(name, message, len(frame.detections))
            except BadFrameError as error:
                self.bag.warn(f"{self.bag.path}, {self.node}/{frame.key.camera}/{name}: {error}", is_damage=True)
        given = frozenset(details)
        boxes = replace(frame.detections, mask=details.pop("instances", None), keypoints=details.pop("keypoints", None))
        ids = frame.ids
        if self._classes:
            rows = [row for row, name in enumerate(boxes.class_name) if self.is_chosen(name)]
            boxes = boxes[rows]
            ids = tuple(ids[row] for row in rows)
        self.has_ids |= any(ids)
        return replace(frame, detections=boxes, ids=ids, maps=details, details=given)

    def _note_latencies(self, camera: str, array: Any) -> None:
        pairs = (pair for status in array.status for pair in status.values if pair.key in LATENCIES)
        for pair in pairs:
            with suppress(ValueError):
                if math.isfinite(value := float(pair.value)):
                    self.latencies[camera, pair.key].append(value)


def detections_of(array: Any) -> Detections:
    """The boxes in a deserialised `Detection2DArray`. They are oriented if any has an angle."""
    rows = []
    names = []
    attributes = np.empty(len(array.detections), object)
    for row, detection in enumerate(array.detections):
        name, score = best_hypothesis(detection)
        if detection.id and len(detection.results) == 2:  # a track's class, and then its attribute, which may be surer
            own, second = (result.hypothesis for result in detection.results)
            name = own.class_id
            score = own.score
            attributes[row] = Attribute(second.class_id, second.score)
        box = detection.bbox
        rows.append((box.center.position.x, box.center.position.y, box.size_x, box.size_y, box.center.theta, score))
        names.append(name)
    table = np.array(rows).reshape(-1, 6)
    xywhr = table[:, :5].astype(np.float32) if table[:, 4].any() else None
    centres = table[:, :2]
    halves = table[:, 2:4] / 2
    with np.errstate(all="ignore"):  # a bag can hold any number
        xyxy = np.hstack([centres - halves, centres + halves]).astype(np.float32) if xywhr is None else bounds(xywhr)
    labels = tuple(dict.fromkeys(names))
    class_ids = np.array(list(map(labels.index, names)), np.int32)
    attribute = attributes if any(attributes) else None
    return Detections(xyxy, table[:, 5].astype(np.float32), class_ids, labels, xywhr=xywhr, attribute=attribute)


def best_hypothesis(detection: Any) -> tuple[str, float]:
    """The class and the score of the best result of a `Detection2D` or `Detection3D`."""
    best = max((result.hypothesis for result in detection.results), key=lambda each: each.score, default=None)
    return (best.class_id, best.score) if best else ("", 1.0)


def _detections_topics(bag: Bag) -> list[str]:
    """Each camera's topic of boxes. `located` has the same type, but only repeats the boxes with their positions."""
    topics = [topic.name for topic in bag.topics.values() if topic.type == DETECTIONS]
    topics = [topic for topic in topics if not topic.endswith("/located")]
    if not topics:
        raise TkdnnError(f"{bag.path} holds no detections. Run `tkdnn replay` on it. {bag.describe_topics()}")
    return topics


def _detail_topics(bag: Bag, parent: str) -> list[str]:
    """A camera's recorded topics of `DETAIL_TYPES`."""
    topics = {name: bag.topics.get(f"{parent}/{name}") for name in DETAIL_TYPES}
    return [topic.name for name, topic in topics.items() if topic and topic.count and topic.type == DETAIL_TYPES[name]]


def _node_of(topic: str, bag: Bag) -> str:
    """A camera's name and a node's can both have slashes, so the node's `label_info` decides where it was recorded."""
    known = [each.name.removesuffix("/label_info") for each in bag.topics.values() if each.type == LABEL_INFO]
    if owners := [node for node in known if topic.startswith(node + "/")]:
        return max(owners, key=len)
    namespace, found, _ = topic.partition(DEFAULT_NODE + "/")
    return namespace + DEFAULT_NODE if found else "/".join(topic.split("/")[:-2][:2])


def _camera_of(topic: str, node: str) -> str:
    return topic.removeprefix(node).removesuffix("/detections").strip("/") or "camera"


def _choose_node(bag: Bag, nodes: list[str], wanted: str | None) -> str:
    if wanted is None:
        if len(nodes) > 1:
            raise TkdnnError(
                f"{bag.path} holds the results of several detectors: {', '.join(nodes)}. "
                "Choose one with --reference-node or --candidate-node."
            )
        return nodes[0]
    wanted = "/" + wanted.strip("/")
    if wanted not in nodes:
        raise TkdnnError(f"{bag.path} holds no results of {wanted}. {suggest(wanted, nodes)}")
    return wanted


def _read_detail(name: str, message: Any, boxes: int) -> Masks | NDArray[Any]:
    """What a decoded message holds for a frame with this many boxes. Raises `BadFrameError`."""
    if name == "keypoints":
        return _keypoints(message, boxes)
    pixels = _pixels(message, MAP_ENCODINGS[name])
    if name != "instances":
        return pixels
    if pixels.max() > boxes:
        raise BadFrameError(f"it numbers {pixels.max()} masks, but its frame has {boxes} boxes.")
    return masks_of(pixels, boxes)


def _pixels(image: Image, encoding: str) -> NDArray[Any]:
    kind = np.dtype(_PIXEL_TYPES[encoding])
    is_whole = image.step == image.width * kind.itemsize and 0 < len(image.data) == image.height * image.step
    if image.encoding != encoding or not is_whole:
        raise BadFrameError(f"it is no whole {encoding} image with unpadded rows.")
    stored = np.frombuffer(image.data, kind.newbyteorder(">" if image.is_bigendian else "<"))
    return stored.astype(kind).reshape(image.height, image.width)


def _keypoints(cloud: Any, boxes: int) -> NDArray[np.float32]:
    is_whole = len(cloud.data) == cloud.height * cloud.width * KEYPOINT.itemsize and not cloud.is_bigendian
    if tuple(field.name for field in cloud.fields) != KEYPOINT.names or cloud.height != boxes or not is_whole:
        raise BadFrameError(f"it is no cloud with a row of keypoints for each of its frame's {boxes} boxes.")
    return np.frombuffer(cloud.data.tobytes(), "<f4").reshape(boxes, cloud.width, 4)[..., [0, 1, 3]]
