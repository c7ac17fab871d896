"""Records a live detector's results as a bag that `tkdnn compare` takes."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from rclpy.node import Node

from tkdnn_ros.bags.results.writer import BagWriter
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.topics import CAMERA_INFO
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
        self._node, self._detector = node, detector
        self._topics = recorded_topics(cameras, with_scene)
        self._declared: set[Topic] = set()
        self._counts: Counter[Output] = Counter()
        for topic in self._topics:
            name, output = topic.name(detector), topic.output
            if output.when is not When.SCENE and not output.is_for:  # the others depend on `locate` and the task
                self._declare(topic)
            qos = LATCHED if output.when is When.MODEL else _DEPTH
            node.create_subscription(message_class(output.type), name, self._saver(topic), qos, raw=True)

    def is_connected(self) -> bool:
        """Whether the latched topics have come, which are the last that a detector advertises."""
        return all(self._counts[topic.output] for topic in self._topics if topic.output.when is When.MODEL)

    def has_all(self, results: int, scenes: int) -> bool:
        """Whether every output of this many frames and this many scenes is written."""
        due = {**dict.fromkeys(PER_FRAME, results), When.SCENE: scenes}
        awaited = (topic.output for topic in self._topics if self._is_certain(topic))
        return all(self._counts[output] >= due.get(output.when, 0) for output in awaited)

    def _is_certain(self, topic: Topic) -> bool:
        """Whether the model's task has it. A CameraInfo is only passed on, so a frame may lack it."""
        is_offered = not topic.output.is_for or self._node.count_publishers(topic.name(self._detector)) > 0
        return is_offered and topic.output.type != CAMERA_INFO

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
