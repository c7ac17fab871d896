"""Cameras that are opened here, through GStreamer: V4L2, a Jetson's CSI, RTSP, a file or any pipeline."""

import itertools
import logging
import os
import re
import statistics
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from threading import Event
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import BT601, ENCODINGS, Allocate, Frame, Pixels, YuvMatrix, check_size
from tkdnn_ros.frame_source import FrameSource, InputFrame, SourceContext, SourceError, SourceRequest
from tkdnn_ros.messages.cameras import CompressedImage
from tkdnn_ros.messages.results import Header
from tkdnn_ros.options.kinds import SourceUrl, split_login
from tkdnn_ros.system.gstreamer import (
    INSTALL_GSTREAMER,
    SOURCE,
    GstError,
    GstPipeline,
    Sample,
    VideoCopier,
    caps_fields,
    caps_overlap,
    device_link,
    has_element,
)

log = logging.getLogger(__name__)

FIRST_FRAME_TIMEOUT_S = 15.0
"""A network camera's first frame waits for a key frame."""
STALL_TIMEOUT_S = 3.0
"""Or three frame intervals, if those are longer."""
_POLL_S = 0.1

_JPEG = "image/jpeg"
_RAW = "video/x-raw"
_BAYER = "video/x-bayer"
_KEPT_FORMATS = {
    "NV12": "nv12",
    "NV21": "nv21",
    "YUY2": "yuv422_yuy2",
    "UYVY": "yuv422",
    "BGR": "bgr8",
    "RGB": "rgb8",
    "BGRA": "bgra8",
    "BGRx": "bgra8",
    "RGBA": "rgba8",
    "RGBx": "rgba8",
    "GRAY8": "mono8",
    "GRAY16_LE": "mono16",
}
"""GStreamer's names of the encodings that the backends read. Any other format is converted as it is copied."""
_COLOUR_FORMATS = ",".join(name for name in _KEPT_FORMATS if not name.startswith("GRAY"))
_CHEAPEST_FIRST = (f"{_RAW},format={{{_COLOUR_FORMATS}}}", _BAYER, _JPEG, _RAW, "video/x-h264", "video/x-h265")
_USUAL_SIZES = (",width=[1,1920],height=[1,1200]", "")
_USUAL_RATES = (",framerate=[24/1,31/1]", ",framerate=[24/1,1000/1]", "")
_FROM_JETSON_MEMORY = "nvvidconv ! video/x-raw,format=BGRx"

_FULL_RANGE = "1"
_NAMED_COLORIMETRIES = {"bt709": "2:3", "smpte240m": "2:5", "bt2020": "2:6", "bt2100": "2:6"}
_RED_AND_BLUE_SHARES = {"3": (0.2126, 0.0722), "5": (0.212, 0.087), "6": (0.2627, 0.0593)}
"""By GStreamer's number for the matrix."""
_BT601_SHARES = (0.299, 0.114)

_NOT_FOUND = "resource-3"
_NO_DECODER = ("no_decoder", f"Install the decoder: {INSTALL_GSTREAMER}")
_BAD_FORMAT = (
    "bad_format",
    "The pipeline must end in raw video, Bayer or JPEG in ordinary memory, at any source_size and source_rate_hz: "
    "add decodebin, or on a Jetson nvvidconv.",
)
_EXPLANATIONS = {
    "core-12": _NO_DECODER,
    "stream-6": _NO_DECODER,
    "parse-1": ("no_element", f"Check its name, or install its plugin. The usual ones come with: {INSTALL_GSTREAMER}"),
    "parse-3": _BAD_FORMAT,
    "resource-4": ("in_use", "Stop the other program that uses it, such as the camera's ROS driver."),
    "resource-15": ("unauthorized", "Check the user and the password."),
}
"""The cause and the fix, by the kind of a `GstError`."""
_GENERAL_FIXES = {
    "v4l2": "Check the camera's cable, and its USB port's bandwidth. `tkdnn doctor` lists the cameras.",
    "csi": "Check the camera's cable, and run: sudo systemctl restart nvargus-daemon",
    "rtsp": "Check the address and the path, and that the camera is on and can be reached.",
    "file": "Check that it is a whole video file.",
    "gst": "Try the pipeline with gst-launch-1.0.",
}


class Recipe(NamedTuple):
    """The arguments of a `GstPipeline`."""

    description: str
    caps: str
    properties: dict[str, str]


class CameraSource(FrameSource):
    """The camera that the option `source` names. Each call of `frames` connects anew.

    With the request's `now_ns`, even a file is a camera: it plays at its own pace, and a frame that is not taken in
    time is lost. Without it, a file gives every frame.
    """

    def __init__(self, url: SourceUrl, request: SourceRequest) -> None:
        self.cameras = [request.camera]
        self.url = url
        self._camera = request.camera
        self._options = request.options
        self._frame_id = request.frame_id
        self._on_lost = request.on_lost
        self._is_paced = request.now_ns is not None
        self._now_ns = request.now_ns or time.time_ns
        self._expanded = self.url.expanded()
        scheme, _, self._place = self._expanded.partition(":")
        self._scheme = "rtsp" if scheme == "rtsps" else scheme
        if scheme != "gst":
            self._place = self._place.removeprefix("//")
        self._port: Path | None = None
        """The link that names the port of a V4L2 camera, once that has been seen."""

    @classmethod
    def claim(cls, request: SourceRequest) -> FrameSource | None:
        """The entry in `SOURCES`."""
        if request.options.source is None:
            return None
        source = cls(request.options.source, request)
        if source._scheme not in _GENERAL_FIXES:
            return None
        source._check()
        return source

    @property
    def has_jpeg(self) -> bool:
        return True

    def frames(self, context: SourceContext) -> Generator[InputFrame, None, None]:
        with self._explaining(), closing(GstPipeline(*self._recipe())) as pipeline:
            pipeline.play(self._is_paced)
            reader = SampleReader(context.allocate)
            origin = str(self.url)
            for index, sample in self._samples(pipeline, context.interrupted):
                if pipeline.is_live or self._is_paced:
                    arrived_ns = time.monotonic_ns()
                    stamp_ns = max(0, self._now_ns() - (arrived_ns - sample.captured_ns))
                else:
                    arrived_ns = stamp_ns = sample.position_ns or 0
                header = Header.at(stamp_ns, self._frame_id)
                yield InputFrame(self._camera, header, reader.take(sample, header), arrived_ns / 1e9, origin, index)

    def _check(self) -> None:
        """Refuses what no later try would fix, such as a missing element. It opens no device."""
        if self._scheme in ("rtsp", "file") and (self._options.source_size or self._options.source_rate_hz):
            log.warning("%s cannot be asked for a source_size or a source_rate_hz, so they have no effect.", self.url)
        with self._explaining():
            GstPipeline(*(_probe(self._place) if self._scheme == "v4l2" else self._recipe())).close()

    def _samples(self, pipeline: GstPipeline, interrupted: Event) -> Iterator[tuple[int, Sample]]:
        """Each sample with its number, which counts the lost ones too. The caller releases them."""
        gaps = GapCounter()
        index = -1
        timeout_s = FIRST_FRAME_TIMEOUT_S
        heard_at = time.monotonic()
        while not interrupted.is_set():
            if sample := pipeline.pull(_POLL_S):
                samples = [sample, *pipeline.pull_waiting()] if pipeline.is_live or self._is_paced else [sample]
                missing = sum(map(gaps.before, samples)) if pipeline.is_live else 0  # a file's rate may vary
                *older, sample = samples
                for each in older:
                    each.release()
                lost = missing + len(older)
                if lost:
                    self._on_lost(lost)
                if index < 0:
                    timeout_s = _stall_timeout_s(sample.caps)
                index += 1 + lost
                yield index, sample
                heard_at = time.monotonic()
                pipeline.check()
                continue
            has_ended = pipeline.has_ended
            pipeline.check()
            if has_ended and index >= 0 and (self._scheme == "gst" or not pipeline.is_live):
                return
            if has_ended:
                raise self._error("ended", "the stream has ended" if index >= 0 else "it has no frames")
            if time.monotonic() - heard_at > timeout_s:
                raise self._error("stalled", f"no frame has come for {timeout_s:.0f} s")

    def _recipe(self) -> Recipe:
        """The pipeline for this source. A V4L2 camera is opened for that, to see what it offers."""
        kinds = (_JPEG,) if self._camera.compressed else (_RAW, _BAYER, _JPEG)
        caps = ";".join(kinds)
        if self._scheme == "gst":
            description = re.sub(r"!\s*appsink\b[^!]*$", "", self._place)  # as pipelines for OpenCV end
            return Recipe(description, ";".join(kind + self._size() + self._rate() for kind in kinds), {})
        if self._scheme == "v4l2":
            device = self._find_device()
            return Recipe(f"v4l2src name={SOURCE} ! {self._v4l2_mode(device)}", caps, {"device": device})
        if self._scheme == "csi":
            return Recipe(self._argus(), caps, {})
        if self._scheme == "file":
            path = Path(unquote(self._place)).expanduser()
            if not path.is_file():
                raise self._error("no_file", "no such file", "Check the path.")
            return Recipe(f"filesrc name={SOURCE} ! {self._decoder()}", caps, {"location": str(path)})
        location, user, password = split_login(self._expanded)
        login = {"user-id": user, "user-pw": password} if user or password else {}
        # Over TCP no packet is lost or out of order, so none need wait in the jitter buffer.
        receiver = f"rtspsrc name={SOURCE} protocols=tcp latency=0 ! application/x-rtp,media=video"
        return Recipe(f"{receiver} ! {self._decoder()}", caps, {"location": location, **login})

    def _decoder(self) -> str:
        """decodebin takes the best decoder there is, which on a Jetson is the hardware's."""
        decodebin = "decodebin expose-all-streams=false"
        if self._camera.compressed:
            return f'{decodebin} caps="{_JPEG}"'
        if has_element("nvvidconv") and has_element("h264parse"):  # that decoder takes only a parsed stream
            return f'{decodebin} caps="{_RAW}(ANY)" ! {_FROM_JETSON_MEMORY}'
        return f'{decodebin} caps="{_RAW}(ANY);{_JPEG}"'

    def _argus(self) -> str:
        if not has_element("nvarguscamerasrc"):
            fix = "It needs a Jetson, with: sudo apt install nvidia-l4t-gstreamer. Elsewhere, use v4l2://."
            raise self._error("no_element", "GStreamer has no nvarguscamerasrc", fix)
        mode = f"{_RAW}(memory:NVMM),format=NV12{self._size()}{_exact_rate(self._options.source_rate_hz or 30)}"
        return f"nvarguscamerasrc sensor-id={self._place} ! {mode} ! nvvidconv ! {_RAW},format=NV12"

    def _find_device(self) -> str:
        """A camera that loses contact often comes back under another number, so it is followed by its port."""
        device = self._port if self._port and self._port.exists() else Path(self._place)
        if not device.exists():
            fix = "Plug the camera in. `tkdnn doctor` lists the cameras, and a container needs --device."
            raise self._error("no_device", "no such device", fix)
        if not os.access(device, os.R_OK | os.W_OK):
            fix = 'Run `sudo usermod -aG video "$USER"`, and log in again.'
            raise self._error("no_permission", "this user may not open it", fix)
        if not device.is_symlink():
            self._port = device_link(device, "by-path")
        return str(device)

    def _v4l2_mode(self, device: str) -> str:
        """The cheapest format that has the size and the rate. Left to itself, v4l2src takes 4K at 2 Hz over all."""
        offered = _offered_caps(device)
        rates = [self._rate()] if self._rate() else _USUAL_RATES
        sizes = [self._size()] if self._size() else _USUAL_SIZES
        kinds = [_JPEG] if self._camera.compressed else _CHEAPEST_FIRST
        for rate, size, kind in itertools.product(rates, sizes, kinds):
            mode = kind + size + rate
            if not caps_overlap(offered, mode):
                continue
            if kind == _JPEG and not self._camera.compressed and has_element("nvv4l2decoder"):
                return f"{mode} ! nvv4l2decoder mjpeg=1 ! {_FROM_JETSON_MEMORY}"
            return f"{mode} ! {self._decoder()}" if kind.startswith("video/x-h26") else mode
        fix = f"Set source_size and source_rate_hz to one of these: {describe_modes(offered)}."
        raise self._error("bad_format", "it has no such mode", fix)

    def _size(self) -> str:
        size = self._options.source_size
        return f",width={size[0]},height={size[1]}" if size else ""

    def _rate(self) -> str:
        """A camera's 29.97 Hz is what people mean by 30. A pipeline that can give any rate gets the exact one."""
        rate_hz = self._options.source_rate_hz
        if not rate_hz:
            return ""
        if self._scheme == "gst":
            return _exact_rate(rate_hz)
        return f",framerate=[{round(rate_hz * 990)}/1000,{round(rate_hz * 1010)}/1000]"

    def _error(self, cause: str, what: str, fix: str = "") -> SourceError:
        fix = fix or _GENERAL_FIXES[self._scheme]
        if cause == "bad_format" and self._camera.compressed:
            fix += f" It must be JPEG, since {self._camera.topic} ends in /compressed: else leave that ending out."
        return SourceError(cause, f"{self.url}: {what}. {fix}")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turns what GStreamer says into a `SourceError`, with the fix and with no password."""
        try:
            yield
        except GstError as error:
            cause, fix = _EXPLANATIONS.get(error.kind, ("source_failed", ""))
            found_no_jpeg = cause == "no_decoder" and self._camera.compressed
            if found_no_jpeg or "not-negotiated" in error.detail or "not-linked" in error.detail:
                cause, fix = _BAD_FORMAT
            if cause == "bad_format" and self._scheme != "gst":
                fix = "Check the format of its video."
            said = ": ".join(part.strip(" .\n") for part in (str(error), error.detail) if part)
            said = " ".join(self.url.scrubbed(said).split())
            raise self._error(cause, said, fix) from None  # GStreamer's own words must reach no traceback


def _exact_rate(rate_hz: float) -> str:
    rate = Fraction(rate_hz).limit_denominator(1001)
    return f",framerate={rate.numerator}/{rate.denominator}"


def _stall_timeout_s(caps: str) -> float:
    rate_hz = float(Fraction(caps_fields(caps).get("framerate", "0")))
    return max(STALL_TIMEOUT_S, 3 / rate_hz if rate_hz else 0)


def _probe(device: str) -> Recipe:
    return Recipe(f"v4l2src name={SOURCE}", "ANY", {"device": device})


def _offered_caps(device: str) -> str:
    """All that a V4L2 device can give."""
    with closing(GstPipeline(*_probe(device))) as pipeline:
        return pipeline.offered_caps()


def describe_camera(device: str) -> str:
    """A V4L2 device's name and modes, for `tkdnn doctor`. Empty if it is no camera."""
    try:
        modes = describe_modes(_offered_caps(device))
    except GstError as error:
        if error.kind == _NOT_FOUND:
            return ""
        raise
    label = Path("/sys/class/video4linux", Path(device).resolve().name, "name")
    name = label.read_text().strip() if label.exists() else device
    if name.startswith("vi-output"):
        return f"{name}, a Jetson's CSI camera: open it as csi://N, so that its colours are processed."
    return f"{name}: {modes or 'no format that GStreamer knows'}"


def describe_modes(caps: str) -> str:
    """A camera's sizes and rates, such as `YUY2 640x480 at 30 or 15 Hz`. Formats that are alike share an entry."""
    modes_by_format: dict[str, dict[str, None]] = {}
    for fields in map(caps_fields, caps.split("; ")):
        if "width" not in fields or "(" in fields["type"]:  # in another kind of memory, or a field at a time
            continue
        name = {_RAW: fields.get("format", "raw"), _BAYER: "Bayer"}.get(fields["type"])
        name = name or fields["type"].rpartition("/")[2].removeprefix("x-").upper()
        width, height = ("..".join(re.findall(r"\d+", fields[side])[:2]) for side in ("width", "height"))
        rates = [f"{float(Fraction(each)):.4g}" for each in re.findall(r"\d+/\d+", fields.get("framerate", ""))]
        separator = " to " if fields.get("framerate", "").startswith("[") else " or "
        modes_by_format.setdefault(name, {})[f"{width}x{height} at {separator.join(rates) or 'any'} Hz"] = None
    formats_by_modes: dict[str, list[str]] = {}
    for name, modes in modes_by_format.items():
        formats_by_modes.setdefault(", ".join(modes), []).append(name)
    return "; ".join(f"{'/'.join(names)} {modes}" for modes, names in formats_by_modes.items())


class SampleReader:
    """Takes each sample's image out of GStreamer in one copy, into pinned memory where `allocate` has some."""

    def __init__(self, allocate: Allocate | None) -> None:
        self._allocate = allocate
        self._caps = ""
        self._read: Callable[[Sample], Frame] | None = None

    def take(self, sample: Sample, header: Header) -> Frame | CompressedImage | BadFrameError:
        """The image, or why it is bad. It releases the sample."""
        try:
            if sample.is_corrupted:
                return BadFrameError("the frame is damaged. Check the camera's cable or network.")
            if sample.caps.startswith(_JPEG):
                data = np.empty(sample.size, np.uint8)
                sample.copy_to(data)
                return CompressedImage(header, "jpeg", data.data)
            if self._read is None or sample.caps != self._caps:
                self._read = self._reader_of(sample.caps)
                self._caps = sample.caps
            return self._read(sample)
        except BadFrameError as error:
            return BadFrameError(str(error))  # with no traceback to hold the memory
        finally:
            sample.release()

    def _memory(self, size: int) -> Pixels:
        pinned = self._allocate(size) if self._allocate else None
        return np.empty(size, np.uint8) if pinned is None else pinned

    def _reader_of(self, caps: str) -> Callable[[Sample], Frame]:
        fields = caps_fields(caps)
        if not fields.keys() >= {"width", "height", "format"}:
            raise BadFrameError(f"{caps} lacks a size or a format. Give them in the pipeline.")
        width = int(fields["width"])
        height = int(fields["height"])
        check_size(width, height)
        if fields["type"] == _BAYER:
            return lambda sample: self._read_bayer(sample, width, height, fields["format"])
        target = fields["format"]
        is_subsampled = _KEPT_FORMATS.get(target, "").startswith(("nv", "yuv"))
        if target not in _KEPT_FORMATS or (is_subsampled and (width % 2 or height % 2)):
            target = "BGRA"
        encoding = _KEPT_FORMATS[target]
        step = _padded_row(width, encoding)
        size = int(step * height * ENCODINGS[encoding].plane_ratio)
        copier = VideoCopier(caps, target)
        is_packed = target == fields["format"] and step == width * ENCODINGS[encoding].pixel_bytes
        matrix = _matrix_of(fields.get("colorimetry", "")) if encoding == "nv12" else BT601

        def read(sample: Sample) -> Frame:
            memory = self._memory(size)
            if is_packed and sample.size == size:  # it has no room for padding, and one long copy is the quickest
                sample.copy_to(memory)
            else:
                copier.copy(sample, memory)
            frame = Frame.from_buffer(memory, width, height, step, encoding)
            return frame if matrix == BT601 else replace(frame, matrix=matrix)

        return read

    def _read_bayer(self, sample: Sample, width: int, height: int, name: str) -> Frame:
        """`name` is such as `rggb`, or `rggb12le` for two bytes a pixel. Bayer has no strides but by its size."""
        encoding = f"bayer_{name[:4]}{16 if name[4:] else 8}"
        memory = self._memory(sample.size)
        sample.copy_to(memory)
        step = _padded_row(width, encoding) if sample.size % height else sample.size // height
        return Frame.from_buffer(memory, width, height, step, encoding, big_endian=name.endswith("be"))


def _matrix_of(colorimetry: str) -> YuvMatrix:
    """`colorimetry` is a name such as `bt709`, or the numbers RANGE:MATRIX:TRANSFER:PRIMARIES."""
    numbers = _NAMED_COLORIMETRIES.get(colorimetry.partition("-")[0], colorimetry).split(":")
    is_full_range = numbers[0] == _FULL_RANGE
    shares = _RED_AND_BLUE_SHARES.get(numbers[1]) if len(numbers) > 1 else None
    if shares is None and not is_full_range:
        return BT601
    return YuvMatrix.of(*(shares or _BT601_SHARES), is_full_range)


def _padded_row(width: int, encoding: str) -> int:
    size = width * ENCODINGS[encoding].pixel_bytes
    return size + -size % 4


class GapCounter:
    """Counts the frames that are missing from a stream: by their numbers, or else by their times."""

    _INTERVALS_KEPT = 15
    _JITTER = 0.75  # of an interval

    def __init__(self) -> None:
        self._number: int | None = None
        self._position_ns: int | None = None
        self._intervals: deque[int] = deque(maxlen=self._INTERVALS_KEPT)
        self._overdue = 0.0

    def before(self, sample: Sample) -> int:
        """How many more are now known to be missing."""
        return self.by_time(sample.position_ns) if sample.number is None else self.by_number(sample.number)

    def by_number(self, number: int) -> int:
        """The gap before the frame with this number."""
        missing = 0 if self._number is None else number - self._number - 1
        self._number = number
        return max(0, missing)

    def by_time(self, position_ns: int | None) -> int:
        """The gap before the last frame. It takes this one to tell, since a short gap follows a late frame."""
        last_ns = self._position_ns
        self._position_ns = position_ns
        if position_ns is None or last_ns is None or position_ns <= last_ns:
            return 0
        self._intervals.append(position_ns - last_ns)
        if len(self._intervals) < self._INTERVALS_KEPT // 3:
            return 0
        surplus = self._intervals[-1] / statistics.median(self._intervals) - 1
        missing = self._overdue + min(0.0, surplus)
        self._overdue = max(0.0, surplus)
        return round(missing) if missing > self._JITTER else 0
