"""The example planner's rule for objects, on real messages."""

import runpy
import sys
import time

import numpy as np
import pytest

from support.data import REPOSITORY
from support.random_objects import one_object, random_objects
from support.ros import Probe, Process, wait_for
from tkdnn_ros.messages.objects import encode_object_states
from tkdnn_ros.perception.scene import Scene

pytestmark = pytest.mark.ros
PLANNER = REPOSITORY / "examples" / "planner.py"


def test_time_to_collision_is_when_a_simulation_first_touches():
    random = np.random.default_rng(0)
    offsets, velocities, reaches = (
        random.uniform(-4, 4, (300, 2)),
        random.normal(size=(300, 2)),
        random.uniform(1, 2, 300),
    )
    velocities[:20] = 0
    steps = np.arange(0, 5, 0.005)
    touches = np.linalg.norm(offsets + velocities * steps[:, None, None], axis=2) <= reaches
    expected = np.where(touches.any(axis=0), steps[touches.argmax(axis=0)], 5)
    times = runpy.run_path(PLANNER)["times_to_collision"](offsets, velocities, reaches)
    np.testing.assert_allclose(times.clip(max=5), expected, atol=0.005)
    assert ((expected > 0) & (expected < 5)).sum() > 20


class World:
    """Publishes a robot that drives along x, and an object that is always at the same offset from it."""

    def __init__(self, probe):
        from diagnostic_msgs.msg import DiagnosticArray
        from sensor_msgs.msg import PointCloud2
        from std_msgs.msg import Bool
        from tf2_msgs.msg import TFMessage

        self._states = probe.publisher(PointCloud2, "/detector/object_states")
        self._tf = probe.publisher(TFMessage, "/tf")
        self._timings = {name: probe.publisher(DiagnosticArray, f"/detector/{name}/timing") for name in "ab"}
        self._stops = probe.listen(Bool, "/stop")
        self._stamp_ns, self._x = 1000 * 10**9, 50.0

    def _step(self, speed=0.0, offset=None, velocity=(0, 0), lag_s=0.0, frame="odom", objects=True, tf=True, dark=""):
        from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
        from geometry_msgs.msg import TransformStamped
        from tf2_msgs.msg import TFMessage

        self._stamp_ns += 100_000_000
        self._x += speed * 0.1
        for name, timing in self._timings.items():
            status = (
                DiagnosticStatus(level=DiagnosticStatus.WARN, message="dark") if name == dark else DiagnosticStatus()
            )
            timing.publish(DiagnosticArray(status=[status]))
        if tf:
            pose = TransformStamped(child_frame_id="base_link")
            pose.header.frame_id, pose.transform.translation.x = "odom", self._x
            pose.header.stamp.sec, pose.header.stamp.nanosec = divmod(self._stamp_ns, 10**9)
            self._tf.publish(TFMessage(transforms=[pose]))
        if objects:
            seen = one_object((self._x + offset[0], offset[1], 0.9), (*velocity, 0)) if offset else random_objects(0)
            self._states.publish(encode_object_states(Scene(self._stamp_ns - int(lag_s * 1e9), frame, seen)))
        time.sleep(0.02)

    def settles_on(self, stop, **situation):
        since = len(self._stops)

        def has_settled():
            self._step(**situation)
            return [message.data for message in self._stops[since:][-4:]] == [stop] * 4

        wait_for(has_settled, f"stop to be {stop} with {situation}")


def test_it_stops_before_a_collision_and_whenever_it_cannot_tell():
    """Stops and starts alternate, so that no step can pass on the answer to the one before."""
    command = [sys.executable, PLANNER, "--ros-args", "-r", "object_states:=/detector/object_states"]
    with Probe() as probe, Process(command) as planner:
        world = World(probe)
        world.settles_on(True, objects=False)
        world.settles_on(False, offset=(2, 0))
        world.settles_on(True, offset=(2, 0), speed=1)
        world.settles_on(False, offset=(2, 0), speed=1, velocity=(1, 0))
        world.settles_on(True, offset=(2, 2), speed=1, velocity=(0, -1))
        world.settles_on(False, offset=(2, 2), speed=1)
        world.settles_on(True, offset=(3, 0), velocity=(-1, 0), lag_s=0.4)  # it has come nearer since
        world.settles_on(False, offset=(3, 0), velocity=(-1, 0))
        for fault in ({"lag_s": 1}, {"objects": False}, {"tf": False}, {"frame": "map"}, {"dark": "a"}, {"dark": "b"}):
            world.settles_on(True, **fault)
            world.settles_on(False)
        assert planner.stop()[0] == 0
    for reason in (
        "a collision is near",
        "no objects arrive",
        "far apart",
        "no motion of base_link in map",
        "b/timing says dark",
    ):
        assert reason in planner.log
