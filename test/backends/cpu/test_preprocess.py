import cv2
import numpy as np
import pytest

from tkdnn_ros.backends.cpu import preprocess_frame
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.model import Preprocess

IMAGE = np.random.default_rng(0).integers(0, 256, (75, 131, 3), np.uint8)


@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_stretch_equals_opencvs_blob(channels):
    preprocess = Preprocess(64, 48, channels=channels, scale=1.0, mean=(10, 20, 30), std=(128,))
    blob = cv2.dnn.blobFromImage(IMAGE, 1 / 128, (64, 48), (10, 20, 30), swapRB=channels == "rgb")
    np.testing.assert_allclose(preprocess_frame(Frame.from_array(IMAGE), preprocess), blob[0], atol=1e-6)


@pytest.mark.parametrize(
    ("resize", "size", "inside"),
    [
        ("letterbox", (131, 75), np.s_[13:50, :]),  # 36.6 rows round to 37, and 13.5 above floor to 13
        ("letterbox", (75, 131), np.s_[:, 13:50]),
        ("letterbox_top_left", (131, 75), np.s_[:36, :]),
        ("letterbox", (4000, 1), np.s_[31:32, :]),
    ],
)
def test_letterbox_keeps_the_shape_and_pads_the_rest(resize, size, inside):
    white = Frame.from_array(np.full(size[::-1], 255, np.uint8))
    expected = np.full((64, 64), 114.0)
    expected[inside] = 255
    np.testing.assert_array_equal(preprocess_frame(white, Preprocess(64, 64, resize, "gray", scale=1.0)), [expected])


def test_a_half_precision_target_gets_the_rounded_values():
    frame, preprocess = Frame.from_array(IMAGE), Preprocess(64, 64, "letterbox")
    half = preprocess_frame(frame, preprocess, out=np.empty(preprocess.shape, np.float16))
    np.testing.assert_array_equal(half, preprocess_frame(frame, preprocess).astype(np.float16))
