"""A bag's camera frames, read and decoded ahead of whoever takes them."""

import logging
import os
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from tkdnn_ros.bags.frames.video import picture_messages
from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.types import Message
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.messages.cameras import Camera, frame_of
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE

log = logging.getLogger(__name__)

_DECODERS = min(8, os.cpu_count() or 1)
_GROUP = 4  # waking a thread for each frame would cost as much as encoding its results
_GROUPS_AHEAD = _DECODERS // 2 + 2

Decoded = tuple[Header, Frame] | BadFrameError


@dataclass(frozen=True)
class BagFrame:
    camera: Camera
    index: int
    """Its number among its camera's messages, from the start of the window."""
    skipped: int
    """How many of those before it were bad."""
    header: Header
    frame: Frame
    message: Message


class BagFrames:
    """Every good frame, in the order of recording. Bad ones are counted; having no good one is an error."""

    def __init__(self, bag: Bag, cameras: Sequence[Camera], window: Window = WHOLE) -> None:
        self._bag = bag
        self._cameras = {camera.topic: camera for camera in cameras}
        self._window = window
        self.seen: Counter[str] = Counter()
        """Messages so far, by topic."""
        self.skipped: Counter[str] = Counter()
        self.reasons: dict[str, str] = {}
        """What was wrong with each topic's first bad frame."""

    def __iter__(self) -> Generator[BagFrame, None, None]:
        return self.among(_decode_ahead(picture_messages(self._bag, self._cameras, self._window)))

    def among(self, decoded: Generator[tuple[Message, Decoded], None, None]) -> Generator[BagFrame, None, None]:
        """For the same messages, read by other means."""
        with closing(decoded):
            for message, result in decoded:
                topic, index = message.topic, self.seen[message.topic]
                self.seen[topic] += 1
                if not isinstance(result, BadFrameError):
                    yield BagFrame(self._cameras[topic], index, self.skipped[topic], *result, message)
                    continue
                self.skipped[topic] += 1
                self.reasons.setdefault(topic, f"frame {index}: {result}")
        if self.seen.total() == self.skipped.total():
            raise TkdnnError(self._why_nothing())
        for topic, count in self.skipped.items():
            log.warning("%s: skipped %d of %d frames. First, %s", topic, count, self.seen[topic], self.reasons[topic])

    def _why_nothing(self) -> str:
        bag = self._bag
        if self.reasons:
            lines = [f"  {topic}, {reason}" for topic, reason in self.reasons.items()]
            return "\n".join([f"{bag.path}: none of its {self.seen.total()} frames can be read.", *lines])
        if self._window != WHOLE:
            return (
                f"{bag.path} has no frames in that stretch: it is {bag.seconds:.1f} s long. Check start and duration."
            )
        return f"{bag.path}: no frame of it can be read. Record or copy it again."


def decode(message: Message) -> Decoded:
    try:
        image = message.decode()
        return image.header, frame_of(image, message.topic)
    except BadFrameError as error:
        return error


def _decode_ahead(messages: Iterator[Message]) -> Generator[tuple[Message, Decoded], None, None]:
    """One thread reads a bounded number of frames ahead, and others decode JPEG and PNG."""
    reader, decoders = ThreadPoolExecutor(1, "bag-reader"), ThreadPoolExecutor(_DECODERS, "bag-decoder")

    def read() -> list[tuple[Message, Decoded | Future[Decoded]]]:
        return [
            (message, decoders.submit(decode, message) if message.type == COMPRESSED_IMAGE else decode(message))
            for message in islice(messages, _GROUP)
        ]

    try:
        ahead = deque(reader.submit(read) for _ in range(_GROUPS_AHEAD))
        while group := ahead.popleft().result():
            ahead.append(reader.submit(read))
            for message, result in group:
                yield message, result.result() if isinstance(result, Future) else result
    finally:
        reader.shutdown(cancel_futures=True)
        decoders.shutdown(cancel_futures=True)
