"""Publishes `stop`: true while a person fills a tenth of the picture, or while detections are stale.

python3 planner.py --ros-args -r detections:=/detector/front/detections -p width:=1280 -p height:=720
"""

import time
from contextlib import suppress

import rclpy
from rclpy.executors import ExternalShutdownException
from std_msgs.msg import Bool
from vision_msgs.msg import Detection2DArray


def on_detections(message):
    global clear_until
    people = [found.bbox for found in message.detections if found.results[0].hypothesis.class_id == "person"]
    is_near = any(box.size_x * box.size_y >= 0.1 * picture_area for box in people)
    clear_until = 0.0 if is_near else time.monotonic() + 0.5  # an empty array, too, says that the way is clear


rclpy.init()
node = rclpy.create_node("planner")
picture_area = node.declare_parameter("width", 640).value * node.declare_parameter("height", 480).value
clear_until = 0.0
stop = node.create_publisher(Bool, "stop", 1)
node.create_subscription(Detection2DArray, "detections", on_detections, 1)
node.create_timer(0.05, lambda: stop.publish(Bool(data=time.monotonic() > clear_until)))
with suppress(KeyboardInterrupt, ExternalShutdownException):
    rclpy.spin(node)
