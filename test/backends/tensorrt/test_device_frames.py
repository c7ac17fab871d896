"""Frames that need no copy by the CPU: CuPy's arrays, and the detector's pinned buffers."""

import weakref
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from support import toy
from support.boxes import assert_same_boxes
from tkdnn_ros import Detector, Frame
from tkdnn_ros.backends.interface import BatchItem
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import ENCODINGS

pytestmark = pytest.mark.gpu

_SLOW_COPY = """extern "C" __global__ void slow_copy(const char* source, char* target, int size) {
  for (const long long start = clock64(); clock64() - start < 100000000;) {}
  for (int at = threadIdx.x; at < size; at += blockDim.x) target[at] = source[at];
}"""


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module", params=["device", "mapped"])
def detector(request, toy_model, gpu_options):
    with Detector(toy_model, max_batch=4, frame_memory=request.param, **gpu_options) as opened:
        yield opened


def picture(number):
    return toy.picture(("red", number % 8, number // 8 % 8))


def assert_is(number, detections):
    np.testing.assert_allclose(detections.xyxy, [toy.box(number % 8, number // 8 % 8)], atol=0.5)


def test_overlapping_batches_mix_frames_in_every_kind_of_memory(detector, cupy):
    def pinned(image):
        buffer = detector.pinned_buffer(2, *image.shape)
        buffer[1] = image
        return buffer[1]

    def cropped(image):
        return cupy.asarray(np.pad(image, ((5, 0), (7, 0), (0, 0)), constant_values=255))[5:, 7:]

    kinds = [np.asarray, pinned, cupy.asarray, cropped, lambda image: OnlyInterface(cupy.asarray(image))]
    random, numbers = np.random.default_rng(0), count()
    batches = [random.integers(0, len(kinds), random.integers(1, 5)) for _ in range(100)]
    batches += [[kind] * 4 for kind in range(len(kinds)) for _ in range(6)]  # here only the addresses change
    started = [detector.submit([kinds[kind](picture(next(numbers))) for kind in batch]) for batch in batches]
    results = [detections for pending in started for detections in pending.result()]
    assert len(results) == next(numbers)
    for number, detections in enumerate(results):
        assert_is(number, detections)


@pytest.mark.parametrize("share", [lambda array: array, OnlyInterface])
def test_a_frame_is_read_only_after_its_stream_has_written_it(detector, cupy, share):
    source, target = cupy.asarray(picture(11)), cupy.asarray(picture(22))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        cupy.RawKernel(_SLOW_COPY, "slow_copy")((1,), (256,), (source, target, np.int32(source.size)))
        assert_is(11, detector.detect([share(target)])[0])


def test_an_array_is_held_for_as_long_as_its_batch(detector, cupy):
    array = OnlyInterface(cupy.asarray(picture(3)))
    pending, alive = detector.submit([array]), weakref.ref(array)
    del array
    assert alive() is not None
    assert_is(3, pending.result()[0])
    del pending
    assert alive() is None


def test_a_pinned_buffer_is_fetched_where_it_lies(detector):
    buffer = detector.pinned_buffer(2, 240, 320, 3)
    assert detector.backend._pins.hold(map(Frame.from_array, buffer))
    assert not detector.backend._pins.hold([Frame.from_array(buffer[0].copy())])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_each_encoding_gives_on_the_gpu_what_it_gives_in_host_memory(detector, cupy, encoding):
    step = 96 * ENCODINGS[encoding].pixel_bytes + 10
    data = np.random.default_rng(0).integers(0, 256, int(64 * step * ENCODINGS[encoding].plane_ratio), np.uint8)
    host, device = (Frame.from_buffer(each, 96, 64, step, encoding) for each in (data, cupy.asarray(data)))
    np.testing.assert_array_equal(device.to_bgr(), host.to_bgr())
    everything = replace(detector.nms_config, threshold=0)
    expected, actual = detector.submit_items([BatchItem(host, everything), BatchItem(device, everything)]).result()
    assert len(expected) and np.array_equal(actual.score, expected.score)


def test_the_cpu_backend_takes_an_array_on_the_gpu(toy_model, cupy):
    with Detector(toy_model, backend="cpu") as detector:
        assert_same_boxes(*detector.detect([cupy.asarray(picture(5))[8:, 8:], picture(5)[8:, 8:]]), pixels=0.001)


@pytest.mark.parametrize("share", [lambda array: array, OnlyInterface])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda array: array.astype("f4"), "not uint8"),
        (lambda array: array[..., ::-1], "Make it contiguous"),
        (lambda array: array[::-1], "Make it contiguous"),
        (lambda array: array.transpose(2, 0, 1), r"shape \(3, 240, 320\)"),
    ],
)
def test_an_array_that_the_kernel_cannot_read_is_refused(cupy, share, change, message):
    with pytest.raises(BadFrameError, match=message):
        Frame.from_array(share(change(cupy.asarray(picture(0)))))
