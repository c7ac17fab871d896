"""The shipped files for cameras, Nav2 and rviz, against a real detector."""

import time

import numpy as np
import pytest
import yaml

from support import toy
from support.data import REPOSITORY
from support.ros import NodeProcess, Probe, image_message, wait_for

pytestmark = pytest.mark.ros
CONFIG = REPOSITORY / "config"
DRIFT_M = 1.6  # of odom's z, in which Nav2's layers measure heights
DRIVERS = {  # the picture's topic, the depth's topic and its encoding, as each driver's source has them
    "realsense": ("/camera/camera/color/image_raw", "/camera/camera/depth/image_rect_raw", "16UC1"),
    "realsense_d405": ("/camera/camera/color/image_rect_raw", "/camera/camera/depth/image_rect_raw", "16UC1"),
    "zed": ("/zed/zed_node/rgb/color/rect/image", "/zed/zed_node/depth/depth_registered", "32FC1"),
    "oak": ("/oak/rgb/image_raw", "/oak/stereo/image_raw", "16UC1"),
}


def nav2_sources():
    """The settings of each Nav2 source that takes a cloud, with the range of heights that it heeds."""
    for name in ("obstacle_layer", "nonpersistent_layer"):
        tree = yaml.safe_load((CONFIG / "nav2" / f"{name}.yaml").read_text())["local_costmap"]["local_costmap"]
        layer = tree["ros__parameters"]["object_layer"]
        source = layer["objects"]
        yield source["topic"], source["min_obstacle_height"], source["max_obstacle_height"]
        if "origin_z" in layer:
            yield source["topic"], layer["origin_z"], layer["origin_z"] + layer["z_voxels"] * layer["z_resolution"]
        yield source["topic"], layer.get("min_obstacle_height", -np.inf), layer["max_obstacle_height"]
    tree = yaml.safe_load((CONFIG / "nav2" / "collision_monitor.yaml").read_text())["collision_monitor"]
    source = tree["ros__parameters"]["objects"]
    yield source["topic"], source["min_height"], source["max_height"]


def driver(probe, picture_topic, depth_topic, encoding):
    """Returns a function that publishes one frame of a square, 3 m ahead of a level camera that is 1 m high."""
    from geometry_msgs.msg import Quaternion, TransformStamped
    from rclpy.qos import DurabilityPolicy, QoSProfile
    from sensor_msgs.msg import CameraInfo
    from tf2_msgs.msg import TFMessage

    base, mount = TransformStamped(child_frame_id="base_link"), TransformStamped(child_frame_id="optical")
    base.header.frame_id, mount.header.frame_id = "odom", "base_link"
    mount.transform.translation.z, mount.transform.rotation = 1.0, Quaternion(x=-0.5, y=0.5, z=-0.5, w=0.5)
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    probe.publisher(TFMessage, "/tf_static", latched).publish(TFMessage(transforms=[base, mount]))

    k = np.array([[300.0, 0, 160], [0, 300, 120], [0, 0, 1]])
    info = CameraInfo(width=320, height=240, k=k.ravel(), r=np.eye(3).ravel(), p=np.pad(k, ((0, 0), (0, 1))).ravel())
    depth = np.full((240, 320), np.uint16(3000) if encoding == "16UC1" else np.float32(3))
    messages = {f"{topic.rpartition('/')[0]}/camera_info": info for topic in (picture_topic, depth_topic)}
    messages[depth_topic] = image_message(depth, encoding)
    messages[picture_topic] = image_message(toy.picture(("red", 4, 4)))
    publishers = [(probe.publisher(type(message), topic), message) for topic, message in messages.items()]

    def publish():
        stamp = probe.node.get_clock().now().to_msg()
        for publisher, message in publishers:
            message.header.stamp, message.header.frame_id = stamp, "optical"
            publisher.publish(message)
        time.sleep(0.05)

    return publish


@pytest.mark.parametrize("name", DRIVERS)
def test_a_cameras_file_gives_what_rviz_and_nav2_are_set_to_read(name, toy_model):
    from sensor_msgs.msg import PointCloud2
    from visualization_msgs.msg import MarkerArray

    rviz = yaml.safe_load((CONFIG / "detector.rviz").read_text())["Visualization Manager"]
    (display,) = (each for each in rviz["Displays"] if each["Class"].endswith("/MarkerArray"))
    arguments = ("--params-file", CONFIG / "cameras" / f"{name}.yaml", "-p", f"model:={toy_model}")
    with Probe() as probe, NodeProcess(*arguments, backend="cpu") as node:
        shown = probe.listen(MarkerArray, display["Topic"]["Value"])
        clouds = {topic: probe.listen(PointCloud2, topic) for topic, _, _ in nav2_sources()}
        publish = driver(probe, *DRIVERS[name])

        def has_objects():
            publish()
            return shown and len(shown[-1].markers) > 1 and all(each and each[-1].width for each in clouds.values())

        wait_for(has_objects, "markers and obstacles", 30)
    assert "no effect" not in node.log
    box = shown[-1].markers[1]
    assert box.header.frame_id == rviz["Global Options"]["Fixed Frame"]
    assert 3 <= box.pose.position.x < 3.5
    for topic, lowest, highest in nav2_sources():
        heights = np.frombuffer(clouds[topic][-1].data, np.float32)[2::3]
        assert lowest < heights.min() - DRIFT_M < heights.max() + DRIFT_M < highest


@pytest.mark.parametrize("path", sorted((CONFIG / "nav2").iterdir()), ids=lambda path: path.name)
def test_ros_reads_a_nav2_file_with_no_integer_where_nav2_wants_a_double(path):
    import rclpy

    name = "collision_monitor" if path.stem == "collision_monitor" else "local_costmap"
    context = rclpy.Context()
    context.init(args=["--ros-args", "--params-file", str(path)])
    namespace = "" if name == "collision_monitor" else name
    node = rclpy.create_node(
        name, namespace=namespace, context=context, automatically_declare_parameters_from_overrides=True
    )
    values = {key: parameter.value for key, parameter in node.get_parameters_by_prefix("").items()}
    node.destroy_node()
    context.shutdown()
    assert ("/detector/front/classes" if path.stem == "semantic_layer" else "/detector/obstacles") in values.values()
    integers = {key.rpartition(".")[2] for key, value in values.items() if type(value) is int}
    assert integers <= {"combination_method", "z_voxels", "mark_threshold", "base_cost", "max_cost"}
