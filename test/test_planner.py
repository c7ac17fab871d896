"""The example planner's rule for obstacles, on real messages."""

import runpy
import sys
import time
from array import array

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.data import REPOSITORY
from support.ros import Probe, Process, wait_for

pytestmark = pytest.mark.ros
PLANNER = REPOSITORY / "examples" / "planner.py"
PLACE = np.array([50.0, -20.0, 1.6])
TURN = Rotation.from_euler("z", 130, degrees=True)


def transform(place, turn):
    from geometry_msgs.msg import Quaternion, Transform, Vector3

    return Transform(
        translation=Vector3(**dict(zip("xyz", place, strict=True))),
        rotation=Quaternion(**dict(zip("xyzw", turn.as_quat(), strict=True))),
    )


def test_points_are_seen_from_the_robot_as_scipy_has_them():
    seen_from = runpy.run_path(PLANNER)["seen_from"]
    random = np.random.default_rng(0)
    for heading in random.uniform(-np.pi, np.pi, 20):
        turn = Rotation.from_euler("z", heading)
        ahead = random.uniform(-4, 4, (10, 3))
        points = seen_from(transform(PLACE, turn), (turn.apply(ahead) + PLACE) @ [1, 1j, 0])
        np.testing.assert_allclose(points, ahead @ [1, 1j, 0], atol=1e-9)


class World:
    """Publishes a robot's pose in odom, and obstacles around it."""

    def __init__(self, probe, topic):
        from sensor_msgs.msg import PointCloud2
        from std_msgs.msg import Bool
        from tf2_msgs.msg import TFMessage

        self._obstacles = probe.publisher(PointCloud2, topic)
        self._tf = probe.publisher(TFMessage, "/tf")
        self._stops = probe.listen(Bool, "/stop")
        self._stamp_ns = 1000 * 10**9

    def _step(self, at=None, lag_s=0, frame="odom", obstacles=True, tf=True):
        from geometry_msgs.msg import TransformStamped
        from sensor_msgs.msg import PointCloud2
        from tf2_msgs.msg import TFMessage

        self._stamp_ns += 20_000_000
        if tf:
            pose = TransformStamped(child_frame_id="base_link", transform=transform(PLACE, TURN))
            pose.header.frame_id = "odom"
            pose.header.stamp.sec, pose.header.stamp.nanosec = divmod(self._stamp_ns, 10**9)
            self._tf.publish(TFMessage(transforms=[pose]))
        if obstacles:
            points = np.array([(*at, 0.3)]) if at else np.empty((0, 3))
            if at and frame == "odom":
                points = TURN.apply(points) + PLACE
            cloud = PointCloud2(height=1, width=len(points), data=array("B", points.astype("f4").tobytes()))
            cloud.header.frame_id = frame
            cloud.header.stamp.sec, cloud.header.stamp.nanosec = divmod(self._stamp_ns - lag_s * 10**9, 10**9)
            self._obstacles.publish(cloud)
        time.sleep(0.02)

    def settles_on(self, stop, **situation):
        since = len(self._stops)

        def has_settled():
            self._step(**situation)
            return [message.data for message in self._stops[since:][-4:]] == [stop] * 4

        wait_for(has_settled, f"stop to be {stop} with {situation}")


def planner(*arguments):
    return Process([sys.executable, PLANNER, "--ros-args", *arguments])


def test_it_stops_for_what_is_in_its_way_and_whenever_it_cannot_tell():
    """Stops and starts alternate, so that no step can pass on the answer to the one before."""
    with Probe() as probe, planner("-r", "obstacles:=/eyes/obstacles") as process:
        world = World(probe, "/eyes/obstacles")
        world.settles_on(True, obstacles=False)
        for beside, within in [((1.4, 0), (1.3, 0)), ((0.8, 0.4), (0.8, -0.3)), ((-0.4, 0), (0.1, 0.1))]:
            world.settles_on(False, at=beside)
            world.settles_on(True, at=within)
        world.settles_on(False, at=(0, 1), frame="base_link", tf=False)
        world.settles_on(True, at=(1, 0), frame="base_link", tf=False)
        for fault in ({"lag_s": 1}, {"obstacles": False}, {"tf": False}, {"frame": "map"}):
            world.settles_on(False)
            world.settles_on(True, **fault)
        assert process.stop()[0] == 0
    for reason in ("an obstacle is in the way", "no obstacles arrive", "far apart", "no base_link in map"):
        assert reason in process.log


def test_it_finds_the_obstacles_beside_object_states_and_looks_behind_a_robot_that_reverses():
    arguments = ["-r", "object_states:=/eyes/object_states", "-p", "robot_radius:=0.4", "-p", "speed:=-1.0"]
    with Probe() as probe, planner(*arguments):
        world = World(probe, "/eyes/obstacles")
        world.settles_on(False, at=(1, 0))
        world.settles_on(True, at=(-2.38, 0))
        world.settles_on(False, at=(-2.42, 0))
