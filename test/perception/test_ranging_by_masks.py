"""`measure` with masks, in ray-cast scenes where a box alone ranges the wrong thing."""

import numpy as np
import pytest

from support.ranging import FAR_WALL, locate
from support.ray_cast import Body, Camera, Lidar, box_of, cuboid
from tkdnn_ros.images.masks import Masks, Patch

pytestmark = pytest.mark.filterwarnings("error")

PERSON, UNKNOWN = (0.55, 0.4, 1.7), (np.nan,) * 3
CAMERA = Camera()
SENSORS = {
    "depth": CAMERA,
    "depth beside": Camera((0, 0.06, 1.02), size=(424, 320), focal=240),
    "lidar": Lidar((0, 0, 1.05)),
}
# Each has the parts of the object, what else is there, and the size of the object's class.
SCENES = {
    "a person behind a post": ([Body(6, 0, (0.4, 0.55, 1.7))], [Body(4.8, 0, (0.2, 0.28, 2.5))], PERSON),
    "a thin gate before a van": (
        [Body(4, y, (0.08, 0.08, 1.5)) for y in (-0.7, 0.7)] + [cuboid(4, 0, (0.08, 1.4, 0.08), lift=1.42)],
        [cuboid(7, 0, (1, 4, 2.5))],
        UNKNOWN,
    ),
}


def pixels_of(parts, others):
    return np.isin(CAMERA.owners([*parts, *others]), range(len(parts)))


def place(pixels, size, scan, mask=None):
    box = box_of(pixels)
    masks = None if mask is None else Masks([Patch.of(mask[box[1] : box[3], box[0] : box[2]], *box[:2])], *mask.shape)
    return locate([box], [size], CAMERA, scan, masks=masks)


@pytest.mark.parametrize("sensor", SENSORS)
@pytest.mark.parametrize("scene", SCENES)
def test_a_mask_finds_what_a_box_misses(scene, sensor):
    parts, others, size = SCENES[scene]
    pixels, scan = pixels_of(parts, others), SENSORS[sensor].scan([*parts, *others, FAR_WALL])
    by_box, by_mask = (place(pixels, size, scan, mask) for mask in (None, pixels))
    assert abs(by_box.position[0, 0] - parts[0].x) > 0.8
    # A body of unknown size is taken to be as deep as it is wide, which puts the gate's centre 0.7 m behind it.
    assert -0.15 < by_mask.position[0, 0] - parts[0].x < (0.15 if size is PERSON else 0.75) and by_mask.is_measured


def test_a_mask_that_spills_over_is_not_ranged_by_what_lies_where_its_class_would():
    child, wall = Body(3, 0, (0.25, 0.3, 0.9), lift=0.5), cuboid(5.8, 0, (0.2, 4, 3))
    pixels = pixels_of([child], [wall])
    spilt = pixels | np.roll(pixels, 4, axis=1)
    found = place(spilt, PERSON, CAMERA.scan([child, wall, FAR_WALL]), spilt)
    assert abs(found.position[0, 0] - child.x) < 0.25


@pytest.mark.parametrize("sensor", SENSORS)
def test_an_empty_mask_leaves_the_object_to_its_box(sensor):
    pixels, scan = pixels_of([Body(4, 1)], []), SENSORS[sensor].scan([Body(4, 1), FAR_WALL])
    by_box, by_mask = (place(pixels, PERSON, scan, mask) for mask in (None, pixels & False))
    assert by_mask.is_measured and np.array_equal(by_box.position, by_mask.position)


def test_a_mask_with_no_reading_is_ranged_from_the_ground():
    pixels = pixels_of([Body(5, 0)], [])
    found = place(pixels, PERSON, CAMERA.scan([Body(5, 0, is_glass=True), FAR_WALL]), pixels)
    assert not found.is_measured and abs(found.position[0, 0] - 5) < 0.4
