"""Runs, medians and the summaries of maps, against numpy on each pixel."""

from dataclasses import replace

import numpy as np
import pytest

from tkdnn_ros.detections import NO_CLASS, Detections, class_shares, depth_span
from tkdnn_ros.images.maps import median, runs_of

SHAPES = [(1, 1), (1, 2), (7, 1), (3, 70), (300, 211)]


def blocks(shape, seed, values=4):
    """A map of random values, in blocks of 5 by 9 pixels."""
    coarse = np.random.default_rng(seed).integers(values, size=shape, dtype=np.uint8)
    return coarse.repeat(5, 0).repeat(9, 1)[: shape[0], : shape[1]]


@pytest.mark.parametrize("shape", SHAPES)
def test_runs_give_their_maps_back_and_stay_in_their_rows(shape):
    maps = blocks(shape, 1), np.roll(blocks(shape, 2), 4, axis=1)
    starts, lengths, values = runs_of(*maps)
    for pixels, of_runs in zip(maps, values, strict=True):
        np.testing.assert_array_equal(of_runs.repeat(lengths), pixels.ravel())
    np.testing.assert_array_equal(starts // shape[1], (starts + lengths - 1) // shape[1])
    assert len(starts) == shape[0] + np.count_nonzero(np.diff(maps[0]) | np.diff(maps[1]))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 101, 4096, 100_000, 100_001])
def test_the_median_is_exact(size):
    noise = np.random.default_rng(size).lognormal(size=size).astype(np.float32)
    halves = (np.arange(size) < size // 2).astype(np.float32)
    for values in (noise, np.sort(noise), noise.round(), halves, np.ones_like(noise)):
        kept = values.copy()
        assert median(values) == np.median(values.astype(float))
        np.testing.assert_array_equal(values, kept)


@pytest.mark.parametrize("stray", [-1e6, 1e6])
def test_the_median_is_exact_when_its_sample_misleads(monkeypatch, stray):
    monkeypatch.setattr("tkdnn_ros.images.maps._SAMPLE_PLACES", np.linspace(0, 0.001, 4096))
    values = np.arange(10_000, dtype=np.float32)
    values[:20] = stray
    assert median(values) == np.median(values)


@pytest.mark.parametrize("shape", SHAPES)
def test_class_shares_go_by_name_and_leave_out_pixels_of_no_class(shape):
    pixels = np.uint8([0, 1, 2, NO_CLASS])[blocks(shape, 3)]
    shares = class_shares(replace(Detections.none(("road", "car", "road", "sky")), class_map=pixels))
    expected = {"road": np.isin(pixels, [0, 2]).mean(), "car": (pixels == 1).mean()}
    assert shares == pytest.approx({name: share for name, share in expected.items() if share}, abs=1e-7)


@pytest.mark.parametrize("unknown", [[], [np.nan], [np.nan, np.inf]])
def test_a_depth_span_is_that_of_the_finite_pixels(unknown):
    depth = np.random.default_rng(0).uniform(1, 50, (120, 160)).astype(np.float32)
    for row, value in enumerate(unknown):
        depth[row::3] = value
    known = np.ma.masked_invalid(depth)
    expected = {"min": known.min(), "median": np.ma.median(known), "max": known.max()}
    assert depth_span(replace(Detections.none(), depth=depth)) == pytest.approx(expected, rel=5e-5)
