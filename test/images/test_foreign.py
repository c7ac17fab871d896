"""Arrays of other libraries in host memory. Those on the GPU are in backends/tensorrt/test_device_frames.py."""

import weakref

import numpy as np
import pytest

from tkdnn_ros import Frame
from tkdnn_ros.errors import BadFrameError

pytestmark = pytest.mark.skipif(not hasattr(np.ndarray, "__dlpack__"), reason="needs numpy 1.22")
PICTURE = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("part", [np.s_[:], np.s_[3:9, 5:20], np.s_[::-1, ::2, ::-1]])
def test_a_host_array_is_read_through_dlpack(part):
    np.testing.assert_array_equal(Frame.from_array(OnlyDlpack(PICTURE[part])).to_bgr(), PICTURE[part])


def test_the_array_is_shared_and_lives_as_long_as_the_frame():
    array = PICTURE.copy()
    frame, alive = Frame.from_array(OnlyDlpack(array)), weakref.ref(array)
    assert np.shares_memory(frame.rows, array)
    del array
    assert alive() is not None
    del frame
    assert alive() is None


@pytest.mark.parametrize(("array", "message"), [(PICTURE / 255, "not uint8"), (PICTURE.T, r"shape \(3, 30, 20\)")])
def test_another_type_or_channels_first_is_refused(array, message):
    with pytest.raises(BadFrameError, match=message):
        Frame.from_array(OnlyDlpack(array))
