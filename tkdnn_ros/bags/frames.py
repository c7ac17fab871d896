"""A bag's camera frames, read and decoded ahead of whoever takes them."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.reader_process import Decoded, ReaderProcess, decode_message
from tkdnn_ros.bags.storage import Message
from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import Frame, Pinner
from tkdnn_ros.images.compressed import JpegDecode, decode_jpeg_frame
from tkdnn_ros.messages.cameras import Camera
from tkdnn_ros.messages.results import Header

log = logging.getLogger(__name__)

_AHEAD = 12
_THREADS = 8


@dataclass(slots=True)
class BagFrame:
    """One good frame of a bag."""

    camera: Camera
    index: int
    """Its number among its camera's messages, from the start of the window."""
    skipped: int
    """How many of those before it were bad."""
    header: Header
    frame: Frame
    message: Message


class BagFrames:
    """Every good frame, in the order of recording. Bad ones are counted, and having no good one is an error.

    Reading starts at once, so close it. Each frame's message comes without its data, unless `keep_data` is set.
    `lent` is how many of the frames from `borrow` the caller holds at a time. With `leave_jpeg`, JPEG images are
    left to the decoder that `borrow` is given.
    """

    def __init__(
        self,
        bag: Bag,
        cameras: Sequence[Camera],
        window: Window = WHOLE,
        lent: int = 0,
        keep_data: bool = False,
        leave_jpeg: bool = False,
    ) -> None:
        self._bag = bag
        self._cameras = {camera.topic: camera for camera in cameras}
        self._window = window
        held = lent + _AHEAD if leave_jpeg else lent
        self._reader = ReaderProcess(bag, list(self._cameras), window, held, keep_data, leave_jpeg)
        self.seen: Counter[str] = Counter()
        """Messages so far, by topic."""
        self.skipped: Counter[str] = Counter()
        self.reasons: dict[str, str] = {}
        """What was wrong with each topic's first bad frame."""

    def __iter__(self) -> Iterator[BagFrame]:
        return self.borrow(None)

    def close(self) -> None:
        """Ends the reading."""
        self._reader.close()

    def borrow(
        self, pinner: Pinner | None, jpeg_decoder: Callable[[Camera], JpegDecode] = lambda _: decode_jpeg_frame
    ) -> Generator[BagFrame, None, None]:
        """The frames, left in the reader's memory, from which this backend can fetch them with no copy."""
        decoders = {topic: jpeg_decoder(camera) for topic, camera in self._cameras.items()}
        for message, result in _decoded_ahead(self._reader.decoded(pinner), decoders):
            topic = message.topic
            index = self.seen[message.topic]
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


def _decoded_ahead(
    entries: Iterable[tuple[Message, Decoded | None]], decoders: Mapping[str, JpegDecode]
) -> Generator[tuple[Message, Decoded], None, None]:
    """Each message with its frame, in order. The JPEGs that the reader left packed are decoded ahead, on threads.

    `decoders` goes by topic. An error comes after the frames before it.
    """
    waiting: deque[tuple[Message, Decoded | Future[Decoded]]] = deque()

    def finished(leaving: int) -> Iterator[tuple[Message, Decoded]]:
        while waiting and (len(waiting) > leaving or not isinstance(waiting[0][1], Future)):
            message, decoded = waiting.popleft()
            yield message, decoded.result() if isinstance(decoded, Future) else decoded

    with ThreadPoolExecutor(_THREADS, "jpeg") as threads:
        try:
            for message, decoded in entries:
                if decoded and not waiting:
                    yield message, decoded
                    continue
                waiting.append((message, decoded or threads.submit(decode_message, message, decoders[message.topic])))
                yield from finished(leaving=_AHEAD)
        except Exception:
            yield from finished(leaving=0)
            raise
        yield from finished(leaving=0)
