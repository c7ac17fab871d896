"""Turns a bag's video streams, such as H.264 and H.265, into ordinary image messages, in the order of recording."""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.storage import Message
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.bitstream import packet_kind, video_codec
from tkdnn_ros.images.compressed import JPEG_START
from tkdnn_ros.messages.cameras import CompressedImage
from tkdnn_ros.messages.results import Header
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE, IMAGE, VIDEO_TYPES

_RUN_UP_S = 10.0
"""How far before a window the decoding starts, to find a key frame."""
_MOST_HELD_BYTES = 1 << 29
_BYTES_OF_A_MESSAGE = 1 << 10  # besides its data


def image_messages(
    bag: Bag, topics: Collection[str], window: Window = WHOLE, mapped: bool = False
) -> Iterator[Message]:
    """As `Bag.messages`, but each frame of a video stream comes as an `Image`, or with the problem that cost it."""
    order = _RecordedOrder()
    streams: dict[str, _Stream] = {}
    jpeg_topics: set[str] = set()  # the reader's threads take turns here, so these are not parsed twice
    for message in bag.messages(topics, window, mapped):
        packet = None if message.topic in jpeg_topics else _compressed(message)
        if packet and video_codec(packet.format):
            if message.topic not in streams:
                streams[message.topic] = _Stream(order)
                streams[message.topic].run_up(bag, message.topic, window)
            streams[message.topic].add(message, packet)
        else:
            if packet and packet.data[:2] == JPEG_START and message.topic not in streams:
                jpeg_topics.add(message.topic)
            if not streams:
                yield message
                continue
            order.fill(order.reserve(), message)
        yield from order.due()
    for stream in streams.values():
        stream.finish()
    yield from order.due()


def video_packet(message: Message) -> CompressedImage | None:
    """The message's content, if it is a packet of a video stream."""
    packet = _compressed(message)
    return packet if packet and video_codec(packet.format) else None


def _compressed(message: Message) -> CompressedImage | None:
    if message.type in (COMPRESSED_IMAGE, *VIDEO_TYPES):
        with suppress(BadFrameError):
            return message.decode()
    return None


@dataclass(slots=True, eq=False)
class _Place:
    message: Message | None = None
    size: int = 0
    is_passed: bool = False


class _RecordedOrder:
    """Keeps a place for each packet, since its frame comes out of the decoder only after later messages were read."""

    def __init__(self) -> None:
        self._places: deque[_Place] = deque()
        self._held_bytes = 0

    def reserve(self) -> _Place:
        self._places.append(place := _Place())
        return place

    def fill(self, place: _Place, message: Message) -> None:
        pixel_bytes = message.video_frame[1].rows.nbytes if message.video_frame else 0
        place.message = message
        place.size = _BYTES_OF_A_MESSAGE + len(message.data) + pixel_bytes
        self._held_bytes += place.size
        if place.is_passed:
            self._places.appendleft(place)

    def due(self) -> Iterator[Message]:
        """The messages up to the first empty place. That of a stream which has stalled is passed over in the end."""
        while self._places and (self._places[0].message or self._held_bytes > _MOST_HELD_BYTES):
            place = self._places.popleft()
            place.is_passed = True
            self._held_bytes -= place.size
            if place.message:
                yield place.message


class _Stream:
    """One topic's video. Its frames take its packets' places, in the order in which they are shown."""

    def __init__(self, order: _RecordedOrder) -> None:
        from tkdnn_ros.images.video import TopicDecoder

        self._order = order
        self._decoder = TopicDecoder[tuple[Message, Header] | None]()
        self._places: deque[_Place] = deque()

    def run_up(self, bag: Bag, topic: str, window: Window) -> None:
        """Decodes what comes before the window, and drops its frames."""
        if seconds := min(window.start, _RUN_UP_S):
            # A bag of its own, since the one that is being read keeps only one part unpacked.
            with bag.reopened() as again:
                messages = again.messages([topic], Window(window.start - seconds, seconds))
                for packet in filter(None, map(video_packet, messages)):
                    self._decoder.decode(packet.format, packet.data, None, packet.header.stamp_ns)

    def add(self, message: Message, packet: CompressedImage) -> None:
        if packet_kind(packet.format, packet.data).has_frame:
            self._places.append(self._order.reserve())
        tag = (message._replace(type=IMAGE, data=b"", is_ros1=False), packet.header)
        self._place(self._decoder.decode(packet.format, packet.data, tag, packet.header.stamp_ns))

    def finish(self) -> None:
        self._place(self._decoder.finish())

    def _place(self, frames: list[tuple[tuple[Message, Header] | None, Frame | BadFrameError]]) -> None:
        for tag, frame in frames:
            if tag:
                message, header = tag
                if isinstance(frame, Frame):
                    message = message._replace(video_frame=(header, frame))
                else:
                    message = message._replace(problem=str(frame))
                self._order.fill(self._places.popleft(), message)
