"""The demo's own node and its detector, together in a namespace and a ROS domain of their own."""

import logging
import os
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import rclpy
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.node.process import tune_for_frames
from tkdnn_ros.playback.demo.child import detector_process, ros_arguments
from tkdnn_ros.system.loopback import keep_to_loopback

log = logging.getLogger(__name__)

NAMESPACE = f"/demo_{os.getpid()}"
DETECTOR = f"{NAMESPACE}/detector"

_WATCH_S = 0.2
_REPORT_S = 10.0


class Watch:
    """While the node is spun: ends any wait once the detector has ended, and reports a long one."""

    def __init__(self, node: Node, process: subprocess.Popen[bytes]) -> None:
        self._process = process
        self.waits_for("the detector")
        node.create_timer(_WATCH_S, self._look)

    def waits_for(self, what: str) -> None:
        self._what = what
        self._began = self._reported = time.monotonic()

    def _look(self) -> None:
        if (status := self._process.poll()) is not None:
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise TkdnnError(f"the detector {how}. See its messages above, and run `tkdnn doctor`.")
        if time.monotonic() - self._reported >= _REPORT_S:
            self._reported = time.monotonic()
            log.info("Waiting for %s: %.0f s so far.", self._what, self._reported - self._began)


@contextmanager
def session(parameters: Mapping[str, Any]) -> Iterator[tuple[Node, Watch]]:
    """Starts a detector with these checked parameters, and a node to talk to it. Both end with the block."""
    keep_to_loopback()
    tune_for_frames()
    log.info("Starting the detector on loopback, with ROS_DOMAIN_ID=%s.", os.environ["ROS_DOMAIN_ID"])
    with ExitStack() as stack:
        rclpy.init(args=["demo", *ros_arguments(NAMESPACE)], signal_handler_options=SignalHandlerOptions.NO)
        stack.callback(rclpy.shutdown)
        node = rclpy.create_node("demo", start_parameter_services=False)
        stack.callback(node.destroy_node)
        watch = Watch(node, stack.enter_context(detector_process(NAMESPACE, parameters)))
        watch.waits_for("the detector to load its model")
        yield node, watch
