import numpy as np
import pytest

from tkdnn_ros.precision.int8 import Histogram


def scale_of(*tensors):
    histogram = Histogram()
    for tensor in tensors:
        histogram.add(np.asarray(tensor, np.float32))
    return histogram.scale()


def squared_error(values, scale):
    return np.mean((np.clip(np.rint(values / scale), -127, 127) * scale - values) ** 2)


@pytest.mark.parametrize("size", [1e-3, 1, 255, 1e6])
def test_even_values_keep_their_whole_range(size):
    assert 127 * scale_of(np.linspace(-size, size / 2, 10_000)) == pytest.approx(size, rel=0.04)


def test_a_long_tail_is_clipped_where_that_lowers_the_error():
    values = np.random.default_rng(0).laplace(size=2_000_000)
    assert squared_error(values, scale_of(values)) < 0.9 * squared_error(values, np.abs(values).max() / 127)


def test_the_order_of_frames_does_not_matter():
    quiet = np.linspace(0, 1, 100)
    loud = np.linspace(0, 900, 100)
    assert scale_of(quiet, loud) == scale_of(loud, quiet) == scale_of(np.append(quiet, loud))


def test_a_dead_tensor_gets_a_usable_scale():
    assert np.float16(scale_of(np.zeros(10))) > 0 and np.float16(scale_of([1e-30])) > 0


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_values_are_refused(value):
    with pytest.raises(ValueError, match="broadcast"):
        scale_of([1, value])
