"""Records a live detector's results as a bag that `tkdnn compare` takes."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from rclpy.node import Node

from tkdnn_ros.bags.results.writer import BagWriter
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.node.endpoints import message_class
from tkdnn_ros.node.publishers import LATCHED
from tkdnn_ros.pipeline.outputs import PER_FRAME, Output, Topic, When, recorded_topics

_DEPTH = 1000


class Recorder:
    """Writes the detector's outputs while `node` is spun, under the wall clock's time, as `ros2 bag record` does."""

    def __init__(
        self, node: Node, detector: str, cameras: Sequence[Camera], writer: BagWriter, with_scene: bool = False
    ) -> None:
        self._writer = writer
        self._detector = detector
        self._topics = recorded_topics(cameras, with_scene)
        self._declared: set[Topic] = set()
        self._counts: Counter[Output] = Counter()
        for topic in self._topics:
            name, output = topic.name(detector), topic.output
            if output.when is not When.SCENE:  # only a detector with `locate` on has those
                self._declare(topic)
            qos = LATCHED if output.when is When.MODEL else _DEPTH
            node.create_subscription(message_class(output.type), name, self._saver(topic), qos, raw=True)

    def is_connected(self) -> bool:
        """Whether the latched topics have come, which are the last that a detector advertises."""
        return all(self._counts[topic.output] for topic in self._topics if topic.output.when is When.MODEL)

    def has_all(self, results: int, scenes: int) -> bool:
        """Whether every output of this many frames and this many scenes is written."""
        due = {**dict.fromkeys(PER_FRAME, results), When.SCENE: scenes}
        return all(self._counts[topic.output] >= due.get(topic.output.when, 0) for topic in self._topics)

    def _declare(self, topic: Topic) -> None:
        if topic not in self._declared:
            self._declared.add(topic)
            self._writer.add_topic(topic.name(self._detector), topic.output.type, topic.output.when is When.MODEL)

    def _saver(self, topic: Topic) -> Callable[[bytes], None]:
        def save(data: bytes) -> None:
            self._declare(topic)
            self._writer.write(topic.name(self._detector), time.time_ns(), data)
            self._counts[topic.output] += 1

        return save
