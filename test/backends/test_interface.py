"""Views and selections for each slot of a batch, against OpenCV's own turning and the toy model's known boxes."""

import cv2
import numpy as np
import pytest

from support import toy
from tkdnn_ros import Detector, Frame, Options
from tkdnn_ros.backends.interface import BatchItem, NmsConfig
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.images.view import View

BACK = {0: None, 90: cv2.ROTATE_90_COUNTERCLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_CLOCKWISE}


@pytest.fixture(scope="module", params=["cpu", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def detector(request, toy_model, gpu_options):
    with Detector(toy_model, **{**gpu_options, "backend": request.param}, max_batch=4) as detector:
        yield detector


def test_each_view_finds_its_square_where_it_lies_in_the_frame(detector):
    items, expected = [], []
    for turn, back in BACK.items():
        upright = toy.picture(("red", 1, 2))
        mounted = upright if back is None else cv2.rotate(upright, back)
        picture = cv2.copyMakeBorder(mounted, 17, 50, 101, 9, cv2.BORDER_CONSTANT, value=toy.BGR["blue"])
        x, y, width, height = cv2.boundingRect(picture[..., 2])
        expected.append([[x, y, x + width, y + height]])
        items.append(
            BatchItem(Frame.from_array(picture), detector.nms_config, View((101, 17, *mounted.shape[1::-1]), turn))
        )
    np.testing.assert_allclose([found.xyxy for found in detector.submit_items(items).result()], expected, atol=0.01)


def test_slots_that_share_a_frame_each_have_their_own_selection(detector):
    frame = Frame.from_array(toy.picture(("red", 1, 2), ("green", 5, 5)))
    choices = [Options(), Options(classes=("green",)), Options(threshold=1), Options(classes=("red",))]
    results = detector.submit_items([BatchItem(frame, NmsConfig.of(detector.model, each)) for each in choices]).result()
    assert [sorted(found.class_name) for found in results] == [["green", "red"], ["green"], [], ["red"]]


def test_a_crop_outside_the_frame_is_refused_and_harms_nothing(detector):
    frame = Frame.from_array(toy.picture(("red", 1, 2)))
    with pytest.raises(BadFrameError, match="not inside the 320x240 frame"):
        detector.submit_items([BatchItem(frame, detector.nms_config, View((300, 0, 21, 10)))])
    assert detector.detect([frame])[0].class_name == ["red"]
