"""What is read of a video packet without decoding it: its codec, its kind, and whether packets before it were lost.

FFmpeg notices a lost reference in H.265, but in H.264 it silently takes another frame in its place.
"""

import re
import statistics
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

_CODECS = {"h264": r"[hx][._]?264|\bavc", "hevc": r"[hx][._]?265|hevc", "av1": r"av1\b|\bav1", "vp9": "vp9"}
_TITLES = {"h264": "H.264", "hevc": "H.265"}
CODECS = tuple(_CODECS)
LOST = "a packet was lost"

_START_CODE = re.compile(b"\0\0\1")
_HEAD_BYTES = 1024  # of each NAL unit, which is enough for an SPS with scaling lists

# The types of NAL units
_SLICE = 1
_IDR = 5
_SPS = 7
_PPS = 8
_HEVC_SLICES = range(32)
_HEVC_LEADING = (8, 9)
_HEVC_KEYS = range(16, 24)
_END_OF_SEQUENCE = {"h264": b"\x0a", "hevc": b"\x48\1"}

_INTRA = 2
_PROFILES_WITH_CHROMA_FORMAT = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)
_INTERVALS_REMEMBERED = 15
_LEAST_KEY_PERIOD = 5
_MOST_SKIPPED = 3


@lru_cache(maxsize=64)  # each compressed message asks
def video_codec(image_format: str) -> str:
    """FFmpeg's name for the codec in a message's format, such as "h264" for "libx264". Empty if it is no video."""
    return next((codec for codec, pattern in _CODECS.items() if re.search(pattern, image_format.lower())), "")


def codec_title(codec: str) -> str:
    """The name by which people know a codec."""
    return _TITLES.get(codec, codec.upper())


class PacketKind(NamedTuple):
    """What a packet holds."""

    has_frame: bool
    """False for one with nothing but parameter sets or other notes."""
    is_key: bool
    """Whether decoding can start with it. Known only for H.264 and H.265."""
    is_leading: bool = False
    """Whether it follows a key frame, but refers to frames before that. No later frame refers to it."""


def _nal_units(data: bytes | memoryview, length_bytes: int = 0) -> Iterator[bytes]:
    """The start of each NAL unit. They follow start codes, or in MP4 and Matroska their lengths."""
    if not length_bytes:
        for found in _START_CODE.finditer(data):
            yield bytes(data[found.end() : found.end() + _HEAD_BYTES])
        return
    at = length_bytes
    while at < len(data):
        yield bytes(data[at : at + _HEAD_BYTES])
        at += int.from_bytes(data[at - length_bytes : at], "big") + length_bytes


def packet_kind(image_format: str, data: bytes | memoryview) -> PacketKind:
    """The kind of a topic's packet. One that is no video at all counts as a frame, which will fail."""
    return _kind_of(video_codec(image_format), list(_nal_units(data)))


def _kind_of(codec: str, units: list[bytes]) -> PacketKind:
    first_bytes = [unit[0] for unit in units if unit]
    if codec == "h264" and first_bytes:
        types = {byte & 31 for byte in first_bytes}
        return PacketKind(_SLICE in types or _IDR in types, _IDR in types)
    if codec == "hevc" and first_bytes:
        types = {byte >> 1 & 63 for byte in first_bytes}
        return PacketKind(*(not types.isdisjoint(each) for each in (_HEVC_SLICES, _HEVC_KEYS, _HEVC_LEADING)))
    return PacketKind(True, False)


class PacketInspector:
    """Follows one stream's packets, in the order of decoding. `extradata` is that of a stream in a file."""

    def __init__(self, codec: str, extradata: bytes = b"") -> None:
        self._codec = codec
        self._numbering = _FrameNumbering()
        self._stamps = _StampGaps()
        self._last_fingerprint = (0, 0)
        self._length_bytes = 0
        if extradata.startswith(b"\1") and codec in _TITLES:  # an avcC or hvcC record
            at = 4 if codec == "h264" else 21
            self._length_bytes = int.from_bytes(extradata[at : at + 1], "big") % 4 + 1
        if codec == "h264":
            units = _avcc_units(extradata) if self._length_bytes else _nal_units(extradata)
            self._numbering.skips(list(units))

    def inspect(self, data: bytes | memoryview, stamp_ns: int) -> tuple[PacketKind, bool]:
        """The packet's kind, and whether it may refer to a frame that was lost. A stamp of 0 is none."""
        units = list(_nal_units(data, self._length_bytes)) if self._codec in _TITLES else []
        kind = _kind_of(self._codec, units)
        skips = self._codec == "h264" and self._numbering.skips(units)
        if not kind.has_frame:
            return kind, False
        # The other codecs' frames have no numbers that we read, so any gap may be a loss.
        cycle = {"h264": self._numbering.cycle, "hevc": 256}.get(self._codec, 1)
        hides_loss = self._stamps.hides_loss(stamp_ns, kind.is_key, cycle)
        fingerprint = (stamp_ns, zlib.crc32(data))
        is_repeated = stamp_ns > 0 and fingerprint == self._last_fingerprint  # it would be applied twice
        self._last_fingerprint = fingerprint
        return kind, (skips or hides_loss or is_repeated) and not kind.is_key

    def end_of_sequence(self) -> bytes:
        """A packet of H.264 or H.265 that holds no frame, and that FFmpeg takes with no error."""
        unit = _END_OF_SEQUENCE[self._codec] + b"\x80" * 4  # or FFmpeg would take it for padding
        return (len(unit).to_bytes(self._length_bytes, "big") if self._length_bytes else b"\0\0\1") + unit


def _avcc_units(record: bytes) -> Iterator[bytes]:
    """The SPSs and then the PPSs in an avcC record."""
    at = 5
    for count_mask in (31, 255):
        count = int.from_bytes(record[at : at + 1], "big") & count_mask
        at += 1
        for _ in range(count):
            end = at + 2 + int.from_bytes(record[at : at + 2], "big")
            yield record[at + 2 : end]
            at = end


class _Bits:
    """Reads the fields of an H.264 NAL unit. Raises `ValueError` at its end."""

    def __init__(self, unit: bytes) -> None:
        payload = unit[1:].replace(b"\0\0\3", b"\0\0")
        self._value = int.from_bytes(payload, "big")
        self._left = 8 * len(payload)

    def fixed(self, count: int) -> int:
        self._left -= count
        value = self._value >> self._left
        self._value -= value << self._left
        return value

    def golomb(self) -> int:
        zeros = self._left - self._value.bit_length()
        return self.fixed(2 * zeros + 1) - 1

    def skip_scaling_list(self, size: int) -> None:
        scale = 8
        for _ in range(size):
            code = self.golomb()
            scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
            if not scale:
                return


class _Sps(NamedTuple):
    plane_bits: int
    number_bits: int
    has_fields: bool


class _FrameNumbering:
    """H.264's `frame_num`, which goes up by one after each frame that others may refer to."""

    def __init__(self) -> None:
        self._sps: dict[int, _Sps] = {}
        self._sps_of_pps: dict[int, int] = {}
        self._last_reference: int | None = None
        self._was_intra = False
        self.cycle = 16
        """After how many frames the numbers repeat."""

    def skips(self, units: list[bytes]) -> bool:
        """Whether the packet with these NAL units skips a number."""
        skips = False
        for unit in filter(None, units):
            with suppress(ValueError, KeyError):  # the decoder refuses it too
                unit_type = unit[0] & 31
                if unit_type == _SPS:
                    self._read_sps(_Bits(unit))
                elif unit_type == _PPS:
                    bits = _Bits(unit)
                    pps_id = bits.golomb() % 256
                    self._sps_of_pps[pps_id] = bits.golomb()
                elif unit_type in (_SLICE, _IDR):
                    skips |= self._slice_skips(_Bits(unit[:32]), is_reference=unit[0] >= 32)
        return skips

    def _read_sps(self, bits: _Bits) -> None:
        profile = bits.fixed(8)
        bits.fixed(16)  # constraints and level
        sps_id = bits.golomb() % 32
        has_planes = False
        if profile in _PROFILES_WITH_CHROMA_FORMAT:
            is_444 = bits.golomb() == 3
            has_planes = is_444 and bool(bits.fixed(1))
            bits.golomb()  # the bits of luma
            bits.golomb()  # and of chroma
            bits.fixed(1)  # lossless
            if bits.fixed(1):
                for number in range(12 if is_444 else 8):
                    if bits.fixed(1):
                        bits.skip_scaling_list(16 if number < 6 else 64)
        number_bits = bits.golomb() + 4
        order_type = bits.golomb()
        if order_type == 0:
            bits.golomb()
        elif order_type == 1:
            bits.fixed(1)
            bits.golomb()
            bits.golomb()
            for _ in range(bits.golomb()):
                bits.golomb()
        bits.golomb()  # the most references
        bits.fixed(1)  # whether numbers may be skipped, which many cameras allow and never do
        bits.golomb()  # the width
        bits.golomb()  # and the height
        self._sps[sps_id] = _Sps(2 * has_planes, number_bits, has_fields=not bits.fixed(1))

    def _slice_skips(self, bits: _Bits, is_reference: bool) -> bool:
        is_first_slice = bits.golomb() == 0
        is_intra = bits.golomb() % 5 == _INTRA
        sps = self._sps[self._sps_of_pps[bits.golomb()]]
        bits.fixed(sps.plane_bits)
        number = bits.fixed(sps.number_bits)
        self.cycle = 1 << sps.number_bits
        step = 1 if self._last_reference is None else (number - self._last_reference) % self.cycle
        is_field = sps.has_fields and bool(bits.fixed(1))
        # An intra frame may reset the numbers, as a key frame does. A small step is more likely a loss.
        starts_anew = self._was_intra and number == 1 and step > _MOST_SKIPPED
        if is_reference:
            self._last_reference = number
            self._was_intra = is_intra
        elif step:
            self._last_reference = (number - 1) % self.cycle
        if step == 0:  # the slices and fields of one frame share its number
            return is_first_slice and not is_field
        return step > 1 and not starts_anew


class _StampGaps:
    """Finds the loss that frames' numbers hide, since they start anew at each key frame and after a cycle.

    A camera that merely skips a frame before encoding leaves a gap in its stamps too, and that does no harm.
    """

    def __init__(self) -> None:
        self._last_ns = 0
        self._intervals_ns: deque[int] = deque(maxlen=_INTERVALS_REMEMBERED)
        self._since_key = 0
        self._key_period = 0
        self._key_period_ns = 0
        self._key_ns = 0

    def hides_loss(self, stamp_ns: int, is_key: bool, cycle: int) -> bool:
        """Whether a key frame is missing, or the frames that fit into a gap would have left its number as it is."""
        missed = self._missed(stamp_ns)
        self._since_key += 1
        position = self._since_key
        if is_key:
            if self._key_ns:
                self._key_period = position + missed
                self._key_period_ns = stamp_ns - self._key_ns
            self._key_ns = stamp_ns
            self._since_key = 0
            return False
        if not self._key_period:  # so the gap may be one whole period
            return missed > 0 and (missed % cycle == 0 or missed >= max(position, _LEAST_KEY_PERIOD))
        periods = (stamp_ns - self._key_ns) / self._key_period_ns if self._key_period_ns > 0 else 0
        if periods > 1 and round(periods * self._key_period) > position + _MOST_SKIPPED:
            return True
        return missed > 0 and ((position + missed) % self._key_period - position) % cycle == 0

    def _missed(self, stamp_ns: int) -> int:
        last_ns = self._last_ns
        self._last_ns = stamp_ns
        if not (stamp_ns and last_ns):
            return 0
        intervals = self._intervals_ns
        # The stamps of a stream with B-frames go back and forth.
        is_steady = bool(intervals) and min(intervals) > 0
        missed = round((stamp_ns - last_ns) / statistics.median(intervals)) - 1 if is_steady else 0
        intervals.append(stamp_ns - last_ns)
        return max(missed, 0)
