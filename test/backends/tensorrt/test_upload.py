"""Which rows go to the GPU, and the threads that copy them. These need no GPU."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tkdnn_ros.backends.interface import Upload
from tkdnn_ros.backends.tensorrt.kernels import CROP_PARAMS
from tkdnn_ros.backends.tensorrt.upload import RowCopier, RowCopy, crop_params, kind_of, plan_upload
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.view import View
from tkdnn_ros.models.model import Preprocess

sizes = st.tuples(st.integers(1, 700), st.integers(1, 700))


SOURCE = np.random.default_rng(0).integers(0, 256, (400, 3000), np.uint8)


@given(sizes, sizes, st.booleans())
@example((1920, 1080), (416, 416), False)
@example((1920, 1080), (416, 416), True)
@example((832, 832), (416, 416), False)  # OpenCV takes another path for exactly half
@example((8192, 3), (416, 416), False)
def test_the_taps_and_the_uploaded_rows_give_opencvs_resize(source, target, whole):
    image = np.random.default_rng(0).integers(0, 256, source[::-1], np.uint8)
    plan = plan_upload(Frame.from_array(image), Preprocess(*target), whole)
    columns, rows = plan.taps[: target[0]], plan.taps[target[0] :]

    sent = (image if whole else image[plan.rows]).astype(np.int32)
    across = sent[:, columns["first"]] * columns["first_weight"] + sent[:, columns["second"]] * columns["second_weight"]
    upper, lower = (rows[f"{side}_weight"][:, None] * (across[rows[side]] >> 4) >> 16 for side in ("first", "second"))

    np.testing.assert_array_equal((upper + lower + 2) >> 2, cv2.resize(image, target))


def test_only_the_rows_that_are_read_are_uploaded():
    plan = plan_upload(Frame.from_array(np.zeros((2160, 16, 3), np.uint8)), Preprocess(416, 416))
    assert plan.size == 2 * 416 * 16 * 3


@pytest.fixture(params=[1, 4])
def copier(request):
    copier = RowCopier(request.param)
    yield copier
    copier.close()


def test_each_copy_is_whole_when_it_is_reported(copier):
    for _ in range(20):
        copies = [RowCopy(SOURCE, np.arange(at, 400, 8), np.zeros((50, 3000), np.uint8), at) for at in range(8)]
        whole = {copy.offset: (copy.target == SOURCE[copy.offset :: 8]).all() for copy in copier.run(copies)}
        assert whole == dict.fromkeys(range(8), True)


def test_a_failed_copy_reaches_the_caller(copier):
    good, bad = (RowCopy(SOURCE, np.arange(5), np.zeros((rows, 3000), np.uint8), 0) for rows in (5, 4))
    with pytest.raises(ValueError, match="output array"):
        list(copier.run([good, bad]))


def test_a_crops_packed_parameters_have_the_kernels_layout():
    upload = Upload(SimpleNamespace(address=1 << 40), kind_of(Frame.from_array(SOURCE)))
    (params,) = np.frombuffer(crop_params(upload, View((10, 20, 64, 32), 90), Preprocess(16, 128)), CROP_PARAMS)
    assert params["frame"][["pixels", "width", "height", "is_sideways"]].item() == (1 << 40, 3000, 400, True)
    assert params["across"].item() == (2.0, 32, 51, -1, 0, 16)
    assert params["down"].item() == (0.5, 64, 10, 1, 0, 128)
