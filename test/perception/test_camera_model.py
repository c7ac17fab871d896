"""The camera model against OpenCV."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.camera_model import CameraInfo, CameraModel

pytestmark = pytest.mark.filterwarnings("error")

K = np.array([[610.0, 0, 645], [0, 605, 355], [0, 0, 1]])
P = np.array([[560.0, 0, 630, 0], [0, 560, 362, 0], [0, 0, 1, 0]])
R = cv2.Rodrigues(np.array([0.02, -0.03, 0.01]))[0]
LENSES = {
    "plumb_bob": (-0.28, 0.09, 0.002, -0.001, -0.01),
    "rational_polynomial": (0.52, -2.7, 0.0006, -0.0003, 1.6, 0.4, -2.5, 1.5),
    "equidistant": (-0.01, 0.04, -0.04, 0.007),
}
POINTS = np.random.default_rng(0).uniform([-1, -0.6, 1], [1, 0.6, 1], (200, 3)) * np.linspace(0.5, 20, 200)[:, None]


def info_of(lens="plumb_bob", **changes):
    return replace(CameraInfo("eye", 1280, 720, lens, LENSES[lens], (*K.flat,), (*R.flat,), (*P.flat,)), **changes)


def opencv_pixels(lens):
    project = cv2.fisheye.projectPoints if lens == "equidistant" else cv2.projectPoints
    return project(POINTS[:, None], np.zeros(3), np.zeros(3), K, np.array(LENSES[lens]))[0][:, 0]


@pytest.mark.parametrize("lens", LENSES)
def test_a_raw_picture_agrees_with_opencv_both_ways(lens):
    model = CameraModel.of(info_of(lens), 1280, 720, is_rectified=False)
    assert model.project(POINTS) == pytest.approx(opencv_pixels(lens), abs=1e-6)
    assert model.rays(opencv_pixels(lens)) == pytest.approx(POINTS / POINTS[:, 2:], abs=1e-4)
    assert model.matrix == pytest.approx(K)


@pytest.mark.parametrize("lens", LENSES)
def test_a_rectified_picture_agrees_with_opencvs_rectification(lens):
    rectify = cv2.fisheye.initUndistortRectifyMap if lens == "equidistant" else cv2.initUndistortRectifyMap
    raw_pixels = np.dstack(rectify(K, np.array(LENSES[lens]), R, P, (1280, 720), cv2.CV_32FC1))[::40, ::40]
    pixels = np.dstack(np.meshgrid(range(0, 1280, 40), range(0, 720, 40)))
    raw, rectified = (CameraModel.of(info_of(lens), 1280, 720, is_rectified) for is_rectified in (False, True))
    assert raw.project(rectified.rays(pixels)) == pytest.approx(raw_pixels, abs=1e-3)
    assert rectified.project(3 * rectified.rays(pixels)) == pytest.approx(pixels, abs=1e-6)


def test_the_second_camera_of_a_stereo_pair_is_shifted_by_its_baseline():
    second = P - [[0, 0, 0, 560 * 0.12], [0] * 4, [0] * 4]
    model = CameraModel.of(info_of(p=(*second.flat,), r=(*np.eye(3).flat,)), 1280, 720, is_rectified=True)
    projected = np.column_stack([POINTS, np.ones(len(POINTS))]) @ second.T
    assert model.project(POINTS) == pytest.approx(projected[:, :2] / projected[:, 2:])
    assert model.origin == pytest.approx([0.12, 0, 0])


@pytest.mark.parametrize("is_rectified", [False, True])
def test_binning_and_a_region_of_interest_follow_ros(is_rectified):
    whole = CameraModel.of(info_of(), 1280, 720, is_rectified)
    part = CameraModel.of(info_of(binning=(2, 4), roi=(100, 60, 800, 400)), 400, 100, is_rectified)
    assert part.project(POINTS) * [2, 4] + [100, 60] == pytest.approx(whole.project(POINTS))


@pytest.mark.parametrize("size", [(640, 360), (848, 480), (1920, 1080)])
def test_a_scaled_copy_agrees_with_opencvs_resize(size):
    places = cv2.resize(np.dstack(np.meshgrid(np.arange(1280.0), np.arange(720.0))), size)
    whole, scaled = CameraModel.of(info_of(), 1280, 720, False), CameraModel.of(info_of(), *size, False)
    assert whole.project(scaled.rays([[100, 200]]))[0] == pytest.approx(places[200, 100], abs=0.01)


def test_there_is_no_pixel_behind_the_camera_or_past_the_fold():
    model = CameraModel.of(info_of(d=(-0.3, 0, 0, 0, 0)), 1280, 720, False)
    folded = cv2.projectPoints(np.array([[1.7, 0, 1]]), np.zeros(3), np.zeros(3), K, np.array([-0.3, 0, 0, 0]))[0]
    assert 0 < folded[0, 0, 0] < 1280
    assert np.isnan(model.project([[1.7, 0, 1], [0, 0, -1], [1, 1, 0]])).all()
    assert np.isnan(model.rays([[1279, 0]])).all()


def test_a_fisheye_may_look_backwards():
    model = CameraModel.of(info_of("equidistant", d=(0,) * 4, k=(300, 0, 640, 0, 300, 360, 0, 0, 1)), 1280, 720, False)
    assert model.directions([[640 + 300 * 1.7, 360]])[0] == pytest.approx([np.sin(1.7), 0, np.cos(1.7)])
    assert np.isnan(model.rays([[640 + 300 * 1.7, 360]])).all()


@pytest.mark.parametrize(
    ("changes", "is_rectified", "matrix"),
    [
        ({"p": (0,) * 12}, True, K),
        ({"r": (0,) * 9}, True, P[:, :3]),
        ({"k": (0,) * 9, "d": ()}, False, P[:, :3]),
        ({"distortion_model": "", "d": (0,) * 5}, False, K),
        ({"distortion_model": "other"}, True, P[:, :3]),
        ({"width": 0, "height": 0}, False, K),
    ],
)
def test_what_drivers_leave_out_is_not_needed(changes, is_rectified, matrix):
    assert CameraModel.of(info_of(**changes), 1280, 720, is_rectified).matrix == pytest.approx(matrix)


@pytest.mark.parametrize(
    ("changes", "is_rectified", "cause"),
    [
        ({"k": (0,) * 9, "p": (0,) * 12}, False, "not_calibrated"),
        ({"k": (0,) * 9, "p": (0,) * 12}, True, "not_calibrated"),
        ({"d": (np.nan,) * 5}, False, "not_calibrated"),
        ({"p": (np.inf,) * 12}, True, "not_calibrated"),
        ({"r": (1,) * 9}, True, "not_calibrated"),
        ({"distortion_model": "double_sphere"}, False, "bad_camera_info"),
        ({"d": (0.1,) * 14}, False, "bad_camera_info"),
        ({"width": 640, "height": 480}, False, "bad_camera_info"),
        ({"binning": (5000, 5000)}, False, "bad_camera_info"),
    ],
)
def test_a_calibration_that_cannot_be_used_is_refused(changes, is_rectified, cause):
    with pytest.raises(GeometryError, match=r"[Cc]alibrate the camera") as error:
        CameraModel.of(info_of(**changes), 1280, 720, is_rectified)
    assert error.value.cause == cause
