"""The scales of INT8, and the layer combinations on which optimisers break, against an unfused float64 evaluation."""

from contextlib import closing

import numpy as np
import pytest

from support import fusions
from support.calibrations import write_scales
from tkdnn_ros.backends.choose import open_runner
from tkdnn_ros.models.darknet import output_name
from tkdnn_ros.models.darknet_cfg import ACTIVATIONS
from tkdnn_ros.models.load import darknet_architecture, load_model
from tkdnn_ros.precision.int8 import Histogram

LIMITS = {"fp32": 1e-5, "fp16": 5e-3, "int8": 0.08}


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


def wrong_cases(cases, precision, folder, options):
    cfg, evaluate = fusions.write_network(cases, folder, tail=precision == "int8")
    given = {"model": cfg, "precision": precision, **options}
    images = np.random.default_rng(0).integers(0, 256, (4, fusions.SIDE, fusions.SIDE, 3), np.uint8)
    if precision == "int8":
        given["calibration"] = write_scales(given, images, folder / "scales.json")
    model, parsed = load_model(given)
    image = (images[0, :, :, ::-1].transpose(2, 0, 1) / 255).astype(np.float32)
    with closing(open_runner(model.network, parsed)) as runner:
        outputs = runner.run({model.input_name: image[None]})
    errors = {
        case: np.linalg.norm(outputs[output_name(index)][0] - expected) / np.linalg.norm(expected)
        for case, index, expected in zip(cases, darknet_architecture(given)[1].heads, evaluate(image), strict=True)
    }
    return {case: error for case, error in errors.items() if not error <= LIMITS[precision]}


def test_the_cases_hold_every_activation_of_the_product():
    assert set(fusions.ACTIVATIONS) == set(ACTIVATIONS)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("part", range(8))
def test_each_combination_on_the_cpu(precision, part, tmp_path):
    assert not wrong_cases(fusions.ALL_CASES[28 * part : 28 * (part + 1)], precision, tmp_path, {"backend": "cpu"})


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "every"), [("fp16", 1), ("fp32", 3), ("int8", 5)])
def test_combinations_through_tensorrt(precision, every, tmp_path, gpu_options):
    assert not wrong_cases(fusions.EACH_PAIR[::every], precision, tmp_path, gpu_options)
