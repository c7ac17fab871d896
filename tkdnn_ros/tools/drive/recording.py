"""Records the generated drive's sensors in a bag, as their drivers would publish them."""

from collections.abc import Callable, Iterator
from heapq import merge
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from tkdnn_ros.bags.results.writer import writing_bag
from tkdnn_ros.bags.types import typestore
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.tools.drive.render import Renderer
from tkdnn_ros.tools.drive.rig import COLOUR, DEPTH, LIDAR, MOUNTS, ODOMETRY, Pinhole, Sensor
from tkdnn_ros.tools.drive.world import ROBOT_FRAME, START_NS, WORLD_FRAME, robot_pose

_STATIC = "/tf_static"
_ODOMETRY_RUNS_ON_S = 0.2
_JITTER_NS = 4_000_000
_FLOAT32 = 7

_Record = tuple[int, str, Any]
"""When a message is recorded, its topic, and the message."""


def write_bag(path: Path, seconds: float, lidar: bool, seed: int) -> None:
    """Writes the bag, in the order in which a recorder would have got the messages."""
    noise = np.random.default_rng(seed)
    mounts = [_transform(START_NS, parent, child, matrix) for child, (parent, matrix) in MOUNTS.items()]
    streams = [
        iter([(START_NS, _STATIC, _new("tf2_msgs/TFMessage", mounts))]),
        _stream(ODOMETRY, seconds + _ODOMETRY_RUNS_ON_S, noise, _odometry),
        *(_camera(camera, seconds, noise, is_depth=False) for camera in COLOUR.values()),
        *(_camera(camera, seconds, noise, is_depth=True) for camera in DEPTH.values()),
    ]
    if lidar:
        beams = Renderer(LIDAR)
        echoes = np.random.default_rng(seed + 1)  # the other topics stay as they are without it
        streams.append(_stream(LIDAR, seconds, echoes, lambda stamp: _cloud(stamp, beams.cloud(stamp, echoes))))
    topics = set()
    with writing_bag(path) as bag:
        for time_ns, topic, message in merge(*streams, key=lambda entry: entry[0]):
            if topic not in topics:
                bag.add_topic(topic, message.__msgtype__, latched=topic == _STATIC)
                topics.add(topic)
            bag.write(topic, time_ns, typestore().serialize_cdr(message, message.__msgtype__))


def _stream(
    sensor: Sensor, seconds: float, noise: np.random.Generator, make: Callable[[int], Any]
) -> Iterator[_Record]:
    for stamp_ns in sensor.stamps(seconds):
        yield stamp_ns + sensor.latency_ms * 10**6 + int(noise.integers(_JITTER_NS)), sensor.topic, make(stamp_ns)


def _camera(camera: Pinhole, seconds: float, noise: np.random.Generator, is_depth: bool) -> Iterator[_Record]:
    renderer = Renderer(camera)

    def image(stamp_ns: int) -> Any:
        pixels = renderer.depth(stamp_ns, noise) if is_depth else renderer.colour(stamp_ns)
        layout = (camera.height, camera.width, "16UC1" if is_depth else "rgb8", 0, pixels[0].nbytes)
        return _new("sensor_msgs/Image", _header(stamp_ns, camera.frame_id), *layout, pixels.view(np.uint8).ravel())

    projection = np.column_stack([camera.matrix, np.zeros(3)])
    lens = ("plumb_bob", np.zeros(5), camera.matrix.ravel(), np.eye(3).ravel(), projection.ravel())
    whole = _new("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
    for time_ns, topic, message in _stream(camera, seconds, noise, image):
        info = _new("sensor_msgs/CameraInfo", message.header, camera.height, camera.width, *lens, 0, 0, whole)
        yield time_ns - 500_000, f"{topic.rpartition('/')[0]}/camera_info", info  # the small message comes first
        yield time_ns, topic, message


def _cloud(stamp_ns: int, points: NDArray[np.float32]) -> Any:
    fields = [_new("sensor_msgs/PointField", name, 4 * index, _FLOAT32, 1) for index, name in enumerate("xyz")]
    layout = (1, len(points), fields, False, 12, points.nbytes)
    return _new(
        "sensor_msgs/PointCloud2", _header(stamp_ns, LIDAR.frame_id), *layout, points.view(np.uint8).ravel(), True
    )


def _odometry(stamp_ns: int) -> Any:
    return _new("tf2_msgs/TFMessage", [_transform(stamp_ns, WORLD_FRAME, ROBOT_FRAME, robot_pose(stamp_ns))])


def _transform(stamp_ns: int, parent: str, child: str, matrix: Floats) -> Any:
    translation = _new("geometry_msgs/Vector3", *matrix[:3, 3])
    rotation = _new("geometry_msgs/Quaternion", *Rotation.from_matrix(matrix[:3, :3]).as_quat())
    transform = _new("geometry_msgs/Transform", translation, rotation)
    return _new("geometry_msgs/TransformStamped", _header(stamp_ns, parent), child, transform)


def _header(stamp_ns: int, frame_id: str) -> Any:
    return _new("std_msgs/Header", _new("builtin_interfaces/Time", *divmod(stamp_ns, 10**9)), frame_id)


def _new(name: str, *fields: Any) -> Any:
    return typestore().types[name.replace("/", "/msg/")](*fields)
