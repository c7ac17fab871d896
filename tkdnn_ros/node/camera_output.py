"""One camera's result topics."""

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from sensor_msgs.msg import Image
from vision_msgs.msg import Detection2DArray

from tkdnn_ros.node.endpoints import advertise


class CameraOutput:
    def __init__(self, node: Node, name: str) -> None:
        self._node = node
        self.detections = advertise(node, Detection2DArray, f"~/{name}/detections", 10)
        self.timing = advertise(node, DiagnosticArray, f"~/{name}/timing", 10)
        self.annotated = advertise(node, Image, f"~/{name}/annotated", 1)

    def close(self) -> None:
        for publisher in (self.detections, self.timing, self.annotated):
            self._node.destroy_publisher(publisher)
