"""Starts the detector.

ros2 launch tkdnn_ros detect.launch.py model:=yolox_s precision:=fp16 cameras:=/front/image_raw,/rear/image_raw
"""

from launch import LaunchDescription
from launch.actions import OpaqueFunction

from tkdnn_ros.node.launch_actions import declare_arguments, detector_node, scoped


def generate_launch_description() -> LaunchDescription:
    return scoped(*declare_arguments(), OpaqueFunction(function=lambda context: [detector_node(context)]))
