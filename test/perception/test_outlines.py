"""The points that a costmap gets, against OpenCV's polygons."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy import ndimage

from support.random_objects import one_object, random_objects
from tkdnn_ros.perception import obstacles
from tkdnn_ros.perception.obstacles import MAX_OUTLINE_POINTS


def outline_points(objects, horizon_s):
    footprints = np.column_stack([objects.position, objects.size, objects.heading, objects.velocity])
    return obstacles.outline_points(footprints, float(horizon_s))


def covered(objects, horizon_s):
    """The convex polygon that the first object sweeps."""
    now = cv2.boxPoints((objects.position[0, :2], objects.size[0, :2], np.degrees(objects.heading[0])))
    return cv2.convexHull(np.float32([*now, *(now + objects.velocity[0, :2] * horizon_s)]))


def depths_in(polygon, points):
    return np.array([cv2.pointPolygonTest(polygon, point[:2], True) for point in points.tolist()])


@pytest.mark.parametrize("horizon_s", [0, 0.01, 1.5])
@pytest.mark.parametrize("seed", range(5))
def test_the_cells_of_a_costmap_close_around_all_that_is_swept(seed, horizon_s):
    objects = replace(random_objects(1, seed), velocity=np.random.default_rng(seed).normal(size=(1, 3)))
    points, polygon = outline_points(objects, horizon_s), covered(objects, horizon_s)
    assert depths_in(polygon, points).min() > -1e-4
    cells = np.floor(points[:, :2] / 0.05).astype(int)
    origin = cells.min(axis=0)
    grid = np.zeros(np.ptp(cells, axis=0) + 1, bool)
    grid[tuple((cells - origin).T)] = True
    reachable = (np.argwhere(~ndimage.binary_fill_holes(grid)) + origin + 0.5) * 0.05
    assert depths_in(polygon, reachable).max(initial=0) < 0.05


def test_a_robot_in_the_path_of_a_wide_object_has_points_inside_it():
    points = outline_points(one_object((0, 0, 1), (5, 0, 0), (4, 2, 1.5)), 2)
    for x in np.arange(2, 12, 0.1):
        assert (np.hypot(points[:, 0] - x, points[:, 1]) < 0.3).sum() >= 4


@pytest.mark.parametrize(("centre", "height", "z"), [(0.2, 0.4, 0.2), (2, 4, 0.3), (5, 1, 4.8)])
def test_the_points_are_low_on_the_object(centre, height, z):
    np.testing.assert_allclose(
        outline_points(one_object((0, 0, centre), (1, 0, 3), (1, 1, height)), 1)[:, 2], z, rtol=1e-6
    )


@pytest.mark.parametrize(("count", "scale"), [(2, 1e9), (30, 30), (1000, 1)])
def test_the_points_are_bounded(count, scale):
    objects = random_objects(count)
    points = outline_points(replace(objects, velocity=objects.velocity * scale), 10)
    assert MAX_OUTLINE_POINTS / 4 < len(points) <= MAX_OUTLINE_POINTS and np.isfinite(points).all()


def test_a_wild_object_does_not_thin_the_others():
    objects = random_objects(2)
    calm = outline_points(objects, 0)
    wild = outline_points(replace(objects, velocity=objects.velocity * 1e6), 1)
    standing = calm[depths_in(covered(objects, 0), calm) > -1e-4]
    assert len(standing) > 50 and set(map(tuple, standing)) <= set(map(tuple, wild))


def test_an_object_of_no_size_or_of_unknown_velocity_is_still_an_obstacle():
    points = outline_points(one_object((1, 2, 0), (np.nan, 0, 0), (0, 0, 0)), 1)
    assert set(map(tuple, points)) == {(1, 2, 0)}
