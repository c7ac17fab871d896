"""A node that stops the robot while the detector is silent, which Humble's collision monitor does not do.

`launch/nav2_humble.launch.py` puts it between the monitor and the robot. It needs nothing but ROS.
"""

import signal
from threading import Event

import rclpy
from geometry_msgs.msg import Twist
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import PointCloud2

_CHECK_PERIOD_S = 0.05


class VelocityGate(Node):
    """Passes `cmd_vel_in` on to `cmd_vel_out` while the stamp on `obstacles` is within `timeout_s` of the clock.

    Otherwise it passes zeros. It is quiet while no commands come, so it does not fight a joystick.
    """

    def __init__(self) -> None:
        super().__init__("velocity_gate")
        self._timeout_s: float = self.declare_parameter("timeout_s", 0.5).value
        self._stamp_s: float | None = None
        self._is_moving = False
        self._output = self.create_publisher(Twist, "cmd_vel_out", 1)
        self.create_subscription(PointCloud2, "obstacles", self._on_obstacles, qos_profile_sensor_data)
        self.create_subscription(Twist, "cmd_vel_in", self._on_command, 1)
        self.create_timer(_CHECK_PERIOD_S, self._stop_if_stale)

    def _is_fresh(self) -> bool:
        now_s = self.get_clock().now().nanoseconds / 1e9
        return self._stamp_s is not None and abs(now_s - self._stamp_s) <= self._timeout_s

    def _on_obstacles(self, cloud: PointCloud2) -> None:
        self._stamp_s = cloud.header.stamp.sec + cloud.header.stamp.nanosec / 1e9

    def _on_command(self, command: Twist) -> None:
        if not self._is_fresh():
            self.get_logger().warning(
                f"Stopping the robot: {self.resolve_topic_name('obstacles')} has no stamp within "
                f"{self._timeout_s:g} s of the clock. See /diagnostics, and check use_sim_time.",
                throttle_duration_sec=5.0,
            )
            command = Twist()
        self._is_moving = command != Twist()
        self._output.publish(command)

    def _stop_if_stale(self) -> None:
        """A base may hold its last command, so the stop cannot wait for the next one."""
        if self._is_moving and not self._is_fresh():
            self._on_command(Twist())


def main() -> None:
    ended = Event()  # a KeyboardInterrupt inside rclpy can come out as a RuntimeError
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: ended.set())
    rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
    executor = SingleThreadedExecutor()
    executor.add_node(VelocityGate())
    while not ended.is_set():
        executor.spin_once(timeout_sec=0.1)


if __name__ == "__main__":
    main()
