"""Tells whether a JPEG's data holds all of its blocks, which nvJPEG never reports.

The cheap way appends a row of blocks with a pattern, which comes out in its place only if no block before it is
missing. Where that cannot be done, `is_whole` steps over the Huffman codes, several at a time, and counts the blocks.
"""

import itertools
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from tkdnn_ros.frame import Pixels
from tkdnn_ros.perception.compiled import compiled, compiled_helper

Table = NDArray[np.uint16]
_Segments = tuple[tuple[int, bytes], ...]
_Blocks = tuple[tuple[bytes, bytes], ...]
"""For each block of an MCU, the definitions of its DC and its AC table."""

_signed: Any = np.int64  # in Numba, `int` would leave an unsigned number unsigned

_MARKER = 0xFF
_BASELINE = 0xC0
_HUFFMAN_TABLES = 0xC4
_FIRST_RESTART = 0xD0
_END = 0xD9
_START_OF_SCAN = 0xDA
_QUANTISATION_TABLES = 0xDB
_RESTART_INTERVAL = 0xDD
_READ_SEGMENTS = (_BASELINE, _HUFFMAN_TABLES, _QUANTISATION_TABLES, _RESTART_INTERVAL, _START_OF_SCAN)

_CODE_BITS = 16
_WINDOW_BITS = 12
_COEFFICIENTS = 64
_SLACK_BYTES = 512  # more than one block can take

# An entry of a table: the bits to step over, whether the block ends with them, and the coefficients that they cover.
_BITS = 63
_ENDS = 64
_COVERED_SHIFT = 8

_SENTINEL_UNITS = 8
_SENTINEL_COEFFICIENT = 600  # a block's left and right edge then differ by about 200 levels
_LEAST_CONTRAST = 60
_patterns = itertools.count()  # a decoder that runs out of data may leave an earlier image's pattern in place


class _Scan(NamedTuple):
    """How an image's blocks are coded."""

    columns: int
    """Of MCUs, and so are `rows`."""
    rows: int
    unit_width: int
    unit_height: int
    interval: int
    """How many MCUs lie between two restart markers, or 0."""
    blocks: _Blocks
    quantiser: int
    """That of the luma's first horizontal frequency, or 0 if its table is unusual."""


class Sentinel(NamedTuple):
    """A JPEG with one more row of MCUs, of which the first are each bright on their left or on their right.

    Where chroma is interpolated between rows, that of the image's last row takes a little from the added one.
    """

    jpeg: bytes
    height: int
    row: int
    """A row of pixels that shows the pattern in its first `row_bytes`."""
    row_bytes: int
    pattern: list[bool]

    def is_in(self, bgr: Pixels) -> bool:
        """Whether these decoded bytes show the pattern."""
        units = bgr.reshape(_SENTINEL_UNITS, -1).tolist()
        contrasts = (sum(unit[:3]) - sum(unit[21:24]) for unit in units)  # of the first block's edges
        signed = (each if is_left else -each for each, is_left in zip(contrasts, self.pattern, strict=True))
        return min(signed) > _LEAST_CONTRAST


def with_sentinel(data: memoryview) -> Sentinel | None:
    """None if the image is narrow or has restart markers, or if its tables lack the codes."""
    segments, start, size_at = _read_header(data)
    scan = _read_scan(segments) if start else None
    units = _sentinel_units(scan) if scan and not scan.interval and scan.columns > _SENTINEL_UNITS else None
    end = len(data) - 2 - _padding(data)
    if scan is None or units is None or end <= start or (data[end - 1] == 0 and data[end - 2] == _MARKER):
        return None
    number = next(_patterns)
    pattern = [bool(number >> bit & 1) for bit in range(_SENTINEL_UNITS)]
    flat, left, right = units
    # Ones fill up the last byte. Should the last block end in a one too, the pattern is spoilt, and proves nothing.
    bits = f"{data[end - 1]:08b}".rstrip("1") + "".join(left if is_left else right for is_left in pattern)
    bits += flat * (scan.columns - _SENTINEL_UNITS)
    bits += "1" * (-len(bits) % 8)
    ending = int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0")
    row = scan.rows * scan.unit_height
    height = row + scan.unit_height
    jpeg = b"".join([data[:size_at], height.to_bytes(2, "big"), data[size_at + 2 : end - 1], ending, b"\xff\xd9"])
    return Sentinel(jpeg, height, row + 4, 3 * _SENTINEL_UNITS * scan.unit_width, pattern)


def _padding(data: memoryview) -> int:
    """How many zeros follow the end marker."""
    return 0 if data[-1] else len(data) - len(bytes(data).rstrip(b"\0"))


@lru_cache(maxsize=16)
def _sentinel_units(scan: _Scan) -> tuple[str, str, str] | None:
    """The bits of a flat MCU, of one whose first block is bright on its left, and of one bright on its right."""
    if not scan.quantiser:
        return None
    value = round(_SENTINEL_COEFFICIENT / scan.quantiser)
    size = value.bit_length()
    try:
        flat = "".join(_codes(dc)[0] + _codes(ac)[0] for dc, ac in scan.blocks)
        dc, ac = map(_codes, scan.blocks[0])
        left, right = (f"{dc[0]}{ac[size]}{each:0{size}b}{flat[len(dc[0]) :]}" for each in (value, value ^ 2**size - 1))
    except KeyError:
        return None
    return flat, left, right


@lru_cache(maxsize=16)
def _codes(definition: bytes) -> dict[int, str]:
    """The bits of each symbol."""
    symbols = iter(definition[_CODE_BITS:])
    codes = {}
    code = 0
    for length in range(1, _CODE_BITS + 1):
        for _ in range(definition[length - 1]):
            codes[next(symbols)] = f"{code:0{length}b}"
            code += 1
        code *= 2
    return codes


def is_whole(data: memoryview) -> bool:
    """Whether it is a baseline JPEG in one scan, whose data ends just where its last block does."""
    segments, start, _ = _read_header(data)
    scan = _read_scan(segments) if start else None
    if scan is None:
        return False
    coded = np.frombuffer(data, np.uint8)[start:]
    coded.flags.writeable = False  # or Numba would compile for both kinds of array
    markers = np.flatnonzero(coded[:-1] == _MARKER)
    plain = np.empty(len(coded) + _SLACK_BYTES, np.uint8)
    units = scan.columns * scan.rows
    return _has_every_block(coded, markers, plain, units, scan.interval or units, *_tables(scan.blocks))


def warm_up() -> None:
    """Compiles the check, or loads it, so that the first image does not wait for that."""
    is_whole(_small_jpeg())


def _small_jpeg() -> memoryview:
    return memoryview(simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8)))


def _read_header(data: memoryview) -> tuple[_Segments, int, int]:
    """The segments that bear on the codes, where these start, and where the height stands. 0 if it is damaged."""
    segments = []
    size_at = 0
    at = 2
    while at + 4 < len(data) and data[at] == _MARKER:
        kind = data[at + 1]
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if kind in _READ_SEGMENTS:
            segments.append((kind, bytes(data[at + 4 : end])))
        if kind == _BASELINE:
            size_at = at + 5
        if kind == _START_OF_SCAN:
            return tuple(segments), end, size_at
        at = end
    return (), 0, 0


@lru_cache(maxsize=16)
def _read_scan(segments: _Segments) -> _Scan | None:
    """None for a header that is unusual or damaged."""
    fields = dict(segments)
    frame = fields.get(_BASELINE, b"")
    scan = fields[_START_OF_SCAN]
    count = (len(frame) - 6) // 3
    if count not in (1, 3) or len(scan) != 4 + 2 * count or scan[1:-3:2] != frame[6::3]:
        return None
    samplings = [divmod(each, 16) for each in frame[7::3]] if count > 1 else [(1, 1)]
    if not all(0 < factor <= 4 for sampling in samplings for factor in sampling):
        return None
    unit_width, unit_height = (8 * max(factors) for factors in zip(*samplings, strict=True))
    columns = -(-int.from_bytes(frame[3:5], "big") // unit_width)
    rows = -(-int.from_bytes(frame[1:3], "big") // unit_height)
    # A USB camera leaves out the tables of the standard's annex, which libjpeg writes by default.
    defined = _definitions(segments) or _definitions(_read_header(_small_jpeg())[0])
    try:
        blocks = tuple(
            (defined[choice >> 4], defined[16 | choice & 15])
            for choice, (across, down) in zip(scan[2:-3:2], samplings, strict=True)
            for _ in range(across * down)
        )
    except KeyError:
        return None
    interval = int.from_bytes(fields.get(_RESTART_INTERVAL, b"")[:2], "big")
    quantisers = b"".join(body for kind, body in segments if kind == _QUANTISATION_TABLES)
    quantiser = quantisers[2] if len(quantisers) > 2 and quantisers[0] == frame[8] else 0
    return _Scan(columns, rows, unit_width, unit_height, interval, blocks, quantiser)


@lru_cache(maxsize=16)
def _tables(blocks: _Blocks) -> tuple[NDArray[np.intp], Table, Table]:
    """For each block, the rows of its DC and its AC table in the other two.

    Those have the entry of the first code in any 16 bits, and that of all the codes in any 12 bits together.
    """
    used = list({(is_ac, block[is_ac]) for block in blocks for is_ac in (False, True)})
    codes = np.zeros((len(used), 1 << _CODE_BITS), np.uint16)
    runs = np.zeros((len(used), 1 << _WINDOW_BITS), np.uint16)
    for row, (is_ac, definition) in enumerate(used):
        _fill_tables(np.frombuffer(definition, np.uint8), is_ac, codes[row], runs[row], runs[row].copy())
    return np.array([(used.index((False, dc)), used.index((True, ac))) for dc, ac in blocks], np.intp), codes, runs


def _definitions(segments: _Segments) -> dict[int, bytes]:
    """Each whole table's 16 counts of codes and its symbols, by its class and number."""
    data = b"".join(body for kind, body in segments if kind == _HUFFMAN_TABLES)
    tables = {}
    while len(data) >= (end := 1 + _CODE_BITS + sum(data[1 : 1 + _CODE_BITS])):
        tables[data[0]] = data[1:end]
        data = data[end:]
    return tables


@compiled
def _fill_tables(definition: Pixels, is_ac: bool, codes: Table, runs: Table, lengths: Table) -> None:
    """Bits that start with no code keep the entry 0. `lengths` is room for that of each window's first code."""
    at = 0
    symbols = _CODE_BITS
    for length in range(1, _CODE_BITS + 1):
        for _ in range(definition[length - 1]):
            zeros = _signed(definition[symbols]) >> 4 if is_ac else 0
            size = _signed(definition[symbols]) & 15
            symbols += 1
            entry = length + size | (zeros + 1) << _COVERED_SHIFT
            if is_ac and size == 0 and zeros != 15:
                entry = length | _ENDS | 1 << _COVERED_SHIFT
            end = min(at + (1 << _CODE_BITS - length), len(codes))
            for index in range(at, end):
                codes[index] = entry
            if length <= _WINDOW_BITS:
                for index in range(at >> _CODE_BITS - _WINDOW_BITS, end >> _CODE_BITS - _WINDOW_BITS):
                    lengths[index] = length
            at = end
    for window in range(len(runs)):
        run = 0
        while run & _BITS < _WINDOW_BITS and not run & _ENDS and (is_ac or not run):
            rest = window << (run & _BITS) & len(runs) - 1
            if not 0 < lengths[rest] <= _WINDOW_BITS - (run & _BITS):
                break
            run += codes[rest << _CODE_BITS - _WINDOW_BITS]
        runs[window] = run


@compiled
def _has_every_block(
    coded: Pixels,
    markers: NDArray[np.intp],
    plain: Pixels,
    units: int,
    interval: int,
    tables: NDArray[np.intp],
    codes: Table,
    runs: Table,
) -> bool:
    """`markers` are the places of each 0xFF. `plain` is room for an interval's data, less the zero after each."""
    start = 0
    size = 0
    number = 0
    for marker in markers:
        kind = coded[marker + 1]
        count = marker - start + (kind == 0)
        for index in range(count):
            plain[np.uintp(size + index)] = coded[np.uintp(start + index)]
        size += count
        start = marker + 1 + (kind != _MARKER)
        if kind == 0 or kind == _MARKER:  # the second only fills the space before a marker
            continue
        if kind != (_FIRST_RESTART + number % 8 if units > interval else _END):
            return False
        if not 8 * size - 8 < _bits_taken(plain, size, min(units, interval), tables, codes, runs) <= 8 * size:
            return False
        if kind == _END:
            return True
        units -= interval
        number += 1
        size = 0
    return False


@compiled_helper
def _bits_taken(plain: Pixels, size: int, units: int, tables: NDArray[np.intp], codes: Table, runs: Table) -> int:
    """The length of so many MCUs. It is too large if a code is wrong, or if the `size` bytes run out."""
    buffer = _word(plain, 0)  # the next bits, from the top down
    held = 0
    at = 0
    for _ in range(units):
        for block in range(len(tables)):
            if at > size + 16:
                return 8 * at
            table = np.uintp(tables[block, 0])
            ac_table = np.uintp(tables[block, 1])
            covered = 0
            while covered < _COEFFICIENTS:
                # The look-up need not wait for the filling, since one step never takes more than 31 of 56 bits.
                window = buffer >> np.uint64(64 - _WINDOW_BITS)
                buffer |= _word(plain, at) >> np.uint64(held)
                at += 63 - held >> 3
                held |= 56
                entry = _signed(runs[table, window])
                if not entry or covered + (entry >> _COVERED_SHIFT) > _COEFFICIENTS:
                    entry = _signed(codes[table, buffer >> np.uint64(64 - _CODE_BITS)])
                    if not entry:
                        return 8 * size + 1
                buffer <<= np.uint64(entry & _BITS)
                held -= entry & _BITS
                covered += (entry >> _COVERED_SHIFT) + (entry & _ENDS)
                table = ac_table
    return 8 * at - held


@compiled_helper
def _word(data: Pixels, at: int) -> np.uint64:
    word = np.uint64(0)
    for index in range(8):
        word = word << np.uint64(8) | np.uint64(data[np.uintp(at + index)])
    return word
