"""Masks that would drop the wrong boxes without a word. test_looks.py has those that work."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.images.view import IgnoreMask


def save(path, orientation):
    levels = np.zeros((120, 160), np.uint8)
    levels[80:, :60] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(levels).save(path, exif=exif)
    return path


@pytest.mark.parametrize("name", ["mask.jpg", "mask.png"])
def test_a_mask_that_viewers_show_turned_is_refused(tmp_path, name):
    boxes = np.float32([[0, 85, 55, 120], [105, 0, 160, 35]])
    assert IgnoreMask(save(tmp_path / name, orientation=1)).covers(boxes, 160, 120).tolist() == [True, False]
    with pytest.raises(TkdnnError, match="EXIF tag that turns it"):
        IgnoreMask(save(tmp_path / name, orientation=3))


def test_a_mask_that_is_white_paint_on_a_white_canvas_is_refused(tmp_path):
    Image.new("RGB", (160, 120), "white").save(tmp_path / "mask.png")
    with pytest.raises(TkdnnError, match="all white"):
        IgnoreMask(tmp_path / "mask.png")


def test_a_mask_of_zeros_and_ones_is_told_its_range(tmp_path):
    Image.fromarray(np.eye(120, 160, dtype=np.uint8)).save(tmp_path / "mask.png")
    with pytest.raises(TkdnnError, match="brightest pixel is 1 of 255"):
        IgnoreMask(tmp_path / "mask.png")
