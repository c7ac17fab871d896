from dataclasses import replace

import cv2
import numpy as np
import pytest

from tkdnn_ros.drawing import id_colour
from tkdnn_ros.perception.objects import UNKNOWN_CLASS, Objects, Scene
from tkdnn_ros.tools.replay_video import draw_from_above, writing_video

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


def test_obstacles_are_points_and_the_view_holds_most_of_them():
    def is_white(picture, x, y, pixels_a_metre=40, ahead=4):
        return picture[round(200 - (x - ahead) * pixels_a_metre), round(300 - y * pixels_a_metre)].min() == 255

    def seen(*points):
        obstacles = np.float32([(x + 100, y + 50, 0.5) for x, y in points])
        return draw_from_above(replace(scene_of(), obstacles=obstacles), 600, 400)

    near = seen(*[(6.5, 2.5)] * 30, (30, 5), (np.nan, 1), (1e30, 0))
    assert is_white(near, 6.5, 2.5) and np.count_nonzero(near.min(axis=2) == 255) == 9
    assert is_white(seen((6.5, 2.5), (30, 5)), 30, 5, pixels_a_metre=10, ahead=16)


def test_an_unknown_object_is_an_outline_with_a_caption_only_while_it_moves():
    def seen(speed):
        scene = scene_of((6, 2, speed, 0, 2, 2, 0))
        scene.objects.class_id[:] = UNKNOWN_CLASS
        return draw_from_above(scene, 600, 400)

    assert shows(seen(0), 1, 7, 2) and not shows(seen(0), 1, 6.5, 2.5)
    assert [np.ptp(seen(speed)[:, 270:], axis=2).any() for speed in (0, 0.5)] == [False, True]


def top_tiles(path, cameras, fps, frames):
    """What the last tile shows in each picture. `frames` has a letter for each camera, a capital with a scene."""
    with writing_video(path, cameras, fps, from_above=True) as mosaic:
        for letter in frames:
            scene = scene_of((6, 2, 0, 0, 1, 1, 0)) if letter.isupper() else None
            mosaic.add(letter.lower(), np.full((400, 600, 3), 200, np.uint8), scene)
    video, shown = cv2.VideoCapture(str(path)), []
    while (picture := video.read()[1]) is not None:
        assert picture[:392, :592].mean() == pytest.approx(200, abs=2)
        tile = picture[:, 600:] if len(cameras) == 1 else picture[400:, :600]
        blue, _, red = np.median(tile, axis=(0, 1))
        shown.append("scene" if shows(tile, 1, 6, 2) else "silent" if red > 3 * blue else "?")
    return shown


def test_the_video_has_one_more_tile_which_shows_each_silent_round(tmp_path):
    assert top_tiles(tmp_path / "1.avi", "a", 30, "aAaA") == ["silent", "scene", "silent", "scene"]
    assert top_tiles(tmp_path / "2.avi", "ab", 30, "aB" + "a" + "aB" + "ab") == ["scene"] * 3 + ["silent"]


def test_a_scene_does_not_outlive_a_dead_camera(tmp_path):
    assert top_tiles(tmp_path / "v.avi", "ab", 4, "aBaaa") == ["scene", "scene", "silent", "silent"]
