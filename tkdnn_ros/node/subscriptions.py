"""The node's subscriptions to cameras and geometry, which follow their publishers.

Two receivers take their messages, and those of cameras make a `FrameSource`.
"""

import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib.util import find_spec
from queue import Empty, SimpleQueue
from threading import Event, Lock
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from rclpy.exceptions import NameValidationException
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription

from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame_source import FrameSource, InputFrame, SourceContext
from tkdnn_ros.messages.cameras import TF_STATIC, Camera, GeometryTopic, read_image_message
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import CAMERA_TYPES, COMPRESSED_VIDEO, FFMPEG_PACKET, IMAGE, TRANSFORMS
from tkdnn_ros.node import fast_dds
from tkdnn_ros.node.delivery import ReliabilityTrial
from tkdnn_ros.node.rclpy_internals import (
    RclAllocator,
    Taken,
    WaitSet,
    message_class,
    subscribe,
    take_serialized,
    type_support_of,
)
from tkdnn_ros.pipeline.pipeline import Pipeline
from tkdnn_ros.pipeline.stats import CameraStats

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.geometry import Geometry

log = logging.getLogger(__name__)

# Messages are taken as they come. The queue only bridges a hiccup, so that what is dropped is also counted.
_DEPTH = 4
_PACKETS_DEPTH = 32  # they are small, and to lose one packet of video costs all frames up to the next key frame

_TRANSPORT_TYPES = {"ffmpeg": FFMPEG_PACKET, "foxglove": COMPRESSED_VIDEO}

_PUBLISHERS_REMEMBERED = 16

_TRANSFORMS_DEPTH = 100  # as tf2's own listener

_FOLLOW_PERIOD_S = 0.25
"""How often each topic's publishers are looked up. The topics take turns, to keep each pause short."""
_TURNS = 4
_HEARD_FOLLOW_PERIOD_S = 2.0
_EXECUTOR_TIMEOUT_S = 0.3
_RAW_CAMERAS_A_THREAD = 4


def resolve_topic(node: Node, topic: str, option: str) -> str:
    """The topic's full name, after remapping. `option` is the parameter that gave it."""
    try:
        return node.resolve_topic_name(topic)
    except (RuntimeError, ValueError, NameValidationException) as error:
        raise TkdnnError(
            f"{option}: {topic!r} is no topic name. Use letters, digits, underscores and slashes."
        ) from error


class TopicSubscription:
    """One topic that the node listens to. `qos` is as the parameter of that name."""

    def __init__(
        self, node: Node, topic: str, type_name: str, qos: str, depth: int = _DEPTH, latched: bool = False
    ) -> None:
        self._node = node
        self._given_topic = topic
        self._qos = qos
        self._depth = depth
        self._latched = latched
        self._looked_at = -math.inf
        self.topic: str = node.resolve_topic_name(topic)
        self.type_name = type_name
        self.is_enabled = True
        """Any thread may change it. The next `follow_publishers` acts on it."""
        self.rcl_allocator: RclAllocator | None = None
        """Where its raw images arrive, if not in the middleware's memory."""
        self.copies_once = False
        """As for `subscribe`."""
        self.waiting: WaitSet | None = None
        """Who waits for its messages, if not the executor."""
        self.subscription: Subscription | None = None
        self.reliable = qos != "best_effort"
        self.publishers: list[Any] = []
        """All that were on the topic at the last look, of any type."""
        self.advertised_at = time.monotonic()
        """When the topic last went from no publisher to some."""
        self.heard_at = time.monotonic()
        """When the last message came, or when listening began."""

    def follow_publishers(self, callback: Callable[[bytes], None] | None = None) -> None:
        """Subscribes, or subscribes anew if the publishers ask for another reliability. See `subscribe`."""
        if not self.is_enabled:
            self.heard_at = time.monotonic()
            self.close()
            return
        publishers = self._look_up_publishers()
        self._choose_type()
        if publishers and all(each.topic_type != self.type_name for each in publishers):
            self.note_mismatch(f"it carries {publishers[0].topic_type}, not {self.type_name}.")
        elif self._qos == "reliable" and self.best_effort_publishers():
            self.note_mismatch("it is published as best effort. Set qos to auto.")
        reliable, reason = self._choose_reliability() if self._qos == "auto" else (self.reliable, "")
        if self.subscription is not None and reliable == self.reliable:
            return
        if self.subscription is None:
            self.heard_at = time.monotonic()
        elif self.publishers:
            log.info("%s: now %s, %s.", self.topic, "reliable" if reliable else "best effort", reason)
        self.close()
        self.reliable = reliable
        qos = QoSProfile(
            depth=_PACKETS_DEPTH if self.type_name in CAMERA_TYPES and self.type_name != IMAGE else self._depth,
            reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL if self._latched else DurabilityPolicy.VOLATILE,
        )
        message_type = message_class(self.type_name)
        self.subscription = subscribe(self._node, message_type, self._given_topic, qos, callback, self.copies_once)
        if self.waiting:
            self.waiting.add(self.subscription)

    def best_effort_publishers(self) -> list[Any]:
        """The publishers of the right type that a reliable subscription cannot hear."""
        return [
            publisher
            for publisher in self.publishers
            if publisher.topic_type == self.type_name
            and publisher.qos_profile.reliability == ReliabilityPolicy.BEST_EFFORT
        ]

    def note(self, taken: Taken) -> None:
        """Is told of each message."""
        self.heard_at = time.monotonic()

    def note_mismatch(self, reason: str) -> None:
        """Is told why the topic's publishers cannot be heard."""

    def close(self) -> None:
        """Unsubscribes."""
        subscription = self.subscription
        self.subscription = None
        if subscription is not None:
            if self.waiting:
                self.waiting.remove(subscription)
            self._node.destroy_subscription(subscription)

    def _look_up_publishers(self) -> list[Any]:
        """Renews `publishers`. That costs as much as several messages, so it is done less often while these come."""
        now = time.monotonic()
        is_heard = self.publishers and now - self.heard_at < _FOLLOW_PERIOD_S
        if not (is_heard and now - self._looked_at < _HEARD_FOLLOW_PERIOD_S):
            publishers = self._node.get_publishers_info_by_topic(self._given_topic)
            if publishers and not self.publishers:
                self.advertised_at = now
            self.publishers = publishers
            self._looked_at = now
        return self.publishers

    def _choose_type(self) -> None:
        """May take another type, which the publishers have."""

    def _choose_reliability(self) -> tuple[bool, str]:
        """For `auto`: whether to be reliable, and why."""
        # It starts reliable, as most drivers are. One that has gone is likely to return as it was, and each new
        # subscription costs a port and two threads that Fast DDS never frees.
        if not self.publishers:
            return self.reliable, ""
        return not self.best_effort_publishers(), "as its publisher is"


class CameraSubscription(TopicSubscription):
    """A camera's topic, of whichever of the `CAMERA_TYPES` its publisher has. Until there is one, its name tells.

    It counts the frames that are lost, by the gaps in their numbers. `camera` has the full name of `topic`.
    """

    def __init__(self, node: Node, topic: str, camera: Camera, qos: str, stats: CameraStats) -> None:
        expected = _TRANSPORT_TYPES.get(camera.topic.rpartition("/")[2], camera.type)
        super().__init__(node, topic, camera.type if why_missing(expected) else expected, qos)
        self.has_gap = False
        """Whether a message may have been missed, since this was last cleared."""
        self._has_changed_type = False
        self.camera = camera
        self.stats = stats
        self.can_count_losses = True
        """False once a frame has come without a number, as all do on Cyclone DDS."""
        self._last_numbers: dict[bytes, int] = {}
        self._trial = ReliabilityTrial(time.monotonic())

    def follow_publishers(self, callback: Callable[[bytes], None] | None = None) -> None:
        try:
            super().follow_publishers(callback)
        except RuntimeError:
            # DDS refuses the new type until a second camera on the same topic has had its turn.
            if not self._has_changed_type:
                raise

    def copy_once(self) -> None:
        """Has its raw images spared a copy from the next subscription on, and gets ready for that now."""
        if self.type_name == IMAGE and fast_dds.can_copy_once():
            type_support_of(message_class(IMAGE), copies_once=True)
            self.copies_once = True

    def note(self, taken: Taken) -> None:
        super().note(taken)
        number = taken.sequence_number
        if not number:
            self.can_count_losses = False
            return
        gap = number - self._last_numbers.pop(taken.publisher, number) - 1
        self._trial.count(max(gap, 0))
        if gap > 0:
            self.stats.count("lost", gap)
            self.has_gap = True
        self._last_numbers[taken.publisher] = number
        if len(self._last_numbers) > _PUBLISHERS_REMEMBERED:
            del self._last_numbers[next(iter(self._last_numbers))]

    def close(self) -> None:
        self._last_numbers.clear()
        self.has_gap = True
        super().close()

    def _choose_type(self) -> None:
        offered = {each.topic_type for each in self.publishers}
        usable = [kind for kind in CAMERA_TYPES if kind in offered and not why_missing(kind)]
        if usable and self.type_name not in usable:
            self.close()
            self.type_name = usable[0]
            self._has_changed_type = True

    def _choose_reliability(self) -> tuple[bool, str]:
        now = time.monotonic()
        if self.subscription is None or self.best_effort_publishers() or not self.publishers:
            self._trial = ReliabilityTrial(now)
            return super()._choose_reliability()
        was_reliable = self._trial.is_reliable
        self._trial.review(now)
        if not self._trial.is_reliable:
            return False, "since reliable delivery loses many frames"
        return super()._choose_reliability() if was_reliable else (True, "since best effort loses frames too")


class GeometrySubscription(TopicSubscription):
    """A topic of transforms, CameraInfo, depth or clouds, and the geometry that takes it."""

    def __init__(self, node: Node, geometry: "Geometry", source: GeometryTopic, qos: str) -> None:
        resolve_topic(node, source.topic, "depth, cloud or camera_info")
        if source == TF_STATIC:
            super().__init__(node, source.topic, source.type, "auto", _TRANSFORMS_DEPTH, latched=True)
        elif source.type == TRANSFORMS:
            # A driver's images can push its transform out of shared memory. A reliable subscription would hold back
            # all later ones until that is sent again, which can take seconds, though the next one serves as well.
            super().__init__(node, source.topic, source.type, "best_effort", _TRANSFORMS_DEPTH)
        else:
            super().__init__(node, source.topic, source.type, qos)
        self.geometry = geometry
        self.source = source
        self.copies_once = True  # the geometry has loaded Numba already

    def note_mismatch(self, reason: str) -> None:
        self.geometry.refuse(self.source, reason)


def geometry_subscriptions(node: Node, pipeline: Pipeline) -> list[GeometrySubscription]:
    """One for each topic that the pipeline's geometry takes. None of them subscribes yet."""
    geometry = pipeline.geometry
    if geometry is None:
        return []
    if TF_STATIC in geometry.inputs and not pipeline.config.locating and not find_spec("tf2_msgs"):
        return []  # tracks do without transforms
    return [GeometrySubscription(node, geometry, source, pipeline.config.node.qos) for source in geometry.inputs]


def check_types(pipeline: Pipeline) -> None:
    """Refuses a pipeline whose message packages are not installed."""
    inputs = pipeline.geometry.inputs if pipeline.geometry and pipeline.config.locating else []
    outputs = [topic.output for topic in pipeline.topics if topic.output.needs_locate]
    for type_name in {each.type for each in inputs} | {each.type for each in outputs}:
        if problem := why_missing(type_name):
            raise TkdnnError(problem)


def why_missing(type_name: str) -> str:
    """What to install for a type of message. Empty if it is there."""
    try:
        message_class(type_name)
    except (ImportError, AttributeError):
        package = type_name.partition("/")[0].replace("_", "-")
        return f"{type_name} is missing. Install ros-$ROS_DISTRO-{package}."
    return ""


T = TypeVar("T")
S = TypeVar("S", bound=TopicSubscription)
S_co = TypeVar("S_co", bound=TopicSubscription, covariant=True)


class TopicSource(FrameSource):
    """The frames on some cameras' topics. It subscribes at once, and unsubscribes when `frames` ends."""

    def __init__(self, node: Node, subscriptions: Sequence[CameraSubscription], is_fast: bool) -> None:
        self.cameras = [each.camera for each in subscriptions]
        self._subscriptions = subscriptions
        self._receiver = make_receiver(node, subscriptions, is_fast)

    def frames(self, context: SourceContext) -> Generator[InputFrame, None, None]:
        for subscription in self._subscriptions:
            if context.allocate:
                subscription.rcl_allocator = RclAllocator(context.allocate)
        with closing(self._receiver.messages()) as messages:
            for subscription, cdr in messages:
                yield _as_frame(subscription, cdr)

    def close(self) -> None:
        self._receiver.stop()


def _as_frame(subscription: CameraSubscription, cdr: memoryview) -> InputFrame:
    now = time.monotonic()
    camera = subscription.camera
    try:
        message = read_image_message(cdr, subscription.type_name)
    except BadFrameError as error:
        return InputFrame(camera, Header.at(0), BadFrameError(str(error)), now)  # with no traceback to hold `cdr`
    follows_gap = subscription.has_gap
    subscription.has_gap = False
    return InputFrame(camera, message.header, message, now, follows_gap=follows_gap)


def share_out(cameras: Sequence[T], is_raw: Callable[[T], bool]) -> list[list[T]]:
    """The cameras of each source. Taking a raw frame copies it, which one thread cannot do for many cameras."""
    sources = max(1, math.ceil(sum(map(is_raw, cameras)) / _RAW_CAMERAS_A_THREAD))
    raw_first = sorted(cameras, key=is_raw, reverse=True)
    return [raw_first[number::sources] for number in range(sources)]


class Receiver(Protocol[S_co]):
    """Takes the messages of some subscriptions, and has these follow their publishers."""

    def messages(self) -> Generator[tuple[S_co, memoryview], None, None]:
        """Each message as CDR, with its subscription, until `stop`. It then unsubscribes."""

    def stop(self) -> None:
        """Ends `messages`, from any thread."""


def make_receiver(node: Node, subscriptions: Sequence[S], is_fast: bool) -> Receiver[S]:
    """Subscribes. With `is_fast`, messages are taken through rcl."""
    return FastReceiver(subscriptions) if is_fast else PlainReceiver(node, subscriptions)


class FastReceiver(Generic[S]):
    """A receiver that waits and takes through rcl, on the caller's thread."""

    def __init__(self, subscriptions: Sequence[S]) -> None:
        self._subscriptions = subscriptions
        self._waiting = WaitSet()
        self._unread: Counter[Subscription] = Counter()
        """How many messages each is known to have had."""
        self._trusts_counts = fast_dds.counts_all_messages()
        self._stopped = False
        for each in subscriptions:
            each.waiting = self._waiting
            each.follow_publishers()

    def messages(self) -> Generator[tuple[S, memoryview], None, None]:
        turns = itertools.cycle([self._subscriptions[turn::_TURNS] for turn in range(_TURNS)])
        try:
            while not self._stopped:
                yield from self._take_until(time.monotonic() + _FOLLOW_PERIOD_S / _TURNS)
                for each in next(turns):
                    each.follow_publishers()
                    if each.subscription:  # one that came just as it subscribed may not have been counted
                        self._unread[each.subscription] += 1
        finally:
            for each in self._subscriptions:
                each.close()
            self._waiting.close()

    def stop(self) -> None:
        self._stopped = True
        self._waiting.wake()

    def _take_until(self, deadline: float) -> Generator[tuple[S, memoryview], None, None]:
        owners = {each.subscription: each for each in self._subscriptions}
        while not self._stopped and (left_s := deadline - time.monotonic()) > 0:
            self._unread.update(self._waiting.wait(0 if self._unread else left_s))
            for handle in list(self._unread):  # one message of each, so that none can starve the others
                left = self._unread.pop(handle) - 1
                owner = owners.get(handle)
                allocator = owner.rcl_allocator if owner and owner.type_name == IMAGE else None
                if owner and (taken := take_serialized(handle, allocator)):
                    if left or not self._trusts_counts:
                        self._unread[handle] = max(left, 1)
                    owner.note(taken)
                    yield owner, taken.cdr


class PlainReceiver(Generic[S]):
    """A receiver that keeps to rclpy's public calls. It is slower, and cannot count lost frames.

    The executor looks after the subscriptions, since it must not find one destroyed under it.
    """

    def __init__(self, node: Node, subscriptions: Sequence[S]) -> None:
        self._node = node
        self._subscriptions = subscriptions
        self._taken: SimpleQueue[tuple[S, memoryview] | None] = SimpleQueue()
        self._stopped = False
        self._closed = Event()
        self._lock = Lock()
        self._follow()

    def messages(self) -> Generator[tuple[S, memoryview], None, None]:
        on_executor = self._node.executor.create_task
        follow_at = time.monotonic() + _FOLLOW_PERIOD_S
        try:
            while not self._stopped:
                with suppress(Empty):
                    if taken := self._taken.get(timeout=max(0, follow_at - time.monotonic())):
                        yield taken
                if time.monotonic() >= follow_at:
                    on_executor(self._follow)
                    follow_at = time.monotonic() + _FOLLOW_PERIOD_S
        finally:
            self._stopped = True
            on_executor(self._close)
            if not self._closed.wait(_EXECUTOR_TIMEOUT_S):  # at shutdown it has stopped already
                self._close()

    def stop(self) -> None:
        self._stopped = True
        self._taken.put(None)

    def _follow(self) -> None:
        with self._lock:
            if self._stopped:
                return
            for each in self._subscriptions:
                each.follow_publishers(partial(self._receive, each))

    def _receive(self, subscription: S, data: bytes) -> None:
        if not self._stopped:
            taken = Taken(memoryview(data))
            subscription.note(taken)
            self._taken.put((subscription, taken.cdr))

    def _close(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            for each in self._subscriptions:
                each.close()
            self._closed.set()
