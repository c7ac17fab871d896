"""The gate that stops a Humble robot on silence: alone, and in its launch file with the real Nav2."""

import sys
import time

import numpy as np
import pytest

from support.launching import Launch, install, needs_launch
from support.ros import Probe, Process, wait_for

pytestmark = pytest.mark.ros
# Wired as in Humble's navigation_launch.py, whose other nodes need a map and a robot.
NAV2 = """
from launch import LaunchDescription
from launch_ros.actions import Node

def generate_launch_description():
    return LaunchDescription([
        Node(package="nav2_velocity_smoother", executable="velocity_smoother", name="velocity_smoother",
             remappings=[("cmd_vel", "cmd_vel_nav"), ("cmd_vel_smoothed", "cmd_vel")]),
        Node(package="nav2_lifecycle_manager", executable="lifecycle_manager",
             parameters=[{"autostart": True, "node_names": ["velocity_smoother"]}]),
    ])
"""


class Driver:
    """Asks for 0.5 m/s, plays the detector, and hears what reaches the wheels."""

    def __init__(self, probe, commands, obstacles, wheels):
        from geometry_msgs.msg import Twist
        from sensor_msgs.msg import PointCloud2

        self._commands = probe.publisher(Twist, commands)
        self._obstacles = probe.publisher(PointCloud2, obstacles)
        self.heard = probe.listen(Twist, wheels)

    def _step(self, age_s=0.0, post_x=5.0, is_silent=False):
        from geometry_msgs.msg import Twist, Vector3
        from sensor_msgs.msg import PointCloud2, PointField

        if not is_silent:
            fields = [PointField(name=name, offset=4 * i, datatype=7, count=1) for i, name in enumerate("xyz")]
            post = np.array([(post_x, 0, z) for z in (0.1, 0.2, 0.3, 0.4)], "f4").tobytes()
            cloud = PointCloud2(height=1, width=4, fields=fields, point_step=12, row_step=48, data=post)
            cloud.header.frame_id = "base_link"
            cloud.header.stamp.sec, cloud.header.stamp.nanosec = divmod(time.time_ns() - int(age_s * 1e9), 10**9)
            self._obstacles.publish(cloud)
        self._commands.publish(Twist(linear=Vector3(x=0.5)))
        time.sleep(0.02)

    def settles_on(self, speed, **situation):
        since = len(self.heard)

        def has_settled():
            self._step(**situation)
            return [each.linear.x for each in self.heard[since:][-4:]] == [speed] * 4

        wait_for(has_settled, f"{speed} m/s with {situation}")


def test_commands_pass_only_while_the_obstacles_are_fresh():
    with Probe() as probe, Process([sys.executable, "-m", "tkdnn_ros.node.velocity_gate"]) as gate:
        driver = Driver(probe, "/cmd_vel_in", "/obstacles", "/cmd_vel_out")
        driver.settles_on(0, is_silent=True)
        assert not any(each.linear.x for each in driver.heard)
        for fault in ({"is_silent": True}, {"age_s": 1}, {"age_s": -5}):
            driver.settles_on(0.5)
            driver.settles_on(0, **fault)
        driver.settles_on(0.5)
        wait_for(lambda: driver.heard[-1].linear.x == 0, "a stop, though the commands have ended too")
        assert gate.stop()[0] == 0
    assert "/obstacles has no stamp within 0.5 s" in gate.log


@needs_launch
def test_the_launch_file_puts_the_monitor_and_the_gate_between_nav2_and_the_wheels(tmp_path):
    from ament_index_python.packages import get_packages_with_prefixes

    if not {"nav2_collision_monitor", "nav2_velocity_smoother"} <= get_packages_with_prefixes().keys():
        pytest.skip("needs Nav2")
    (tmp_path / "nav2.launch.py").write_text(NAV2)
    package = install(tmp_path / "install")
    with Probe() as probe, Launch(package, "nav2_humble.launch.py", nav2_launch=tmp_path / "nav2.launch.py"):
        driver = Driver(probe, "/cmd_vel_nav", "/detector/obstacles", "/cmd_vel")
        for danger in ({"is_silent": True}, {"post_x": 0.7}):
            driver.settles_on(0.5)
            driver.settles_on(0, **danger)
        assert [each.node_name for each in probe.node.get_publishers_info_by_topic("/cmd_vel")] == ["velocity_gate"]
