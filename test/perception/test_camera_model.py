"""The camera model against OpenCV."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from tkdnn_ros.errors import GeometryError
from tkdnn_ros.perception.camera_model import CameraInfo, CameraModel
from tkdnn_ros.perception.optics import pixel_of

pytestmark = pytest.mark.filterwarnings("error")

K = np.array([[610.0, 0, 645], [0, 605, 355], [0, 0, 1]])
P = np.array([[560.0, 0, 630, 0], [0, 560, 362, 0], [0, 0, 1, 0]])
R = cv2.Rodrigues(np.array([0.02, -0.03, 0.01]))[0]
LENSES = {
    "plumb_bob": (-0.28, 0.09, 0.002, -0.001, -0.01),
    "rational_polynomial": (0.52, -2.7, 0.0006, -0.0003, 1.6, 0.4, -2.5, 1.5),
    "equidistant": (-0.01, 0.04, -0.04, 0.007),
}
PRISM_AND_TILT = (0.003, -0.001, -0.002, 0.0005, 0.02, -0.015)
POINTS = np.random.default_rng(0).uniform([-1, -0.6, 1], [1, 0.6, 1], (200, 3)) * np.linspace(0.5, 20, 200)[:, None]


def info_of(lens="plumb_bob", **changes):
    return replace(CameraInfo("eye", 1280, 720, lens, LENSES[lens], (*K.flat,), (*R.flat,), (*P.flat,)), **changes)


def project(model, points):
    turned = (np.asarray(points, float) - model.origin) @ model.rotation.T
    pixels = [pixel_of(model.optics[0], *point) for point in turned.reshape(-1, 3)]
    return np.reshape(pixels, (*turned.shape[:-1], 2))


def opencv_pixels(lens):
    reference = cv2.fisheye.projectPoints if lens == "equidistant" else cv2.projectPoints
    return reference(POINTS[:, None], np.zeros(3), np.zeros(3), K, np.array(LENSES[lens]))[0][:, 0]


@pytest.mark.parametrize("lens", LENSES)
def test_a_raw_picture_agrees_with_opencv_both_ways(lens):
    model = CameraModel.of(info_of(lens), 1280, 720, is_rectified=False)
    assert project(model, POINTS) == pytest.approx(opencv_pixels(lens), abs=1e-6)
    assert model.rays(opencv_pixels(lens)) == pytest.approx(POINTS / POINTS[:, 2:], abs=1e-4)
    assert model.matrix == pytest.approx(K)


@pytest.mark.parametrize("lens", LENSES)
def test_a_rectified_picture_agrees_with_opencvs_rectification(lens):
    rectify = cv2.fisheye.initUndistortRectifyMap if lens == "equidistant" else cv2.initUndistortRectifyMap
    raw_pixels = np.dstack(rectify(K, np.array(LENSES[lens]), R, P, (1280, 720), cv2.CV_32FC1))[::40, ::40]
    pixels = np.dstack(np.meshgrid(range(0, 1280, 40), range(0, 720, 40)))
    raw, rectified = (CameraModel.of(info_of(lens), 1280, 720, is_rectified) for is_rectified in (False, True))
    assert project(raw, rectified.rays(pixels)) == pytest.approx(raw_pixels, abs=1e-3)
    assert project(rectified, 3 * rectified.rays(pixels)) == pytest.approx(pixels, abs=1e-6)


@pytest.mark.parametrize("is_rectified", [False, True])
@pytest.mark.parametrize("baseline", [0.12, 120])
def test_a_baseline_holds_for_raw_pictures_too_and_may_be_in_millimetres(baseline, is_rectified):
    second = P - [[0, 0, 0, 560 * baseline], [0] * 4, [0] * 4]
    model = CameraModel.of(info_of(p=(*second.flat,)), 1280, 720, is_rectified)
    assert R @ model.origin == pytest.approx([0.12, 0, 0])


def test_the_second_camera_of_a_stereo_pair_is_shifted_by_its_baseline():
    second = P - [[0, 0, 0, 560 * 0.12], [0] * 4, [0] * 4]
    model = CameraModel.of(info_of(p=(*second.flat,), r=(*np.eye(3).flat,)), 1280, 720, is_rectified=True)
    projected = np.column_stack([POINTS, np.ones(len(POINTS))]) @ second.T
    assert project(model, POINTS) == pytest.approx(projected[:, :2] / projected[:, 2:])
    assert model.origin == pytest.approx([0.12, 0, 0])


@pytest.mark.parametrize("is_rectified", [False, True])
def test_binning_and_a_region_of_interest_follow_ros(is_rectified):
    whole = CameraModel.of(info_of(), 1280, 720, is_rectified)
    part = CameraModel.of(info_of(binning=(2, 4), roi=(100, 60, 800, 400)), 400, 100, is_rectified)
    assert project(part, POINTS) * [2, 4] + [100, 60] == pytest.approx(project(whole, POINTS))


@pytest.mark.parametrize("size", [(640, 360), (848, 480), (1920, 1080)])
def test_a_scaled_copy_agrees_with_opencvs_resize(size):
    places = cv2.resize(np.dstack(np.meshgrid(np.arange(1280.0), np.arange(720.0))), size)
    whole, scaled = CameraModel.of(info_of(), 1280, 720, False), CameraModel.of(info_of(), *size, False)
    assert project(whole, scaled.rays([[100, 200]]))[0] == pytest.approx(places[200, 100], abs=0.01)


@pytest.mark.parametrize("count", [12, 14])
def test_thin_prism_and_tilt_agree_with_opencv_both_ways(count):
    d = (LENSES["rational_polynomial"] + PRISM_AND_TILT)[:count]
    model = CameraModel.of(info_of("rational_polynomial", d=d), 1280, 720, False)
    pixels = cv2.projectPoints(POINTS, np.zeros(3), np.zeros(3), K, np.array(d))[0][:, 0]
    assert project(model, POINTS) == pytest.approx(pixels, abs=1e-6)
    assert model.rays(pixels) == pytest.approx(POINTS / POINTS[:, 2:], abs=1e-5)


def test_there_is_no_pixel_behind_the_camera_nor_in_the_picture_from_far_outside_it():
    model = CameraModel.of(info_of(d=(-0.3, 0, 0, 0, 0)), 1280, 720, False)
    folded = cv2.projectPoints(np.array([[1.7, 0, 1]]), np.zeros(3), np.zeros(3), K, np.array([-0.3, 0, 0, 0]))[0]
    assert abs(folded[0, 0, 0] - 645) < 200
    assert project(model, [[1.7, 0, 1]])[0, 0] > 1200
    assert project(model, [[4, 0, 1]])[0, 0] > 1280
    assert np.isnan(project(model, [[0, 0, -1], [1, 1, 0]])).all()


@pytest.mark.parametrize(
    ("lens", "d"),
    [
        ("plumb_bob", (0.11, -0.29, -0.005, -0.002, 0)),
        ("plumb_bob", (-0.35, 0.15, 0, 0, -0.035)),
        ("plumb_bob", (0.2, -0.5, 0.004, 0.003, -0.4)),
        ("rational_polynomial", (0.1, 0, 0.001, 0, 0, 0, 0, -0.9)),  # a pole
        ("rational_polynomial", (0.11, -0.29, 0.001, 0, 0, 0, 0, 0, *PRISM_AND_TILT)),
        ("equidistant", (0.05, -0.2, 0, -0.05)),
    ],
)
def test_a_polynomial_that_turns_back_still_gives_each_pixel_its_own_direction(lens, d):
    model = CameraModel.of(info_of(lens, d=d), 1280, 720, False)
    pixels = np.dstack(np.meshgrid(np.linspace(0, 1279, 81), np.linspace(0, 719, 46)))
    directions = model.directions(pixels)
    assert project(model, directions) == pytest.approx(pixels, abs=0.02)
    assert (np.diff(np.arctan2(directions[..., 0], directions[..., 2]), axis=1) > 0).all()
    assert 35 < np.degrees(np.arccos(directions[0, 0, 2])) < 80
    reference = cv2.fisheye.projectPoints if lens == "equidistant" else cv2.projectPoints
    inner = POINTS * [0.5, 0.5, 1]
    expected = reference(inner[:, None], np.zeros(3), np.zeros(3), K, np.array(d))[0][:, 0]
    assert project(model, inner) == pytest.approx(expected, abs=1e-6)


def test_a_pole_that_all_but_cancels_a_zero_does_not_end_the_polynomial():
    d = (-10.2001, 2.0, 0, 0, 0, -10.0, 0, 0)  # near a radius of 0.316, and otherwise 1 - 0.2 r^2
    outer = np.array([[0.6, 0.2, 1], [-0.8, 0.3, 1]])
    pixels = cv2.projectPoints(outer, np.zeros(3), np.zeros(3), K, np.array(d))[0][:, 0]
    model = CameraModel.of(info_of("rational_polynomial", d=d), 1280, 720, False)
    assert model.rays(pixels) == pytest.approx(outer, abs=1e-4)


def test_a_fisheye_may_look_backwards():
    model = CameraModel.of(info_of("equidistant", d=(0,) * 4, k=(300, 0, 640, 0, 300, 360, 0, 0, 1)), 1280, 720, False)
    assert model.directions([[640 + 300 * 1.7, 360]])[0] == pytest.approx([np.sin(1.7), 0, np.cos(1.7)])
    assert project(model, [[np.sin(1.7), 0, np.cos(1.7)]])[0] == pytest.approx([640 + 300 * 1.7, 360])
    assert np.isnan(model.rays([[640 + 300 * 1.7, 360]])).all()


def pinhole(fx, fy, cx, cy):
    return {"k": (fx, 0, cx, 0, fy, cy, 0, 0, 1)}


@pytest.mark.parametrize(
    "k", [(600, 600, 640, 150), (600, 600, 380, 350), (600, 600, 740, 420), (9000, 9000, 640, 360)]
)
def test_a_crop_a_shifted_lens_and_a_long_lens_are_taken(k):
    assert CameraModel.of(info_of(**pinhole(*k)), 1280, 720, False).rays([k[2:]])[0] == pytest.approx([0, 0, 1])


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
        ({"d": (0.1,) * 15}, False, "bad_camera_info"),
        (pinhole(1, 1, 640, 360), False, "not_calibrated"),
        (pinhole(35, 35, 640, 360), False, "not_calibrated"),
        (pinhole(600, 150, 640, 360), False, "not_calibrated"),
        (pinhole(600, 600, 0, 0), False, "bad_camera_info"),
        (pinhole(600, 600, 640, 900), False, "bad_camera_info"),
        (pinhole(277, 277, 160, 120), False, "bad_camera_info"),
        (pinhole(610, 610, 424, 240), False, "bad_camera_info"),
        (pinhole(900, 900, 960, 540), False, "bad_camera_info"),
        (pinhole(900, 900, 642, 478), False, "bad_camera_info"),
        ({"p": (560, 0, 630, -560 * 6, *P.flat[4:])}, True, "bad_camera_info"),
        ({"p": (560, 0, 630, np.nan, *P.flat[4:])}, False, "bad_camera_info"),
        ({"width": 640, "height": 480}, False, "bad_camera_info"),
        ({"binning": (5000, 5000)}, False, "bad_camera_info"),
    ],
)
def test_a_calibration_that_cannot_be_used_is_refused(changes, is_rectified, cause):
    with pytest.raises(GeometryError, match=r"[Cc]alibrate the camera") as error:
        CameraModel.of(info_of(**changes), 1280, 720, is_rectified)
    assert error.value.cause == cause
