"""Counts and ranks in maps, which have a value for each pixel of a frame, with few passes over the pixels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_SAMPLE_PLACES = np.sort(np.arange(4096) * 0.618034 % 1)  # steps of the golden section fall in with no map's columns
_MARGIN = 128  # samples: four standard deviations of the rank that the median has among them


class Runs(NamedTuple):
    """The stretches of a row along which some maps keep their values. A class map has far fewer of them than pixels."""

    starts: NDArray[np.intp]
    """The number of each one's first pixel, counted row by row."""
    lengths: NDArray[np.intp]
    values: list[NDArray[Any]]
    """For each map, its value in each run."""


def runs_of(*maps: NDArray[Any]) -> Runs:
    """The runs of maps of one shape. Each ends where any map changes, or with its row."""
    first, *others = pixels = [each.ravel() for each in maps]
    is_start = np.empty(first.size, bool)
    np.not_equal(first[1:], first[:-1], out=is_start[1:])
    for other in others:
        is_start[1:] |= other[1:] != other[:-1]
    is_start[:: maps[0].shape[1]] = True
    starts = np.flatnonzero(is_start)
    return Runs(starts, np.diff(starts, append=first.size), [each[starts] for each in pixels])


def median(values: NDArray[np.floating]) -> float:
    """The exact median of a flat array with no NaN. A sample tells which few values need to be put in order."""
    ranks = np.array([(values.size - 1) // 2, values.size // 2])
    sample = np.sort(values[(_SAMPLE_PLACES * values.size).astype(np.intp)])
    is_below = values < sample[len(sample) // 2 - _MARGIN]
    near = values[(values <= sample[len(sample) // 2 + _MARGIN]) & ~is_below]
    near_ranks = ranks - np.count_nonzero(is_below)
    if near_ranks[0] >= 0 and near_ranks[1] < near.size:
        values = near
        ranks = near_ranks
    return float(np.partition(values, ranks)[ranks].mean(dtype=float))
