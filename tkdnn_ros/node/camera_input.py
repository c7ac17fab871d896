"""One camera's subscription, and the count of its frames."""

import time

from rclpy.node import Node

from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.node.rclpy_internals import Taken
from tkdnn_ros.node.topic_input import TopicInput, resolve_topic
from tkdnn_ros.pipeline.live.tally import Tally

_PUBLISHERS_REMEMBERED = 16


class CameraInput(TopicInput):
    """A camera's topic. It counts the frames that are lost on their way, by the gaps in their numbers."""

    def __init__(self, node: Node, camera: Camera, qos: str) -> None:
        self.camera = Camera(resolve_topic(node, camera.topic, "cameras"), camera.name)
        """With the remapped topic, which decides whether it is compressed."""
        super().__init__(node, camera.topic, self.camera.type, qos)
        self.name = camera.name
        self.tally = Tally(time.monotonic())
        self.can_count_losses = True
        """False once a frame has come without a number, as all do on Cyclone DDS."""
        self._last_numbers: dict[bytes, int] = {}

    def receive(self, taken: Taken) -> None:
        if number := taken.sequence_number:
            if (gap := number - self._last_numbers.pop(taken.publisher, number) - 1) > 0:
                self.tally.count("lost", gap)
            self._last_numbers[taken.publisher] = number
            if len(self._last_numbers) > _PUBLISHERS_REMEMBERED:
                del self._last_numbers[next(iter(self._last_numbers))]
        else:
            self.can_count_losses = False
        super().receive(taken)

    def close(self) -> None:
        self._last_numbers.clear()
        super().close()
