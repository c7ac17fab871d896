import cv2
import numpy as np
import pytest

from tkdnn_ros.drawing import id_colour
from tkdnn_ros.perception.objects import Objects
from tkdnn_ros.perception.scene import Scene
from tkdnn_ros.tools.replay.top_view import draw_from_above
from tkdnn_ros.tools.replay.video import writing_video

LOOKING_ALONG_X = np.array([[0, 0, 1, 100], [-1, 0, 0, 50], [0, -1, 0, 1], [0, 0, 0, 1.0]])


def scene_of(*rows):
    """Each row is x and y from the camera, the velocity's x and y, the length, the width and the heading."""
    x, y, vx, vy, length, width, heading = np.array(rows, float).reshape(-1, 7).T
    ones = np.ones_like(x)
    objects = Objects(
        id=np.arange(1, len(x) + 1),
        class_id=np.zeros(len(x), np.int32),
        score=ones,
        position=np.column_stack([x + 100, y + 50, ones]),
        velocity=np.column_stack([vx, vy, 0 * ones]),
        size=np.column_stack([length, width, ones]),
        heading=heading,
        covariance=ones[:, None, None] * np.eye(3),
        labels=("person",),
    )
    return Scene(0, "odom", objects, {"front": LOOKING_ALONG_X})


def shows(picture, number, x, y, pixels_a_metre=40, ahead=4):
    column, row = round(300 - y * pixels_a_metre), round(200 - (x - ahead) * pixels_a_metre)
    return np.abs(picture[row, column].astype(int) - id_colour(number)).max() < 40


def test_objects_lie_where_they_are_with_their_outline_and_a_seconds_way():
    picture = draw_from_above(scene_of((6, 2, -1, 1, 0.5, 0.5, 0), (3, -3, 0, 0, 3, 0.5, np.pi / 4)), 600, 400)
    assert shows(picture, 1, 6, 2) and shows(picture, 1, 5.1, 2.9) and not shows(picture, 1, 4.8, 3.2)
    assert shows(picture, 2, 2.1, -3.9) and shows(picture, 2, 3.9, -2.1) and not shows(picture, 2, 2.1, -2.1)
    grid = np.flatnonzero(picture[395, :, 0] > 40)
    assert grid.tolist() == list(range(20, 600, 40))
    assert picture[360, 300].min() > 150 and picture[335, 300].min() > 150  # the camera's wedge


def test_the_view_widens_for_a_far_object_and_outlives_an_absurd_one():
    assert shows(draw_from_above(scene_of((30, 5, 0, 0, 4, 2, 0)), 600, 400), 1, 30, 5, pixels_a_metre=10, ahead=16)
    absurd, empty = (draw_from_above(scene_of(*rows), 600, 400) for rows in ([(1e12, 0, 1e9, 0, 1, 1, 0)], []))
    assert np.ptp(absurd, axis=2).max() == np.ptp(empty, axis=2).max() == 0  # nothing in colour


def test_the_video_has_one_more_tile_which_goes_dark_once_scenes_stop(tmp_path):
    with writing_video(tmp_path / "v.avi", ["front"], 4, from_above=True) as mosaic:
        for scene in (None, scene_of((6, 2, 0, 0, 1, 1, 0)), None, None, None):
            mosaic.add("front", np.full((400, 600, 3), 200, np.uint8), scene)
    video = cv2.VideoCapture(str(tmp_path / "v.avi"))
    pictures = [video.read()[1] for _ in range(5)]
    assert [shows(picture[:, 600:], 1, 6, 2) for picture in pictures] == [False, True, True, True, False]
    assert pictures[-1][:, :600].mean() == pytest.approx(200, abs=2) and pictures[-1][:, 608:].max() < 5
