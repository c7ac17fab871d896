"""A bag's geometry messages, given out as a node would have had them."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.types import Message
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.messages.topics import CAMERA_INFO, TRANSFORMS
from tkdnn_ros.pipeline.geometry.synchroniser import PATIENCE_S
from tkdnn_ros.pipeline.geometry.topics import TF_STATIC, Input
from tkdnn_ros.pipeline.sample import Result

if TYPE_CHECKING:
    from tkdnn_ros.pipeline.geometry.store import Geometry

_LEAD_S = 1.0  # a stretch's first frames need the messages just before it


class RecordedGeometry:
    """Feeds a `Geometry` from a bag, always as far past a frame as the node would wait."""

    def __init__(self, geometry: "Geometry", bag: Bag, resolve: Callable[[str], str], window: Window = WHOLE) -> None:
        self._geometry = geometry
        self.inputs: dict[str, Input] = {}
        """Those that the bag has, by their topic in it."""
        for each in geometry.inputs:
            topic = resolve(each.topic)
            if each.type == TRANSFORMS and topic not in bag.topics:  # a robot in a namespace often remaps them into it
                topic = resolve(each.topic.lstrip("/"))
            if topic not in bag.topics:
                geometry.refuse(each, "the bag has no such topic.")
            elif bag.topics[topic].type != each.type:
                geometry.refuse(each, f"it carries {bag.topics[topic].type}, not {each.type}.")
            else:
                self.inputs[topic] = each
        self._messages = self._read(bag.reopened(), window) if self.inputs else iter(())
        self._next = next(self._messages, None)
        self._kept_topics: set[str] = set()
        self._kept: deque[Message] = deque()

    def catch_up(self, result: Result) -> None:
        """The step that comes before any other."""
        while (message := self._next) and message.time_ns / 1e9 <= result.sample.time + PATIENCE_S:
            source = self.inputs[message.topic]
            try:
                self._geometry.add(source, message.checked_cdr())
                self._kept += [message] * (message.topic in self._kept_topics)
            except BadFrameError as error:
                self._geometry.refuse(source, str(error))
            self._next = next(self._messages, None)

    def keep(self, with_ranges: bool) -> dict[str, Input]:
        """Has `kept_until` give the transforms and CameraInfo, and depth and clouds if asked. Returns those inputs."""
        kept = {
            name: each for name, each in self.inputs.items() if with_ranges or each.type in (TRANSFORMS, CAMERA_INFO)
        }
        self._kept_topics = set(kept)
        return kept

    def kept_until(self, time_ns: float) -> Iterator[Message]:
        """The kept messages that were recorded up to a time, each once."""
        while self._kept and self._kept[0].time_ns <= time_ns:
            yield self._kept.popleft()

    def _read(self, bag: Bag, window: Window) -> Iterator[Message]:
        start = max(0.0, window.start - _LEAD_S)
        duration = window.duration and window.start - start + window.duration + PATIENCE_S
        lasting = [name for name, each in self.inputs.items() if each == TF_STATIC or each.type == CAMERA_INFO]
        earlier = bag.messages(lasting, Window(0, start)) if start and lasting else ()
        return chain(earlier, bag.messages(self.inputs, Window(start, duration)))
