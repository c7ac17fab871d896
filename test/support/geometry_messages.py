"""Transforms, calibrations, depth images and clouds as rosbags' messages."""

import numpy as np
from scipy.spatial.transform import Rotation

from support.bags import ROS2


def new(name, *fields):
    return ROS2.types[name.replace("/", "/msg/")](*fields)


def header(frame_id, stamp_ns):
    return new("std_msgs/Header", new("builtin_interfaces/Time", *divmod(stamp_ns, 10**9)), frame_id)


def transforms(links, stamp_ns):
    """Each link is a parent, a child and the child's 4 x 4 pose."""
    stamped = []
    for parent, child, pose in links:
        shift = new("geometry_msgs/Vector3", *pose[:3, 3])
        turn = new("geometry_msgs/Quaternion", *Rotation.from_matrix(pose[:3, :3]).as_quat())
        transform = new("geometry_msgs/Transform", shift, turn)
        stamped.append(new("geometry_msgs/TransformStamped", header(parent, stamp_ns), child, transform))
    return new("tf2_msgs/TFMessage", stamped)


def camera_info(head, size, matrix):
    projection = np.column_stack([matrix, np.zeros(3)]).ravel()
    lens = "plumb_bob", np.zeros(5), np.ravel(matrix).astype(float), np.eye(3).ravel(), projection
    region = new("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
    return new("sensor_msgs/CameraInfo", head, size[1], size[0], *lens, 0, 0, region)


def image(head, pixels):
    """Of BGR pixels, or of millimetres."""
    encoding = "bgr8" if pixels.ndim == 3 else "16UC1"
    data = np.frombuffer(pixels.tobytes(), np.uint8)
    return new("sensor_msgs/Image", head, *pixels.shape[:2], encoding, 0, pixels[0].nbytes, data)


def cloud(head, points):
    data = np.frombuffer(points.astype("<f4").tobytes(), np.uint8)
    fields = [new("sensor_msgs/PointField", name, 4 * axis, 7, 1) for axis, name in enumerate("xyz")]
    return new("sensor_msgs/PointCloud2", head, 1, len(points), fields, False, 12, len(data), data, True)


def stamp_ns_of(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def fields_of(message, *names):
    """Some float32 fields of a cloud, as columns."""
    offsets = {field.name: field.offset // 4 for field in message.fields}
    table = np.frombuffer(bytes(message.data), "<f4").reshape(-1, message.point_step // 4)
    return table[:, [offsets[name] for name in names]]
