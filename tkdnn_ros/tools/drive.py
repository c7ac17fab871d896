"""`tkdnn drive`: a short generated recording with known truth, and a model that finds the people in it.

The demo drives through the same world, with no recording in between.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from heapq import merge
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import yaml
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation

from tkdnn_ros.bags.results_writer import writing_bag
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.cdr import typestore
from tkdnn_ros.models.graph_builder import GraphBuilder
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.system.files import Staging

# Where the robot and the two people of the generated drive are at each moment, in the frame odom.

START_NS = 1_700_000_000 * 10**9
WORLD_FRAME = "odom"
ROBOT_FRAME = "base_link"
_SPEED = 0.7
"""The robot's, in metres a second."""
_TURN_RATE = 0.12
"""Radians a second, to the left."""


@dataclass(frozen=True)
class Body:
    """An upright cylinder with round ends, which stands on the ground and moves in a straight line."""

    name: str
    rgb: tuple[int, int, int]
    height: float
    width: float
    start: tuple[float, float]
    velocity: tuple[float, float] = (0.0, 0.0)

    def centre(self, stamp_ns: int) -> Floats:
        x, y = np.add(self.start, np.multiply(self.velocity, (stamp_ns - START_NS) / 1e9))
        return np.array([x, y, self.height / 2])


PEOPLE = (
    Body("standing", (225, 45, 35), height=1.66, width=0.48, start=(7.7, 2.7)),
    Body("walking", (35, 60, 225), height=1.76, width=0.52, start=(6.0, -2.5), velocity=(-0.1, 1.2)),
)
CART = Body("cart", (70, 70, 70), height=0.7, width=0.45, start=(2.9, -1.8), velocity=(0.0, 0.8))
"""It crosses just ahead of the robot in the demo. It is grey, so the model does not find it."""


def truth(stamp_ns: int) -> dict[str, tuple[Floats, Floats]]:
    """Each person's position, which is the centre of the body, and velocity."""
    return {person.name: (person.centre(stamp_ns), np.array([*person.velocity, 0.0])) for person in PEOPLE}


class World:
    """Some bodies, and a robot that drives along a circle unless it is told to stop."""

    def __init__(self, bodies: Sequence[Body] = PEOPLE) -> None:
        self.bodies = bodies
        self._commands = [(START_NS, False)]
        """From when on the robot stands, or drives."""

    def command(self, stamp_ns: int, stop: bool) -> None:
        """Has the robot stand or drive from this time on, which is no earlier than the last command's."""
        self._commands.append((stamp_ns, stop))

    def robot_pose(self, stamp_ns: int) -> Floats:
        """The 4 x 4 matrix that takes points from base_link to odom."""
        past = [command for command in self._commands if command[0] < stamp_ns]
        periods = pairwise([*past, (stamp_ns, True)])
        driven_ns = sum(end_ns - start_ns for (start_ns, stop), (end_ns, _) in periods if not stop)
        yaw = _TURN_RATE * driven_ns / 1e9
        radius = _SPEED / _TURN_RATE
        return pose((radius * np.sin(yaw), radius * (1 - np.cos(yaw)), 0), yaw=np.degrees(yaw))

    def distances_from_truth(self, positions: Floats, stamp_ns: int) -> Floats:
        """How far each of N x 3 positions is from the nearest body's centre."""
        distances = [np.linalg.norm(positions - body.centre(stamp_ns), axis=1) for body in self.bodies]
        return np.stack(distances).min(axis=0)


def pose(position: tuple[float, float, float], roll: float = 0, pitch: float = 0, yaw: float = 0) -> Floats:
    """A 4 x 4 matrix from a position and from angles in degrees, which turn about the axes as a URDF's do."""
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xyz", (roll, pitch, yaw), degrees=True).as_matrix()
    matrix[:3, 3] = position
    return matrix


# The sensors of the generated drive's robot, and where they are mounted.

MOUNTS = {
    "left_link": (ROBOT_FRAME, pose((0.2, 0.08, 0.85), pitch=1, yaw=22)),
    "left_color_optical_frame": ("left_link", pose((0, 0, 0), roll=-90, yaw=-90)),
    "right_link": (ROBOT_FRAME, pose((0.2, -0.08, 0.8), pitch=-1, yaw=-22)),
    "right_color_optical_frame": ("right_link", pose((0, 0, 0), roll=-90, yaw=-90)),
    "right_depth_optical_frame": ("right_link", pose((0, -0.06, 0), roll=-90.3, yaw=-89.6)),
    "lidar": (ROBOT_FRAME, pose((0.05, 0, 1.1))),
}
"""Each frame's parent, and the matrix that takes its points there."""


@dataclass(frozen=True)
class Sensor:
    """Something that publishes at a steady rate."""

    topic: str
    frame_id: str
    rate_hz: float
    phase_ms: int
    """From the start of the drive to the first stamp."""
    latency_ms: int
    """The usual time from a stamp until its message is recorded."""

    def stamps(self, seconds: float) -> range:
        return range(START_NS + self.phase_ms * 10**6, START_NS + round(seconds * 1e9), round(1e9 / self.rate_hz))

    @cached_property
    def mount(self) -> Floats:
        """The matrix that takes points from the sensor's frame to base_link."""
        frame = self.frame_id
        matrix = np.eye(4)
        while frame != ROBOT_FRAME:
            frame, step = MOUNTS[frame]
            matrix = step @ matrix
        return matrix


@dataclass(frozen=True)
class Pinhole(Sensor):
    """A camera without distortion, for colour or for depth."""

    width: int = 424
    height: int = 240
    focal: float = 303.0

    @property
    def info_topic(self) -> str:
        return f"{self.topic.rpartition('/')[0]}/camera_info"

    @property
    def matrix(self) -> Floats:
        """CameraInfo's K. As on a real camera, the axis misses the middle of the image a little."""
        return np.array([[self.focal, 0, self.width / 2 + 1.5], [0, self.focal, self.height / 2 - 2], [0, 0, 1]])

    def rays(self) -> Floats:
        """The direction through each pixel's centre, row by row, with a z of 1."""
        rows, columns = np.indices((self.height, self.width)).reshape(2, -1)
        return np.column_stack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(self.matrix).T


class Lidar(Sensor):
    """A lidar of 16 rings that looks ahead, and takes each cloud in an instant."""

    def rays(self) -> Floats:
        """Each beam's direction, with a length of 1."""
        up, left = np.radians(np.mgrid[-15:16:2, -60:60:0.4]).reshape(2, -1)
        return np.column_stack([np.cos(up) * np.cos(left), np.cos(up) * np.sin(left), np.sin(up)])


COLOUR = {
    "left": Pinhole("/left/color/image_raw", "left_color_optical_frame", 15, 30, 18),
    "right": Pinhole("/right/color/image_raw", "right_color_optical_frame", 12, 71, 24),
}
DEPTH = {
    "left": Pinhole("/left/depth/image_rect_raw", "left_color_optical_frame", 15, 33, 23),
    "right": Pinhole("/right/depth/image_rect_raw", "right_depth_optical_frame", 12, 67, 21, 320, 180, 195.0),
}
LIDAR = Lidar("/lidar/points", "lidar", 10, 12, 30)
ODOMETRY = Sensor("/tf", ROBOT_FRAME, 50, 0, 3)

# Casts a sensor's rays at the ground and the bodies, and makes images, depth and clouds of what they hit.

_SKY = (205, 212, 220)
_TILE_GREYS = (112, 132)
_DEPTH_REACH = 12.0
_LIDAR_REACH = 30.0
_DEPTH_NOISE = 0.003
"""Stereo depth errs by this many metres times the square of the distance: 7.5 cm at 5 m."""
_HOLE_SHARE = 0.05
_HOLE_PIXELS = 4
_LIDAR_NOISE = 0.02


class _Renderer:
    """What one sensor sees. It works in base_link, where the rays and the ground never move."""

    def __init__(self, sensor: Pinhole | Lidar, world: World) -> None:
        self._world = world
        self._own_rays = sensor.rays()
        self._origin = sensor.mount[:3, 3]
        self._rays = self._own_rays @ sensor.mount[:3, :3].T
        level = self._rays[:, :2]
        self._bearings = (level / np.linalg.norm(level, axis=1)[:, None]).T.astype(np.float32)
        self._to_ground = np.where(self._rays[:, 2] < 0, self._origin[2] / np.abs(self._rays[:, 2]).clip(1e-9), np.inf)
        self._floor = np.flatnonzero(np.isfinite(self._to_ground))
        on_floor = self._origin + self._rays[self._floor] * self._to_ground[self._floor, None]
        self._floor_xy = on_floor[:, :2].T.copy()
        self._shape = (sensor.height, sensor.width) if isinstance(sensor, Pinhole) else (1, len(self._rays))
        self._sky = np.full((len(self._rays), 3), _SKY, np.uint8)

    def colour(self, stamp_ns: int) -> NDArray[np.uint8]:
        """An RGB image of shaded bodies on a floor of one-metre tiles."""
        robot = self._world.robot_pose(stamp_ns)
        image = self._sky.copy()
        tiles = np.floor(robot[:2, :2] @ self._floor_xy + robot[:2, 3:]).astype(np.int64).sum(axis=0) & 1
        image[self._floor] = np.array(_TILE_GREYS, np.uint8)[tiles, None]
        for body, hits, facing in self._cast(stamp_ns)[1]:
            image[hits] = np.outer(0.55 + 0.45 * facing, body.rgb)
        return image.reshape(*self._shape, 3)

    def depth(self, stamp_ns: int, random: np.random.Generator) -> NDArray[np.uint16]:
        """Millimetres along the optical axis, with 0 in holes and out of reach."""
        metres = self._cast(stamp_ns)[0].reshape(self._shape).astype(np.float32)
        holes = random.random([side // _HOLE_PIXELS for side in self._shape]) < _HOLE_SHARE
        metres[(metres > _DEPTH_REACH) | holes.repeat(_HOLE_PIXELS, 0).repeat(_HOLE_PIXELS, 1)] = 0
        metres += _DEPTH_NOISE * metres**2 * random.standard_normal(self._shape, np.float32)
        return np.rint(metres * 1000).astype("<u2")

    def cloud(self, stamp_ns: int, random: np.random.Generator) -> NDArray[np.float32]:
        """The x, y and z of each return, in the sensor's frame."""
        metres = self._cast(stamp_ns)[0]
        returns = metres < _LIDAR_REACH
        return (self._own_rays[returns] * random.normal(metres[returns], _LIDAR_NOISE)[:, None]).astype("<f4")

    def _cast(self, stamp_ns: int) -> tuple[Floats, list[tuple[Body, NDArray[np.intp], Floats]]]:
        """How many of its own lengths each ray travels, and each body's rays with how squarely they hit.

        A later body's rays cover an earlier one's.
        """
        to_robot = np.linalg.inv(self._world.robot_pose(stamp_ns))
        reach = self._to_ground.copy()
        seen = []
        for body in self._world.bodies:
            centre = (to_robot @ [*body.centre(stamp_ns), 1])[:3] - self._origin
            tangent = np.sqrt(centre[:2] @ centre[:2] - (body.width / 2) ** 2)
            towards = np.flatnonzero(centre[:2].astype(np.float32) @ self._bearings > tangent)
            lengths, facing = _meet_body(self._rays[towards], centre, body)
            nearest = lengths < reach[towards]
            reach[towards[nearest]] = lengths[nearest]
            seen.append((body, towards[nearest], facing[nearest]))
        return reach, seen


def _meet_body(rays: Floats, centre: Floats, body: Body) -> tuple[Floats, Floats]:
    """Where rays from the origin meet a body, or NaN, and the cosine of their angle with its surface's normal."""
    radius = body.width / 2
    half_axis = (body.height - body.width) / 2
    # The ray enters the ball about that point of the axis which is nearest to where it enters the endless cylinder.
    height = _meet_ball(rays[:, :2], centre[None, :2], radius) * rays[:, 2]
    balls = np.tile(centre, (len(rays), 1))
    balls[:, 2] = height.clip(centre[2] - half_axis, centre[2] + half_axis)
    lengths = _meet_ball(rays, balls, radius)
    normals = (rays * lengths[:, None] - balls) / radius
    return lengths, -(normals * rays).sum(axis=1) / np.linalg.norm(rays, axis=1)


def _meet_ball(rays: Floats, centres: Floats, radius: float) -> Floats:
    square = (rays**2).sum(axis=1)
    along = (rays * centres).sum(axis=1)
    discriminant = along**2 - square * ((centres**2).sum(axis=1) - radius**2)
    with np.errstate(invalid="ignore"):
        return (along - np.sqrt(discriminant)) / square


# Records the generated drive's sensors in a bag, as their drivers would publish them.

_STATIC = "/tf_static"
_ODOMETRY_RUNS_ON_S = 0.2
_JITTER_NS = 4_000_000
_FLOAT32 = 7

_Record = tuple[int, str, Any]
"""When a message is recorded, its topic, and the message."""


def sensor_messages(world: World, seconds: float, lidar: bool = False, seed: int = 0) -> Iterator[_Record]:
    """The messages of the robot's sensors, in the order in which a recorder would get them.

    Each sensor's are made only one ahead, so the robot can be given commands meanwhile.
    """
    noise = np.random.default_rng(seed)
    mounts = [_transform(START_NS, parent, child, matrix) for child, (parent, matrix) in MOUNTS.items()]
    streams = [
        iter([(START_NS, _STATIC, _new("tf2_msgs/TFMessage", mounts))]),
        _stream(ODOMETRY, seconds + _ODOMETRY_RUNS_ON_S, noise, partial(_odometry, world)),
        *(_camera(world, camera, seconds, noise, is_depth=False) for camera in COLOUR.values()),
        *(_camera(world, camera, seconds, noise, is_depth=True) for camera in DEPTH.values()),
    ]
    if lidar:
        beams = _Renderer(LIDAR, world)
        echoes = np.random.default_rng(seed + 1)  # the other topics stay as they are without it
        streams.append(_stream(LIDAR, seconds, echoes, lambda stamp: _cloud(stamp, beams.cloud(stamp, echoes))))
    return merge(*streams, key=lambda entry: entry[0])


def _write_bag(path: Path, messages: Iterator[_Record]) -> None:
    topics = set()
    with writing_bag(path) as bag:
        for time_ns, topic, message in messages:
            if topic not in topics:
                bag.add_topic(topic, message.__msgtype__, latched=topic == _STATIC)
                topics.add(topic)
            bag.write(topic, time_ns, typestore().serialize_cdr(message, message.__msgtype__))


def _stream(
    sensor: Sensor, seconds: float, noise: np.random.Generator, make: Callable[[int], Any]
) -> Iterator[_Record]:
    for stamp_ns in sensor.stamps(seconds):
        yield stamp_ns + sensor.latency_ms * 10**6 + int(noise.integers(_JITTER_NS)), sensor.topic, make(stamp_ns)


def _camera(
    world: World, camera: Pinhole, seconds: float, noise: np.random.Generator, is_depth: bool
) -> Iterator[_Record]:
    renderer = _Renderer(camera, world)

    def image(stamp_ns: int) -> Any:
        pixels = renderer.depth(stamp_ns, noise) if is_depth else renderer.colour(stamp_ns)
        layout = (camera.height, camera.width, "16UC1" if is_depth else "rgb8", 0, pixels[0].nbytes)
        return _new("sensor_msgs/Image", _header(stamp_ns, camera.frame_id), *layout, pixels.view(np.uint8).ravel())

    projection = np.column_stack([camera.matrix, np.zeros(3)])
    lens = ("plumb_bob", np.zeros(5), camera.matrix.ravel(), np.eye(3).ravel(), projection.ravel())
    whole = _new("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
    for time_ns, topic, message in _stream(camera, seconds, noise, image):
        info = _new("sensor_msgs/CameraInfo", message.header, camera.height, camera.width, *lens, 0, 0, whole)
        yield time_ns - 500_000, camera.info_topic, info  # the small message comes first
        yield time_ns, topic, message


def _cloud(stamp_ns: int, points: NDArray[np.float32]) -> Any:
    fields = [_new("sensor_msgs/PointField", name, 4 * index, _FLOAT32, 1) for index, name in enumerate("xyz")]
    layout = (1, len(points), fields, False, 12, points.nbytes)
    return _new(
        "sensor_msgs/PointCloud2", _header(stamp_ns, LIDAR.frame_id), *layout, points.view(np.uint8).ravel(), True
    )


def _odometry(world: World, stamp_ns: int) -> Any:
    return _new("tf2_msgs/TFMessage", [_transform(stamp_ns, WORLD_FRAME, ROBOT_FRAME, world.robot_pose(stamp_ns))])


def _transform(stamp_ns: int, parent: str, child: str, matrix: Floats) -> Any:
    translation = _new("geometry_msgs/Vector3", *matrix[:3, 3])
    rotation = _new("geometry_msgs/Quaternion", *Rotation.from_matrix(matrix[:3, :3]).as_quat())
    transform = _new("geometry_msgs/Transform", translation, rotation)
    return _new("geometry_msgs/TransformStamped", _header(stamp_ns, parent), child, transform)


def _header(stamp_ns: int, frame_id: str) -> Any:
    return _new("std_msgs/Header", _new("builtin_interfaces/Time", *divmod(stamp_ns, 10**9)), frame_id)


def _new(name: str, *fields: Any) -> Any:
    return typestore().types[name.replace("/", "/msg/")](*fields)


# A tiny ONNX detector that takes all that is red for one person, and all that is blue for another.

LABELS = ("person",)
_MODEL_FILE = """\
version: 1
description: Finds the red and the blue figure of the generated drive. It cannot see real people.
license: Apache-2.0
family: scores_boxes
files: {onnx: NAME}
labels: [LABELS]
preprocess: {mean: [0, 0, 0], std: [1, 1, 1]}
"""
_WHOLE_SCORE = 0.9
_WHOLE_ASPECT = 0.28
"""A figure scores less as it is hidden, by how much narrower than this its box is."""


def write_model(onnx_path: Path, model_file: Path) -> None:
    """Writes the network, and the model file that describes it."""
    width = COLOUR["left"].width
    height = COLOUR["left"].height
    graph = GraphBuilder("coloured_figures", {"image": (3, height, width)})
    red_and_blue = np.array([[1, -1, -1], [-1, -1, 1]])[:, :, None, None]
    excess = graph.conv("excess", "image", red_and_blue, np.zeros(2))
    is_coloured = graph.node("Greater", "is_coloured", excess, _floats(graph, "least_excess", 0.1))
    mask = graph.node("Cast", "mask", is_coloured, to=onnx.TensorProto.FLOAT)
    left, right = _extent(graph, "x", graph.node("ReduceMax", "columns", mask, axes=[2], keepdims=0), width)
    top, bottom = _extent(graph, "y", graph.node("ReduceMax", "rows", mask, axes=[3], keepdims=0), height)
    graph.node("Concat", "boxes", left, top, right, bottom, axis=2)

    tall = graph.node("Max", "tall", graph.node("Sub", "span", bottom, top), _floats(graph, "one_row", 1 / height))
    aspect = graph.node("Div", "aspect", graph.node("Sub", "wide", right, left), tall)
    gain = _floats(graph, "gain", _WHOLE_SCORE / _WHOLE_ASPECT * width / height)
    graph.clip("scores", graph.node("Mul", "shown", aspect, gain), 0, _WHOLE_SCORE)
    onnx.save(graph.finish({"scores": (2, 1), "boxes": (2, 4)}), onnx_path)
    model_file.write_text(_MODEL_FILE.replace("LABELS", ", ".join(LABELS)).replace("NAME", onnx_path.name))


def _extent(graph: GraphBuilder, name: str, marks: str, count: int) -> tuple[str, str]:
    """Where the marked pixels of an axis start and end, from 0 to 1. With none marked, both are 1."""

    def farthest(side: str, distances: ArrayLike) -> str:
        weighted = graph.node("Mul", f"{name}/{side}/each", marks, _floats(graph, f"{name}/{side}/ramp", distances))
        return graph.node("ReduceMax", f"{name}/{side}", weighted, axes=[2])

    ramp = np.arange(1, count + 1) / count
    start = graph.node("Sub", f"{name}/start", _floats(graph, f"{name}/one", 1), farthest("from_end", ramp[::-1]))
    return start, graph.node("Max", f"{name}/end", start, farthest("from_start", ramp))


def _floats(graph: GraphBuilder, name: str, values: ArrayLike) -> str:
    return graph.constant(name, np.array(values, np.float32))


# Writes the generated drive's folder: the bag, the model, the node's parameters and the truth.

_SHORTEST_S = 0.1
_LONGEST_S = 60.0


def write_drive(folder: Path | str, seconds: float = 6.0, *, lidar: bool = False, seed: int = 0) -> None:
    """Writes bag, model.yaml, model.onnx, params.yaml and truth.json into a folder that has none of them yet.

    The people are in view for the first six seconds. `seed` chooses the sensors' noise and latencies.
    """
    if not _SHORTEST_S <= seconds <= _LONGEST_S:
        raise TkdnnError(f"a drive of {seconds} s cannot be made. Choose from {_SHORTEST_S:g} to {_LONGEST_S:g} s.")
    folder = Path(folder).resolve()
    with Staging() as staging:
        bag = staging.add(folder / "bag", _refuse)
        graph = staging.add(folder / "model.onnx", _refuse)
        model_file = staging.add(folder / "model.yaml", _refuse)
        parameters = staging.add(folder / "params.yaml", _refuse)
        answers = staging.add(folder / "truth.json", _refuse)
        _write_bag(bag, sensor_messages(World(), seconds, lidar, seed))
        write_model(graph, model_file)
        parameters.write_text(yaml.safe_dump(_parameters(folder), sort_keys=False, default_flow_style=None, width=999))
        answers.write_text(json.dumps(_truth_json(), indent=2) + "\n")


def _refuse(path: Path) -> None:
    raise TkdnnError(f"{path} exists already. Choose a new folder, or remove the earlier drive.")


def _parameters(folder: Path) -> dict[str, Any]:
    values = {
        "model": str(folder / "model.yaml"),
        "cameras": [camera.topic for camera in COLOUR.values()],
        "camera_names": list(COLOUR),
        "locate": "depth",
        "target_frame": WORLD_FRAME,
        **{f"camera.{name}.depth": camera.topic for name, camera in DEPTH.items()},
    }
    return {"/**": {"ros__parameters": values}}


def _truth_json() -> dict[str, Any]:
    """The people at the start, which says it all, since their velocities never change."""
    people = {}
    for person in PEOPLE:
        position, velocity = truth(START_NS)[person.name]
        size = [person.width, person.width, person.height]
        people[person.name] = {"position": position.tolist(), "velocity": velocity.tolist(), "size": size}
    return {"frame_id": WORLD_FRAME, "stamp_ns": START_NS, "people": people}
