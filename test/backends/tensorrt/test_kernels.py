"""Each kernel against its numpy twin, on plain tensors. Run these under compute-sanitizer too."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from support import encodings, heads
from support.boxes import assert_same_boxes
from tkdnn_ros.backends.cpu import postprocess, preprocess_frame
from tkdnn_ros.backends.interface import BatchItem, Upload
from tkdnn_ros.backends.tensorrt.kernels import CROP_PARAMS
from tkdnn_ros.backends.tensorrt.upload import crop_params, kind_of, plan_upload
from tkdnn_ros.frame import ENCODINGS, Frame, Layout, YuvMatrix
from tkdnn_ros.images.compressed import ShrunkFrame
from tkdnn_ros.images.view import View
from tkdnn_ros.models.head import Head, Nms, Vector
from tkdnn_ros.models.model import Preprocess

pytestmark = pytest.mark.gpu


def noise(width, height, encoding="bgr8", padding=0, big_endian=False):
    layout = ENCODINGS[encoding]
    if layout.layout in (Layout.YUV422, Layout.YUV420_PLANES):
        width, height = width + width % 2, height + height % 2
    if layout.layout is Layout.BAYER:
        width, height = max(width, 3), max(height, 3)
    step = width * layout.pixel_bytes + padding
    data = np.random.default_rng(width * height).integers(0, 256, int(step * height * layout.plane_ratio), np.uint8)
    return Frame.from_buffer(data, width, height, step, encoding, big_endian)


def check_preprocess(kernels, frames, preprocess, dtype=np.float32, mapped=False):
    plain, outputs = heads.sample(heads.corners_with_class_index)
    model = heads.model_of(plain.head, preprocess)
    with kernels(model, [outputs] * len(frames), dtype, mapped) as run:
        tensors, _ = run(frames, heads.select(model))
    for frame, tensor in zip(frames, tensors, strict=True):
        expected = preprocess_frame(frame, preprocess).astype(dtype)
        np.testing.assert_array_equal(tensor, expected, f"{frame.width}x{frame.height} {frame.encoding}")


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mapped", [False, True], ids=["device", "mapped"])
def test_preprocess_is_bit_exact_for_each_encoding(kernels, encoding, mapped):
    frames = [
        noise(1920, 1080, encoding),
        noise(333, 517, encoding, padding=7, big_endian=True),
        noise(40, 30, encoding, padding=64),
        noise(416, 320, encoding),
    ]
    check_preprocess(kernels, frames, Preprocess(208, 160), mapped=mapped)


def test_preprocess_is_bit_exact_for_each_yuv_matrix(kernels):
    matrices = [YuvMatrix.of(0.2126, 0.0722, False), YuvMatrix.of(0.299, 0.114, True)]
    frames = [replace(noise(640, 360, "nv12", padding=6), matrix=matrix) for matrix in matrices]
    check_preprocess(kernels, [*frames, noise(640, 360, "nv12", padding=6)], Preprocess(208, 160))


@pytest.mark.parametrize("encoding", encodings.WIDE)
@pytest.mark.parametrize("mapped", [False, True], ids=["device", "mapped"])
def test_preprocess_is_bit_exact_for_a_camera_that_fills_fewer_bits(kernels, encoding, mapped):
    frames = [encodings.filling(encoding, bits, big_endian=bits == 12) for bits in (10, 12, 14, 16)]
    frames[0].rows[1, :2] = 255  # a highlight past the range, in a row that is not sampled
    assert [frame.unused_bits() for frame in frames] == [6, 4, 2, 0]
    check_preprocess(kernels, frames, Preprocess(208, 160), mapped=mapped)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "preprocess",
    [
        Preprocess(416, 416, "letterbox", pad=127.5),
        Preprocess(300, 170, "letterbox_top_left", "bgr", scale=1.0),
        Preprocess(97, 65, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        Preprocess(64, 96, "letterbox", "gray"),
    ],
)
def test_preprocess_is_bit_exact_for_each_description(kernels, preprocess, dtype):
    frames = [noise(1280, 720), noise(481, 853, "rgb8"), noise(1, 1, "mono8"), noise(8192, 9), noise(5, 8192, "nv12")]
    check_preprocess(kernels, frames, preprocess, dtype)


@pytest.mark.parametrize("share", range(20))  # in one process, they take minutes under compute-sanitizer
def test_preprocess_holds_for_any_geometry(kernels, share):
    sides, inputs = st.integers(1, 300), st.integers(1, 90)

    @seed(share)
    @settings(max_examples=11)
    @given(
        st.builds(noise, sides, sides, st.sampled_from(list(ENCODINGS)), st.integers(0, 9), st.booleans()),
        st.builds(Preprocess, inputs, inputs, st.sampled_from(["stretch", "letterbox", "letterbox_top_left"])),
    )
    def check(frame, preprocess):
        # One frame in new buffers fills its allocation exactly, so compute-sanitizer sees any read past it.
        for mapped in (False, True):
            check_preprocess(kernels, [frame], preprocess, mapped=mapped)

    check()


def random_views(frame, count):
    random = np.random.default_rng(frame.width)
    views = [View(), View((frame.width - 1, frame.height - 1, 1, 1))]
    for _ in range(count):
        left, right = sorted(random.choice(frame.width + 1, 2, replace=False).tolist())
        top, bottom = sorted(random.choice(frame.height + 1, 2, replace=False).tolist())
        views.append(View((left, top, right - left, bottom - top), 90 * int(random.integers(4))))
    return views


@pytest.mark.parametrize(
    ("preprocess", "dtype"),
    [
        (Preprocess(128, 256, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)), np.float16),
        (Preprocess(45, 37, "letterbox", "bgr"), np.float32),
        (Preprocess(64, 64, "letterbox_top_left", "gray"), np.float32),
    ],
)
def test_crops_are_bit_exact_for_any_box_turn_and_encoding(gpu_options, preprocess, dtype):
    from tkdnn_ros.backends.tensorrt.gpu import DeviceBlock, DeviceTensor, Gpu, Memory, cuda
    from tkdnn_ros.backends.tensorrt.launcher import CropLauncher, compile_kernels

    frames = [noise(300 + 2 * at, 600, encoding, padding=at) for at, encoding in enumerate(ENCODINGS)]
    frames += [encodings.filling("mono16", 12), ShrunkFrame(noise(81, 61).rows, 322, 241, "bgr8", factor=4)]
    frames.append(replace(noise(640, 360, "nv12"), matrix=YuvMatrix.of(0.2126, 0.0722, False)))
    crops = [(frame, view) for frame in frames for view in random_views(frame, 8)]
    crops.append((frames[0], View((3, 5, 2 * preprocess.width, 2 * preprocess.height))))  # OpenCV has a way of its own
    inputs = np.full((len(crops), *preprocess.shape), np.nan, dtype)
    model = SimpleNamespace(head=Head((), (), vector=Vector("", 1)))
    gpu, memory = Gpu(0), Memory()
    with gpu.current():
        uploads = {frame: Upload(DeviceBlock(memory.device_copy(frame.rows)), kind_of(frame)) for frame in frames}
        params = np.frombuffer(
            b"".join(crop_params(uploads[frame], view, preprocess) for frame, view in crops), CROP_PARAMS
        )
        tensor = DeviceTensor(memory.device_copy(inputs), preprocess.shape, inputs.dtype)
        launcher = CropLauncher(preprocess, tensor, compile_kernels(gpu, model, [gpu_options["engine_dir"]]))
        launcher.launch(memory.device_copy(params), len(crops), None)
        cuda.memcpy_dtoh(inputs, tensor.address)
        launcher.close()
        memory.free()
    for (frame, view), found in zip(crops, inputs, strict=True):
        expected = preprocess_frame(frame, preprocess, view=view).astype(dtype)
        np.testing.assert_array_equal(found, expected, f"{frame.encoding} {view}")


@pytest.mark.parametrize("encoding", ["bgr8", "rgba16", "yuyv", "mono8"])
def test_mapped_frames_are_bit_exact_when_upside_down_and_up_to_the_widest_strip_and_beyond(kernels, encoding):
    plain, outputs = heads.sample(heads.corners_with_class_index)
    model = heads.model_of(plain.head, Preprocess(70, 8))
    views = [View(), View(rotate=180), View((13, 1, 301, 9), 180)]
    fitting = set()
    with kernels(model, [outputs] * len(views), mapped=True) as run:
        for width in range(400, 5000, 37):
            frame = noise(width, 12, encoding, padding=5)
            fitting.add(plan_upload(frame, model.preprocess).fits_strips)
            tensors, _ = run([BatchItem(frame, heads.select(model), view) for view in views])
            expected = [preprocess_frame(frame, model.preprocess, view=view) for view in views]
            np.testing.assert_array_equal(tensors, expected, str(width))
    assert fitting == {True, False}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mapped", [False, True], ids=["device", "mapped"])
def test_frames_that_go_whole_give_the_same_input_as_picked_rows(kernels, encoding, mapped):
    model, outputs = heads.sample(heads.corners_with_class_index)
    frames = [noise(1280, 720, encoding), noise(333, 517, encoding, padding=7)]
    with kernels(model, [outputs] * 2, mapped=mapped) as run:
        for pinned in (False, True, False, True):
            frames.reverse()  # so that no run can pass on what the one before left
            expected = [preprocess_frame(frame, model.preprocess) for frame in frames]
            np.testing.assert_array_equal(run(frames, heads.select(model), pinned)[0], expected)


def test_a_lane_follows_changes_of_size_and_encoding(kernels):
    model, outputs = heads.sample(heads.corners_with_class_index)
    small, large, bayer = noise(64, 48), noise(1280, 720), noise(64, 48, "bayer_grbg8")
    nms_config = heads.select(model)
    with kernels(model, [outputs] * 2) as run:
        for frames in ([small], [small, large], [large, small], [bayer], [small], [small]):
            expected = [preprocess_frame(frame, model.preprocess) for frame in frames]
            np.testing.assert_array_equal(run(frames, nms_config)[0], expected)


VIEWS = [View(crop, turn) for crop in (None, (13, 7, 301, 200)) for turn in (0, 90, 180, 270)]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("is_shared", [False, True], ids=["a frame each", "one frame"])
def test_each_slots_view_is_bit_exact_and_its_boxes_are_in_the_frames_pixels(kernels, encoding, is_shared):
    plain, outputs = heads.sample(heads.corners_with_class_index)
    model = heads.model_of(plain.head, Preprocess(128, 96, "letterbox"))
    frames = [noise(640 + 2 * number, 480, encoding, padding=3) for number in range(len(VIEWS))]
    slots = [
        BatchItem(frames[0] if is_shared else frame, heads.select(model), view)
        for frame, view in zip(frames, VIEWS, strict=True)
    ]
    with kernels(model, [outputs] * len(slots)) as run:
        for (frame, nms_config, view), tensor, found in zip(slots, *run(slots), strict=True):
            np.testing.assert_array_equal(tensor, preprocess_frame(frame, model.preprocess, view=view), str(view))
            assert_same_boxes(found, postprocess(outputs, model, nms_config, frame, view), pixels=0.01, score=1e-5)


def test_each_slot_has_its_own_selection(kernels):
    model, outputs = heads.sample(heads.plain_scores)
    choices = (
        {},
        {"threshold": 0.75},
        {"nms_iou": 0.1},
        {"classes": ("class1",)},
        {"max_detections": 2},
        {"agnostic_nms": True, "nms_iou": 0.1},
    )
    slots = [BatchItem(noise(64, 48), heads.select(model, **{"max_detections": 1000, **each})) for each in choices]
    with kernels(model, [outputs] * len(slots)) as run:
        found = run(slots)[1]
    assert len(set(map(len, found))) == len(choices)
    for (frame, nms_config, _), actual in zip(slots, found, strict=True):
        assert_same_boxes(actual, postprocess(outputs, model, nms_config, frame), pixels=0.01, score=1e-5)


FRAMES = [noise(640, 480, "mono8"), noise(90, 300, "mono8"), noise(128, 128, "mono8")]


@pytest.mark.parametrize("make", heads.ALL)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("spoilt", [False, True], ids=["finite", "non_finite"])
def test_decode_and_nms_match_numpy(kernels, make, dtype, spoilt):
    samples = [heads.sample(make, seed, dtype) for seed in range(len(FRAMES))]
    model, outputs = samples[0][0], [tensors for _, tensors in samples]
    for tensors in outputs if spoilt else ():
        heads.spoil(tensors)
    with kernels(model, outputs) as run:
        for options in (
            {},
            {"threshold": 0.001, "max_detections": 1000, "nms_iou": 0.3},
            {"threshold": 0.1, "classes": ("class1", "class3"), "max_detections": 7},
            {"threshold": 0.01, "agnostic_nms": True, "max_detections": 1000},
            {"threshold": 1.0},
        ):
            nms_config = heads.select(model, **options)
            for frame, tensors, actual in zip(FRAMES, outputs, run(FRAMES, nms_config)[1], strict=True):
                expected = postprocess(tensors, model, nms_config, frame)
                assert len(expected) or options == {"threshold": 1.0}
                assert_same_boxes(actual, expected, pixels=0.01, score=1e-5)
                assert actual.non_finite == expected.non_finite
                assert (np.diff(actual.score) <= 0).all()


@pytest.mark.parametrize("nms", [Nms.IOU, Nms.NONE])
@pytest.mark.parametrize(("nms_iou", "max_detections"), [(0.45, 100), (0.0, 1000), (0.2, 1000)])
def test_a_crowded_frame_with_equal_scores_gives_the_same_boxes_every_time(kernels, nms, nms_iou, max_detections):
    model, outputs = heads.sample(heads.plain_scores, rows=4000, classes=50, nms=nms)
    nms_config = heads.select(model, threshold=0.001, nms_iou=nms_iou, max_detections=max_detections)
    expected = postprocess(outputs, model, nms_config, FRAMES[0])
    with kernels(model, [outputs]) as run:
        for _ in range(5):
            (actual,) = run(FRAMES[:1], nms_config)[1]
            for column in ("xyxy", "score", "class_id"):
                np.testing.assert_array_equal(getattr(actual, column), getattr(expected, column))
