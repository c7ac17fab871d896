"""Tells whether a JPEG's data holds all of its blocks, which nvJPEG never reports.

It steps over the Huffman codes, several at a time, and computes no pixel.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from tkdnn_ros.frame import Pixels
from tkdnn_ros.perception.compiled import compiled, compiled_helper

Table = NDArray[np.uint16]
_Segments = tuple[tuple[int, bytes], ...]

_signed: Any = np.int64  # in Numba, `int` would leave an unsigned number unsigned

_MARKER = 0xFF
_BASELINE = 0xC0
_HUFFMAN_TABLES = 0xC4
_FIRST_RESTART = 0xD0
_END = 0xD9
_START_OF_SCAN = 0xDA
_RESTART_INTERVAL = 0xDD

_CODE_BITS = 16
_WINDOW_BITS = 12
_COEFFICIENTS = 64
_SLACK_BYTES = 512  # more than one block can take

# An entry of a table: the bits to step over, whether the block ends with them, and the coefficients that they cover.
_BITS = 63
_ENDS = 64
_COVERED_SHIFT = 8


class _Scan(NamedTuple):
    units: int
    """How many MCUs the image has."""
    interval: int
    """How many lie between two restart markers."""
    tables: NDArray[np.intp]
    """For each block of an MCU, the rows of its DC and its AC table."""
    codes: Table
    """For each table and any 16 bits, the entry of their first code."""
    runs: Table
    """For each table and any 12 bits, the entry of all their codes in that table together."""


def is_whole(data: memoryview) -> bool:
    """Whether it is a baseline JPEG in one scan, whose data ends just where its last block does."""
    segments, start = _read_header(data)
    scan = _read_scan(segments) if start else None
    coded = np.frombuffer(data, np.uint8)[start:]
    coded.flags.writeable = False  # or Numba would compile for both kinds of array
    markers = np.flatnonzero(coded[:-1] == _MARKER)
    return scan is not None and _has_every_block(coded, markers, np.empty(len(coded) + _SLACK_BYTES, np.uint8), *scan)


def warm_up() -> None:
    """Compiles the check, or loads it, so that the first image does not wait for that."""
    is_whole(_small_jpeg())


def _small_jpeg() -> memoryview:
    return memoryview(simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8)))


def _read_header(data: memoryview) -> tuple[_Segments, int]:
    """The segments that bear on the codes, and where these start. That is 0 if the header is damaged."""
    segments = []
    at = 2
    while at + 4 < len(data) and data[at] == _MARKER:
        kind = data[at + 1]
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if kind in (_BASELINE, _HUFFMAN_TABLES, _RESTART_INTERVAL, _START_OF_SCAN):
            segments.append((kind, bytes(data[at + 4 : end])))
        if kind == _START_OF_SCAN:
            return tuple(segments), end
        at = end
    return (), 0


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
    columns = -(-int.from_bytes(frame[3:5], "big") // (8 * max(across for across, _ in samplings)))
    rows = -(-int.from_bytes(frame[1:3], "big") // (8 * max(down for _, down in samplings)))
    # A USB camera leaves out the tables of the standard's annex, which libjpeg writes by default.
    defined = _definitions(segments) or _definitions(_read_header(_small_jpeg())[0])
    used = [
        (choice >> 4, 16 | choice & 15)
        for choice, (across, down) in zip(scan[2:-3:2], samplings, strict=True)
        for _ in range(across * down)
    ]
    names = sorted({name for pair in used for name in pair})
    if not defined.keys() >= set(names):
        return None
    codes = np.zeros((len(names), 1 << _CODE_BITS), np.uint16)
    runs = np.zeros((len(names), 1 << _WINDOW_BITS), np.uint16)
    for row, name in enumerate(names):
        _fill_tables(np.frombuffer(defined[name], np.uint8), name >= 16, codes[row], runs[row], runs[row].copy())
    interval = int.from_bytes(fields.get(_RESTART_INTERVAL, b"")[:2], "big") or columns * rows
    return _Scan(columns * rows, interval, np.searchsorted(names, used), codes, runs)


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
