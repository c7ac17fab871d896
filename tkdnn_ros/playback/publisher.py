"""The ROS side of playback: publishes frames and geometry as a robot would, and takes a live detector's results."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lifecycle_msgs.msg import State
from lifecycle_msgs.srv import GetState
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.serialization import deserialize_message
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Detection2DArray, Detection3DArray

from tkdnn_ros.bags.results_writer import BagWriter
from tkdnn_ros.messages.cameras import Camera, GeometryTopic
from tkdnn_ros.messages.topics import CAMERA_INFO, CLOUD, COMPRESSED_IMAGE, IMAGE, TRANSFORMS, detections_topic
from tkdnn_ros.node.rclpy_internals import LATCHED, advertise, message_class
from tkdnn_ros.pipeline.outputs import Output, OutputTopic, When, recorded_topics
from tkdnn_ros.playback import PlaybackMessage, is_static

log = logging.getLogger(__name__)

_POLL_S = 0.05
_CLOCK_PERIOD_S = 0.01
_STATE_TIMEOUT_S = 1.0
_RESULT_TIMEOUT_S = 10.0
_QUIET_S = 2.0
_SETTLE_S = 0.5
_BULKY_TYPES = (IMAGE, COMPRESSED_IMAGE, CLOUD)
_BULKY_GAP_S = 0.005

_GEOMETRY_DEPTH = 10
_TRANSFORMS_DEPTH = 100

_RESULTS_DEPTH = 1000


class Player:
    """Spins `node` in the calling thread whenever it waits. `detector` is the detector node's full name."""

    def __init__(
        self, node: Node, detector: str, cameras: Sequence[Camera], geometry: Iterable[GeometryTopic] = ()
    ) -> None:
        self._node = node
        self._detector = detector
        self._cameras = cameras
        self._executor = SingleThreadedExecutor(context=node.context)
        self._executor.add_node(node)
        # First, so that a detector has found them before the cameras.
        self._geometry = _GeometryPublishers(node, geometry)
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

    def play(
        self, messages: Iterable[PlaybackMessage], rate: float = 1.0, clock: bool = False, one_by_one: bool = False
    ) -> None:
        """At `rate` 0, each camera's next frame waits for its last one's result, so the detector drops none.

        With `one_by_one` it waits for the other cameras' too, since objects depend on the order of all frames.
        With `clock`, the messages' time is published on /clock.
        """
        if clock and self._clock is None:
            self._clock = self._node.create_publisher(Clock, "/clock", 10)
            self.spin_until(self._clock.get_subscription_count, _QUIET_S)
        origin = None
        for source, time_ns, data in messages:
            origin = origin or (time.monotonic(), time_ns)
            if rate:
                self._run_clock(origin, rate, time_ns)
            if isinstance(source, GeometryTopic):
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
        self.spin_until(self.answered.total, _RESULT_TIMEOUT_S)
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
        if not self.spin_until(answer.done, _STATE_TIMEOUT_S):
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
        self.spin_until(lambda: self._waiting.isdisjoint(cameras), _RESULT_TIMEOUT_S)
        for camera in self._waiting.intersection(cameras):
            log.warning("No result for a frame of %s in %g s: going on.", camera.topic, _RESULT_TIMEOUT_S)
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


class _GeometryPublishers:
    """A publisher for each topic whose type is installed."""

    def __init__(self, node: Node, sources: Iterable[GeometryTopic]) -> None:
        self._publishers = {}
        self._static: dict[GeometryTopic, dict[str, Any]] = {}
        for source in dict.fromkeys(sources):
            qos = _qos_of(source)
            try:
                self._publishers[source] = advertise(node, message_class(source.type), source.topic, qos)
            except ImportError:
                log.warning("%s is not played, since %s is not installed.", source.topic, source.type)

    def is_heard(self, source: GeometryTopic) -> bool:
        """Whether anyone subscribes to a topic."""
        return source in self._publishers and self._publishers[source].get_subscription_count() > 0

    def publish(self, source: GeometryTopic, cdr: bytes) -> None:
        """Publishes one recorded message."""
        if source in self._publishers:
            self._publishers[source].publish(self._all_static(source, cdr) if is_static(source) else cdr)

    def _all_static(self, source: GeometryTopic, cdr: bytes) -> Any:
        """The robot's many publishers are one here, and a late subscriber gets only its last message."""
        message = deserialize_message(cdr, message_class(source.type))
        known = self._static.setdefault(source, {})
        known.update((transform.child_frame_id, transform) for transform in message.transforms)
        message.transforms = list(known.values())
        return message


def _qos_of(source: GeometryTopic) -> Any:
    if is_static(source):
        return LATCHED
    return _TRANSFORMS_DEPTH if source.type == TRANSFORMS else _GEOMETRY_DEPTH


class Recorder:
    """Writes the detector's outputs while `node` is spun, under the wall clock's time, as `ros2 bag record` does."""

    def __init__(
        self, node: Node, detector: str, cameras: Sequence[Camera], writer: BagWriter, with_scene: bool = False
    ) -> None:
        self._writer = writer
        self._node = node
        self._detector = detector
        self._topics = recorded_topics(cameras, with_scene)
        self._declared: set[OutputTopic] = set()
        self._counts: Counter[Output] = Counter()
        for topic in self._topics:
            name = topic.name(detector)
            output = topic.output
            if not output.needs_locate and not output.is_for:  # the others depend on `locate` and the task
                self._declare(topic)
            qos = LATCHED if output.when is When.MODEL else _RESULTS_DEPTH
            node.create_subscription(message_class(output.type), name, self._saver(topic), qos, raw=True)

    def is_connected(self) -> bool:
        """Whether the latched topics have come, which are the last that a detector advertises."""
        return all(self._counts[topic.output] for topic in self._topics if topic.output.when is When.MODEL)

    def has_all(self, results: int, scenes: int) -> bool:
        """Whether every output of this many frames and this many scenes is written."""
        due = {When.FIRST: results, When.AFTER: results, When.OBJECTS: scenes, When.SCENE: scenes}
        awaited = (topic.output for topic in self._topics if self._is_certain(topic))
        return all(self._counts[output] >= due.get(output.when, 0) for output in awaited)

    def _is_certain(self, topic: OutputTopic) -> bool:
        """Whether the model's task has it. A CameraInfo is only passed on, so a frame may lack it."""
        is_offered = not topic.output.is_for or self._node.count_publishers(topic.name(self._detector)) > 0
        return is_offered and topic.output.type != CAMERA_INFO

    def _declare(self, topic: OutputTopic) -> None:
        if topic not in self._declared:
            self._declared.add(topic)
            self._writer.add_topic(topic.name(self._detector), topic.output.type, topic.output.when is When.MODEL)

    def _saver(self, topic: OutputTopic) -> Callable[[bytes], None]:
        def save(data: bytes) -> None:
            self._declare(topic)
            self._writer.write(topic.name(self._detector), time.time_ns(), data)
            self._counts[topic.output] += 1

        return save


class SceneCounter:
    """Counts while `node` is spun. `detector` is the detector node's full name."""

    def __init__(self, node: Node, detector: str) -> None:
        self._node = node
        self._topic = f"{detector}/objects"
        self.count = 0
        self.heard_at = 0.0
        node.create_subscription(Detection3DArray, self._topic, self._add, _RESULTS_DEPTH, raw=True)

    def is_advertised(self) -> bool:
        """Whether the detector has `locate` on."""
        return self._node.count_publishers(self._topic) > 0

    def _add(self, _: bytes) -> None:
        self.count += 1
        self.heard_at = time.monotonic()
