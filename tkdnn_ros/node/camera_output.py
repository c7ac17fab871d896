"""One camera's result topics."""

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from tkdnn_ros.messages.topics import detections_topic, timing_topic
from tkdnn_ros.node.endpoints import advertise


class CameraOutput:
    def __init__(self, node: Node, name: str) -> None:
        self._node = node
        self.detections = advertise(node, Detection2DArray, detections_topic("~", name), 10)
        self.timing = advertise(node, DiagnosticArray, timing_topic("~", name), 10)
        self.annotated = advertise(node, Image, f"~/{name}/annotated", 1)

    def close(self) -> None:
        for publisher in (self.detections, self.timing, self.annotated):
            self._node.destroy_publisher(publisher)
