"""Brings up ROS, the node and its executor, and takes them down again."""

import logging
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from threading import Thread

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.signals import SignalHandlerOptions

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.node.delivery import use_own_profile
from tkdnn_ros.node.detector_node import DetectorNode
from tkdnn_ros.node.process import BAD_INPUT, forward_log, log_failure
from tkdnn_ros.node.rclpy_internals import full_name
from tkdnn_ros.options.source_url import without_passwords
from tkdnn_ros.system.params_file import read_parameters

log = logging.getLogger(__name__)


class Runtime:
    """`end_process` takes an exit status, from any thread."""

    def __init__(self, end_process: Callable[[int], None]) -> None:
        self._end_process = end_process
        self._node: DetectorNode | None = None
        self._spinner = Thread(target=self._spin, name="executor", daemon=True)
        self._closing = False

    def start(self, argv: Sequence[str] | None) -> None:
        try:
            rclpy.init(args=argv and list(argv), signal_handler_options=SignalHandlerOptions.NO)
            profile = use_own_profile()
            self._node = DetectorNode(self._end_process)
        except Exception as error:  # rclpy's errors share no base class
            problem = without_passwords(str(error))
            log.error("detector: %s. Check the arguments after --ros-args, and the parameter file.", problem)
            self._end_process(BAD_INPUT)
            return
        forward_log(self._node.get_logger())
        if profile:
            log.debug("Fast DDS has the node's own profile, %s.", profile)
        _warn_of_idle_files(argv or sys.argv, full_name(self._node))
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self._node)
        try:
            self._node.begin()
        except Exception as error:
            log_failure("Cannot start", error)
            self._end_process(BAD_INPUT)
            return
        self._spinner.start()

    def close(self) -> None:
        if self._node is None:
            return
        self._closing = True
        self._node.cancel()
        self._executor.create_task(lambda: None)  # a plain wake does not end spin_once
        if self._spinner.is_alive():
            self._spinner.join()
        self._node.close()
        self._executor.shutdown()
        self._node.destroy_node()
        rclpy.shutdown()

    def _spin(self) -> None:
        assert self._node is not None
        try:
            while not self._closing:
                self._executor.spin_once()
        except Exception as error:
            self._node.fail(error)


def _warn_of_idle_files(argv: Sequence[str], node_name: str) -> None:
    """Names each parameter file that has nothing for this node, which ROS passes over in silence."""
    for flag, path in pairwise(argv):
        if flag == "--params-file" and Path(path).is_file():
            try:
                read_parameters(Path(path), node_name)
            except TkdnnError as error:  # a robot's one file for all its nodes is no mistake, so the node goes on
                log.warning("%s", error)
