"""The GPU's drawing against OpenCV's."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from support.encodings import encode
from tkdnn_ros import Detections, Frame
from tkdnn_ros.backends.tensorrt.annotator import Annotator
from tkdnn_ros.drawing import draw, figure_of
from tkdnn_ros.frame import DeviceFrame
from tkdnn_ros.perception.matching import bounds
from tkdnn_ros.system.cuda_driver import ImagePool, call, primary_context

pytestmark = pytest.mark.gpu

RANDOM = np.random.default_rng(0)
WIDTH, HEIGHT = 1002, 562
PICTURE = cv2.resize(RANDOM.integers(0, 256, (9, 16, 3), np.uint8), (WIDTH, HEIGHT))


def scattered(count):
    corners = RANDOM.uniform(0, (WIDTH, HEIGHT), (count, 2))
    xyxy = np.hstack([corners, np.minimum(corners + RANDOM.uniform(5, 200, (count, 2)), (WIDTH, HEIGHT))])
    scores = np.linspace(1, 0.3, count, dtype=np.float32)
    return Detections(xyxy.astype(np.float32), scores, np.zeros(count, np.int32), ("cat",), track_id=np.arange(count))


TURNED = np.array([(200, 200, 150, 60, 0.4), (990, 550, 90, 40, -1)], np.float32)
RESULTS = {
    "none": scattered(0),
    "few": scattered(5),
    "crowd": scattered(300),
    "keypoints": replace(scattered(2), keypoints=RANDOM.uniform((-50, -50, 0), (WIDTH, HEIGHT, 1.5), (2, 17, 3))),
    "oriented": replace(scattered(2), xyxy=bounds(TURNED), xywhr=TURNED),
}


def drawn_on_gpu(frame, found, folder, is_on_gpu):
    with primary_context(0):
        pool = ImagePool(0)
        if is_on_gpu:
            rows = pool.lend(*frame.rows.shape)
            call("cuMemcpyHtoD_v2", rows.address, frame.rows.ctypes.data, frame.rows.size)
            frame = DeviceFrame(rows, WIDTH, HEIGHT, frame.encoding)
        canvas = pool.lend(HEIGHT, 3 * WIDTH)
        annotator = Annotator(0, [folder])
        assert annotator.takes(frame)
        annotator.draw(frame, figure_of(PICTURE, found), canvas, 0)
        return canvas.download(range(HEIGHT), 3 * WIDTH).reshape(PICTURE.shape)


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.parametrize(
    ("encoding", "is_on_gpu"), [("rgb8", False), ("yuv422", False), ("bayer_rggb8", False), ("nv12", True)]
)
def test_it_draws_what_opencv_does_but_for_the_edges_of_slanted_lines(name, encoding, is_on_gpu, gpu_options):
    fields = encode(PICTURE, encoding)
    frame = Frame.from_buffer(fields["data"], WIDTH, HEIGHT, fields["step"], encoding)
    actual = drawn_on_gpu(frame, RESULTS[name], gpu_options["engine_dir"], is_on_gpu)
    expected = draw(frame, RESULTS[name])
    is_drawn = (expected != frame.to_bgr()).any(axis=2)
    is_wrong = cv2.absdiff(actual, expected).max(axis=2) > np.where(is_drawn, 40, 0)
    assert is_wrong.sum() <= (0.1 if name == "keypoints" else 0.01) * is_drawn.sum()
    assert not cv2.erode(is_wrong.view(np.uint8), np.ones((3, 3), np.uint8)).any()
