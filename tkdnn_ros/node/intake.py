"""Takes the cameras' messages on a thread of its own.

An executor would rebuild its wait set from every service and timer of the node, twice for each frame.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

from rclpy.guard_condition import GuardCondition
from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy
from rclpy.node import Node

from tkdnn_ros.node.camera_input import CameraInput

_LOOK_PERIOD_S = 0.25
"""How often each camera's publishers are looked up. The cameras take turns, to keep each pause short."""


class Intake:
    """`receive` gets a camera's number and its message, as CDR."""

    def __init__(self, node: Node, inputs: Sequence[CameraInput], receive: Callable[[int, memoryview], None]) -> None:
        self._inputs = inputs
        self._receive = receive
        self._context = node.context
        self._wake = GuardCondition(None, None, context=node.context)
        self._stopped = False
        for camera in inputs:
            camera.follow_publishers()

    def run(self) -> None:
        turns = itertools.cycle(self._inputs)
        turn_s = _LOOK_PERIOD_S / len(self._inputs)
        with self._context.handle:
            wait_set = _rclpy.WaitSet(len(self._inputs), 1, 0, 0, 0, 0, self._context.handle)
        try:
            while not self._stopped:
                turn_ends = time.monotonic() + turn_s
                while not self._stopped and (left_s := turn_ends - time.monotonic()) > 0:
                    self._take_ready(wait_set, left_s)
                wait_set.clear_entities()
                next(turns).follow_publishers()
        finally:
            wait_set.destroy_when_not_in_use()
            for camera in self._inputs:
                camera.close()

    def stop(self) -> None:
        self._stopped = True
        self._wake.trigger()

    def _take_ready(self, wait_set: Any, timeout_s: float) -> None:
        handles = [camera.subscription.handle for camera in self._inputs if camera.subscription]
        wait_set.clear_entities()
        wait_set.add_guard_condition(self._wake.handle)
        for handle in handles:
            wait_set.add_subscription(handle)
        wait_set.wait(int(timeout_s * 1e9))
        for number, camera in enumerate(self._inputs):
            if wait_set.is_ready("subscription", number) and (message := camera.take()) is not None:
                self._receive(number, message)
