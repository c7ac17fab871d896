import struct

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import encodings
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.images.compressed import declared_size, decode_compressed

PICTURE = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8), (80, 48))


def packed(suffix, picture=PICTURE, *settings):
    return cv2.imencode(suffix, picture, settings)[1].tobytes()


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


JPEG, PNG = packed(".jpg"), packed(".png")
PROGRESSIVE = packed(".jpg", PICTURE, cv2.IMWRITE_JPEG_PROGRESSIVE, 1)
WITH_THUMBNAIL = JPEG[:2] + segment(0xE2, packed(".jpg", PICTURE[:8, :8])) + JPEG[2:]
ROTATED = JPEG[:2] + segment(0xE1, b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, 6, 0)) + JPEG[2:]


def opencv(data):
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)


@pytest.mark.parametrize(
    "data",
    [JPEG, PNG, PROGRESSIVE, WITH_THUMBNAIL, JPEG + bytes(5000), JPEG[:2] + b"\xff\xff" + JPEG[2:]],
    ids=["jpeg", "png", "progressive", "thumbnail", "padded", "fill bytes"],
)
def test_a_whole_picture_decodes_as_in_opencv(data):
    assert declared_size(memoryview(data)) == (80, 48)
    np.testing.assert_array_equal(decode_compressed(data).to_bgr(), opencv(data))


@pytest.mark.parametrize("picture", [PICTURE[..., 0], np.dstack([PICTURE, PICTURE[..., 0]]), PICTURE * np.uint16(257)])
def test_grey_transparent_and_16_bit_pngs_become_bgr(picture):
    np.testing.assert_array_equal(decode_compressed(packed(".png", picture)).to_bgr()[..., 0], PICTURE[..., 0])


def test_an_exif_rotation_is_ignored():
    assert opencv(ROTATED).shape == (80, 48, 3)
    np.testing.assert_array_equal(decode_compressed(ROTATED).to_bgr(), opencv(JPEG))


def test_a_packed_bayer_mosaic_gets_its_colours_back():
    mosaic = np.frombuffer(encodings.encode(PICTURE, "bayer_grbg8")["data"], np.uint8).reshape(48, 80)
    frame = decode_compressed(packed(".png", mosaic), "bayer_grbg8; png compressed ")
    assert np.abs(frame.to_bgr().astype(int) - PICTURE).mean() < 2
    already_coloured = decode_compressed(PNG, "bayer_grbg8; png compressed bgr8")
    np.testing.assert_array_equal(already_coloured.to_bgr(), PICTURE)


@pytest.mark.parametrize("data", [JPEG, PNG, PROGRESSIVE, WITH_THUMBNAIL], ids=["jpeg", "png", "progressive", "thumb"])
def test_a_picture_that_is_cut_off_anywhere_is_refused_in_silence(data, capfd):
    for size in range(len(data)):
        with pytest.raises(BadFrameError):
            decode_compressed(data[:size])
    assert capfd.readouterr().err == ""


def test_a_huge_picture_is_refused_from_its_header():
    at = JPEG.index(b"\xff\xc0") + 5
    huge_jpeg = JPEG[:at] + struct.pack(">HH", 30000, 20000) + JPEG[at + 4 :]
    huge_png = PNG[:16] + struct.pack(">II", 20000, 30000) + PNG[24:]
    for data in (huge_jpeg, huge_png):
        with pytest.raises(BadFrameError, match="20000x30000"):
            decode_compressed(data)


@pytest.mark.parametrize(
    "data", [packed(".bmp"), b"\xff\xd8" + b"\xff" * 10**7, b"\xff\xd8\xff\xd0" + JPEG[2:]], ids=len
)
def test_a_picture_whose_size_is_not_certain_is_refused(data):
    with pytest.raises(BadFrameError, match="not a whole JPEG or PNG"):
        decode_compressed(data)


@pytest.mark.parametrize("image_format", ["16UC1; compressedDepth png", "16UC1; png compressed "])
def test_a_depth_image_is_refused(image_format):
    with pytest.raises(BadFrameError, match="depth"):
        decode_compressed(PNG, image_format)


@settings(max_examples=300)
@given(st.sampled_from([JPEG, PNG]), st.dictionaries(st.integers(0, 700), st.integers(0, 255), min_size=1, max_size=4))
def test_damage_gives_a_frame_of_the_declared_size_or_a_refusal(data, damage):
    damaged = bytes(damage.get(position, byte) for position, byte in enumerate(data))
    try:
        frame = decode_compressed(damaged)
    except BadFrameError:
        return
    assert (frame.width, frame.height) == declared_size(memoryview(damaged))
