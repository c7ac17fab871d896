"""GStreamer's C interface, by ctypes: a pipeline that ends in an appsink, and its samples.

PyGObject would have to match the interpreter, which rules out most virtual environments, and it copies each buffer
unless a second package is there. This needs only the libraries, which are loaded at first use.
"""

import ctypes
import os
import re
import time
import weakref
from collections.abc import Callable, Mapping
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tkdnn_ros.errors import BadFrameError, TkdnnError

if TYPE_CHECKING:  # `tkdnn doctor` imports this where numpy may be broken
    import numpy as np
    from numpy.typing import NDArray

INSTALL_GSTREAMER = "sudo apt install gstreamer1.0-plugins-base gstreamer1.0-plugins-good gstreamer1.0-libav"
SOURCE = "tkdnn_source"
"""The name of the element that gets a pipeline's `properties`."""

_SINK = "tkdnn_sink"
_QUEUED_FRAMES = 3

_NONE = 2**64 - 1
_STATE_NULL = 1
_STATE_READY = 2
_STATE_PAUSED = 3
_STATE_PLAYING = 4
_CHANGE_FAILED = 0
_CHANGE_NO_PREROLL = 3
_PARSE_FATAL_ERRORS = 1
_MESSAGE_ERROR = 1 << 1
_FORMAT_TIME = 3
_MAP_READ = 1
_MAP_WRITE = 2
_BUFFER_CORRUPTED = 1 << 8
_QUERY_ALLOCATION = 140 << 8 | 6
_PROBE_QUERIES_DOWNSTREAM = 1 << 9 | 1 << 12
_PROBE_OK = 1
_PROBE_HANDLED = 4

_VideoFrame = c_uint64 * 128  # room for a GstVideoFrame, whose fields only GStreamer reads

# The result, then the arguments. These keep the GIL, which is quicker for a short call than to wait for it again.
_SHORT_CALLS = {
    "g_error_free": (None, c_void_p),
    "g_free": (None, c_void_p),
    "g_object_set": (None, c_void_p, c_char_p, c_char_p, c_void_p),
    "g_quark_to_string": (c_char_p, c_uint),
    "g_signal_connect_data": (c_size_t, c_void_p, c_char_p, c_void_p, c_void_p, c_void_p, c_int),
    "gst_buffer_get_size": (c_size_t, c_void_p),
    "gst_buffer_new_wrapped_full": (c_void_p, c_int, c_void_p, c_size_t, c_size_t, c_size_t, c_void_p, c_void_p),
    "gst_bus_pop_filtered": (c_void_p, c_void_p, c_int),
    "gst_caps_can_intersect": (c_int, c_void_p, c_void_p),
    "gst_caps_from_string": (c_void_p, c_char_p),
    "gst_caps_to_string": (c_void_p, c_void_p),
    "gst_message_parse_error": (None, c_void_p, c_void_p, c_void_p),
    "gst_mini_object_ref": (c_void_p, c_void_p),
    "gst_mini_object_unref": (None, c_void_p),
    "gst_pad_probe_info_get_query": (c_void_p, c_void_p),
    "gst_query_add_allocation_meta": (None, c_void_p, c_size_t, c_void_p),
    "gst_sample_get_buffer": (c_void_p, c_void_p),
    "gst_sample_get_caps": (c_void_p, c_void_p),
    "gst_sample_get_segment": (c_void_p, c_void_p),
    "gst_segment_to_running_time": (c_uint64, c_void_p, c_int, c_uint64),
    "gst_version_string": (c_void_p,),
    "gst_video_converter_free": (None, c_void_p),
    "gst_video_converter_new": (c_void_p, c_void_p, c_void_p, c_void_p),
    "gst_video_frame_unmap": (None, c_void_p),
    "gst_video_info_free": (None, c_void_p),
    "gst_video_info_from_caps": (c_int, c_void_p, c_void_p),
    "gst_video_info_new": (c_void_p,),
    "gst_video_meta_api_get_type": (c_size_t,),
    "gst_app_sink_try_pull_sample": (c_void_p, c_void_p, c_uint64),
    "gst_element_get_base_time": (c_uint64, c_void_p),
    "gst_video_frame_map": (c_int, c_void_p, c_void_p, c_void_p, c_int),
}
_LONG_CALLS = {
    "gst_app_sink_is_eos": (c_int, c_void_p),
    "gst_app_sink_try_pull_sample": _SHORT_CALLS["gst_app_sink_try_pull_sample"],
    "gst_bin_get_by_name": (c_void_p, c_void_p, c_char_p),
    "gst_buffer_extract": (c_size_t, c_void_p, c_size_t, c_void_p, c_size_t),
    "gst_element_factory_find": (c_void_p, c_char_p),
    "gst_element_get_bus": (c_void_p, c_void_p),
    "gst_element_get_static_pad": (c_void_p, c_void_p, c_char_p),
    "gst_element_set_state": (c_int, c_void_p, c_int),
    "gst_init_check": (c_int, c_void_p, c_void_p, c_void_p),
    "gst_object_unref": (None, c_void_p),
    "gst_pad_add_probe": (c_size_t, c_void_p, c_int, c_void_p, c_void_p, c_void_p),
    "gst_pad_query_caps": (c_void_p, c_void_p, c_void_p),
    "gst_parse_launch_full": (c_void_p, c_char_p, c_void_p, c_int, c_void_p),
    "gst_pipeline_use_clock": (None, c_void_p, c_void_p),
    "gst_system_clock_obtain": (c_void_p,),
    "gst_util_set_object_arg": (None, c_void_p, c_char_p, c_char_p),
    "gst_video_converter_frame": (None, c_void_p, c_void_p, c_void_p),
    "gst_video_frame_copy": (c_int, c_void_p, c_void_p),
    "gst_video_frame_map": _SHORT_CALLS["gst_video_frame_map"],
}


class _GError(ctypes.Structure):
    _fields_ = (("domain", c_uint), ("code", c_int), ("message", c_char_p))


class _MiniObject(ctypes.Structure):
    _fields_ = (("type", c_size_t), ("counts", c_int * 2), ("flags", c_uint), ("rest", c_void_p * 5))


class _Query(ctypes.Structure):
    _fields_ = (("head", _MiniObject), ("type", c_int))


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("head", _MiniObject),
        ("pool", c_void_p),
        *((name, c_uint64) for name in ("pts", "dts", "duration", "offset", "offset_end")),
    )


class GstError(TkdnnError):
    """What GStreamer says, which may quote a password. `kind` is its domain and code, such as `resource-3`."""

    def __init__(self, kind: str, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.detail = detail


def _bind(loader: type[ctypes.CDLL], signatures: Mapping[str, tuple[Any, ...]]) -> SimpleNamespace:
    app = loader("libgstapp-1.0.so.0")  # which also gives the names of GStreamer's core, and of GLib
    video = loader("libgstvideo-1.0.so.0")
    functions = {}
    for name, (result, *arguments) in signatures.items():
        function = (video if name.startswith("gst_video") else app)[name]
        function.restype = result
        function.argtypes = arguments
        functions[name.removeprefix("gst_")] = function
    return SimpleNamespace(**functions)


@cache
def _calls() -> tuple[SimpleNamespace, SimpleNamespace]:
    """The short calls, and those that may wait."""
    try:
        short = _bind(ctypes.PyDLL, _SHORT_CALLS)
        long = _bind(ctypes.CDLL, _LONG_CALLS)
    except OSError as error:
        raise TkdnnError(f"source needs GStreamer ({error}). Run: {INSTALL_GSTREAMER}") from error
    if not long.init_check(None, None, None):
        raise TkdnnError("GStreamer cannot start. Run `gst-inspect-1.0` to see why.")
    return short, long


def _take_text(address: int | None) -> str:
    """A string that the caller owns, which this frees."""
    text = ctypes.string_at(address).decode(errors="replace") if address else ""
    _calls()[0].g_free(address)
    return text


def _take_error(address: int, detail: str = "") -> GstError:
    gst, _ = _calls()
    error = _GError.from_address(address)
    domain = re.sub(r"^gst.|.error.*$", "", gst.g_quark_to_string(error.domain).decode())
    taken = GstError(f"{domain}-{error.code}", error.message.decode(errors="replace"), detail)
    gst.g_error_free(address)
    return taken


def version() -> str:
    """Such as `GStreamer 1.20.3`."""
    return _take_text(_calls()[0].version_string())


def has_element(name: str) -> bool:
    """Whether an element is installed."""
    _, slow = _calls()
    if factory := slow.element_factory_find(name.encode()):
        slow.object_unref(factory)
    return bool(factory)


def device_link(device: Path, kind: str) -> Path | None:
    """udev's name for a V4L2 device, `by-id` or `by-path`. Unlike its number, that outlasts being unplugged."""
    links = sorted(device.parent.glob(f"v4l/{kind}/*"))
    return next((link for link in links if link.resolve() == device.resolve()), None)


def caps_overlap(first: str, second: str) -> bool:
    """Whether some format fits both of these caps."""
    gst, _ = _calls()
    both = [gst.caps_from_string(text.encode()) for text in (first, second)]
    overlap = all(both) and gst.caps_can_intersect(*both)
    for caps in filter(None, both):
        gst.mini_object_unref(caps)
    return bool(overlap)


def caps_fields(caps: str) -> dict[str, str]:
    """The fields of one structure of caps, as text. Its media type is under `type`."""
    fields = dict(re.findall(r"([\w-]+)=\(\w+\)(\{.*?\}|\[.*?\]|[^,]+)", caps))
    return fields | {"type": caps.partition(",")[0]}


def _accept_any_strides(pad: int, info: int, _: int) -> int:
    """Without this answer, a camera or a decoder copies each frame whose rows are padded."""
    gst = _calls()[0]
    query = gst.pad_probe_info_get_query(info)
    if _Query.from_address(query).type != _QUERY_ALLOCATION:
        return _PROBE_OK
    gst.query_add_allocation_meta(query, gst.video_meta_api_get_type(), None)
    return _PROBE_HANDLED


def _wait_for_key_frames(pipeline: int, parent: int, element: int, _: int) -> None:
    """After a lost packet, frames would be smeared until the next key frame. Other elements ignore this."""
    _calls()[1].util_set_object_arg(element, b"wait-for-keyframe", b"true")


_ON_QUERY = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)(_accept_any_strides)
_ON_ELEMENT = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p)(_wait_for_key_frames)


class GstPipeline:
    """A description as for gst-launch-1.0, followed by an appsink that takes `caps`. Close it.

    `properties` are texts for the element called `SOURCE`. They never pass the parser, so they need no quoting.
    """

    def __init__(self, description: str, caps: str, properties: Mapping[str, str]) -> None:
        self._gst, self._slow = _calls()
        slow = self._slow
        self.is_live = False
        """Whether its frames come by themselves, as a camera's do and a file's do not. Known after `play`."""
        self._caps: int | None = None
        self._caps_text = ""
        whole = f'{description} ! appsink name={_SINK} caps="{caps}" max-buffers={_QUEUED_FRAMES}'
        error = c_void_p()
        self._pipeline = slow.parse_launch_full(os.fsencode(whole), None, _PARSE_FATAL_ERRORS, byref(error))
        if not self._pipeline:
            raise _take_error(error.value) if error.value else GstError("parse-0", "syntax error")
        self._bus = slow.element_get_bus(self._pipeline)
        self._sink = slow.bin_get_by_name(self._pipeline, _SINK.encode())
        self._source = slow.bin_get_by_name(self._pipeline, SOURCE.encode())
        for name, value in properties.items():
            self._gst.g_object_set(self._source, name.encode(), os.fsencode(value), None)

    def offered_caps(self) -> str:
        """Opens the device of the element called `SOURCE`, and gives all that it can do."""
        self._set_state(_STATE_READY)
        pad = self._slow.element_get_static_pad(self._source, b"src")
        caps = self._slow.pad_query_caps(pad, None)
        text = _take_text(self._gst.caps_to_string(caps))
        self._gst.mini_object_unref(caps)
        self._slow.object_unref(pad)
        return text

    def play(self, is_paced: bool) -> None:
        """Starts it. One that is not live drops no frame, and with `is_paced` gives each at its own time."""
        slow = self._slow
        pad = slow.element_get_static_pad(self._sink, b"sink")
        slow.pad_add_probe(pad, _PROBE_QUERIES_DOWNSTREAM, _ON_QUERY, None, None)
        slow.object_unref(pad)
        self._gst.g_signal_connect_data(self._pipeline, b"deep-element-added", _ON_ELEMENT, None, None, 0)
        clock = slow.system_clock_obtain()  # the same as `time.monotonic`
        slow.pipeline_use_clock(self._pipeline, clock)
        slow.object_unref(clock)
        self._set_sink_flag("enable-last-sample", False)
        self.is_live = self._set_state(_STATE_PAUSED) == _CHANGE_NO_PREROLL
        self._set_sink_flag("drop", self.is_live)
        self._set_sink_flag("sync", is_paced and not self.is_live)
        self._set_state(_STATE_PLAYING)

    def pull(self, timeout_s: float) -> "Sample | None":
        """The next frame, if one comes in time."""
        return self._sample(self._slow.app_sink_try_pull_sample(self._sink, round(timeout_s * 1e9)))

    def pull_waiting(self) -> list["Sample"]:
        """The frames that have come already."""
        pulled = iter(lambda: self._sample(self._gst.app_sink_try_pull_sample(self._sink, 0)), None)
        return list(islice(pulled, _QUEUED_FRAMES))

    @property
    def has_ended(self) -> bool:
        """Whether no more frames will come. An error ends a stream too, so `check` it afterwards."""
        return bool(self._slow.app_sink_is_eos(self._sink))

    def check(self) -> None:
        """Raises the first `GstError` that an element has reported. Other messages pile up until this is called."""
        if message := self._gst.bus_pop_filtered(self._bus, _MESSAGE_ERROR):
            error = c_void_p()
            debug = c_void_p()
            self._gst.message_parse_error(message, byref(error), byref(debug))
            self._gst.mini_object_unref(message)
            _, _, detail = _take_text(debug.value).partition("\n")  # its first line is a place in the C source
            raise _take_error(error.value or 0, detail)

    def close(self) -> None:
        """Stops it, and lets go of the device."""
        self._slow.element_set_state(self._pipeline, _STATE_NULL)
        self._hold_caps(None)
        for each in filter(None, (self._source, self._sink, self._bus, self._pipeline)):
            self._slow.object_unref(each)

    def _sample(self, address: int | None) -> "Sample | None":
        if not address:
            return None
        gst = self._gst
        caps = gst.sample_get_caps(address)
        if caps != self._caps:  # while it is held here, no other caps can have its address
            self._hold_caps(caps)
        return Sample(address, self._caps_text, gst.element_get_base_time(self._sink))

    def _hold_caps(self, caps: int | None) -> None:
        if self._caps:
            self._gst.mini_object_unref(self._caps)
        self._caps = caps and self._gst.mini_object_ref(caps)
        self._caps_text = _take_text(self._gst.caps_to_string(caps)) if caps else ""

    def _set_sink_flag(self, name: str, value: bool) -> None:
        self._slow.util_set_object_arg(self._sink, name.encode(), b"true" if value else b"false")

    def _set_state(self, state: int) -> int:
        outcome = self._slow.element_set_state(self._pipeline, state)
        if outcome == _CHANGE_FAILED:
            self.check()
            raise GstError("core-4", "the pipeline does not start")
        return outcome


class Sample:
    """One frame, in GStreamer's memory. A camera has few such buffers, so `release` it soon."""

    def __init__(self, address: int, caps: str, base_ns: int) -> None:
        gst = _calls()[0]
        self._address = address
        self.buffer: int = gst.sample_get_buffer(address)
        buffer = _Buffer.from_address(self.buffer)
        self.caps = caps
        self.size: int = gst.buffer_get_size(self.buffer)
        self.is_corrupted = bool(buffer.head.flags & _BUFFER_CORRUPTED)
        self.number: int | None = buffer.offset if buffer.offset_end == buffer.offset + 1 else None
        """The camera's own count of its frames, if it has one."""
        running_ns = gst.segment_to_running_time(gst.sample_get_segment(address), _FORMAT_TIME, buffer.pts)
        self.position_ns: int | None = None if running_ns == _NONE else running_ns
        """Its time within the stream, if it has one."""
        now_ns = time.monotonic_ns()
        self.captured_ns: int = min(now_ns, base_ns + running_ns)
        """By `time.monotonic_ns`. With no time of its own, or one that is yet to come, it is that of its arrival."""

    def copy_to(self, memory: "NDArray[np.uint8]") -> None:
        """Copies its bytes as they are."""
        _calls()[1].buffer_extract(self.buffer, 0, memory.ctypes.data, memory.size)

    def release(self) -> None:
        """Gives the buffer back."""
        _calls()[0].mini_object_unref(self._address)


class VideoCopier:
    """Copies raw video of these caps, with any strides, to planes that follow each other.

    Their rows are padded to four bytes. It converts in the same pass if `target_format` is not the video's own.
    """

    def __init__(self, caps: str, target_format: str) -> None:
        gst, slow = _calls()
        fields = caps_fields(caps)
        is_converted = target_format != fields["format"]
        shared = ("width", "height", "framerate", "interlace-mode") if is_converted else ("width", "height")
        target = "".join(f",{name}={fields[name]}" for name in shared if name in fields)
        self._source_info = self._info_of(caps)
        self._target_info = self._info_of(f"video/x-raw,format={target_format}{target}")
        self._copy: Callable[[Any, Any], object] = lambda source, target: slow.video_frame_copy(target, source)
        if is_converted:
            converter = gst.video_converter_new(self._source_info, self._target_info, None)
            if not converter:
                raise BadFrameError(f"GStreamer cannot convert the format {caps}. Ask the source for another.")
            weakref.finalize(self, gst.video_converter_free, converter).atexit = False
            self._copy = lambda source, target: slow.video_converter_frame(converter, source, target)

    def copy(self, sample: Sample, memory: "NDArray[np.uint8]") -> None:
        """Fills `memory`, or raises `BadFrameError`."""
        gst, slow = _calls()
        source = _VideoFrame()
        target = _VideoFrame()
        if not slow.video_frame_map(source, self._source_info, sample.buffer, _MAP_READ):
            raise BadFrameError(f"the frame is cut off at {sample.size} bytes. Check the camera's cable and bandwidth.")
        wrapper = gst.buffer_new_wrapped_full(0, memory.ctypes.data, memory.size, 0, memory.size, None, None)
        is_mapped = gst.video_frame_map(target, self._target_info, wrapper, _MAP_WRITE)
        assert is_mapped, "the memory is smaller than the frame"
        self._copy(source, target)
        gst.video_frame_unmap(target)
        gst.video_frame_unmap(source)
        gst.mini_object_unref(wrapper)

    def _info_of(self, caps: str) -> int:
        """A `GstVideoInfo` that lives as long as this does."""
        gst = _calls()[0]
        info = gst.video_info_new()
        weakref.finalize(self, gst.video_info_free, info).atexit = False
        parsed = gst.caps_from_string(caps.encode())
        is_known = gst.video_info_from_caps(info, parsed)
        gst.mini_object_unref(parsed)
        if not is_known:
            raise BadFrameError(f"GStreamer cannot read the format {caps}. Ask the source for another.")
        return info
