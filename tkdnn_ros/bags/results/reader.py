"""A detector's results, as a replay or a recording of the live node holds them."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.results.objects import ObjectList, object_list_of
from tkdnn_ros.bags.results.provenance import read_provenance
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import BadFrameError, TkdnnError, suggest
from tkdnn_ros.messages.cameras import header_of
from tkdnn_ros.messages.topics import (
    DEFAULT_NODE,
    DETECTIONS,
    LABEL_INFO,
    OBJECTS,
    TIMING,
    label_info_topic,
    timing_topic,
)
from tkdnn_ros.models.labels import coco_spelling

LATENCIES = ("total_ms", "inference_ms", "age_ms")


@dataclass(frozen=True)
class FrameKey:
    """Names one frame in any bag."""

    camera: str
    stamp_ns: int
    repeat: int
    """How many frames of this camera had this stamp before."""


@dataclass(frozen=True)
class Result:
    """One frame's boxes, as a bag holds them."""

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

    def __iter__(self) -> Iterator[Result]:
        timings = {timing_topic(self.node, name): name for name in self.cameras.values()}
        threshold = self.provenance.options.get("threshold")
        repeats: Counter[tuple[str, int]] = Counter()
        counts: Counter[str] = Counter()
        objects = [self._objects_topic] if self.has_objects else []
        for message in self.bag.messages({*self.cameras, *timings, *objects, label_info_topic(self.node)}):
            try:
                content = message.decode()
            except BadFrameError as error:
                self.bag.warn(
                    f"{self.bag.path}, {message.topic}: {error} It must be of Humble or later.", is_damage=True
                )
                continue
            if self._classes and message.type in (DETECTIONS, OBJECTS):
                content.detections = list(filter(self._is_chosen, content.detections))
            if message.type == LABEL_INFO:
                self.known_classes.update(each.class_name for each in content.class_map)
                threshold = round(content.threshold, 6)
            elif message.type == TIMING:
                self._note_latencies(timings[message.topic], content)
            elif message.type == OBJECTS:
                self.object_lists[header_of(content).stamp_ns].append(object_list_of(content))
            elif message.topic in self.cameras:
                camera, stamp_ns = self.cameras[message.topic], header_of(content).stamp_ns
                key = FrameKey(camera, stamp_ns, repeats[camera, stamp_ns])
                seconds = (message.time_ns - self.bag.start_ns) / 1e9
                ids = tuple(detection.id for detection in content.detections)
                self.has_ids |= any(ids)
                yield Result(key, counts[camera], seconds, detections_of(content), threshold, ids)
                repeats[camera, stamp_ns] += 1
                counts[camera] += 1

    def _is_chosen(self, detection: Any) -> bool:
        best = max(detection.results, key=lambda result: result.hypothesis.score, default=None)
        name = best.hypothesis.class_id if best else ""
        self.known_classes.add(name)
        return coco_spelling(name) in self._classes

    def _note_latencies(self, camera: str, array: Any) -> None:
        for pair in (pair for status in array.status for pair in status.values if pair.key in LATENCIES):
            with suppress(ValueError):
                if math.isfinite(value := float(pair.value)):
                    self.latencies[camera, pair.key].append(value)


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
    """The boxes in a deserialised `Detection2DArray`."""
    rows, names = [], []
    for detection in array.detections:
        best = max((result.hypothesis for result in detection.results), key=lambda each: each.score, default=None)
        centre, half_width, half_height = (
            detection.bbox.center.position,
            detection.bbox.size_x / 2,
            detection.bbox.size_y / 2,
        )
        corners = (centre.x - half_width, centre.y - half_height, centre.x + half_width, centre.y + half_height)
        rows.append((*corners, best.score if best else 1.0))
        names.append(best.class_id if best else "")
    table = np.array(rows, np.float32).reshape(-1, 5)
    labels = tuple(dict.fromkeys(names))
    return Detections(table[:, :4], table[:, 4], np.array(list(map(labels.index, names)), np.int32), labels)
