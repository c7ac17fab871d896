"""Decodes RVL, the lossless depth codec of A. D. Wilson's "Fast Lossless Depth Image Compression" (2017).

The stream is a row of numbers: how many pixels are empty, how many are filled, a difference for each filled one,
and so on. Each number is a few nibbles of three bits, lowest first, whose fourth bit says that another follows.
"""

import numpy as np
from numpy.typing import NDArray

_MOST_NIBBLES = 9  # of one number: enough to count the pixels of the largest picture
_MOST_BYTES_A_PIXEL = 4


def decode_rvl(data: memoryview, width: int, height: int) -> NDArray[np.uint16] | None:
    """The picture in a stream, or None if the stream is damaged."""
    total = width * height
    numbers = _numbers(data[: _MOST_BYTES_A_PIXEL * (total + 1)])
    # Only this walk from run to run cannot be done on whole arrays.
    listed, starts, at, pixels = numbers.data, [], 0, 0
    while pixels < total:
        if at + 1 >= len(listed):
            return None
        filled = listed[at + 1]
        run = listed[at] + filled
        if run == 0:
            return None
        starts.append(at)
        at, pixels = at + 2 + filled, pixels + run
    if pixels > total or at > len(numbers):
        return None
    counts = np.add.outer(starts, [0, 1]).ravel()
    zigzag = np.delete(numbers[:at], counts)
    picture = np.zeros(total, np.uint16)
    is_filled = np.repeat(np.tile([False, True], len(starts)), numbers[counts])
    picture[is_filled] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1), dtype=np.uint16)
    return picture.reshape(height, width)


def _numbers(data: memoryview) -> NDArray[np.int32]:
    """The stream's numbers, up to the first that is too long."""
    octets = np.frombuffer(data, "<u4", len(data) // 4).astype(">u4").view(np.uint8)  # words fill from the top
    nibbles = np.zeros(2 * len(octets) + 1, np.uint8)  # a zero leads, so that each nibble has one before it
    nibbles[1::2], nibbles[2::2] = octets >> 4, octets & 15
    last = np.flatnonzero(nibbles[1:] < 8)
    numbers = nibbles[1:].take(last).astype(np.int32)
    longer = np.flatnonzero(nibbles.take(last) >= 8)
    for back in range(1, _MOST_NIBBLES):
        at = last.take(longer) - back
        numbers[longer] = numbers.take(longer) << 3 | nibbles[1:].take(at) & 7
        longer = longer.compress(nibbles.take(at) >= 8)
    return numbers[: longer[0]] if len(longer) else numbers
