"""Publishes frames and their geometry as a robot would, at their own pace or in step with a detector."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lifecycle_msgs.msg import State
from lifecycle_msgs.srv import GetState
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Detection2DArray

from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.topics import CLOUD, COMPRESSED_IMAGE, IMAGE, detections_topic
from tkdnn_ros.pipeline.geometry.topics import Input
from tkdnn_ros.playback.player.cues import Cue
from tkdnn_ros.playback.player.geometry_publishers import GeometryPublishers

log = logging.getLogger(__name__)

_POLL_S = 0.05
_CLOCK_PERIOD_S = 0.01
_STATE_PATIENCE_S = 1.0
_RESULT_PATIENCE_S = 10.0
_QUIET_S = 2.0
_SETTLE_S = 0.5
_BULKY_TYPES, _BULKY_GAP_S = (IMAGE, COMPRESSED_IMAGE, CLOUD), 0.005


class Player:
    """Spins `node` in the calling thread whenever it waits. `detector` is the detector node's full name."""

    def __init__(self, node: Node, detector: str, cameras: Sequence[Camera], geometry: Iterable[Input] = ()) -> None:
        self._node = node
        self._detector = detector
        self._cameras = cameras
        self._executor = SingleThreadedExecutor(context=node.context)
        self._executor.add_node(node)
        self._geometry = GeometryPublishers(
            node, geometry
        )  # first, so that a detector has found them before the cameras
        self._publishers = {
            camera: node.create_publisher(CompressedImage if camera.compressed else Image, camera.topic, 10)
            for camera in cameras
        }
        self._clock: Any = None
        self._waiting: set[Camera] = set()
        self._answered_at = 0.0
        self.sent: Counter[Camera] = Counter()
        self.answered: Counter[Camera] = Counter()
        for camera in cameras:
            topic = detections_topic(detector, camera.name)
            node.create_subscription(Detection2DArray, topic, self._counter(camera), 100, raw=True)

    def wait_for_detector(self) -> None:
        """Returns once it is active and connected both ways. There is no limit: an engine build can take an hour."""
        client = self._node.create_client(GetState, f"{self._detector}/get_state")
        while not self._is_active(client):
            self.spin_until(lambda: False, _POLL_S)
        self._node.destroy_client(client)
        while not all(map(self._is_connected, self._cameras)):
            self.spin_until(lambda: False, _POLL_S)
        # Each side matches the other by itself, and nothing tells when the detector has.
        self.spin_until(lambda: False, _SETTLE_S)

    def play(self, cues: Iterable[Cue], rate: float = 1.0, clock: bool = False, one_by_one: bool = False) -> None:
        """At `rate` 0, each camera's next frame waits for its last one's result, so the detector drops none.

        With `one_by_one` it waits for the other cameras' too, since objects depend on the order of all frames.
        With `clock`, the cues' time is published on /clock.
        """
        if clock and self._clock is None:
            self._clock = self._node.create_publisher(Clock, "/clock", 10)
            self.spin_until(self._clock.get_subscription_count, _QUIET_S)
        origin = None
        for source, time_ns, data in cues:
            origin = origin or (time.monotonic(), time_ns)
            if rate:
                self._run_clock(origin, rate, time_ns)
            if isinstance(source, Input):
                self._geometry.publish(source, data)
                if not rate and source.type in _BULKY_TYPES and self._geometry.is_heard(source):
                    self.spin_until(lambda: False, _BULKY_GAP_S)  # a burst would overflow the detector's short queue
                continue
            if rate:
                self._take_results()
            else:
                self._await_results(self._cameras if one_by_one else [source])
            self._tell_time(time_ns)
            self._waiting.add(source)
            self._publishers[source].publish(data)
            self.sent[source] += 1
        self._await_results(() if rate else self._cameras)

    def wait_for_results(self) -> None:
        """Until each frame has its result, or none has come for a while: a dropped frame never gets one."""
        self.spin_until(self.answered.total, _RESULT_PATIENCE_S)
        self._answered_at = time.monotonic()
        while not (self.sent and self.answered >= self.sent) and time.monotonic() - self._answered_at < _QUIET_S:
            self._executor.spin_once(_POLL_S)

    def spin_until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not condition():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            self._executor.spin_once(min(left, _POLL_S))
        return True

    def _counter(self, camera: Camera) -> Callable[[bytes], None]:
        def count(_: bytes) -> None:
            self.answered[camera] += 1
            self._answered_at = time.monotonic()
            self._waiting.discard(camera)

        return count

    def _is_active(self, client: Any) -> bool:
        if not client.service_is_ready():
            return False
        answer = client.call_async(GetState.Request())
        if not self.spin_until(answer.done, _STATE_PATIENCE_S):
            client.remove_pending_request(answer)
            return False
        return answer.result().current_state.id == State.PRIMARY_STATE_ACTIVE

    def _is_connected(self, camera: Camera) -> bool:
        publisher = self._publishers[camera]
        listeners = self._node.get_subscriptions_info_by_topic(camera.topic)
        return (
            any(f"{each.node_namespace.rstrip('/')}/{each.node_name}" == self._detector for each in listeners)
            and publisher.get_subscription_count() > 0
            and self._node.count_publishers(detections_topic(self._detector, camera.name)) > 0
        )

    def _await_results(self, cameras: Sequence[Camera]) -> None:
        self.spin_until(lambda: self._waiting.isdisjoint(cameras), _RESULT_PATIENCE_S)
        for camera in self._waiting.intersection(cameras):
            log.warning("No result for a frame of %s in %g s: going on.", camera.topic, _RESULT_PATIENCE_S)
            self._waiting.discard(camera)

    def _run_clock(self, origin: tuple[float, int], rate: float, until_ns: int) -> None:
        began, first_ns = origin
        while (now_ns := first_ns + round((time.monotonic() - began) * rate * 1e9)) < until_ns:
            self._tell_time(now_ns)
            self.spin_until(lambda: False, min(_CLOCK_PERIOD_S, (until_ns - now_ns) / 1e9 / rate))

    def _take_results(self) -> None:
        for _ in range(4 * len(self._cameras)):  # a player that runs late must still take its results
            self._executor.spin_once(0)

    def _tell_time(self, time_ns: int) -> None:
        if self._clock is not None:
            message = Clock()
            message.clock.sec, message.clock.nanosec = divmod(time_ns, 10**9)
            self._clock.publish(message)
