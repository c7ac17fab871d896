"""Generated images, for checks that need more than they are given."""

import cv2
import numpy as np

from tkdnn_ros.frame import Frame, Pixels

_SIZES = ((640, 480), (848, 480), (480, 640), (641, 363))
_DISCS = 1500
_SMALLEST_RADIUS = 0.012
_LARGEST_RADIUS = 0.4


def sample_picture(seed: int, width: int = 1920, height: int = 1080) -> Pixels:
    """A BGR image of overlapping shapes, whose edges and spectrum are much like a photograph's.

    The seed sets its layout, brightness, contrast and tint.
    """
    random = np.random.default_rng(seed)
    tint = random.uniform(85, 145) + random.normal(0, 12, 3)
    contrast = random.uniform(35, 65)
    image = np.full((height, width, 3), tint, np.uint8)
    radii = np.minimum(_SMALLEST_RADIUS / np.sqrt(1 - random.random(_DISCS)), _LARGEST_RADIUS)
    for radius in radii:
        colour = tint + contrast * (random.normal() + random.normal(0, 0.3, 3))
        centre = random.random(2) * (width, height)
        axes = 2 * radius * random.uniform(0.5, 1.5, 2) * (width, height)
        shape = (centre.tolist(), axes.tolist(), random.uniform(0, 180))
        cv2.ellipse(image, shape, colour.clip(0, 255).tolist(), cv2.FILLED)
    return image


def made_up_frames(count: int) -> list[Frame]:
    """Generated frames that all differ, in mixed sizes."""
    return [Frame.from_array(sample_picture(seed, *_SIZES[seed % len(_SIZES)])) for seed in range(count)]
