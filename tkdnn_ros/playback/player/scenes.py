"""Counts the lists of objects that a live detector publishes."""

from rclpy.node import Node
from vision_msgs.msg import Detection3DArray

_DEPTH = 1000


class SceneCounter:
    """Counts while `node` is spun. `detector` is the detector node's full name."""

    def __init__(self, node: Node, detector: str) -> None:
        self._node, self._topic = node, f"{detector}/objects"
        self.count = 0
        node.create_subscription(Detection3DArray, self._topic, self._add, _DEPTH, raw=True)

    def is_advertised(self) -> bool:
        """Whether the detector has `locate` on."""
        return self._node.count_publishers(self._topic) > 0

    def _add(self, _: bytes) -> None:
        self.count += 1
