"""Frames that show nothing of the scene."""

import numpy as np
import pytest

from tkdnn_ros import Frame
from tkdnn_ros.frame import ENCODINGS, Layout
from tkdnn_ros.images.view import sample_pixels
from tkdnn_ros.options import PipelineOptions
from tkdnn_ros.pipeline.stages import ImageHealth


def frame_of(grey, name):
    """A grey picture in an encoding, written without the product's tables of offsets."""
    encoding = ENCODINGS[name]
    neutral = np.full_like(grey, 128)
    if encoding.layout is Layout.YUV422:
        rows = np.dstack([neutral, grey] if name in ("yuv422", "uyvy") else [grey, neutral])
    elif encoding.plane_ratio > 1:
        rows = np.vstack([grey, neutral, neutral])[: int(len(grey) * encoding.plane_ratio)]
    else:
        rows = np.dstack([grey] * (encoding.pixel_bytes // encoding.sample_bytes))
        rows[..., 3:] = 255
        rows = rows.astype("<u2") * 256 + 99 if encoding.sample_bytes == 2 else rows
    return Frame.from_buffer(rows.tobytes(), 64, 48, 64 * encoding.pixel_bytes, name)


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_condition_in_each_encoding(name):
    random, judge = np.random.default_rng(0), ImageHealth()

    def condition(mean, spread, seconds=0, grey=None):
        grey = random.normal(mean, spread, (48, 64)).clip(0, 255).astype(np.uint8) if grey is None else grey
        return judge.judge(sample_pixels(frame_of(grey, name), (0, 0, 64, 48)), seconds, PipelineOptions())

    assert [condition(6, 3), condition(252, 5), condition(90, 2), condition(40, 15)] == [
        "dark",
        "washed_out",
        "covered",
        "",
    ]
    still = random.integers(0, 255, (48, 64), np.uint8)
    assert [condition(0, 0, seconds, still) for seconds in (5, 6.9, 7.1, 1)] == ["", "", "frozen", ""]


def test_each_check_can_be_turned_off():
    off, judge = PipelineOptions(dark_level=0, bright_level=255, min_contrast=0, frozen_s=0), ImageHealth()
    assert {judge.judge(np.full(384, level, np.uint8), now, off) for level in (0, 255) for now in (0, 9)} == {""}
