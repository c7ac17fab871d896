"""Optimisers break on particular layer combinations, so each is held against an unfused float64 evaluation."""

from contextlib import closing

import numpy as np
import pytest

from support import fusions
from support.calibrations import write_scales
from tkdnn_ros.backends.choose import open_runner
from tkdnn_ros.models.darknet.graph import output_name
from tkdnn_ros.models.darknet.layers import ACTIVATIONS
from tkdnn_ros.models.load import darknet_architecture, load_model

LIMITS = {"fp32": 1e-5, "fp16": 5e-3, "int8": 0.08}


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
