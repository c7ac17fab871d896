"""The check that a JPEG has all its blocks, against libjpeg's verdict."""

import re

import cv2
import numpy as np
import pytest
import simplejpeg

from tkdnn_ros.backends.jpeg_scan import is_whole, with_sentinel

IMAGE = cv2.resize(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8), (205, 123))
IMAGE[-30:] = 0  # a fixed camera's last blocks are often flat, and the same in each frame
_SAMPLING = getattr(cv2, "IMWRITE_JPEG_SAMPLING_FACTOR", 7)


def packed(*settings, image=IMAGE):
    return cv2.imencode(".jpg", image, settings)[1].tobytes()


def libjpegs_complaint(data):
    try:
        simplejpeg.decode_jpeg(data)
    except (ValueError, KeyError) as complaint:
        return str(complaint)
    return ""


KINDS = {
    "420": packed(),
    "422": packed(_SAMPLING, 0x211111),
    "444 at the best quality": packed(_SAMPLING, 0x111111, cv2.IMWRITE_JPEG_QUALITY, 100),
    "grey": packed(image=IMAGE[..., 0]),
    "optimised": packed(cv2.IMWRITE_JPEG_OPTIMIZE, 1),
    "restarts": packed(cv2.IMWRITE_JPEG_RST_INTERVAL, 5),
    "no tables": re.sub(b"(?s)\xff\xc4.*?(?=\xff\xda)", b"", packed(), count=1),
    "padded": packed()[:-2] + b"\xff\xff\xff\xd9" + bytes(50),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_whole_jpeg_passes_and_none_that_libjpeg_finds_damaged(name):
    whole = KINDS[name]
    assert is_whole(memoryview(whole))
    random = np.random.default_rng(1)
    passed = 0
    for turn in range(150):
        start = random.integers(whole.index(b"\xff\xda") + 14, len(whole) - 60)
        data = whole[:start] + (whole[start + random.integers(1, 400) :] if turn % 2 else b"") + b"\xff\xd9"
        if is_whole(memoryview(data)):
            assert not libjpegs_complaint(data)
            passed += 1
    assert passed < 30  # a gap of a few bytes can leave the count of blocks as it was


def shows_its_sentinel(data):
    sentinel = with_sentinel(memoryview(data))
    pixels = cv2.imdecode(np.frombuffer(sentinel.jpeg, np.uint8), cv2.IMREAD_COLOR) if sentinel else None
    return pixels is not None and sentinel.is_in(pixels[sentinel.row].ravel()[: sentinel.row_bytes])


@pytest.mark.parametrize("name", ["420", "422", "444 at the best quality", "grey", "no tables"])
def test_the_sentinel_is_in_its_place_only_if_no_block_is_missing(name):
    whole = KINDS[name]
    assert all(shows_its_sentinel(whole + bytes(padding)) for padding in range(20))
    taller = cv2.imdecode(np.frombuffer(with_sentinel(memoryview(whole)).jpeg, np.uint8), cv2.IMREAD_COLOR)
    np.testing.assert_array_equal(taller[:120], cv2.imdecode(np.frombuffer(whole, np.uint8), cv2.IMREAD_COLOR)[:120])
    for turn, start in enumerate(range(700, len(whole) - 10, len(whole) // 60)):
        data = whole[:start] + (whole[start + 7 * turn : -2] if turn % 2 else b"") + b"\xff\xd9"
        assert not shows_its_sentinel(data) or "premature" not in libjpegs_complaint(data)


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (0, 0, 255), (255, 0, 0)])
@pytest.mark.parametrize("quality", [10, 90])
def test_the_sentinel_shows_after_any_last_colour(colour, quality):
    assert shows_its_sentinel(packed(cv2.IMWRITE_JPEG_QUALITY, quality, image=np.full_like(IMAGE, colour)))


def test_a_progressive_jpeg_or_a_damaged_header_is_left_to_libjpeg():
    assert not is_whole(memoryview(packed(cv2.IMWRITE_JPEG_PROGRESSIVE, 1)))
    assert not any(is_whole(memoryview(KINDS["restarts"][:end])) for end in range(700))
    random = np.random.default_rng(2)
    for _ in range(200):
        data = np.frombuffer(KINDS["restarts"], np.uint8).copy()
        data[random.integers(2, 630, 2)] = random.integers(0, 256, 2)
        if is_whole(data.data) | shows_its_sentinel(data):
            assert "premature" not in libjpegs_complaint(data)
