"""Each encoding against the picture that it was made from, and against OpenCV."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import encodings
from tkdnn_ros.backends.cpu import preprocess_frame
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import ENCODINGS, Frame, YuvMatrix
from tkdnn_ros.images.compressed import decode_compressed, decode_file
from tkdnn_ros.images.view import sample_pixels
from tkdnn_ros.models.model import Preprocess
from tkdnn_ros.system.files import photographs_dir

BLOCK = 8
COLOURS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
BLOCKS = COLOURS.repeat(BLOCK, 0).repeat(BLOCK, 1)
NOISE = np.random.default_rng(1).integers(0, 256, (12, 18, 3), np.uint8)


def frame_from(fields, **changes):
    fields = fields | changes
    return Frame.from_buffer(big_endian=bool(fields.pop("is_bigendian")), **fields)


def test_the_tests_know_every_encoding():
    assert sorted(encodings.ALL) == sorted(ENCODINGS)


@pytest.mark.parametrize("encoding", encodings.ALL)
def test_each_encoding_gives_back_its_colours(encoding):
    centres = frame_from(encodings.encode(BLOCKS, encoding)).to_bgr()[BLOCK // 2 :: BLOCK, BLOCK // 2 :: BLOCK]
    expected = COLOURS
    if encoding in encodings.GREY:
        expected = cv2.cvtColor(COLOURS, cv2.COLOR_BGR2GRAY)[..., None].repeat(3, 2)
    is_exact = encoding in (*encodings.PACKED, *encodings.BAYER)
    np.testing.assert_allclose(centres.astype(int), expected, atol=0 if is_exact else 2)


@pytest.mark.parametrize("padding", [1, 6, 64])
@pytest.mark.parametrize("encoding", encodings.ALL)
def test_row_padding_and_trailing_bytes_change_nothing(encoding, padding):
    padded = encodings.encode(NOISE, encoding, padding)
    np.testing.assert_array_equal(
        frame_from(padded, data=padded["data"] + b"tail").to_bgr(),
        frame_from(encodings.encode(NOISE, encoding)).to_bgr(),
    )


@pytest.mark.parametrize("order", ["<", ">"])
def test_mono16_is_scaled_as_opencv_scales_it_in_either_byte_order(order):
    levels = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    frame = Frame.from_buffer(levels.astype(f"{order}u2").tobytes(), 256, 256, 512, "mono16", order == ">")
    np.testing.assert_array_equal(frame.to_bgr()[..., 1], cv2.convertScaleAbs(levels, alpha=255 / 65535))


@pytest.mark.parametrize("encoding", ["nv12", "nv21", "nv24"])
def test_a_step_that_counts_the_chroma_plane_in_is_understood(encoding):
    fields = encodings.encode(NOISE, encoding)
    odd = frame_from(fields, step=len(fields["data"]) // fields["height"])
    np.testing.assert_array_equal(odd.to_bgr(), frame_from(fields).to_bgr())


def test_a_frame_is_read_in_place():
    data = bytearray(NOISE.tobytes())
    assert np.shares_memory(Frame.from_buffer(data, 18, 12, 54, "bgr8").rows, np.frombuffer(data, np.uint8))


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"data": bytes(30)}, "holds 30 bytes"),
        ({"data": b""}, "holds 0 bytes"),
        ({"width": 0}, "0x12"),
        ({"height": 0}, "18x0"),
        ({"width": 8193, "step": 8193 * 3}, "1 to 8192"),
        ({"step": 53}, "step is 53"),
        ({"step": 2**32 - 1}, "holds 648 bytes"),
        ({"encoding": "bgr9"}, "Did you mean 'bgr8'"),
        ({"encoding": ""}, "unknown encoding"),
        ({"encoding": "16UC1"}, "depth image"),
        ({"encoding": "32FC1"}, "depth image"),
        ({"encoding": "uyvy", "width": 17}, "even width"),
        ({"encoding": "nv12", "height": 5}, "even width and height"),
        ({"encoding": "bayer_rggb8", "height": 2}, "3x3"),
    ],
)
def test_a_bad_frame_is_refused_with_its_fault(changes, phrase):
    with pytest.raises(BadFrameError, match=phrase):
        frame_from(encodings.encode(NOISE, "bgr8"), **changes)


@settings(max_examples=600)
@given(st.sampled_from(encodings.ALL), st.integers(0, 12), st.integers(0, 12), st.integers(0, 60), st.integers(0, 1000))
def test_any_geometry_is_refused_or_lies_inside_its_data(encoding, width, height, step, size):
    try:
        frame = Frame.from_buffer(bytes(size), width, height, step, encoding)
    except BadFrameError:
        return
    assert frame.rows.nbytes <= size
    assert frame.to_bgr().shape == (height, width, 3)


@pytest.mark.parametrize("array", [NOISE.astype(np.float32), NOISE[..., :2], NOISE[:0], NOISE[0, 0], [[0]]])
def test_an_array_that_is_no_picture_is_refused(array):
    with pytest.raises(BadFrameError):
        Frame.from_array(array)


def test_a_view_of_an_array_is_the_picture_that_it_shows():
    view = NOISE[::-1, 3:11, ::-1]
    np.testing.assert_array_equal(Frame.from_array(view).to_bgr(), view)


def test_a_step_past_the_limit_is_refused():
    assert Frame.from_buffer(bytes(65536), 1, 1, 65536, "mono8").width == 1
    with pytest.raises(BadFrameError, match="limit is 65536"):
        Frame.from_buffer(bytes(65537), 1, 1, 65537, "mono8")


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("big_endian", [False, True])
@pytest.mark.parametrize("encoding", encodings.WIDE)
def test_a_camera_that_fills_fewer_bits_gives_the_picture_of_the_full_range(encoding, big_endian, bits):
    narrow, full = (encodings.filling(encoding, each, big_endian) for each in (bits, 16))
    assert (narrow.unused_bits(), full.unused_bits()) == (16 - bits, 0)
    np.testing.assert_array_equal(narrow.to_bgr(), full.to_bgr())
    region = (0, 0, full.width, full.height)
    np.testing.assert_array_equal(sample_pixels(narrow, region), sample_pixels(full, region))


def test_a_png_that_fills_12_of_its_16_bits_gives_the_picture_of_the_full_range():
    grey = cv2.imread(str(photographs_dir() / "coffee.jpg"), cv2.IMREAD_GRAYSCALE)
    png = cv2.imencode(".png", grey.astype(np.uint16) << 4)[1].tobytes()
    for frame in (decode_file(png), decode_compressed(png, "mono16; png compressed mono16")):
        np.testing.assert_allclose(frame.to_bgr()[..., 1].astype(int), grey, atol=1)


@pytest.mark.parametrize("encoding", ["mono16", "bayer_rggb16"])
def test_the_noise_of_a_16_bit_camera_in_the_dark_is_not_amplified(encoding):
    samples = np.random.default_rng(0).normal(600, 200, (240, 320)).clip(0)
    samples[::2, ::2] *= 2 if "bayer" in encoding else 1  # as white balance does
    assert Frame.from_buffer(samples.astype("<u2"), 320, 240, 640, encoding).to_bgr().max() < 16


@pytest.mark.parametrize("encoding", [*encodings.PACKED, "mono8"])
def test_a_lone_pixel_keeps_its_colour(encoding):
    colour = np.uint8([[[90] * 3 if encoding == "mono8" else [10, 120, 240]]])
    tensor = preprocess_frame(frame_from(encodings.encode(colour, encoding)), Preprocess(4, 4, channels="bgr", scale=1))
    np.testing.assert_array_equal(tensor, np.broadcast_to(colour.reshape(3, 1, 1), (3, 4, 4)))


@pytest.mark.parametrize("is_full_range", [False, True])
def test_another_yuv_matrix_has_the_kernels_arithmetic(is_full_range):
    rows = np.random.default_rng(0).integers(0, 256, (300, 420), np.uint8)
    matrix = YuvMatrix.of(0.2126, 0.0722, is_full_range)
    luma = np.maximum(rows[:200, :402].astype(int) - matrix.black, 0) * matrix.luma + (1 << 19)
    u, v = (rows[200:, at:402:2].repeat(2, 0).repeat(2, 1).astype(int) - 128 for at in (0, 1))
    chroma = [matrix.blue_u * u, matrix.green_u * u + matrix.green_v * v, matrix.red_v * v]
    expected = np.dstack([(luma + each) >> 20 for each in chroma]).clip(0, 255)
    np.testing.assert_array_equal(Frame(rows, 402, 200, "nv12", matrix=matrix).to_bgr(), expected)
