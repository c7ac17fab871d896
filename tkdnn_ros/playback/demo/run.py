"""The real node, two cameras and a subscriber: what `tkdnn demo` shows."""

import logging
import os
import subprocess
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions
from vision_msgs.msg import Detection2DArray

from tkdnn_ros.bags.results.reader import detections_of
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.cameras import Camera, header_of
from tkdnn_ros.messages.results import Header, encode_bgr_image
from tkdnn_ros.messages.topics import detections_topic, timing_topic
from tkdnn_ros.node.process import tune_for_frames
from tkdnn_ros.playback.demo.child import NO_LOG_FILES, detector_process
from tkdnn_ros.playback.player.cues import Cue
from tkdnn_ros.playback.player.publisher import Player
from tkdnn_ros.sources import SourceFrame
from tkdnn_ros.system.loopback import keep_to_loopback

log = logging.getLogger(__name__)

_CAMERAS = ("camera1", "camera2")
_WATCH_S = 0.2
_REPORT_S = 10.0
_RESULT_PATIENCE_S = 120.0


@dataclass(frozen=True)
class Received:
    """A frame, and what the subscriber got for it."""

    camera: str
    item: SourceFrame
    detections: Detections
    timing: dict[str, float]


def run_demo(frames: Iterable[SourceFrame], options: Mapping[str, Any]) -> Generator[Received, None, None]:
    """Sends the frames through a node with these checked options. Each pair waits for its results."""
    keep_to_loopback()
    tune_for_frames()
    namespace = f"/demo_{os.getpid()}"
    detector = f"{namespace}/detector"
    cameras = {name: Camera(f"{namespace}/{name}/image_raw", name) for name in _CAMERAS}
    parameters = {**options, "cameras": tuple(camera.topic for camera in cameras.values()), "camera_names": _CAMERAS}
    log.info("Starting the detector on loopback, with ROS_DOMAIN_ID=%s.", os.environ["ROS_DOMAIN_ID"])
    with ExitStack() as stack:
        rclpy.init(args=["demo", "--ros-args", NO_LOG_FILES], signal_handler_options=SignalHandlerOptions.NO)
        stack.callback(rclpy.shutdown)
        node = rclpy.create_node("demo", namespace=namespace, start_parameter_services=False)
        stack.callback(node.destroy_node)
        process = stack.enter_context(detector_process(namespace, parameters))
        inbox, watch = _Inbox(node, detector), _Watch(node, process)
        player = Player(node, detector, list(cameras.values()))
        watch.waits_for("the detector to load its model")
        player.wait_for_detector()
        for pair in _deal(frames):
            sent = {Header(*divmod(time.time_ns(), 10**9), name): item for name, item in pair.items()}
            cues = [Cue(cameras[header.frame_id], 0, _image(header, item)) for header, item in sent.items()]
            watch.waits_for("boxes")
            player.play(cues)
            for header, item in sent.items():
                yield inbox.take(header, item, player)


def _image(header: Header, item: SourceFrame) -> bytes:
    return encode_bgr_image(header, np.ascontiguousarray(item.frame.to_bgr()))


def _deal(frames: Iterable[SourceFrame]) -> Iterator[dict[str, SourceFrame]]:
    """The frames to send together, by camera. The cameras take turns, but each topic of a bag keeps to one."""
    topics: dict[str, int] = {}
    pair: dict[str, SourceFrame] = {}
    for number, item in enumerate(frames):
        turn = topics.setdefault(item.source, len(topics)) if item.camera else number
        name = _CAMERAS[turn % len(_CAMERAS)]
        if name in pair:
            yield pair
            pair = {}
        pair[name] = item
        if len(pair) == len(_CAMERAS):
            yield pair
            pair = {}
    if pair:
        yield pair


class _Inbox:
    """The demo's subscriptions to the detector's results, made as a planner would make them."""

    def __init__(self, node: Node, detector: str) -> None:
        self._boxes: dict[Header, Any] = {}
        self._timing: dict[Header, Any] = {}
        for name in _CAMERAS:
            node.create_subscription(Detection2DArray, detections_topic(detector, name), self._on_boxes, 10)
            node.create_subscription(DiagnosticArray, timing_topic(detector, name), self._on_timing, 10)

    def take(self, header: Header, item: SourceFrame, player: Player) -> Received:
        if not player.spin_until(lambda: header in self._boxes and header in self._timing, _RESULT_PATIENCE_S):
            raise TkdnnError(
                f"no boxes came for {item.source} in {_RESULT_PATIENCE_S:g} s. Run `tkdnn doctor`, "
                "and check that no firewall blocks UDP on loopback."
            )
        timing = {pair.key: float(pair.value) for pair in self._timing.pop(header).status[0].values}
        return Received(header.frame_id, item, detections_of(self._boxes.pop(header)), timing)

    def _on_boxes(self, message: Any) -> None:
        self._boxes[header_of(message)] = message

    def _on_timing(self, message: Any) -> None:
        self._timing[header_of(message)] = message


class _Watch:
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
