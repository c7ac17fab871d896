"""The real node, two cameras and a subscriber: what `tkdnn demo` shows."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from vision_msgs.msg import Detection2DArray

from tkdnn_ros.bags.results.reader import detections_of
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.cameras import Camera, header_of
from tkdnn_ros.messages.results import Header, encode_bgr_image
from tkdnn_ros.messages.topics import detections_topic, timing_topic
from tkdnn_ros.playback.demo.session import DETECTOR, NAMESPACE, session
from tkdnn_ros.playback.player.cues import Cue
from tkdnn_ros.playback.player.publisher import Player
from tkdnn_ros.sources import SourceFrame

_CAMERAS = ("camera1", "camera2")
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
    cameras = {name: Camera(f"{NAMESPACE}/{name}/image_raw", name) for name in _CAMERAS}
    parameters = {**options, "cameras": tuple(camera.topic for camera in cameras.values()), "camera_names": _CAMERAS}
    with session(parameters) as (node, watch):
        inbox, player = _Inbox(node, DETECTOR), Player(node, DETECTOR, list(cameras.values()))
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
