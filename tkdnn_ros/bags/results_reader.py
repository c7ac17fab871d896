"""Reads a detector's results from a replay, or from a recording of the node.

`ResultsReader` gives each camera's boxes, masks, keypoints and maps. `SceneReader` gives what a planner was told:
objects, their velocities, and obstacles.
"""

import math
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.results_writer import read_provenance
from tkdnn_ros.detections import Attribute, Detections
from tkdnn_ros.errors import BadFrameError, TkdnnError, suggest
from tkdnn_ros.images.masks import Masks, masks_of
from tkdnn_ros.messages.cameras import Image, header_of
from tkdnn_ros.messages.cdr import CdrReader
from tkdnn_ros.messages.results import KEYPOINT, Header
from tkdnn_ros.messages.topics import (
    CLOUD,
    DEFAULT_NODE,
    DETECTIONS,
    IMAGE,
    LABEL_INFO,
    MAP_ENCODINGS,
    OBJECTS,
    TIMING,
    label_info_topic,
    timing_topic,
)
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.perception.matching import bounds

LATENCIES = ("total_ms", "inference_ms", "age_ms")
DETAIL_TYPES = {**dict.fromkeys(MAP_ENCODINGS, IMAGE), "keypoints": CLOUD}
"""The type of each topic that other tasks add to a frame's boxes, by the last part of its name."""
_PIXEL_TYPES = {"mono8": "u1", "mono16": "u2", "32FC1": "f4"}
_POSE_DOUBLES = 7 + 36
_NO_HYPOTHESIS = ("", 1.0)
_MOST_UNFINISHED = 100  # a message that is so many frames late is taken as lost

Floats = NDArray[np.float64]
T = TypeVar("T")

SCENE_TYPES = {"objects": OBJECTS, "object_states": CLOUD, "obstacles": CLOUD}
"""The type of each topic that covers all cameras, by the last part of its name."""
_FIELD_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), start=1))  # as PointField numbers them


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
        self.has_images = any(bag.topics[topic].type == IMAGE for topics in self._details.values() for topic in topics)
        """Whether it has masks or maps."""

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
                content: Any = read_boxes(message.checked_cdr()) if message.topic in self.cameras else message.decode()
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
                header = header_of(content) if message.type == CLOUD else content.header
                key = FrameKey(owners[message.topic], header.stamp_ns, repeats[message.topic, header.stamp_ns])
                repeats[message.topic, header.stamp_ns] += 1
                if message.topic in self.cameras:
                    content = RecordedFrame(
                        key,
                        index=counts[key.camera],
                        seconds=(message.time_ns - self.bag.start_ns) / 1e9,
                        detections=content.detections,
                        threshold=threshold,
                        ids=content.ids,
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


class RecordedBoxes(NamedTuple):
    """One `Detection2DArray`."""

    header: Header
    detections: Detections
    ids: tuple[str, ...]
    """Each box's track, or an empty text."""


def read_boxes(cdr: memoryview) -> RecordedBoxes:
    """Reads a `Detection2DArray`, in half the time that rosbags takes. Raises `BadFrameError`."""
    rows = []
    names = []
    ids = []
    attributes = []
    try:
        reader = CdrReader(cdr)
        header = Header(reader.number("i"), reader.number("I"), reader.string())
        for _ in range(reader.number("I")):
            reader.skip(2, 4)  # the stamp and the frame id, which repeat the array's
            reader.octets()
            results = []
            for _ in range(reader.number("I")):
                results.append((reader.string(), reader.doubles(1)[0]))
                reader.skip(_POSE_DOUBLES, 8)
            x, y, angle, width, height = reader.doubles(5)
            track = reader.string()
            # A track's class comes before its attribute, which may be surer.
            attribute = Attribute(*results.pop()) if track and len(results) == 2 else None
            name, score = max(results, key=itemgetter(1), default=_NO_HYPOTHESIS)
            rows.append((x, y, width, height, angle, score))
            names.append(name)
            ids.append(track)
            attributes.append(attribute)
        reader.finish()
    except struct.error as error:
        raise BadFrameError(f"the message is no valid {DETECTIONS}. Check what recorded it.") from error
    return RecordedBoxes(header, _detections(rows, names, attributes), tuple(ids))


def _detections(rows: Sequence[tuple[float, ...]], names: list[str], attributes: list[Attribute | None]) -> Detections:
    """Each row has a box's centre, size, angle and score. The boxes are oriented if any has an angle."""
    table = np.array(rows).reshape(-1, 6)
    xywhr = table[:, :5].astype(np.float32) if table[:, 4].any() else None
    centres = table[:, :2]
    halves = table[:, 2:4] / 2
    with np.errstate(all="ignore"):  # a bag can hold any number
        xyxy = np.hstack([centres - halves, centres + halves]).astype(np.float32) if xywhr is None else bounds(xywhr)
    labels = tuple(dict.fromkeys(names))
    class_ids = np.array(list(map(labels.index, names)), np.int32)
    attribute = np.array(attributes, object) if any(attributes) else None
    return Detections(xyxy, table[:, 5].astype(np.float32), class_ids, labels, xywhr=xywhr, attribute=attribute)


def _best_hypothesis(detection: Any) -> tuple[str, float]:
    """The class and the score of the best result of a `Detection3D`."""
    best = max((result.hypothesis for result in detection.results), key=lambda each: each.score, default=None)
    return (best.class_id, best.score) if best else _NO_HYPOTHESIS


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
    return np.require(stored, kind, ["ALIGNED"]).reshape(image.height, image.width)


def _keypoints(cloud: Any, boxes: int) -> NDArray[np.float32]:
    is_whole = len(cloud.data) == cloud.height * cloud.width * KEYPOINT.itemsize and not cloud.is_bigendian
    if tuple(field.name for field in cloud.fields) != KEYPOINT.names or cloud.height != boxes or not is_whole:
        raise BadFrameError(f"it is no cloud with a row of keypoints for each of its frame's {boxes} boxes.")
    return np.frombuffer(cloud.data.tobytes(), "<f4").reshape(boxes, cloud.width, 4)[..., [0, 1, 3]]


@dataclass(frozen=True, eq=False)
class ObjectList:
    """One message of `~/objects`, with a row for each object."""

    stamp_ns: int
    frame_id: str
    ids: list[str]
    class_name: list[str]
    score: Floats
    position: Floats
    """N x 3."""
    position_std: Floats
    """The standard deviation of the position as seen from above, in metres."""
    size: Floats
    """N x 3: the length along the heading, the width and the height."""
    heading: Floats
    velocity: Floats | None = None
    """N x 3, if the bag has the message of `~/object_states` too. NaN for an object which that message lacks."""

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, eq=False)
class ObjectStates:
    """One message of `~/object_states`."""

    stamp_ns: int
    velocity: dict[str, Floats]
    """By the object's id."""


@dataclass(frozen=True, eq=False)
class ObstacleCloud:
    """One message of `~/obstacles`, as seen from above."""

    stamp_ns: int
    frame_id: str
    points: NDArray[np.float32]
    """N x 2, all finite."""


class SceneReader:
    """Reads one node's topics of `SCENE_TYPES`. A message that cannot be read is noted as damage to the bag."""

    def __init__(self, bag: Bag, node: str) -> None:
        self._bag = bag
        self._node = node

    def has(self, name: str) -> bool:
        """Whether the bag has the topic with this last name, even with no message."""
        topic = self._bag.topics.get(f"{self._node}/{name}")
        return topic is not None and topic.type == SCENE_TYPES[name]

    def objects(self, is_chosen: Callable[[str], bool]) -> Iterator[ObjectList]:
        """The lists of objects, with only the classes whose names are chosen, and with no velocities."""
        return self._read("objects", lambda array: _object_list(array, is_chosen))

    def states(self) -> Iterator[ObjectStates]:
        """The objects' velocities."""
        return self._read("object_states", _object_states)

    def obstacles(self) -> Iterator[ObstacleCloud]:
        """The clouds of obstacles."""
        return self._read("obstacles", _obstacle_cloud)

    def _read(self, name: str, parse: Callable[[Any], T]) -> Iterator[T]:
        if not self.has(name):
            return
        for message in self._bag.messages({f"{self._node}/{name}"}):
            try:
                yield parse(message.decode())
            except BadFrameError as error:
                self._bag.warn(f"{self._bag.path}, {message.topic}: {error}", is_damage=True)


def with_velocities(lists: Sequence[ObjectList], states: Sequence[ObjectStates]) -> list[ObjectList]:
    """The lists, each with the velocities of the states that have its stamp, and its order within that stamp."""
    by_key = dict(zip(_keys(states), states, strict=True))
    unknown = np.full(3, np.nan)
    joined = []
    for key, objects in zip(_keys(lists), lists, strict=True):
        if key in by_key:
            rows = [by_key[key].velocity.get(each, unknown) for each in objects.ids]
            objects = replace(objects, velocity=np.reshape(rows, (-1, 3)))
        joined.append(objects)
    return joined


def _keys(messages: Sequence[ObjectList | ObjectStates]) -> Iterator[tuple[int, int]]:
    repeats: Counter[int] = Counter()
    for message in messages:
        yield message.stamp_ns, repeats[message.stamp_ns]
        repeats[message.stamp_ns] += 1


def _object_list(array: Any, is_chosen: Callable[[str], bool]) -> ObjectList:
    detections = [each for each in array.detections if is_chosen(_best_hypothesis(each)[0])]
    hypotheses = [_best_hypothesis(each) for each in detections]
    boxes = [each.bbox for each in detections]
    variances = [each.results[0].pose.covariance[[0, 7]].sum() if each.results else 0 for each in detections]
    x, y, z, w = _columns([box.center.orientation for box in boxes], "xyzw").T
    with np.errstate(all="ignore"):  # a bag can hold any number
        return ObjectList(
            stamp_ns=header_of(array).stamp_ns,
            frame_id=array.header.frame_id,
            ids=[each.id for each in detections],
            class_name=[name for name, _ in hypotheses],
            score=np.array([score for _, score in hypotheses], float),
            position=_columns([box.center.position for box in boxes], "xyz"),
            position_std=np.sqrt(np.array(variances, float)),
            size=_columns([box.size for box in boxes], "xyz"),
            heading=np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z)),
        )


def _columns(vectors: Sequence[Any], axes: str) -> Floats:
    return np.array([[getattr(vector, axis) for axis in axes] for vector in vectors], float).reshape(-1, len(axes))


def _object_states(cloud: Any) -> ObjectStates:
    ids, *axes = _cloud_fields(cloud, ("id", "vx", "vy", "vz"))
    velocities = np.column_stack(axes).astype(float)
    return ObjectStates(header_of(cloud).stamp_ns, dict(zip(map(str, ids.tolist()), velocities, strict=True)))


def _obstacle_cloud(cloud: Any) -> ObstacleCloud:
    x, y, z = _cloud_fields(cloud, ("x", "y", "z"))
    is_finite = np.isfinite(x) & np.isfinite(y) & np.isfinite(z)
    points = np.column_stack([x[is_finite], y[is_finite]]).astype(np.float32)
    return ObstacleCloud(header_of(cloud).stamp_ns, cloud.header.frame_id, points)


def _cloud_fields(cloud: Any, names: Sequence[str]) -> list[NDArray[Any]]:
    """A column for each of these fields. They go by name, since releases add fields."""
    fields = {field.name: field for field in cloud.fields}
    order = ">" if cloud.is_bigendian else "<"
    shape = (cloud.height, cloud.width)
    strides = (cloud.row_step, cloud.point_step)
    if 0 in shape:
        return [np.empty(0) for _ in names]
    problem = f"it is no whole cloud with the fields {', '.join(names)}."
    if cloud.height * cloud.width > len(cloud.data):
        raise BadFrameError(problem)
    try:
        return [
            np.ndarray(shape, order + _FIELD_TYPES[field.datatype], cloud.data, field.offset, strides).ravel()
            for field in (fields[name] for name in names)
        ]
    except (KeyError, ValueError, TypeError) as error:
        raise BadFrameError(problem) from error
