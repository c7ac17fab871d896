"""How far a sensor saw in each direction."""

import numpy as np
import pytest

from support.ray_cast import pose_of
from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.poses import inverse_pose
from tkdnn_ros.perception.range_image import RangeImage, clearance, nearest_ranges


@compiled
def clearance_of(image, points):
    return clearance(image, points, False)


@pytest.mark.parametrize("axis", [0, 1])
def test_no_direction_is_rounded_onto_the_rim_whose_neighbours_lie_outside_the_array(axis):
    edge = 2 * np.arctan(72 * 0.01 / 2)  # of the last bin inside the rim
    angles = edge + np.linspace(-2e-6, 2e-6, 2000)
    points = np.zeros((3, len(angles)), np.float32)
    points[axis] = np.sin(angles)
    points[2] = np.cos(angles)
    is_read = np.isfinite(nearest_ranges(points, np.zeros(len(angles), bool), (146, 146)))
    assert is_read.any(axis=axis).nonzero()[0].tolist() == [144]


def test_the_sensors_place_is_not_rounded_far_from_the_origin():
    pose = pose_of((512_345.3, 5_412_345.2, 0))  # as in UTM, where float32 has steps of 0.5 m
    image = RangeImage(np.full((146, 146), 4, np.float32), inverse_pose(pose), 1)
    points = np.array([[512_345, 5_412_346, 2], [512_346, 5_412_344.5, 3]], np.float32)
    expected = 4 - np.linalg.norm(points - pose[:3, 3], axis=1)
    assert clearance_of(image, points) == pytest.approx(expected, abs=1e-5)
