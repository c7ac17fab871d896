import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import encodings
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.compressed import decode_compressed, decode_file

PICTURE = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8), (80, 48))


def packed(suffix, picture=PICTURE, *settings):
    return cv2.imencode(suffix, picture, settings)[1].tobytes()


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


JPEG, PNG = packed(".jpg"), packed(".png")
PROGRESSIVE = packed(".jpg", PICTURE, cv2.IMWRITE_JPEG_PROGRESSIVE, 1)
WITH_THUMBNAIL = JPEG[:2] + segment(0xE2, packed(".jpg", PICTURE[:8, :8])) + JPEG[2:]
ROTATED = JPEG[:2] + segment(0xE1, b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, 6, 0)) + JPEG[2:]
RESTARTS = packed(".jpg", PICTURE, cv2.IMWRITE_JPEG_RST_INTERVAL, 1)
GREY = packed(".jpg", np.full((48, 80, 3), 128, np.uint8))


def with_stray_byte(jpeg):
    """As a Logitech C270 writes it."""
    return jpeg.replace(b"\xff\xdb", b"\0\xff\xdb", 1)


UNTIDY = [*map(with_stray_byte, (JPEG, PROGRESSIVE, RESTARTS, GREY)), JPEG[:-2] + b"stray" * 9 + JPEG[-2:]]


def opencv(data):
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)


@pytest.mark.parametrize(
    "data",
    [JPEG, PNG, PROGRESSIVE, WITH_THUMBNAIL, JPEG + bytes(5000), JPEG[:2] + b"\xff\xff" + JPEG[2:], *UNTIDY],
    ids=["jpeg", "png", "progressive", "thumbnail", "padded", "fill bytes", *map(str, range(len(UNTIDY)))],
)
def test_a_whole_picture_decodes_as_in_opencv(data):
    np.testing.assert_array_equal(decode_compressed(data).to_bgr(), opencv(data))


@pytest.mark.parametrize("picture", [PICTURE[..., 0], np.dstack([PICTURE, PICTURE[..., 0]]), PICTURE * np.uint16(257)])
def test_grey_transparent_and_16_bit_pngs_become_bgr(picture):
    np.testing.assert_array_equal(decode_compressed(packed(".png", picture)).to_bgr()[..., 0], PICTURE[..., 0])


def test_an_exif_rotation_turns_a_file_but_not_a_message():
    np.testing.assert_array_equal(decode_file(ROTATED).to_bgr(), opencv(ROTATED))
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
    for size in range(len(data) - 2):  # the last two bytes of a JPEG are only its end marker
        with pytest.raises(BadFrameError):
            decode_compressed(data[:size])
    assert capfd.readouterr().err == ""


def test_a_huge_picture_is_refused_from_its_header():
    at = JPEG.index(b"\xff\xc0") + 5
    huge_jpeg = JPEG[:at] + struct.pack(">HH", 30000, 20000) + JPEG[at + 4 :]
    header = PNG[12:16] + struct.pack(">II", 20000, 30000) + PNG[24:29]
    huge_png = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    for data in (huge_jpeg, huge_png):
        with pytest.raises(BadFrameError, match="1 to 8192 px"):
            decode_compressed(data)


def test_a_jpeg_that_lacks_only_its_end_marker_is_whole():
    np.testing.assert_array_equal(decode_compressed(JPEG[:-2]).to_bgr(), opencv(JPEG))


@pytest.mark.parametrize("decode", [decode_compressed, decode_file])
@pytest.mark.parametrize("flaw", [bytes, with_stray_byte])
def test_a_jpeg_that_lacks_rows_is_refused_though_it_has_its_end_marker(decode, flaw):
    gap = RESTARTS[: RESTARTS.index(b"\xff\xd2")] + RESTARTS[RESTARTS.index(b"\xff\xd4") + 2 :]
    for data in (JPEG[: len(JPEG) * 2 // 3] + JPEG[-2:], RESTARTS[:-300] + JPEG[-2:], gap):
        with pytest.raises(BadFrameError, match="lacks rows"):
            decode(flaw(data))


@pytest.mark.parametrize("data", [b"text" * 99, b"\xff\xd8" + b"\xff" * 10**5, b""], ids=len)
def test_what_is_no_picture_is_refused(data):
    with pytest.raises(BadFrameError, match="no image"):
        decode_compressed(data)


def as_cv_bridge_holds_it(encoding):
    fields = encodings.encode(PICTURE, encoding)
    return np.frombuffer(fields["data"], "u2" if "16" in encoding else "u1").reshape(48, 80, -1)


@pytest.mark.parametrize("encoding", [*encodings.PACKED, *encodings.GREY, *encodings.BAYER])
def test_what_image_transport_packs_unconverted_is_the_raw_picture(encoding):
    """Its publisher converts nothing for TIFF, and nothing but colour for PNG."""
    pixels = as_cv_bridge_holds_it(encoding)
    raw = Frame.from_buffer(pixels, 80, 48, pixels[0].nbytes, encoding).to_bgr()
    for codec in ("tiff", "png") if encoding in encodings.BAYER else ("tiff",):
        frame = decode_compressed(packed(f".{codec}", pixels), f"{encoding}; {codec} compressed ")
        np.testing.assert_array_equal(frame.to_bgr(), raw)


@pytest.mark.parametrize("bits", [8, 16])
def test_a_mosaic_that_image_transport_made_grey_is_not_demosaiced_again(bits):
    grey = packed(".jpg", PICTURE[..., 0])
    frame = decode_compressed(grey, f"bayer_rggb{bits}; jpeg compressed mono8")
    np.testing.assert_array_equal(frame.to_bgr(), opencv(grey))


@pytest.mark.parametrize(("image_format", "name"), [("h264", "H.264"), ("hevc_nvenc", "H.265"), ("h265", "H.265")])
def test_a_packet_of_video_is_no_image_by_itself(image_format, name):
    with pytest.raises(BadFrameError, match=f"{name} video"):
        decode_compressed(b"\0\0\0\1", image_format)


@pytest.mark.parametrize("image_format", ["16UC1; compressedDepth png", "16UC1; png compressed "])
def test_a_depth_image_is_refused(image_format):
    with pytest.raises(BadFrameError, match="depth"):
        decode_compressed(PNG, image_format)


@settings(max_examples=300)
@given(st.sampled_from([JPEG, PNG]), st.dictionaries(st.integers(0, 700), st.integers(0, 255), min_size=1, max_size=4))
def test_damage_gives_the_size_that_opencv_finds_or_a_refusal(data, damage):
    damaged = bytes(damage.get(position, byte) for position, byte in enumerate(data))
    try:
        frame = decode_compressed(damaged)
    except BadFrameError:
        return
    assert (frame.height, frame.width, 3) == opencv(damaged).shape
