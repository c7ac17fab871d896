"""The subscriptions to transforms, CameraInfo, depth and clouds."""

from functools import partial
from importlib.util import find_spec

from rclpy.node import Node

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.topics import TRANSFORMS
from tkdnn_ros.node.endpoints import message_class
from tkdnn_ros.node.topic_input import TopicInput, resolve_topic
from tkdnn_ros.pipeline.geometry.topics import TF_STATIC
from tkdnn_ros.pipeline.outputs import When
from tkdnn_ros.pipeline.pipeline import Pipeline

_TRANSFORMS_DEPTH = 100  # as tf2's own listener


def geometry_inputs(node: Node, pipeline: Pipeline, qos: str) -> list[TopicInput]:
    """An input for each topic that the pipeline's geometry takes. None of them subscribes yet."""
    geometry, inputs = pipeline.geometry, []
    if geometry is None or (TF_STATIC in geometry.inputs and not (pipeline.locator or find_spec("tf2_msgs"))):
        return []  # tracks do without transforms
    for source in geometry.inputs:
        resolve_topic(node, source.topic, "depth, cloud or camera_info")
        if source.type == TRANSFORMS:
            is_static = source == TF_STATIC
            made = TopicInput(node, source.topic, source.type, "auto", _TRANSFORMS_DEPTH, latched=is_static)
        else:
            made = TopicInput(node, source.topic, source.type, qos)
        made.deliver = partial(geometry.add, source)
        made.on_mismatch = partial(geometry.refuse, source)
        inputs.append(made)
    return inputs


def check_types(pipeline: Pipeline) -> None:
    """Refuses a pipeline whose message packages are not installed."""
    inputs = pipeline.geometry.inputs if pipeline.geometry and pipeline.locator else []
    for type_name in {each.type for each in inputs} | {topic.output.type for topic in pipeline.due(When.SCENE)}:
        try:
            message_class(type_name)
        except (ImportError, AttributeError) as error:
            package = type_name.partition("/")[0].replace("_", "-")
            raise TkdnnError(f"{type_name} is missing. Install ros-$ROS_DISTRO-{package}.") from error
