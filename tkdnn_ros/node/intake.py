"""Takes the messages of the node's subscriptions: through rcl on a thread of its own, or else through the executor."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from threading import Event, Lock
from typing import TypeVar

from rclpy.node import Node

from tkdnn_ros.node.rclpy_internals import Taken, WaitSet, take_serialized
from tkdnn_ros.node.topic_input import TopicInput

_LOOK_PERIOD_S = 0.25
"""How often each topic's publishers are looked up. The topics take turns, to keep each pause short."""
_EXECUTOR_PATIENCE_S = 0.3
_RAW_CAMERAS_A_THREAD = 4

T = TypeVar("T")


def share_out(cameras: Sequence[T], is_raw: Callable[[T], bool]) -> list[list[T]]:
    """The cameras of each intake. Taking a raw frame copies it, which one thread cannot do for many cameras."""
    intakes = max(1, math.ceil(sum(map(is_raw, cameras)) / _RAW_CAMERAS_A_THREAD))
    raw_first = sorted(cameras, key=is_raw, reverse=True)
    return [raw_first[number::intakes] for number in range(intakes)]


class FastIntake:
    """Hands each input its messages, on the thread that calls `run`."""

    def __init__(self, node: Node, inputs: Sequence[TopicInput]) -> None:
        self._inputs = inputs
        self._waiting = WaitSet(node, len(inputs))
        self._stopped = False
        for each in inputs:
            each.follow_publishers()

    def run(self) -> None:
        """Takes messages until `stop`, and then unsubscribes."""
        turns = itertools.cycle(self._inputs)
        try:
            while not self._stopped:
                self._take_until(time.monotonic() + _LOOK_PERIOD_S / len(self._inputs))
                next(turns).follow_publishers()
        finally:
            self._waiting.close()
            for each in self._inputs:
                each.close()

    def stop(self) -> None:
        """Makes `run` return, from any thread."""
        self._stopped = True
        self._waiting.wake()

    def _take_until(self, deadline: float) -> None:
        inputs = [each for each in self._inputs if each.subscription]
        subscriptions = [each.subscription for each in inputs]
        while not self._stopped and (left_s := deadline - time.monotonic()) > 0:
            for number in self._waiting.wait(subscriptions, left_s):
                if taken := take_serialized(subscriptions[number], inputs[number].lender):
                    inputs[number].receive(taken)


class PlainIntake:
    """The same through rclpy's public calls alone. It is slower, and cannot count lost frames."""

    def __init__(self, node: Node, inputs: Sequence[TopicInput]) -> None:
        self._node, self._inputs = node, inputs
        self._stopped, self._closed, self._lock = Event(), Event(), Lock()
        self._follow()

    def run(self) -> None:
        """Has the executor look after the subscriptions, since it must not find one destroyed under it."""
        on_executor: Callable[[Callable[[], None]], object] = self._node.executor.create_task
        while not self._stopped.wait(_LOOK_PERIOD_S):
            on_executor(self._follow)
        on_executor(self._close)
        if not self._closed.wait(_EXECUTOR_PATIENCE_S):  # at shutdown it has stopped already
            self._close()

    def stop(self) -> None:
        """Makes `run` return, from any thread."""
        self._stopped.set()

    def _follow(self) -> None:
        with self._lock:
            for each in () if self._stopped.is_set() else self._inputs:
                each.follow_publishers(partial(self._receive, each))

    def _receive(self, target: TopicInput, data: bytes) -> None:
        with self._lock:
            if not self._stopped.is_set():
                target.receive(Taken(memoryview(data)))

    def _close(self) -> None:
        with self._lock:
            for each in () if self._closed.is_set() else self._inputs:
                each.close()
            self._closed.set()
