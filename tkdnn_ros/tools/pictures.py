"""Made-up pictures, for checks that need more than they are given."""

import cv2
import numpy as np

from tkdnn_ros.frame import Frame

_SIZES = ((640, 480), (848, 480), (480, 640), (641, 363))


def made_up_frames(count: int) -> list[Frame]:
    """Seeded, all different and of mixed sizes: shapes over a soft, grainy background."""
    return [_made_up_frame(seed) for seed in range(count)]


def _made_up_frame(seed: int) -> Frame:
    random = np.random.default_rng(seed)
    size = _SIZES[seed % len(_SIZES)]
    image = cv2.resize(random.integers(30, 200, (4, 5, 3), np.uint8), size, interpolation=cv2.INTER_CUBIC)
    for number in range(12):
        centre, reach = random.integers(size), random.integers(10, 110, 2)
        colour = random.integers(0, 256, 3).tolist()
        if number % 2:
            cv2.rectangle(image, (centre - reach).tolist(), (centre + reach).tolist(), colour, cv2.FILLED)
        else:
            cv2.ellipse(image, centre.tolist(), reach.tolist(), 15 * number, 0, 360, colour, cv2.FILLED)
    return Frame.from_array(cv2.add(image, random.integers(0, 12, image.shape, np.uint8)))
