"""Camera topics as a `FrameSource`, and the two receivers that take a subscription's messages."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import Event, Lock
from typing import Generic, Protocol, TypeVar

from rclpy.node import Node

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.messages.cameras import read_image_message
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import IMAGE
from tkdnn_ros.node.rclpy_internals import RclAllocator, Taken, WaitSet, take_serialized
from tkdnn_ros.node.subscriptions import CameraSubscription, TopicSubscription
from tkdnn_ros.sources import FrameSource, InputFrame, SourceContext

_FOLLOW_PERIOD_S = 0.25
"""How often each topic's publishers are looked up. The topics take turns, to keep each pause short."""
_EXECUTOR_TIMEOUT_S = 0.3
_RAW_CAMERAS_A_THREAD = 4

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
    return FastReceiver(node, subscriptions) if is_fast else PlainReceiver(node, subscriptions)


class FastReceiver(Generic[S]):
    """A receiver that waits and takes through rcl, on the caller's thread."""

    def __init__(self, node: Node, subscriptions: Sequence[S]) -> None:
        self._subscriptions = subscriptions
        self._waiting = WaitSet(node, len(subscriptions))
        self._stopped = False
        for each in subscriptions:
            each.follow_publishers()

    def messages(self) -> Generator[tuple[S, memoryview], None, None]:
        turns = itertools.cycle(self._subscriptions)
        try:
            while not self._stopped:
                yield from self._take_until(time.monotonic() + _FOLLOW_PERIOD_S / len(self._subscriptions))
                next(turns).follow_publishers()
        finally:
            self._waiting.close()
            for each in self._subscriptions:
                each.close()

    def stop(self) -> None:
        self._stopped = True
        self._waiting.wake()

    def _take_until(self, deadline: float) -> Generator[tuple[S, memoryview], None, None]:
        subscribed = [each for each in self._subscriptions if each.subscription]
        handles = [each.subscription for each in subscribed]
        while not self._stopped and (left_s := deadline - time.monotonic()) > 0:
            for number in self._waiting.wait(handles, left_s):
                subscription = subscribed[number]
                allocator = subscription.rcl_allocator if subscription.type_name == IMAGE else None
                if taken := take_serialized(handles[number], allocator):
                    subscription.note(taken)
                    yield subscription, taken.cdr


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
