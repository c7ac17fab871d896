"""Packed masks, against plain arrays and pycocotools."""

import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from scipy.ndimage import find_objects

from tkdnn_ros.images.masks import Masks, Patch, coco_rles, masks_of


def speckles(height, width, share=0.5):
    return np.random.default_rng(height * width).random((height, width)) < share


@pytest.mark.parametrize("share", [0, 0.0005, 0.5, 0.9995, 1])
@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (300, 211)])
def test_run_lengths_are_those_of_pycocotools(shape, share):
    mask = speckles(*shape, share)
    expected = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    (actual,) = coco_rles(Masks([Patch.of(mask)], *shape))
    assert actual == {"size": list(shape), "counts": expected["counts"].decode()}
    np.testing.assert_array_equal(coco_mask.decode(json.loads(json.dumps(actual))), mask)


@pytest.mark.parametrize("rotate", [0, 90])
def test_run_lengths_count_the_frame_around_a_patch(rotate):
    places = [(speckles(9, 33), 5, 3), (speckles(40, 40, 1), 40, 0), (speckles(7, 7), 73, 33), (speckles(0, 0), 9, 9)]
    masks = Masks([Patch.of(*each)._replace(rotate=rotate) for each in places], 40, 80)
    expected = [coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode() for mask in masks]
    assert [each["counts"] for each in coco_rles(masks)] == expected
    assert coco_rles(masks[:0]) == []


def test_masks_read_as_the_array_that_they_stand_for():
    expected, patches = np.zeros((5, 40, 80), bool), []
    for row, width in enumerate((0, 1, 31, 32, 65)):
        expected[row, row : row + 9, 7 : 7 + width] = pixels = speckles(9, width)
        patches.append(Patch.of(pixels, 7, row))
    masks = Masks(patches, 40, 80)
    for index in (4, -2, slice(1, None, 2), [3, 0, 3], np.arange(5) > 2, (4, slice(3, 9))):
        np.testing.assert_array_equal(masks[index], expected[index])
    np.testing.assert_array_equal(list(masks), expected)
    np.testing.assert_array_equal(Masks([Patch.union(patches)], 40, 80)[0], expected.any(axis=0))
    assert np.asarray(masks[:0]).shape == (0, 40, 80)


@pytest.mark.parametrize("share", [0, 0.002, 0.5, 1])
@pytest.mark.parametrize("shape", [(1, 1), (9, 1), (3, 70), (60, 45)])
def test_masks_from_an_image_of_instances_are_as_small_as_they_can_be(shape, share):
    instances = (np.random.default_rng(1).choice([1, 2, 5, 300], shape) * speckles(*shape, share)).astype(np.uint16)
    masks = masks_of(instances, 301)
    np.testing.assert_array_equal(masks, instances == np.arange(1, 302)[:, None, None])
    places = [place or np.s_[0:0, 0:0] for place in find_objects(instances, 301)]
    assert [patch.place for patch in masks.patches] == places
