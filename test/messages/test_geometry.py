"""Our readers of CameraInfo, depth and clouds, against rosbags' serialiser and a real compressed frame."""

import contextlib
import struct
from itertools import groupby

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.messages.geometry import read_camera_info, read_cloud, read_depth, read_header
from tkdnn_ros.messages.results import Header
from tkdnn_ros.perception.camera_model import CameraInfo, CameraModel

pytestmark = pytest.mark.filterwarnings("error")

STORE = get_typestore(Stores.ROS2_HUMBLE)
MILLIMETRES = np.array([[0, 1, 1500], [65535, 0, 258]], np.uint16)
METRES = np.array([[np.nan, 0.001, 1.5], [65.535, np.nan, 0.258]])
PROJECTION = (15, 0.1, 31, -2, 0.2, 16, 23, 0.3, 0.4, 0.5, 1, 0.01)
POINTS = np.arange(18.0).reshape(2, 3, 3) - 4


def part(kind, *values):
    return STORE.types[f"sensor_msgs/msg/{kind}"](*values)


def cdr(kind, *values, little_endian=True):
    header = STORE.types["std_msgs/msg/Header"](STORE.types["builtin_interfaces/msg/Time"](7, 9), "eye")
    values = [np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value for value in values]
    message = part(kind, header, *values)
    return bytes(STORE.serialize_cdr(message, message.__msgtype__, little_endian=little_endian))


def camera_info(d=(0.1, 0.02, 0, 0, 0), **order):
    numbers = (np.array(values, float) for values in (d, range(9, 18), np.eye(3).ravel(), PROJECTION))
    return cdr(
        "CameraInfo", 48, 64, "plumb_bob", *numbers, 2, 1, part("RegionOfInterest", 3, 4, 20, 60, False), **order
    )


def image(pixels, encoding, padding=0, cut=0):
    data = b"".join(row.tobytes() + b"\xff" * padding for row in pixels)
    is_big = int(pixels.dtype.byteorder == ">")
    return cdr("Image", *pixels.shape, encoding, is_big, len(data) // len(pixels), data[: len(data) - cut])


def rvl(pixels):
    """An encoder that takes one number at a time, as Wilson's paper describes it."""
    numbers, previous = [], 0
    for is_filled, group in groupby(pixels.ravel().tolist(), bool):
        run = list(group)
        numbers += [0, len(run)] if is_filled and not numbers else [len(run)]
        for value in run if is_filled else []:
            numbers.append(2 * (value - previous) if value >= previous else 2 * (previous - value) - 1)
            previous = value
    digits = ""
    for number in numbers + [0] * (not is_filled):
        *lower, top = f"{number:o}"[::-1]
        digits += "".join(f"{int(digit) + 8:x}" for digit in lower) + top
    words = [int(digits[at : at + 8].ljust(8, "0"), 16) for at in range(0, len(digits), 8)]
    return struct.pack(f"<{2 + len(words)}I", *pixels.shape[::-1], *words)


def png(pixels):
    return cv2.imencode(".png", pixels)[1].tobytes()


def compressed(image_format, packed, a=np.nan, b=1e30):
    return cdr("CompressedImage", image_format, struct.pack("<iff", 0, a, b) + packed)


def cloud(points, dtype, padding=0, cut=0, **more):
    records = np.zeros(points.shape[:2], dtype)
    for name, values in more.items():
        records[name] = values
    for name, values in zip("xyz", np.moveaxis(points, 2, 0), strict=True):
        if name in dtype.names:
            records[name] = values
    codes = {"i2": 3, "u2": 4, "u4": 6, "f4": 7, "f8": 8}
    fields = [part("PointField", name, at, codes[kind.str[1:]], 1) for name, (kind, at) in dtype.fields.items()]
    data = b"".join(row.tobytes() + b"\xff" * padding for row in records)
    steps = dtype.itemsize, len(data) // len(records)
    return cdr("PointCloud2", *records.shape, fields, dtype[0].byteorder == ">", *steps, data[: len(data) - cut], False)


XYZ = np.dtype([(name, "f4") for name in "xyz"])


@pytest.mark.parametrize("little_endian", [True, False])
def test_it_reads_a_camera_info_and_its_header(little_endian):
    data = camera_info(little_endian=little_endian)
    matrices = (*range(9, 18),), (*np.eye(3).flat,), PROJECTION
    expected = CameraInfo("eye", 64, 48, "plumb_bob", (0.1, 0.02, 0, 0, 0), *matrices, (2, 1), (3, 4, 60, 20))
    assert read_camera_info(data) == expected
    assert read_header(memoryview(data)) == Header(7, 9, "eye")


@pytest.mark.parametrize("d", [(), (np.nan,)])
def test_equal_calibrations_are_one_key(d):
    assert len({read_camera_info(camera_info(d)), read_camera_info(camera_info(d))}) == 1


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("encoding", ["16UC1", "mono16", "32FC1"])
def test_raw_depth_is_read_in_place(encoding, padding, order):
    pixels = METRES.astype(order + "f4") if encoding == "32FC1" else MILLIMETRES.astype(order + "u2")
    data = image(pixels, encoding, padding)
    depth = read_depth(data, is_compressed=False)
    assert (depth.frame_id, depth.width, depth.height) == ("eye", 3, 2)
    np.testing.assert_allclose(depth.metres(), METRES, rtol=1e-6)
    assert np.shares_memory(depth.pixels, np.frombuffer(data, np.uint8))


@pytest.mark.parametrize(("word", "pack"), [("", png), (" png", png), (" rvl", rvl)])
def test_compressed_depth_is_millimetres_or_an_inverse(word, pack):
    depth = read_depth(compressed(f"16UC1; compressedDepth{word}", pack(MILLIMETRES)), is_compressed=True)
    np.testing.assert_allclose(depth.metres(), METRES)
    a, b = 100 * 101, 1 - 100 * 101 / 10  # the transport's defaults, which reach to 10 m
    pixels = np.array([[0, a / 0.5 + b, a / 4 + b]]).astype(np.uint16)
    depth = read_depth(compressed(f"32FC1; compressedDepth{word}", pack(pixels), a, b), is_compressed=True)
    np.testing.assert_allclose(depth.metres(), [[np.nan, 0.5, 4]])


@pytest.mark.parametrize("image_format", ["16UC1; png compressed ", "mono16; png compressed mono16", "png"])
def test_a_plain_png_is_millimetres(image_format):
    depth = read_depth(cdr("CompressedImage", image_format, png(MILLIMETRES)), is_compressed=True)
    np.testing.assert_allclose(depth.metres(), METRES)


@given(arrays(np.uint16, array_shapes(min_dims=2, max_dims=2, max_side=30), fill=st.sampled_from([0, 900])))
def test_rvl_loses_nothing(pixels):
    assert (read_depth(compressed("16UC1; compressedDepth rvl", rvl(pixels)), True).pixels == pixels).all()


@pytest.mark.parametrize("kind", [b"IDAT", b"IEND"])
def test_a_damaged_length_never_reaches_the_png_decoder(kind, monkeypatch):
    damaged = bytearray(png(MILLIMETRES))
    damaged[damaged.index(kind) - 4] = 0xF0
    monkeypatch.delattr(cv2, "imdecode")  # it would allocate 4 GB
    with pytest.raises(GeometryError, match="corrupt"):
        read_depth(compressed("16UC1; compressedDepth", bytes(damaged)), is_compressed=True)


def test_a_real_compressed_frame_equals_its_raw_twin(data):
    with AnyReader([data / "geometry" / "compressedDepth.bag"]) as bag:
        connection, _, raw = next(entry for entry in bag.messages() if entry[0].msgtype.endswith("CompressedImage"))
        message = bag.deserialize(raw, connection.msgtype)
    depth = read_depth(cdr("CompressedImage", message.format, message.data), is_compressed=True)
    expected = cv2.imread(str(data / "geometry" / "compressedDepth-expected.png"), cv2.IMREAD_UNCHANGED)
    np.testing.assert_allclose(np.nan_to_num(depth.metres()), expected / 1000)


@pytest.mark.parametrize("shape", [(2, 3, 3), (1, 6, 3)])
@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize(
    "dtype",
    [
        XYZ,
        XYZ.newbyteorder(">"),
        np.dtype([("ring", "u2"), ("z", "f8"), ("intensity", "f4"), ("y", "i2"), ("x", "f4")]),
        np.dtype({"names": list("xyz"), "formats": ["f4"] * 3, "offsets": [0, 4, 16], "itemsize": 48}),
    ],
)
def test_a_cloud_of_any_layout_gives_its_finite_points(dtype, padding, shape):
    points = POINTS.reshape(6, 3).copy()
    points[1, 0], points[4, 2] = np.nan, np.inf
    assert read_cloud(cloud(points.reshape(shape), dtype, padding)).points.tolist() == points[[0, 2, 3, 5]].tolist()


STAMP_S = 7 + 9e-9


@pytest.mark.parametrize(
    ("name", "kind", "unit", "origin", "start"),
    [
        ("t", "u4", 1e-9, 0, 0),  # Ouster
        ("time", "f4", 1, 0, 0),  # Velodyne
        ("time", "f4", 1, 0, -0.1),  # stamped at the sweep's end
        ("timestamp", "f8", 1, STAMP_S, -0.1),  # Hesai
        ("timestamp", "f8", 1e-9, STAMP_S, 0),  # Livox
        ("offset_time", "u4", 1e-9, 0, 0),
        ("time", "f4", 1e-3, 0, 0),
        ("timestamp", "f8", 1, 5000, 0),  # the lidar's own clock
    ],
)
def test_each_drivers_point_times_become_seconds_after_the_stamp(name, kind, unit, origin, start):
    seconds = start + np.linspace(0, 0.1, 6)
    stored = (origin + seconds) / unit
    points = POINTS.reshape(1, 6, 3).copy()
    points[0, 2] = stored[2] = 0  # a beam with no return
    sweep = read_cloud(cloud(points, np.dtype([*XYZ.descr, ("ring", "u2"), (name, kind)]), **{name: stored}))
    assert sweep.points.tolist() == np.delete(points[0], 2, axis=0).tolist()
    assert sweep.times == pytest.approx(np.delete(seconds, 2), abs=1e-6)


@pytest.mark.parametrize("stored", [0, np.nan, np.arange(3) * 1e12])
def test_a_time_field_that_is_no_sweep_is_left_out(stored):
    assert read_cloud(cloud(POINTS, np.dtype([*XYZ.descr, ("time", "f4")]), time=stored)).times is None


def test_an_empty_cloud_needs_no_fields():
    assert read_cloud(cdr("PointCloud2", 0, 0, [], False, 0, 0, b"", True)).points.shape == (0, 3)


def raw_depth(data):
    return read_depth(data, is_compressed=False).metres()


def packed_depth(data):
    return read_depth(data, is_compressed=True).metres()


def model(data):
    return [CameraModel.of(read_camera_info(data), 30, 20, flag).rays([[3, 4]]) for flag in (False, True)]


@pytest.mark.parametrize(
    ("read", "data", "cause"),
    [
        (read_header, b"", "bad_header"),
        (read_camera_info, camera_info()[:-20], "bad_camera_info"),
        (read_camera_info, camera_info([0] * 65), "bad_camera_info"),
        (raw_depth, image(MILLIMETRES, "16UC1", cut=1), "bad_depth"),
        (raw_depth, image(MILLIMETRES, "32FC1"), "bad_depth"),
        (raw_depth, image(MILLIMETRES, "rgb8"), "bad_depth"),
        (raw_depth, image(np.ones((1, 4097), "u2"), "16UC1"), "bad_depth"),
        (packed_depth, compressed("rgb8; jpeg compressed bgr8", b""), "bad_depth"),
        (packed_depth, compressed("16UC1; compressedDepth", png(MILLIMETRES)[:-20]), "bad_depth"),
        (packed_depth, compressed("16UC1; compressedDepth", png(np.ones((2, 2), "u1"))), "bad_depth"),
        (packed_depth, compressed("16UC1; compressedDepth", png(np.ones((4097, 1), "u2"))), "bad_depth"),
        (packed_depth, compressed("16UC1; compressedDepth rvl", rvl(MILLIMETRES)[:-4]), "bad_depth"),
        (packed_depth, compressed("16UC1; compressedDepth rvl", b"\xff" * 12), "bad_depth"),
        (packed_depth, cdr("CompressedImage", "16UC1; png compressed ", png(np.ones((2, 2), "u1"))), "bad_depth"),
        (read_cloud, cloud(POINTS, XYZ, cut=1), "bad_cloud"),
        (read_cloud, cloud(POINTS, np.dtype([("x", "f4"), ("range", "f4")])), "bad_cloud"),
        (read_cloud, cdr("PointCloud2", 4096, 4096, [], False, 0, 0, b"", True), "bad_cloud"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_wrong_message_is_refused_with_its_cause(read, data, cause):
    with pytest.raises(GeometryError) as error:
        read(data)
    assert error.value.cause == cause


@pytest.mark.parametrize(
    ("read", "data"),
    [
        (model, camera_info()),
        (raw_depth, image(METRES.astype("f4"), "32FC1")),
        (packed_depth, compressed("32FC1; compressedDepth", png(MILLIMETRES), 100, -9)),
        (packed_depth, compressed("16UC1; compressedDepth rvl", rvl(MILLIMETRES))),
        (read_cloud, cloud(POINTS, XYZ)),
    ],
    ids=["info", "raw", "png", "rvl", "cloud"],
)
@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=4), st.integers(0, 999))
def test_damage_raises_nothing_but_a_geometry_error(read, data, changes, length):
    read(data)
    damaged = bytearray(data)
    for at, value in changes:
        damaged[at % len(data)] = value
    for message in (bytes(damaged), data[: length % len(data)]):
        with contextlib.suppress(GeometryError):
            read(message)
