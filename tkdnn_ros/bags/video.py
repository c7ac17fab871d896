"""Turns the video streams in a bag, such as H.264 and H.265, into ordinary image messages."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.types import Message
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import MAX_SIDE
from tkdnn_ros.images.compressed import JPEG_START, codec_title, video_codec
from tkdnn_ros.messages.cameras import CompressedImage
from tkdnn_ros.messages.results import Header, encode_bgr_image
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE, IMAGE, VIDEO_TYPES

_RUN_UP_S = 10.0
"""How far before a window the decoding starts, to find a key frame."""
_MOST_REORDERED = 32


def image_messages(
    bag: Bag, topics: Collection[str], window: Window = WHOLE, mapped: bool = False
) -> Iterator[Message]:
    """As `Bag.messages`, but each frame of a video stream comes as an `Image`, or with the problem that cost it."""
    streams: dict[str, _Stream] = {}
    jpeg_topics: set[str] = set()  # the reader's threads take turns here, so these are not parsed twice
    for message in bag.messages(topics, window, mapped):
        packet = None if message.topic in jpeg_topics else _compressed(message)
        if not (packet and video_codec(packet.format)):
            if packet and packet.data[:2] == JPEG_START and message.topic not in streams:
                jpeg_topics.add(message.topic)
            yield message
            continue
        if message.topic not in streams:
            streams[message.topic] = stream = _Stream(video_codec(packet.format))
            if run_up := min(window.start, _RUN_UP_S):
                # A bag of its own, since the one that is being read keeps only one part unpacked.
                with bag.reopened() as again:
                    stream.run_up(again.messages([message.topic], Window(window.start - run_up, run_up)))
        yield from streams[message.topic].add(message, packet)
    for stream in streams.values():
        yield from stream.finish()


def video_packet(message: Message) -> CompressedImage | None:
    """The message's content, if it is a packet of a video stream."""
    packet = _compressed(message)
    return packet if packet and video_codec(packet.format) else None


def _compressed(message: Message) -> CompressedImage | None:
    if message.type in (COMPRESSED_IMAGE, *VIDEO_TYPES):
        with suppress(BadFrameError):
            return message.decode()
    return None


class _Stream:
    """One topic's decoder. Images can come out later than their packets went in, and in another order."""

    def __init__(self, codec: str) -> None:
        import av

        self._packet_type = av.Packet
        self._decoder: Any = av.CodecContext.create("libdav1d" if codec == "av1" else codec, "r")
        self._decoder.options = {"max_pixels": str(MAX_SIDE**2)}
        self._problem = (
            f"the {codec_title(codec)} packet gives no picture: it is damaged, or no key frame came before it."
        )
        self._numbers = count()
        self._waiting: dict[int, tuple[Message, Header]] = {}

    def run_up(self, messages: Iterator[Message]) -> None:
        """Decodes what comes before the wanted stretch, and drops its images."""
        for packet in filter(None, map(video_packet, messages)):
            self._decode(packet.data, next(self._numbers))

    def add(self, message: Message, packet: CompressedImage) -> Iterator[Message]:
        number = next(self._numbers)
        self._waiting[number] = message._replace(type=IMAGE, data=b"", is_ros1=False), packet.header
        yield from self._images(self._decode(packet.data, number) if packet.data else [])
        yield from self._given_up(before=number - _MOST_REORDERED)

    def finish(self) -> Iterator[Message]:
        yield from self._images(self._decode(None, 0))
        yield from self._given_up(before=next(self._numbers))

    def _decode(self, data: memoryview | None, number: int) -> list[Any]:
        from tkdnn_ros.images.video_file import decode_packet

        packet = None
        if data:
            packet = self._packet_type(bytes(data))
            packet.pts = number  # the image carries it out again
        return decode_packet(self._decoder, packet)

    def _images(self, images: list[Any]) -> Iterator[Message]:
        for image in images:
            if image is not None and image.pts in self._waiting:
                message, header = self._waiting.pop(image.pts)
                pixels = np.ascontiguousarray(image.to_ndarray(format="bgr24"))
                yield message._replace(data=encode_bgr_image(header, pixels))

    def _given_up(self, before: int) -> Iterator[Message]:
        for number in [each for each in self._waiting if each < before]:
            yield self._waiting.pop(number)[0]._replace(problem=self._problem)
