"""Decodes video with FFmpeg: the packets of a topic, and files. No frame comes out that rests on a lost or bad one."""

import logging
import math
import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

import av
import cv2
import numpy as np
from av.codec.hwaccel import HWAccel

from tkdnn_ros.errors import BadFrameError, TkdnnError
from tkdnn_ros.frame import BT601, DEPTH_ENCODINGS, MAX_SIDE, DeviceFrame, Frame, Pixels, YuvMatrix, check_size
from tkdnn_ros.images.bitstream import CODECS, LOST, PacketInspector, codec_title, video_codec
from tkdnn_ros.system.cuda_driver import DeviceArray, ImagePool, call, primary_context, sleep_until_done

log = logging.getLogger(__name__)

T = TypeVar("T")
Decoded = list[tuple[T, Frame | BadFrameError]]

_DAMAGED = "a packet was lost or damaged"
_FIX = "Check the link, and have the camera send key frames often."

_MOST_REORDERED = 32
_MOST_THREADS = 12
_MOST_PREFIX_BYTES = 1 << 16

_420_FORMATS = ("yuv420p", "yuvj420p")
_420_PROFILES = ("Constrained Baseline", "Baseline", "Main", "High", "Profile 0")
_FULL_RANGE = 2
_BT601_SHARES = (0.299, 0.114)
_LUMA_SHARES = {1: (0.2126, 0.0722), 4: (0.3, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593)}
"""Of red and blue, by FFmpeg's number for the colour space: BT.709, FCC, SMPTE 240M and BT.2020."""
_DEFAULT_STREAM = 1  # FFmpeg's

_ERRORS_IN_A_ROW = 1000
_ROUNDING_FRAMES = 2
_USUAL_RATE_HZ = 25


@dataclass(slots=True, eq=False)
class _Group:
    """The packets from one key frame or restart to the next. None refers to a frame of an earlier group."""

    problem: str = ""
    """Why its packets give no frames so far. Empty from its key frame on, or from the first frame that it shows."""
    key_number: int = 0
    is_shown: bool = False
    first_damaged: float = math.inf


@dataclass(slots=True)
class _Waiting(Generic[T]):
    """A packet that has gone into the decoder."""

    tag: T
    number: int
    group: _Group
    problem: str
    image: Any = None

    def note_damage(self) -> None:
        self.group.first_damaged = min(self.group.first_damaged, self.number)


class VideoDecoder(Generic[T]):
    """One stream's decoder. Each packet that holds a frame comes out once, as its tag with a frame or an error.

    Frames come in the order in which they are shown, which can be later than their packets went in.

    Args:
        image_format: A message's format, such as "h264" or "hevc;yuv420p;bgr8;bgr8".
        is_live: Whether each frame is wanted at once. Otherwise several are decoded at a time, on threads.
        device: The GPU that decodes the stream and keeps its frames, if it can.
        context: PyAV's decoder, for a stream in a file.
    """

    def __init__(
        self, image_format: str, is_live: bool = False, device: int | None = None, context: Any = None
    ) -> None:
        self.image_format = image_format
        self._codec = codec = video_codec(image_format)
        self._is_live = is_live
        self._is_file = context is not None
        self._pool: ImagePool | None = None
        if device is not None and (context := _gpu_context(codec, device)):
            self._pool = ImagePool(device)
        self._context: Any = context or av.CodecContext.create("libdav1d" if codec == "av1" else codec, "r")
        self._context.options = {"max_pixels": str(MAX_SIDE**2), "max_frame_delay": "1"}
        self._threads = 1
        if not is_live and codec in ("h264", "hevc"):
            self._threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        if self._threads > 1 or codec == "h264" or self._pool:  # with threads inside a frame, H.264 flags less damage
            self._context.thread_type = "FRAME"
            self._context.thread_count = self._threads
        self._inspector = PacketInspector(codec, self._context.extradata or b"")
        self._prefix = b""
        self._count = 0
        self._group = _Group("no key frame has come yet")
        self._earlier_group = self._group
        self._in_threads: deque[_Waiting[T] | None] = deque(maxlen=self._threads)
        self._waiting: dict[int, _Waiting[T]] = {}
        self._out: deque[_Waiting[T]] = deque()

    def decode(self, packet: Any, tag: T, stamp_ns: int = 0, loss: str = "") -> Decoded[T]:
        """Takes a packet, as bytes or from PyAV. `loss` says why packets before it are missing, if that is known."""
        data = memoryview(packet)
        kind, follows_loss = self._inspector.inspect(data, stamp_ns)
        if self._in_threads and (loss or follows_loss):
            self._restart(loss or LOST)
        elif self._group.first_damaged < math.inf:
            self._restart(_DAMAGED)
        if kind.is_key:
            self._earlier_group = self._group
            self._group = _Group(key_number=self._count + 1)
        if not kind.has_frame:  # FFmpeg takes parameter sets only together with a frame
            self._prefix = (self._prefix + data)[-_MOST_PREFIX_BYTES:]
            return self._finished()
        if self._prefix or not isinstance(packet, av.Packet):
            packet = _packet_of(self._prefix + data or bytes(8))  # an empty one would end the stream
            self._prefix = b""
        self._count += 1
        packet.pts = self._count  # its image carries that out again
        group = self._earlier_group if kind.is_leading else self._group
        self._waiting[self._count] = waiting = _Waiting(tag, self._count, group, group.problem)
        self._feed(packet, waiting)
        self._give_up(before=self._count - _MOST_REORDERED - self._threads)
        return self._finished()

    def finish(self) -> Decoded[T]:
        """What is still to come, at the end of the stream."""
        self._restart("")
        return self._finished()

    def _restart(self, cause: str) -> None:
        """Empties the decoder. FFmpeg then gives nothing until a key frame, or the end of a gradual refresh."""
        if self._in_threads:
            # An error amid the last frames would cost all of them, so they are first pushed out one by one.
            for _ in range(self._threads - 1):
                self._feed(_packet_of(self._inspector.end_of_sequence()), None)
            self._feed(None, None)
            self._context.flush_buffers()
            self._in_threads.clear()
        self._give_up(before=self._count + 1)
        self._group = _Group(f"{cause}, and no key frame has come since")
        self._earlier_group = self._group

    def _feed(self, packet: Any, waiting: _Waiting[T] | None) -> None:
        self._in_threads.append(waiting)
        try:
            images = self._context.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError) and not self._is_live:
                raise
            failed = self._in_threads[0]  # each call answers for the oldest packet that the threads have
            if failed and not failed.group.problem:
                failed.note_damage()
            return
        for image in images:
            if shown := self._waiting.pop(image.pts, None):
                self._show(shown, image)

    def _show(self, shown: _Waiting[T], image: Any) -> None:
        if not shown.group.is_shown:
            shown.group.is_shown = True
            shown.group.problem = ""
            self._give_up(before=shown.group.key_number or shown.number)
        if self._codec == "hevc" and not self._context.has_b_frames:  # FFmpeg skips a bad frame with no error
            for skipped in self._waiting.values():
                if skipped.number < shown.number:
                    skipped.note_damage()
            self._give_up(before=shown.number)
        if image.is_corrupt:
            shown.note_damage()
        shown.image = image
        self._out.append(shown)

    def _give_up(self, before: int) -> None:
        while self._waiting and (oldest := next(iter(self._waiting))) < before:
            self._out.append(self._waiting.pop(oldest))

    def _finished(self) -> Decoded[T]:
        finished = []
        while self._out and not self._may_yet_fail(self._out[0]):
            done = self._out.popleft()
            finished.append((done.tag, self._result(done)))
        return finished

    def _may_yet_fail(self, done: _Waiting[T]) -> bool:
        """Whether a frame that it may refer to has yet to come out, which is when FFmpeg flags concealed damage."""
        return not self._is_live and next(iter(self._waiting), done.number) < done.number

    def _result(self, done: _Waiting[T]) -> Frame | BadFrameError:
        if done.image is None or done.number >= done.group.first_damaged:
            problem = done.problem or _DAMAGED
            return BadFrameError(f"the {codec_title(self._codec)} packet gives no image: {problem}. {_FIX}")
        try:
            frame = self._frame(done.image)
        except BadFrameError as error:
            return BadFrameError(str(error))
        return _upright(frame, done.image) if self._is_file else frame

    def _frame(self, image: Any) -> Frame:
        """The image as NV12 where it can be, which the CPU's and the GPU's decoder give bit for bit alike."""
        width = image.width
        height = image.height
        check_size(width, height)
        encoding = _encoding_in_luma(self.image_format) or "nv12"
        is_even = width % 2 == 0 and height % 2 == 0
        matrix = _matrix(image.colorspace, image.color_range) if encoding == "nv12" else BT601
        if self._pool and image.format.name == "cuda" and is_even and self._context.profile in _420_PROFILES:
            return DeviceFrame(self._gathered(image, self._pool), width, height, encoding, matrix=matrix)
        if encoding != "nv12":
            luma = image if image.format.name in _420_FORMATS else _luma_alone(image)
            return Frame(np.ascontiguousarray(_plane(luma.planes[0])), width, height, encoding)
        if image.format.name in _420_FORMATS and is_even:
            return Frame(_interleaved(image), width, height, encoding, matrix=matrix)
        return _bgr_frame(image)

    def _gathered(self, image: Any, pool: ImagePool) -> DeviceArray:
        """The planes of an image on the GPU, copied so that the chroma follows the luma with no gap."""
        planes = image.planes[: 1 if _encoding_in_luma(self.image_format) else 2]
        step = planes[0].line_size
        with primary_context(pool.device):
            rows = pool.lend(sum(plane.height for plane in planes), step)
            address = rows.address
            for plane in planes:
                call(
                    "cuMemcpyDtoDAsync_v2",
                    address,
                    plane.buffer_ptr,
                    plane.height * step,
                    _DEFAULT_STREAM,
                    is_short=True,
                )
                address += plane.height * step
            sleep_until_done(_DEFAULT_STREAM)
        return rows


class TopicDecoder(Generic[T]):
    """A `VideoDecoder` for a topic, whose publisher may start again with another format."""

    def __init__(self, is_live: bool = False, device: int | None = None) -> None:
        self._is_live = is_live
        self._device = device
        self._decoder: VideoDecoder[T] | None = None

    def decode(self, image_format: str, data: memoryview, tag: T, stamp_ns: int, loss: str = "") -> Decoded[T]:
        """As `VideoDecoder.decode`, with the message's format."""
        earlier: Decoded[T] = []
        if self._decoder is None or self._decoder.image_format != image_format:
            earlier = self.finish()
            self._decoder = VideoDecoder(image_format, self._is_live, self._device)
        return earlier + self._decoder.decode(data, tag, stamp_ns, loss)

    def finish(self) -> Decoded[T]:
        """What is still to come, at the end of the stream."""
        return self._decoder.finish() if self._decoder else []


def _gpu_context(codec: str, device: int) -> Any:
    """A decoder that uses NVDEC and leaves its images on the GPU, or None. FFmpeg falls back to the CPU by itself."""
    if codec == "av1":  # FFmpeg's decoder for hardware has nothing to fall back to
        return None
    # Asked for the primary context, FFmpeg would object to its flags.
    options: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
    try:
        with primary_context(device):
            return av.CodecContext.create(codec, "r", HWAccel("cuda", str(device), options=options, is_hw_owned=True))
    except (ValueError, av.FFmpegError):  # this FFmpeg is built without CUDA
        return None


def _packet_of(data: bytes) -> Any:
    """A packet in FFmpeg's own memory, which has the padding that its decoders read into."""
    packet = av.Packet(len(data))
    packet.update(data)
    return packet


@lru_cache(maxsize=64)
def _encoding_in_luma(image_format: str) -> str:
    """The encoding of a grey image or a mosaic that ffmpeg_image_transport has sent unconverted, as the luma.

    Its format names the codec, FFmpeg's pixel format, the encoding that was packed, and the camera's own.
    """
    _, _, packed, *_ = [*re.split("[;,/]", image_format), "", ""]
    if packed in DEPTH_ENCODINGS:
        raise BadFrameError("this is a depth video. Use the camera's colour or infrared topic.")
    if re.fullmatch("bayer_(rggb|bggr|gbrg|grbg)(8|16)", packed):
        return f"{packed[:10]}8"
    return packed if packed == "mono8" else ""


@lru_cache(maxsize=64)
def _matrix(colour_space: int, colour_range: int) -> YuvMatrix:
    """A stream that does not say is BT.601, as FFmpeg takes it."""
    if colour_space not in _LUMA_SHARES and colour_range != _FULL_RANGE:
        return BT601
    return YuvMatrix.of(*_LUMA_SHARES.get(colour_space, _BT601_SHARES), colour_range == _FULL_RANGE)


def _plane(plane: Any) -> Pixels:
    return np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]


def _luma_alone(image: Any) -> Any:
    """With the levels as they are stored, and 8 bits."""
    return image.reformat(format="gray", src_color_range=_FULL_RANGE, dst_color_range=_FULL_RANGE)


def _interleaved(image: Any) -> Pixels:
    luma, *chroma = map(_plane, image.planes)
    rows = np.empty((image.height * 3 // 2, image.width), np.uint8)
    rows[: image.height] = luma
    cv2.merge(chroma, rows[image.height :].reshape(*chroma[0].shape, 2))
    return rows


def _bgr_frame(image: Any) -> Frame:
    return Frame.from_array(image.to_ndarray(format="bgr24"))


def _upright(frame: Frame, image: Any) -> Frame:
    turns = round(image.rotation / 90)
    return Frame.from_array(np.rot90(frame.to_bgr(), turns)) if turns else frame


# Files


def read_video(path: Path, damage: list[str]) -> Iterator[tuple[int, float, Frame]]:
    """Each good frame after its number and its time in seconds, turned as a player shows it.

    A warning counts the frames that are lost. It is added to `damage`, unless the recorder merely skipped them.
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
        try:
            check_size(stream.width or 1, stream.height or 1)
        except BadFrameError as error:
            raise BadFrameError(f"{path}: {error}") from error
        promised = _promised_frames(container, stream)
        count = 0
        good = 0
        times: list[float] = []
        rate_hz = stream.average_rate or _USUAL_RATE_HZ
        decode = _checked_frames if stream.codec_context.codec.canonical_name in CODECS else _plain_frames
        for pts, is_cut, frame in decode(stream.codec_context, _packets(container, stream)):
            if is_cut:  # by an editor, and kept only to decode the others
                promised -= 1
                continue
            if isinstance(frame, Frame):
                times[1:] = [_seconds(stream, pts, count)]  # the first and the last
                yield count, times[-1], frame
                good += 1
            count += 1
    if not good:
        raise TkdnnError(no_video)
    if good < (total := max(count, promised)):
        text = f"{path}: {total - good} of its {total} frames are damaged or missing, and are left out."
        log.warning("%s", text)
        if good < count or (times[-1] - times[0]) * rate_hz + 1 < promised - _ROUNDING_FRAMES:
            damage.append(text)


_FileFrames = Iterator[tuple[int | None, bool, Frame | BadFrameError | None]]
"""Each frame's `pts`, whether it is cut out of the film, and the frame if it is good."""


def _checked_frames(context: Any, packets: Iterator[Any]) -> _FileFrames:
    decoder = VideoDecoder[tuple[int | None, bool]](context.codec.canonical_name, context=context)
    for packet in packets:
        for tag, frame in decoder.decode(packet, (packet.pts, packet.is_discard)):
            yield *tag, frame
    for tag, frame in decoder.finish():
        yield *tag, frame


def _plain_frames(context: Any, packets: Iterator[Any]) -> _FileFrames:
    """For the codecs of no camera's topic. A packet of theirs may hold any number of frames."""
    for packet in chain(packets, [av.Packet()]):  # an empty one brings out the last frames
        if packet.is_discard:
            yield None, True, None
        try:
            images = context.decode(packet)
        except MemoryError:
            raise
        except av.FFmpegError:
            images = []
            yield None, False, None
        for image in images:
            yield image.pts, False, None if image.is_corrupt else _upright(_bgr_frame(image), image)


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    errors = 0
    while errors < _ERRORS_IN_A_ROW:
        try:
            for packet in container.demux(stream):
                if packet.size:
                    errors = 0
                    yield packet
            return
        except av.InvalidDataError:
            errors += 1


def _promised_frames(container: Any, stream: Any) -> int:
    """How many frames the file's header counts, or else the least that its length and its rate come to."""
    if stream.frames:
        return stream.frames
    if len(container.streams) > 1 or not (container.duration and stream.average_rate):  # sound may run longer
        return 0
    return round(container.duration / av.time_base * stream.average_rate) - _ROUNDING_FRAMES


def _seconds(stream: Any, pts: int | None, number: int) -> float:
    """A frame's time. A bare stream has no times, and goes by its rate."""
    if pts is None:
        return float(number / (stream.guessed_rate or _USUAL_RATE_HZ))
    return float(pts * stream.time_base)
