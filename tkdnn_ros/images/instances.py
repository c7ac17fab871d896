"""A frame's masks as one image, in which the value k stands for mask k - 1, and 0 for none."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.images.masks import Masks, Patch


def painted(masks: Masks, values: NDArray[Any], elsewhere: int) -> NDArray[Any]:
    """An image with each mask's value on its pixels. Where masks overlap, the earlier one shows."""
    image = np.full(masks.shape[1:], elsewhere, values.dtype)
    for patch, value in zip(masks.patches[::-1], values[::-1], strict=True):
        np.copyto(image[patch.place], value, where=patch.pixels())
    return image


def instances_of(masks: Masks) -> NDArray[np.uint16]:
    """The image of the masks' numbers."""
    return painted(masks, np.arange(1, len(masks) + 1, dtype=np.uint16), 0)


def masks_of(instances: NDArray[np.uint16], count: int) -> Masks:
    """What such an image shows of each of its masks. One that is wholly covered is empty."""
    from scipy.ndimage import find_objects  # scipy is slow to import

    places = [place or np.s_[0:0, 0:0] for place in find_objects(instances, count)] if count else []
    patches = (Patch.of(instances[at] == number, at[1].start, at[0].start) for number, at in enumerate(places, 1))
    return Masks(patches, *instances.shape)
