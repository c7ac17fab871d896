"""A detector's results, as a replay or a recording of the live node holds them."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.results.details import DETAIL_TYPES, read_detail
from tkdnn_ros.bags.results.objects import ObjectList, object_list_of
from tkdnn_ros.bags.results.provenance import read_provenance
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import BadFrameError, TkdnnError, suggest
from tkdnn_ros.messages.cameras import header_of
from tkdnn_ros.messages.topics import (
    DEFAULT_NODE,
    DETECTIONS,
    IMAGE,
    LABEL_INFO,
    OBJECTS,
    TIMING,
    label_info_topic,
    timing_topic,
)
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.perception.oriented import bounds

LATENCIES = ("total_ms", "inference_ms", "age_ms")
_MOST_UNFINISHED = 100  # a message that is so many frames late is taken as lost


@dataclass(frozen=True)
class FrameKey:
    """Names one frame in any bag."""

    camera: str
    stamp_ns: int
    repeat: int
    """How many frames of this camera had this stamp before."""


@dataclass(frozen=True)
class Result:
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


class Results:
    """One detector's results in a bag, frame by frame. Iterate over it once; the rest is whole after that."""

    def __init__(self, bag: Bag, node: str | None = None, classes: Collection[str] = ()) -> None:
        self.bag = bag
        self._classes = set(map(coco_spelling, classes))
        self.known_classes: set[str] = set()
        """The model's, and those of all boxes, even if `classes` leaves them out."""
        self.provenance = read_provenance(bag)
        topics = [topic.name for topic in bag.topics.values() if topic.type == DETECTIONS]
        if not topics:
            raise TkdnnError(f"{bag.path} holds no detections. Run `tkdnn replay` on it. {bag.describe_topics()}")
        nodes = {topic: _node_of(topic, bag) for topic in topics}
        self.node = _choose_node(bag, sorted(set(nodes.values())), node)
        self.cameras = {
            topic: topic.removeprefix(self.node).removesuffix("/detections").strip("/") or "camera"
            for topic in topics
            if nodes[topic] == self.node
        }
        """Names, by detections topic."""
        self.total = sum(bag.topics[topic].count for topic in self.cameras)
        self.latencies: dict[tuple[str, str], list[float]] = defaultdict(list)
        """By camera and key of `LATENCIES`."""
        self._objects_topic = f"{self.node}/objects"
        self.has_objects = self._objects_topic in bag.topics and bag.topics[self._objects_topic].type == OBJECTS
        self.object_lists: dict[int, list[ObjectList]] = defaultdict(list)
        """By stamp. Cameras that are synchronised give several with one stamp."""
        self.has_ids = self.provenance.options.get("track") is True
        self._details = {camera: _detail_topics(bag, f"{self.node}/{camera}") for camera in self.cameras.values()}

    def __iter__(self) -> Iterator[Result]:
        """Each frame, once all its messages are there. A recorder takes them in any order, and can lose some."""
        results: dict[FrameKey, Result] = {}
        details: dict[FrameKey, dict[str, Any]] = defaultdict(dict)
        for key, name, content in self._parts():
            if isinstance(content, Result):
                results[key] = content
            else:
                details[key][name] = content
            if key in results and len(details[key]) == len(self._details[key.camera]):
                yield self._finished(results.pop(key), details.pop(key))
            elif len(results) > _MOST_UNFINISHED:
                oldest = next(iter(results))
                yield self._finished(results.pop(oldest), details.pop(oldest))
        for key, result in results.items():
            yield self._finished(result, details.pop(key))

    def _parts(self) -> Iterator[tuple[FrameKey, str, Any]]:
        """Each frame's boxes as a `Result`, and its other messages under the last part of their topic."""
        timings = {timing_topic(self.node, name): name for name in self.cameras.values()}
        owners = self.cameras | {topic: camera for camera, topics in self._details.items() for topic in topics}
        threshold, names = self.provenance.options.get("threshold"), {}
        repeats: Counter[tuple[str, int]] = Counter()
        counts: Counter[str] = Counter()
        objects = [self._objects_topic] if self.has_objects else []
        for message in self.bag.messages({*owners, *timings, *objects, label_info_topic(self.node)}):
            try:
                content = message.decode()
            except BadFrameError as error:
                self.bag.warn(
                    f"{self.bag.path}, {message.topic}: {error} It must be of Humble or later.", is_damage=True
                )
                continue
            if message.type == LABEL_INFO:
                names = {each.class_id: each.class_name for each in content.class_map}
                self.known_classes.update(names.values())
                threshold = round(content.threshold, 6)
            elif message.type == TIMING:
                self._note_latencies(timings[message.topic], content)
            elif message.type == OBJECTS:
                content.detections = [each for each in content.detections if self._is_chosen(_best(each)[0])]
                self.object_lists[header_of(content).stamp_ns].append(object_list_of(content))
            elif message.topic in owners:
                header = content.header if message.type == IMAGE else header_of(content)
                key = FrameKey(owners[message.topic], header.stamp_ns, repeats[message.topic, header.stamp_ns])
                repeats[message.topic, header.stamp_ns] += 1
                if message.topic in self.cameras:
                    seconds = (message.time_ns - self.bag.start_ns) / 1e9
                    boxes, ids = detections_of(content), tuple(detection.id for detection in content.detections)
                    content = Result(key, counts[key.camera], seconds, boxes, threshold, ids, class_names=names)
                    counts[key.camera] += 1
                yield key, message.topic.rpartition("/")[2], content

    def _finished(self, result: Result, messages: dict[str, Any]) -> Result:
        """The result with its other messages, and with only the chosen classes."""
        boxes, ids = result.detections, result.ids
        details: dict[str, Any] = {}
        for name, message in messages.items():
            try:
                details[name] = read_detail(name, message, len(boxes))
            except BadFrameError as error:
                self.bag.warn(f"{self.bag.path}, {self.node}/{result.key.camera}/{name}: {error}", is_damage=True)
        given = frozenset(details)
        boxes = replace(boxes, mask=details.pop("instances", None), keypoints=details.pop("keypoints", None))
        if self._classes:
            rows = [row for row, name in enumerate(boxes.class_name) if self._is_chosen(name)]
            boxes, ids = boxes[rows], tuple(ids[row] for row in rows)
        self.has_ids |= any(ids)
        return replace(result, detections=boxes, ids=ids, maps=details, details=given)

    def _is_chosen(self, name: str) -> bool:
        self.known_classes.add(name)
        return not self._classes or coco_spelling(name) in self._classes

    def _note_latencies(self, camera: str, array: Any) -> None:
        for pair in (pair for status in array.status for pair in status.values if pair.key in LATENCIES):
            with suppress(ValueError):
                if math.isfinite(value := float(pair.value)):
                    self.latencies[camera, pair.key].append(value)


def _detail_topics(bag: Bag, parent: str) -> list[str]:
    """A camera's recorded topics of `DETAIL_TYPES`."""
    topics = {name: bag.topics.get(f"{parent}/{name}") for name in DETAIL_TYPES}
    names = [name for name, topic in topics.items() if topic and topic.count and topic.type == DETAIL_TYPES[name]]
    return [f"{parent}/{name}" for name in names]


def _node_of(topic: str, bag: Bag) -> str:
    """A camera's name and a node's can both have slashes, so the node's `label_info` decides where it was recorded."""
    known = [each.name.removesuffix("/label_info") for each in bag.topics.values() if each.type == LABEL_INFO]
    if owners := [node for node in known if topic.startswith(node + "/")]:
        return max(owners, key=len)
    namespace, found, _ = topic.partition(DEFAULT_NODE + "/")
    return namespace + DEFAULT_NODE if found else "/".join(topic.split("/")[:-2][:2])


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


def detections_of(array: Any) -> Detections:
    """The boxes in a deserialised `Detection2DArray`. They are oriented if any has an angle."""
    rows, names = [], []
    for detection in array.detections:
        (name, score), box = _best(detection), detection.bbox
        rows.append((box.center.position.x, box.center.position.y, box.size_x, box.size_y, box.center.theta, score))
        names.append(name)
    table, labels = np.array(rows).reshape(-1, 6), tuple(dict.fromkeys(names))
    xywhr = table[:, :5].astype(np.float32) if table[:, 4].any() else None
    centres, halves = table[:, :2], table[:, 2:4] / 2
    with np.errstate(all="ignore"):  # a bag can hold any number
        xyxy = np.hstack([centres - halves, centres + halves]).astype(np.float32) if xywhr is None else bounds(xywhr)
    class_ids = np.array(list(map(labels.index, names)), np.int32)
    return Detections(xyxy, table[:, 5].astype(np.float32), class_ids, labels, xywhr=xywhr)


def _best(detection: Any) -> tuple[str, float]:
    """The class and the score of a detection's best result."""
    best = max((result.hypothesis for result in detection.results), key=lambda each: each.score, default=None)
    return (best.class_id, best.score) if best else ("", 1.0)
