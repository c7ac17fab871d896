import numpy as np

from tkdnn_ros.system.streaming import stream_copy


def test_it_copies_just_the_bytes_asked_for_at_any_alignment():
    random = np.random.default_rng(0)
    source = random.integers(1, 256, 1000, np.uint8)
    for start, place, size in [(0, 0, 0), *random.integers(0, [64, 64, 300], (500, 3)).tolist()]:
        target = np.zeros(1000, np.uint8)
        expected = target.copy()
        expected[place : place + size] = source[start : start + size]
        stream_copy(target.ctypes.data + place, source.ctypes.data + start, size)
        assert np.array_equal(target, expected)
