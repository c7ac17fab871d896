"""A signal ends a block with KeyboardInterrupt, wherever it meets it."""

import subprocess
import sys

import pytest

SIGNALLED_IN_A_TAKE = """
import signal, sys
import rclpy
from std_msgs.msg import String
from tkdnn_ros.system.interrupts import interruptible

rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
node, message = rclpy.create_node("interrupted"), String()
node.create_subscription(String, "~/words", print, 1)
publisher = node.create_publisher(String, "~/words", 1)
String.__init__ = lambda self: signal.raise_signal(signal.SIGINT)  # rclpy calls it from C
try:
    with interruptible(signal.SIGINT):
        while True:
            publisher.publish(message)
            rclpy.spin_once(node, timeout_sec=0.1)
except KeyboardInterrupt:
    signal.raise_signal(signal.SIGINT)
    sys.exit(130)
"""
FAILING = """
import signal
from tkdnn_ros.system.interrupts import interruptible

with interruptible(signal.SIGINT):
    raise RuntimeError("a real fault")
"""


def run(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)


@pytest.mark.ros
def test_a_signal_while_rclpy_takes_a_message_is_an_interrupt_and_a_second_is_ignored():
    result = run(SIGNALLED_IN_A_TAKE)
    assert result.returncode == 130 and "Traceback" not in result.stderr, result.stderr


def test_an_error_without_a_signal_stays_an_error():
    result = run(FAILING)
    assert result.returncode == 1 and result.stderr.endswith("RuntimeError: a real fault\n")
