"""Reads the frames of a video file, on past any damaged spot."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import Frame, check_size

log = logging.getLogger(__name__)

_ERRORS_IN_A_ROW = 1000
_ROUNDING_FRAMES = 2
_USUAL_RATE_HZ = 25


def read_video(path: Path) -> Iterator[tuple[int, float, Frame]]:
    """Each good frame after its number and its time in seconds, turned as a player shows it.

    A warning counts the frames that are lost.
    """
    no_video = f"{path}: this is no video that FFmpeg can read. Convert it to H.264 in MP4."
    path.open("rb").close()  # a file that we may not read is not a damaged one
    try:
        # A playlist under a video's name must not reach the network.
        container = av.open(str(path.absolute()), options={"protocol_whitelist": "file"}, metadata_errors="replace")
    except av.FFmpegError as error:
        raise TkdnnError(no_video) from error
    with container:
        streams = container.streams.video
        if not streams or streams[0].codec_context is None:
            raise TkdnnError(no_video)
        if len(streams) > 1:
            log.warning("%s holds %d video streams, of which only the first is read.", path, len(streams))
        stream = streams[0]
        promised = _promised_frames(container, stream)
        count = 0
        good = 0
        for packet in _packets(container, stream):
            promised -= packet.is_discard  # cut by an editor, and kept only to decode the others
            for image in decode_packet(stream.codec_context, packet):
                if image is not None:
                    yield count, _seconds(stream, image, count), _upright(path, image)
                    good += 1
                count += 1
    if not good:
        raise TkdnnError(no_video)
    if good < (total := max(count, promised)):
        log.warning("%s: %d of its %d frames are damaged or missing, and are left out.", path, total - good, total)


def decode_packet(decoder: Any, packet: Any) -> list[Any]:
    """The images that come out for one packet, with None for each that is damaged."""
    try:
        return [None if image.is_corrupt else image for image in decoder.decode(packet)]
    except MemoryError:
        raise
    except av.FFmpegError:
        return [None]


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    """The stream's packets, and then the empty one that makes the decoder give up its last images."""
    errors = 0
    while errors < _ERRORS_IN_A_ROW:
        try:
            for packet in container.demux(stream):
                if packet.size:
                    errors = 0
                    yield packet
            break
        except av.InvalidDataError:
            errors += 1
    yield av.Packet()


def _promised_frames(container: Any, stream: Any) -> int:
    """How many frames the file's header counts, or else the least that its length and its rate come to."""
    if stream.frames:
        return stream.frames
    if len(container.streams) > 1 or not (container.duration and stream.average_rate):  # sound may run longer
        return 0
    return round(container.duration / av.time_base * stream.average_rate) - _ROUNDING_FRAMES


def _seconds(stream: Any, image: Any, number: int) -> float:
    """An image's time. A bare stream has no times, and goes by its rate."""
    if image.pts is None:
        return float(number / (stream.guessed_rate or _USUAL_RATE_HZ))
    return float(image.pts * stream.time_base)


def _upright(path: Path, image: Any) -> Frame:
    try:
        check_size(image.width, image.height)
    except BadFrameError as error:
        raise BadFrameError(f"{path}: {error}") from error
    return Frame.from_array(np.rot90(image.to_ndarray(format="bgr24"), round(image.rotation / 90)))
