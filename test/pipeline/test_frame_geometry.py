"""`Geometry.of_frame` on ray-traced rooms, sent as drivers and simulators send them, and on real recordings."""

import json
import logging
from dataclasses import replace

import cv2
import numpy as np
import pytest
from rosbags.typesys import Stores, get_typestore
from scipy.spatial.transform import Rotation

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.cameras import TF, TF_STATIC, Camera, CameraTopics
from tkdnn_ros.messages.geometry import encode_camera_info
from tkdnn_ros.messages.results import Header
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.perception.camera_model import CameraInfo
from tkdnn_ros.pipeline.geometry import Geometry
from tkdnn_ros.pipeline.scan_history import History, Stamped

pytestmark = pytest.mark.filterwarnings("error")

STORE = get_typestore(Stores.ROS2_HUMBLE)
SIZE = 212, 120
K = np.array([[150.0, 0, 105.5], [0, 150, 59.5], [0, 0, 1]])
RAYS = np.dstack([*np.meshgrid(*map(np.arange, SIZE)), np.ones(SIZE[::-1])]) @ np.linalg.inv(K).T
ANYWHERE = (-np.inf, np.inf)


def pose(x=0.0, y=0.0, z=0.0, roll=0.0, pitch=0.0, yaw=0.0):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xyz", [roll, pitch, yaw], degrees=True).as_matrix()
    matrix[:3, 3] = x, y, z
    return matrix


def plane(normal, offset, xs=ANYWHERE):
    """The points whose product with the normal is the offset, between two values of x."""
    return np.array(normal, float), offset, xs


def level(z, xs=ANYWHERE):
    return plane((0, 0, 1), z, xs)


def wall(x):
    return plane((1, 0, 0), x)


OPTICAL = pose(roll=-90, yaw=-90)
BODY = pose(z=0.8)
ROOM = [level(0), wall(6), level(3)]


def trace(surfaces, origin, rays):
    """The multiple of each ray at which it first meets a surface, or NaN."""
    reach = np.full(rays.shape[:-1], np.nan)
    for normal, offset, (low, high) in surfaces:
        with np.errstate(all="ignore"):
            along = (offset - origin @ normal) / (rays @ normal)
            x = origin[..., 0] + along * rays[..., 0]
        reach = np.fmin(reach, np.where((along > 0) & (along < 50) & (x >= low) & (x <= high), along, np.nan))
    return reach


def render(surfaces, optical=BODY @ OPTICAL):
    return trace(surfaces, optical[:3, 3], RAYS @ optical[:3, :3].T)


def integers(metres, per_metre=1000):
    values = np.nan_to_num(metres * per_metre).round()
    return np.where(values < 65536, values, 0).astype("u2")


def make(kind, *fields):
    return STORE.types[kind.replace("/", "/msg/")](*fields)


def stamp(seconds):
    return 1_700_000_000 * 10**9 + round(seconds * 1e9)


def header(seconds, frame):
    return make("std_msgs/Header", make("builtin_interfaces/Time", *divmod(stamp(seconds), 10**9)), frame)


def calibration(frame, baseline=0.0, k=K, size=SIZE):
    p = np.c_[k, [-k[0, 0] * baseline, 0, 0]]
    return CameraInfo(frame, *size, "plumb_bob", (0.0,) * 5, (*k.flat,), (*np.eye(3).flat,), (*p.flat,))


class Robot:
    """Feeds a `Geometry` of two cameras with the same topics. `mounts` are parent, child and pose."""

    def __init__(self, *mounts, frame="optical", topic="/cam/image_raw", **options):
        options = {"locate": "depth", "depth": "/depth/image", "cloud": "/points"} | options
        self.options = PipelineOptions(**options)
        self.inputs = CameraTopics.of(Camera(topic=topic, name="front"), self.options, str)
        self.geometry = Geometry({"front": self.inputs, "twin": self.inputs})
        self.frame = frame
        self.size = SIZE
        self.links(TF_STATIC, 0, *(mounts or [("base_link", "camera_link", BODY), ("camera_link", frame, OPTICAL)]))
        self.info(self.inputs.info, calibration(frame))

    def send(self, source, message):
        self.geometry.add(source, memoryview(bytes(STORE.serialize_cdr(message, message.__msgtype__))))

    def info(self, source, info):
        self.geometry.add(source, memoryview(encode_camera_info(Header.at(0, info.frame_id), info)))

    def links(self, source, seconds, *links):
        made = []
        for parent, child, matrix in links:
            turn = make("geometry_msgs/Quaternion", *Rotation.from_matrix(matrix[:3, :3]).as_quat())
            motion = make("geometry_msgs/Transform", make("geometry_msgs/Vector3", *matrix[:3, 3]), turn)
            made.append(make("geometry_msgs/TransformStamped", header(seconds, parent), child, motion))
        self.send(source, make("tf2_msgs/TFMessage", made))

    def depth(self, seconds, pixels, frame=None):
        encoding = "32FC1" if pixels.dtype.kind == "f" else "16UC1"
        layout = *pixels.shape, encoding, 0, pixels[0].nbytes, pixels.view("u1").ravel()
        self.send(self.inputs.ranges, make("sensor_msgs/Image", header(seconds, frame or self.frame), *layout))

    def cloud(self, seconds, points, times=0.0):
        data = np.c_[points, np.broadcast_to(times, len(points))].astype("f4").view("u1")
        fields = [make("sensor_msgs/PointField", name, 4 * i, 7, 1) for i, name in enumerate([*"xyz", "time"])]
        layout = 1, len(points), fields, False, 16, data.size, data.ravel(), True
        self.send(self.inputs.ranges, make("sensor_msgs/PointCloud2", header(seconds, "base_link"), *layout))

    def ask(self, seconds, may_wait=False, camera="front"):
        """The frame's geometry, or the cause of its refusal."""
        try:
            return self.geometry.of_frame(
                camera, Header.at(stamp(seconds), self.frame), self.size, self.options, may_wait
            )
        except GeometryError as error:
            return error.cause

    def see(self, seconds=0.0, pixels=None, place=None, frame=None):
        self.links(TF, seconds, ("odom", "base_link", pose() if place is None else place))
        if pixels is not None:
            self.depth(seconds, pixels, frame)
        return self.ask(seconds)


def assert_reads(found, metres):
    assert not isinstance(found, str), found
    is_read = np.isfinite(found.scan.image.metres())
    assert is_read.mean() > 0.3
    np.testing.assert_allclose(found.scan.image.metres()[is_read], metres[is_read], atol=1e-3)


@pytest.mark.parametrize("body", [BODY, pose(z=2, pitch=30), pose(z=0.3, pitch=-10, yaw=120), pose(z=2, pitch=70)])
@pytest.mark.parametrize(
    ("name", "has_child"), [("cam", True), ("camera_link", False), ("cam", False), ("optical", False)]
)
def test_a_body_frame_gives_the_optical_pose(body, name, has_child):
    has_child &= name != "optical"
    robot = Robot(("base_link", name, body), *[(name, "eye", OPTICAL)] * has_child, frame=name)
    found = robot.see(pixels=integers(render(ROOM, body @ OPTICAL)))
    assert found.pose == pytest.approx(body @ OPTICAL)
    assert found.scan.pose == pytest.approx(body @ OPTICAL)
    assert robot.geometry.optical_transform("odom", name, stamp(0)) == pytest.approx(body @ OPTICAL)


def test_the_depth_alone_may_name_the_body_frame():
    robot = Robot()
    robot.info(robot.inputs.depth_info, calibration("camera_link"))
    assert robot.see(pixels=integers(render([wall(0.3)])), frame="camera_link").scan.pose == pytest.approx(
        BODY @ OPTICAL
    )


def test_one_camera_alone_goes_by_the_frames_name_and_recovers_once_the_tree_tells():
    found = Robot(("base_link", "camera_link", BODY), frame="camera_link", locate="ground").see()
    assert found.pose == pytest.approx(BODY @ OPTICAL)
    robot = Robot(("base_link", "cam", BODY), frame="cam", locate="ground")
    assert robot.see() == "frame_not_optical"
    robot.links(TF_STATIC, 0, ("cam", "eye", OPTICAL))
    assert robot.see(0.1).pose == pytest.approx(BODY @ OPTICAL)


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("optical", pose(pitch=-90)),
        ("optical", pose(pitch=-90, yaw=90)),
        ("ceiling_cam", pose(pitch=-90)),
        ("cam", pose(pitch=-90)),
        ("cam", pose(pitch=-60)),
        ("cam", pose(pitch=90)),
        ("camera_link", pose(pitch=90)),
        ("camera_link", pose()),
        ("cam", pose(roll=90)),
        ("cam", pose(roll=180)),
    ],
)
def test_a_camera_that_does_look_up_or_down_or_lies_on_its_side_is_left_so(name, turn):
    optical = BODY @ turn @ OPTICAL
    robot = Robot(("base_link", name, optical), frame=name)
    room = [level(0), wall(6), level(4)]
    assert robot.see(pixels=integers(render(room, optical))).pose == pytest.approx(optical)


@pytest.mark.parametrize("roll", [90, -90])
def test_a_camera_on_its_side_may_start_before_a_wall_that_is_as_far_as_the_floor(roll):
    optical = pose(z=0.8, roll=roll) @ OPTICAL
    robot = Robot(("base_link", "cam", optical), frame="cam")
    assert robot.see(pixels=integers(render([wall(0.8)], optical))).pose == pytest.approx(optical)


def test_a_camera_that_looks_up_may_pass_a_wall_that_would_fit_as_a_floor():
    robot = Robot(("base_link", "optical", BODY), frame="optical")
    assert robot.see(0, integers(render([level(2)], BODY))).pose == pytest.approx(BODY)
    assert robot.see(1, integers(render([level(9), plane((0, 1, 0), 0.8)], BODY))).pose == pytest.approx(BODY)


@pytest.mark.parametrize(
    ("frame", "frames", "expected_y"),
    [
        ("left", {"left": 0}, -0.12),
        ("right_infra1", {"right_infra1": 0, "right_infra2": -0.12}, -0.12),
        ("second", {"first": 0, "second": -0.12}, -0.12),
        ("zed_right", {"zed_right": -0.12}, -0.12),
    ],
)
def test_a_baseline_counts_once(frame, frames, expected_y):
    robot = Robot(*[("base_link", name, pose(y=y, z=0.8) @ OPTICAL) for name, y in frames.items()], frame=frame)
    for source in (robot.inputs.info, robot.inputs.depth_info):
        robot.info(source, calibration(frame, baseline=0.12))
    found = robot.see(pixels=integers(render(ROOM)))
    for model, matrix in [(found.camera, found.pose), (found.scan.model, found.scan.pose)]:
        assert matrix @ [*model.origin, 1] == pytest.approx([0, expected_y, 0.8, 1])
    assert robot.see(0.1, integers(render(ROOM))).camera is found.camera


UNITS = {
    "tenths": lambda metres: integers(metres, 10_000),
    "float millimetres": lambda metres: (metres * 1000).astype("f4"),
    "float centimetres": lambda metres: (metres * 100).astype("f4"),
}


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("frame", ["optical", "camera_link"])
def test_a_finer_unit_is_found_kept_without_a_floor_and_given_up_when_the_driver_is_fixed(unit, frame):
    robot = Robot(("base_link", "camera_link", BODY), ("base_link", "optical", BODY @ OPTICAL), frame=frame)
    room = render(ROOM, pose(z=0.8, pitch=3) @ OPTICAL)
    near = render([wall(0.3)])
    right = integers(room) if unit == "tenths" else room.astype("f4")
    steps = [(UNITS[unit](room), room), (UNITS[unit](near), near), (UNITS[unit](room), room), (right, room)]
    for index, (pixels, metres) in enumerate([*steps, steps[0]]):
        assert_reads(robot.see(index / 10, pixels), metres)


@pytest.mark.parametrize(
    "pixels",
    [integers(render(ROOM), 1), integers(render(ROOM), 100), (render([wall(2)]) * 1000).astype("f4")],
    ids=["metres", "centimetres", "float millimetres with no floor"],
)
def test_a_unit_that_cannot_be_corrected_safely_is_refused_until_it_is_fixed(pixels):
    robot = Robot()
    assert [robot.see(seconds, pixels) for seconds in (0, 0.1, 3)] == ["depth_units"] * 3
    assert_reads(robot.see(3.1, integers(render(ROOM))), render(ROOM))
    assert robot.see(3.2, pixels) == "depth_units"


def mirrored():
    """Most of a shiny floor shows the room's reflection."""
    is_mirror = np.random.default_rng(0).random(SIZE[::-1]) < 0.7
    return np.where(is_mirror, render([wall(15), level(-3), level(3)]), render([wall(15), level(0), level(3)]))


LAWFUL = {
    "mount off": render(ROOM, pose(z=0.8, pitch=5, roll=3) @ OPTICAL),
    "pitched up": render(ROOM, pose(z=0.8, pitch=-8) @ OPTICAL),
    "ramp up": render([level(0), plane((-0.15, 0, 1), -0.15), wall(9)]),
    "ramp down": render([level(0, (0, 1)), plane((0.15, 0, 1), 0.15), wall(20)]),
    "long ramp down": render([level(0, (0, 4.8)), plane((0.15, 0, 1), 0.72), wall(40)]),
    "stairs down": render([level(0, (0, 1)), level(-3), wall(25)]),
    "wall ahead": render([wall(0.3)]),
    "table": render([level(0.6), wall(2)]),
    "table a tenth of the way down": render([level(0.72), wall(4)]),
    "the same, with an edge": render([level(0.72, (0, 0.7)), wall(1.8)]),
    "shiny floor": mirrored(),
}


@pytest.mark.parametrize("scene", LAWFUL)
@pytest.mark.parametrize("encode", [integers, lambda metres: metres.astype("f4")], ids=["16UC1", "32FC1"])
def test_an_unusual_scene_is_read_as_it_is(scene, encode):
    robot = Robot()
    for seconds in (0, 0.3, 3):
        assert_reads(robot.see(seconds, encode(LAWFUL[scene])), LAWFUL[scene])


def test_a_table_is_never_taken_for_centimetres_once_the_floor_has_been_seen():
    robot = Robot()
    for index, surfaces in enumerate([ROOM, [level(0), wall(2.5)], [level(0.72), wall(1.2)]]):
        assert_reads(robot.see(3 * index, integers(render(surfaces))), render(surfaces))


def test_a_floor_that_stays_too_low_is_refused_after_some_travel_until_the_transform_is_fixed():
    robot = Robot()
    mast = pose(z=1.6)

    def drive(x):
        return robot.see(x, integers(render([level(0), wall(30)], pose(x) @ mast @ OPTICAL)), pose(x))

    assert [drive(x) == "floor_misplaced" for x in range(6)] == [False] * 4 + [True] * 2
    robot.links(TF_STATIC, 0, ("base_link", "camera_link", mast))
    assert drive(6).pose == pytest.approx(pose(6) @ mast @ OPTICAL)


def test_a_depth_camera_on_no_robot_gets_a_ground_under_its_readings_unless_a_ground_frame_was_given(caplog):
    depth = integers(render(ROOM))
    mount = ("camera_link", "optical", OPTICAL)
    assert Robot(mount, target_frame="camera_link").see(0, depth).ground == pytest.approx(pose(z=-0.8), abs=0.01)
    ground = Robot(mount, target_frame="optical").see(0, depth).ground
    np.testing.assert_allclose(ground[:3, 2:].T, [[0, -1, 0], [0, 0.8, 0]], atol=0.01)
    assert "'base_link'" in caplog.text
    assert Robot(ground_frame="base_footprnt").see(0, depth) == "unknown_frame"


def noisy(metres):
    return metres + np.random.default_rng(0).normal(0, 0.01, metres.shape)


@pytest.mark.parametrize(
    ("metres", "place_at", "frozen_from"),
    [
        (render(ROOM), lambda t: pose(t), 0.2),
        (render(ROOM), lambda t: pose(yaw=40 * t), 0.2),
        (render(ROOM), lambda t: pose(0.015 * t), 2.1),
        (noisy(render([level(0)])), lambda t: pose(t), 0.2),
        (render(ROOM), lambda t: pose(), None),
        (render(ROOM), lambda t: pose(y=0.5 * (t > 1)), None),  # the pose jumps
        (render([level(0)]), lambda t: pose(t, yaw=20 * t), None),
        (render([level(0), plane((0, 1, 0), 1), plane((0, 1, 0), -1)]), lambda t: pose(t), None),
        (np.zeros(SIZE[::-1]), lambda t: pose(t), None),
    ],
)
def test_repeated_depth_is_frozen_only_if_the_motion_should_have_changed_it(metres, place_at, frozen_from):
    robot = Robot()
    times = np.arange(25) / 10
    frozen = [t for t in times if robot.see(t, integers(metres), place_at(t)) == "frozen_depth"]
    assert frozen == [t for t in times if frozen_from and t >= frozen_from]
    assert_reads(robot.see(2.5, integers(render([wall(2)])), place_at(2.5)), render([wall(2)]))


def lidar(place_at, seconds, surfaces, later):
    """A sweep in base_link, whose points were measured `later` than the stamp."""
    bearing = np.linspace(-0.8, 0.8, len(later))
    rays = np.c_[np.cos(bearing), np.sin(bearing), np.full(len(later), 0.1)]
    places = np.array([place_at(seconds + each) for each in later])
    return rays * trace(surfaces, places[:, :3, 3], np.einsum("nij,nj->ni", places[:, :3, :3], rays))[:, None]


@pytest.mark.parametrize("target_frame", ["odom", "base_link"])
@pytest.mark.parametrize(("start", "odometry_until"), [(0, 0.7), (-0.1, 0.5), (0, 0.52)])
def test_a_sweep_is_deskewed_through_the_odometry_and_parsed_once(start, odometry_until, target_frame):
    def place_at(t):
        return pose(2 * t, yaw=70 * (t - 0.5))

    robot = Robot(locate="cloud", target_frame=target_frame)
    for t in np.arange(0, odometry_until + 0.01, 0.02):
        robot.links(TF, t, ("odom", "base_link", place_at(t)))
    later = start + np.linspace(0, 0.1, 200)
    robot.cloud(0.5, lidar(place_at, 0.5, [wall(5)], later), later)
    assert (robot.ask(0.5, may_wait=True) == "transform_late") == (odometry_until < 0.6 + start - 1e-6)
    scan = robot.ask(0.5).scan
    assert scan.points[:, 0] + 1 == pytest.approx(5, abs=0.005)
    assert robot.ask(0.5, camera="twin").scan is scan


@pytest.mark.parametrize(("z", "speed", "expected"), [(1, 1, True), (1, 0, False), (0, 1, False)])
def test_a_repeated_cloud_is_frozen_if_it_has_more_than_the_floor_and_the_robot_moves(z, speed, expected):
    robot = Robot(locate="cloud")
    for t in (0, 0.1, 0.2):
        robot.cloud(t, np.array([[4, 0, 0], [4, 1, z]]))
        found = robot.see(t, place=pose(speed * t))
    assert (found == "frozen_cloud") == expected


def test_aligned_depth_takes_the_pictures_camera_info_and_other_depth_needs_its_own():
    robot = Robot(depth_info="/elsewhere")
    depth = integers(render(ROOM))
    assert robot.see(0, depth[::2, ::2].copy()).scan.model.matrix[0, 0] == pytest.approx(75)
    assert robot.see(0.2, depth[:, :120].copy()) == "no_camera_info"
    assert robot.see(0.4, depth, frame="camera_link") == "no_camera_info"
    assert robot.inputs.depth_info.topic == "/elsewhere"
    robot.info(robot.inputs.depth_info, calibration("optical", k=K + np.diag([9, 9, 0])))
    assert robot.see(0.6, depth).scan.model.matrix[0, 0] == pytest.approx(159)


@pytest.mark.parametrize(
    ("topic", "option", "is_rectified"),
    [
        ("/cam/image_rect_color/compressed", "auto", True),
        ("/cam/image_undistorted", "auto", True),
        ("/rectifier_cell/image_raw", "auto", False),
        ("/cam/image_corrected", "auto", False),
        ("/cam/image_unrectified", "auto", False),
        ("/cam/image_raw", "true", True),
        ("/cam/image_rect", "false", False),
    ],
)
def test_rectified_goes_by_the_option_or_else_by_the_last_name_and_says_so_once(topic, option, is_rectified, caplog):
    robot = Robot(topic=topic, locate="ground", rectified=option)
    robot.info(robot.inputs.info, replace(calibration("optical"), d=(-0.2, 0, 0, 0, 0)))
    with caplog.at_level(logging.INFO, "tkdnn_ros"):
        robot.see(0)
        assert (robot.see(0.1).camera.rays([[0, 0]])[0] == pytest.approx(RAYS[0, 0])) == is_rectified
    assert caplog.text.count("are rectified" if is_rectified else "are distorted") == (option == "auto")


def served(arrivals_ms, frame_ms, size=0, earlier_frame_ms=None):
    history = History("/depth")
    data = memoryview(bytes(size))
    for arrival in arrivals_ms:
        history.add(Stamped(Header.at(arrival * 10**6), data))
    try:
        if earlier_frame_ms:
            history.nearest(earlier_frame_ms * 10**6, may_wait=False)
        return history.nearest(frame_ms * 10**6, may_wait=False).header.stamp_ns // 10**6
    except GeometryError as error:
        return str(error)


@pytest.mark.parametrize(
    ("arrivals_ms", "frame_ms", "expected"),
    [
        ([0, 200, 400], 580, 400),
        ([0, 500, 1000], 1400, 1000),
        ([0, 500, 1000], 1600, "0.60 s older"),
        ([0, 1000, 2000], 2600, "comes at 1 Hz"),
        ([0, 33, 66, 100], 250, "0.15 s older"),
        ([0, 100, 200, 5000], 5000, 5000),
        ([0, 100, 200, 900, 400], 900, "0.50 s older"),
        ([5000, 5100, 5200, 0, 5400], 5210, 5200),
        ([5000, 5100, 5200, 0, 5400], 0, "newer"),
        ([0, 100, 200, 5000, 5100], 5000, 5000),  # a pause
        ([5000, 5100, 5200, 0, 100], 0, 0),  # a bag that loops
        ([5000, 5100, 5200, 0, 100], 5100, "older"),
        ([0, 33, 100, 66], 70, 66),
    ],
)
def test_a_slow_sensor_serves_its_nearest_scan_and_a_stale_or_stray_one_never(arrivals_ms, frame_ms, expected):
    found = served(arrivals_ms, frame_ms)
    assert expected in found if isinstance(expected, str) else found == expected


def test_a_stray_stamp_does_not_serve_when_its_time_comes():
    assert "4.80 s older" in served([0, 100, 200, 5000], 5000, earlier_frame_ms=300)


def test_large_scans_are_kept_while_a_frame_may_need_them():
    assert served(range(0, 300, 33), 0, size=30 << 20) == 0


def test_a_real_handheld_depth_camera_is_never_refused_and_its_other_units_are_found(data):
    folder = data / "objects" / "depth_kitchen"
    if not folder.exists():
        pytest.skip(f"{folder} is missing")
    about = json.loads((folder / "sequence.json").read_text())
    width, height, fx, fy, cx, cy = about["depth_camera"]

    def matrix(row):
        return np.r_[np.c_[Rotation.from_quat(row[3:]).as_matrix(), row[:3]], [[0, 0, 0, 1]]]

    robots = [Robot(("camera", "sensor", matrix(about["sensor_pose"])), frame="sensor") for _ in range(2)]
    for robot in robots:
        robot.size = width, height
        robot.info(
            robot.inputs.info, calibration("sensor", 0, np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), robot.size)
        )
    for index, row in list(enumerate(np.loadtxt(folder / "poses.txt")))[::5]:
        pixels = cv2.imread(str(folder / about["scan"].format(index)), cv2.IMREAD_UNCHANGED)
        for robot in robots:
            robot.links(TF, row[0], ("base_link", "camera", matrix(row[8:])))
        assert_reads(robots[0].see(row[0], pixels, matrix(row[1:8])), pixels / 1000)
        in_floats = robots[1].see(row[0], pixels.astype("f4"), matrix(row[1:8]))
    assert_reads(in_floats, pixels / 1000)
