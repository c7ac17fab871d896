"""Each `jpeg_decoder`, against OpenCV's pixels and the toy model's known boxes."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from support import bags, toy
from support.bags import FRONT, REAR
from support.ros import NodeProcess, Probe, compressed_message, squares_of
from tkdnn_ros import Detector, Frame, Options, TkdnnError
from tkdnn_ros.backends.jpeg import annotated_jpeg
from tkdnn_ros.backends.tensorrt.gpu_jpeg import (
    GpuJpeg,
    has_jpeg_hardware,
    library_names,
    nvjpeg_library,
    shared_decoder,
)
from tkdnn_ros.drawing import draw
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import DeviceFrame
from tkdnn_ros.images.compressed import decode_jpeg_frame
from tkdnn_ros.images.view import sample_pixels
from tkdnn_ros.tools.replay import Job, replay

needs_nvjpeg = pytest.mark.skipif(nvjpeg_library() is None, reason="needs CUDA's nvJPEG")
RANDOM = np.random.default_rng(0)
PICTURE = cv2.resize(RANDOM.integers(0, 256, (30, 40, 3), np.uint8), (645, 483), interpolation=cv2.INTER_CUBIC)
_SAMPLING = getattr(cv2, "IMWRITE_JPEG_SAMPLING_FACTOR", 7)


def packed(picture=PICTURE, *settings):
    return cv2.imencode(".jpg", picture, settings)[1].tobytes()


def opencv(data):
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)


JPEG, RESTARTS = packed(), packed(PICTURE, cv2.IMWRITE_JPEG_RST_INTERVAL, 41)
BAD = {
    "cut off": JPEG[: len(JPEG) // 2],
    "cut off, and closed": JPEG[: len(JPEG) // 2] + JPEG[-2:],
    "a gap": JPEG[:9000] + JPEG[15000:],
    "a gap between restarts": RESTARTS[:9000] + RESTARTS[15000:],
    "only a header": JPEG[:300] + JPEG[-2:],
    "too large": JPEG.replace(b"\x01\xe3\x02\x85", b"\x70\x00\x70\x00", 1),
}


@pytest.fixture(
    params=[
        pytest.param({"jpeg_decoder": "cpu_scaled", "backend": "cpu"}, id="cpu_scaled"),
        pytest.param({"jpeg_decoder": "cpu_scaled"}, id="cpu_scaled on tensorrt", marks=pytest.mark.gpu),
        pytest.param({"jpeg_decoder": "gpu"}, id="gpu", marks=[pytest.mark.gpu, needs_nvjpeg]),
    ]
)
def options(request, toy_model, gpu_options):
    return {"model": toy_model, "max_batch": 4, **gpu_options, **request.param}


@pytest.fixture(scope="module", params=[True, False], ids=["hardware if any", "kernels"])
def gpu_jpeg(request):
    if nvjpeg_library() is None:
        pytest.skip("needs CUDA's nvJPEG")
    decoder = GpuJpeg(0, use_hardware=request.param)
    return lambda data: decoder(memoryview(data))


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (645, 483), (100, 80)])
def test_boxes_and_annotated_pictures_are_in_source_pixels(options, width, height):
    data = packed(toy.picture(("green", 5, 6), width=width, height=height))
    with Detector(**options) as detector:
        frame = detector.jpeg_decoder()(data)
        np.testing.assert_allclose(detector.detect([frame])[0].xyxy, [toy.box(5, 6, width, height)], atol=0.5)
    assert np.abs(frame.to_bgr().astype(int) - opencv(data)).mean() < 1


def test_a_view_of_a_decoded_frame_finds_its_box(options):
    picture = np.pad(toy.picture(("red", 1, 2), width=400, height=320), ((31, 200), (501, 99), (0, 0)))
    with Detector(**options) as detector:
        decode = detector.jpeg_decoder()
        detector.update(crop="501,31,400,320", rotate=90)
        frame = decode(packed(picture))
        (found,) = detector.detect([frame])
    assert frame.rows.shape[0] * 320 >= 64 * len(picture)  # the crop keeps as many rows as the network's input has
    np.testing.assert_allclose(found.xyxy, [np.add(toy.box(1, 2, 400, 320), [501, 31] * 2)], atol=0.5)


@pytest.mark.parametrize(("width", "height", "factor"), [(512, 512, 8), (512, 511, 4), (1000, 130, 2), (127, 999, 1)])
def test_cpu_scaled_never_goes_below_the_networks_input(toy_model, width, height, factor):
    with Detector(toy_model, backend="cpu", jpeg_decoder="cpu_scaled") as detector:  # its input is 64x64
        frame = detector.jpeg_decoder()(packed(cv2.resize(PICTURE, (width, height))))
    assert frame.rows.shape == (-(-height // factor), 3 * -(-width // factor))


def test_a_glance_at_a_decoded_frame_sees_what_it_sees_in_the_source(options):
    ramps = np.add.outer(np.arange(640) // 5, np.arange(800) // 8).astype(np.uint8)
    with Detector(**options) as detector:
        frame = detector.jpeg_decoder()(packed(np.dstack([ramps] * 3)))
    for region in ((0, 0, 800, 640), (300, 200, 400, 320), (790, 635, 10, 5)):
        np.testing.assert_allclose(
            sample_pixels(frame, region), sample_pixels(Frame.from_array(ramps), region).astype(int), atol=4
        )


def test_each_bad_jpeg_is_refused_and_the_next_is_good(options):
    with Detector(**options) as detector:
        decode = detector.jpeg_decoder()
        for data in BAD.values():
            with pytest.raises(BadFrameError):
                decode(data)
            assert detector.detect([decode(packed(toy.picture(("red", 1, 2))))])[0].class_name == ["red"]


def test_replay_keeps_the_order_and_skips_only_the_bad_frame(options, tmp_path):
    entries = []
    for number in range(80):
        topic, picture = (FRONT, REAR, REAR)[number % 3], toy.picture(("red", number % 8, number // 8 % 8))
        message = bags.image_message(topic, picture, number, suffix=".png" if number == 7 else ".jpg")
        if number == 10:
            message.data = message.data[:900]
        entries.append((topic, number, message))
    summary = replay(Job(bags.write_bag(tmp_path / "drive", entries), tmp_path / "out", with_images=True), options)
    assert summary.identity["jpeg_decoder"] == options["jpeg_decoder"]
    assert (summary.cameras["front"].skipped, summary.cameras["rear"].skipped) == (0, 1)
    topics = bags.decode_with_mcap(tmp_path / "out")
    found = dict(topics["/detector/front/detections"] + topics["/detector/rear/detections"])
    pictures = dict(topics[FRONT] + topics[REAR])
    for _, number, message in entries[:10] + entries[11:]:
        (box,), (left, top, *_) = found[number].detections, toy.box(number % 8, number // 8 % 8)
        assert (box.bbox.center.position.x, box.bbox.center.position.y) == pytest.approx((left + 20, top + 15), abs=0.5)
        assert bytes(pictures[number].data) == message.data.tobytes()


@pytest.mark.ros
def test_the_node_rejects_a_bad_jpeg_draws_a_good_one_and_reloads(options):
    from sensor_msgs.msg import Image
    from std_srvs.srv import Trigger

    picture, bad = toy.picture(("red", 1, 2)), compressed_message(PICTURE, "jpeg")
    bad.data = bad.data[:5000]
    with Probe() as probe, NodeProcess(cameras="/a/image/compressed", **options) as node:
        node.wait_for_log("Active.", 600)
        camera, drawn = probe.camera("/a/image/compressed", "/detector/a"), probe.listen(Image, "/detector/a/annotated")
        camera.connect().send(bad)
        node.wait_for_log("rejected a frame")
        for _ in range(200):
            assert squares_of(camera.detect(compressed_message(picture, "jpeg"))) == [("red", 1, 2)]
            if drawn and drawn[-1].width == 320:
                break
        np.testing.assert_allclose(np.reshape(drawn[-1].data, (240, 320, 3))[80, 60], toy.BGR["red"], atol=5)
        with camera.streaming(compressed_message(picture, "jpeg"), period_s=0.005):
            assert probe.call(Trigger, "/detector/reload").success
        assert squares_of(camera.connect().detect(compressed_message(picture, "jpeg"))) == [("red", 1, 2)]
        assert probe.diagnostic("/detector: engine")["jpeg_decoder"] == options["jpeg_decoder"]
        assert node.stop()[0] == 0 and "Traceback" not in node.log


def test_on_the_cpu_backend_auto_takes_the_cpu_and_gpu_is_refused(toy_model):
    with Detector(toy_model, backend="cpu", jpeg_decoder="auto") as detector:
        np.testing.assert_array_equal(detector.jpeg_decoder()(JPEG).to_bgr(), opencv(JPEG))
    with (
        Detector(toy_model, backend="cpu", jpeg_decoder="gpu") as detector,
        pytest.raises(TkdnnError, match="on the CPU"),
    ):
        detector.jpeg_decoder()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "data",
    [
        *(packed(PICTURE, _SAMPLING, each) for each in (0x221111, 0x211111, 0x111111)),
        packed(PICTURE[..., 0]),
        packed(PICTURE, cv2.IMWRITE_JPEG_OPTIMIZE, 1),
        packed(np.full_like(PICTURE, 128)),
        RESTARTS,
        JPEG + bytes(100),
    ],
    ids=["420", "422", "444", "grey", "optimised", "flat", "restarts", "padded"],
)
def test_the_gpu_gives_nearly_the_pixels_of_opencv(gpu_jpeg, data):
    frame = gpu_jpeg(data)
    assert isinstance(frame, DeviceFrame)
    assert np.abs(frame.to_bgr().astype(int) - opencv(data)).mean() < 1.5


@pytest.mark.gpu
def test_what_the_gpu_leaves_is_decoded_by_the_cpu(gpu_jpeg):
    for data in (packed(PICTURE, cv2.IMWRITE_JPEG_PROGRESSIVE, 1), JPEG.replace(b"\xff\xdb", b"\0\xff\xdb", 1)):
        np.testing.assert_array_equal(gpu_jpeg(data).to_bgr(), opencv(data))


@pytest.mark.gpu
@pytest.mark.parametrize("name", BAD)
def test_both_gpu_back_ends_refuse_a_picture_that_lacks_rows(gpu_jpeg, name):
    with pytest.raises(BadFrameError):
        gpu_jpeg(BAD[name])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [(), (cv2.IMWRITE_JPEG_OPTIMIZE, 1), (_SAMPLING, 0x211111)], ids=["420", "optimised", "422"]
)
def test_a_gap_in_a_cameras_stream_is_noticed_as_the_cpu_notices_it(gpu_jpeg, settings):
    random = np.random.default_rng(2)
    for turn in range(60):
        whole, data = (packed(np.roll(PICTURE, 2 * turn + shift, 1), *settings) for shift in (0, 1))
        assert isinstance(gpu_jpeg(whole), DeviceFrame)
        start, lost = random.integers(700, len(data) // 2), random.choice([1000, 3000, len(data) // 3])
        for decode in (decode_jpeg_frame, gpu_jpeg):
            with pytest.raises(BadFrameError):
                decode(memoryview(data[:start] + data[start + lost :]))


@pytest.mark.gpu
def test_damage_anywhere_in_a_jpeg_costs_no_other_picture(gpu_jpeg):
    random, expected = np.random.default_rng(1), gpu_jpeg(JPEG).to_bgr()
    for turn in range(200):
        data = np.frombuffer((JPEG, RESTARTS)[turn % 2], np.uint8).copy()
        data[random.integers(2, 650 if turn % 4 < 2 else len(data), 3)] = random.integers(0, 256, 3)
        try:
            gpu_jpeg(data)
        except BadFrameError:
            with pytest.raises(BadFrameError):
                decode_jpeg_frame(data.data)
        np.testing.assert_array_equal(gpu_jpeg(JPEG).to_bgr(), expected)


@pytest.mark.gpu
def test_frames_of_many_threads_keep_their_own_pixels(gpu_jpeg):
    pictures = [packed(np.roll(PICTURE, 9 * number, 0)[: 200 + 4 * number]) for number in range(60)]
    with ThreadPoolExecutor(8) as threads:
        for frame, data in zip(threads.map(gpu_jpeg, pictures), pictures, strict=True):
            assert np.abs(frame.to_bgr().astype(int) - opencv(data)).mean() < 1.5


@pytest.mark.gpu
@needs_nvjpeg
def test_detectors_share_the_gpus_decoder_until_the_last_is_closed(toy_model, gpu_options):
    options = {"max_batch": 4, "jpeg_decoder": "gpu", **gpu_options}
    with Detector(toy_model, **options) as new:
        with Detector(toy_model, **options) as old:
            earlier = old.jpeg_decoder()(JPEG)
            shared = weakref.ref(shared_decoder(0))
            decode = new.jpeg_decoder()
        assert shared() is not None
        later = decode(JPEG)
    gc.collect()  # an earlier test's traceback may refer to it
    assert shared() is None
    assert isinstance(earlier, DeviceFrame) and isinstance(later, DeviceFrame)
    np.testing.assert_array_equal(earlier.to_bgr(), later.to_bgr())


@pytest.mark.parametrize(("driver", "majors"), [(11, []), (12, ["12"]), (13, ["13", "12"])])
def test_no_nvjpeg_is_newer_than_the_driver(driver, majors):
    assert [name.rpartition(".")[2] for name in library_names(driver)] == majors


@pytest.mark.gpu
@needs_nvjpeg
def test_by_default_jpeg_hardware_takes_every_image_of_a_fixed_camera(toy_model, gpu_options):
    with Detector(toy_model, max_batch=4, **gpu_options) as detector:
        frames = [detector.jpeg_decoder()(JPEG) for _ in range(5)]
    assert [isinstance(frame, DeviceFrame) for frame in frames] == [has_jpeg_hardware(0)] * 5


@pytest.mark.parametrize("backend", ["cpu", pytest.param("tensorrt", marks=[pytest.mark.gpu, needs_nvjpeg])])
def test_an_annotated_jpeg_shows_what_draw_does(toy_model, backend, caplog):
    with Detector(toy_model, backend="cpu") as detector:
        for width, height, encoding in [
            (1280, 720, "bgr8"),
            (1280, 720, "rgb8"),
            (1001, 777, "bgra8"),
            (64, 48, "bgr8"),
        ]:
            image = toy.picture(("red", 0, 0), ("blue", 7, 7), ("green", 3, 2), width=width, height=height)
            pixels = {"bgr8": image, "rgb8": image[..., ::-1].copy(), "bgra8": cv2.cvtColor(image, cv2.COLOR_BGR2BGRA)}
            frame = Frame.from_buffer(pixels[encoding], width, height, pixels[encoding].strides[0], encoding)
            (found,) = detector.detect([frame])
            caplog.clear()
            actual = opencv(annotated_jpeg(frame, found, 0, Options(backend=backend)))
            expected = opencv(packed(draw(frame, found), cv2.IMWRITE_JPEG_QUALITY, 80))
            assert len(found) == 3 and not caplog.text
            assert cv2.blur(cv2.absdiff(actual, expected), (8, 8)).max() < 25


def test_the_cpu_decodes_into_the_memory_that_it_is_given():
    memory = np.empty(PICTURE.size, np.uint8)
    frame = decode_jpeg_frame(memoryview(JPEG), lambda size: memory[:size])
    assert np.shares_memory(frame.rows, memory) and np.array_equal(frame.to_bgr(), opencv(JPEG))
