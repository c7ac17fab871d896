"""The checks can fail: each fault is put into a real CPU backend, which is then held to the sound reference."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

from support import deep_toy
from support.calibrations import write_scales
from support.data import coco_images
from support.toy_onnx import scene, write_export
from tkdnn_ros.backends.cpu import CpuBackend, CpuRunner
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.load import load_model
from tkdnn_ros.precision.lower import read_calibration, write_calibration
from tkdnn_ros.sources import read_image
from tkdnn_ros.tools.verify.checks import TOLERANCES, VerifyResult, batches, model_reference, run_checks
from tkdnn_ros.tools.verify.matrix import note_int8_speed

SENSITIVE_IN_TRAINED = tuple(f"layer{number}/conv" for number in (1, 2, 5, 10, 11, 18, 36))
each_tolerance = pytest.mark.parametrize("precision", TOLERANCES)


class Bench:
    def __init__(self, cfg, frames):
        self.cfg, self.frames = cfg, frames
        self.model, self.options = load_model({"model": cfg, "max_batch": 4})
        self.reference = model_reference(self.model, self.options, frames)

    def failures(self, tolerance, model=None, tamper=lambda tensor: tensor, batch=4, **options):
        class Tampered(CpuRunner):
            def run(self, inputs):
                return {name: tamper(tensor) for name, tensor in super().run(inputs).items()}

        model, cell = model or self.model, VerifyResult("model", tolerance, batch)
        runner = Tampered(model.network, replace(self.options, **options))
        run_checks([cell], runner, CpuBackend(model, runner), self.reference)
        return cell.reason


@pytest.fixture(scope="module", params=["toy", "trained"])
def bench(request, tmp_path_factory):
    if request.param == "toy":
        return Bench(
            deep_toy.write_model(tmp_path_factory.mktemp("toy")), [*map(Frame.from_array, deep_toy.pictures(4))]
        )
    cfg = request.getfixturevalue("data") / "models" / "yolo-fastest-1.1.cfg"
    return Bench(cfg, [read_image(path) for path in coco_images()[:4]])


def test_a_sound_backend_passes(bench):
    assert bench.failures("fp32") == ""


@each_tolerance
def test_one_corrupted_weight_is_caught(bench, precision):
    graph = bench.model.network.make_graph()
    kernel = numpy_helper.to_array(graph.graph.initializer[0]).copy()
    kernel.flat[np.abs(kernel).argmax()] *= -8
    graph.graph.initializer[0].raw_data = kernel.tobytes()
    broken = replace(bench.model, network=replace(bench.model.network, make_graph=lambda: graph))
    assert ("boxes:" if precision == "int8" else "tensors:") in bench.failures(precision, broken, batch=1)


@pytest.mark.parametrize("fault", [{"channels": "bgr"}, {"scale": 1 / 2550}])
@each_tolerance
def test_swapped_channels_and_a_wrong_input_scale_are_caught(bench, precision, fault):
    broken = replace(bench.model, preprocess=replace(bench.model.preprocess, **fault))
    assert bench.failures(precision, broken, batch=1).startswith("boxes:")


def test_a_wrong_int8_scale_is_caught(bench, tmp_path):
    path = write_scales({"model": bench.cfg}, [frame.to_bgr() for frame in bench.frames], tmp_path / "scales.json")
    sound = read_calibration(path, bench.model.network)
    sound = replace(sound, float_layers=("layer2/conv",) if bench.cfg.stem == "deep" else SENSITIVE_IN_TRAINED)
    write_calibration(path, sound)
    assert bench.failures("int8", precision="int8", calibration=path, batch=1) == ""
    write_calibration(path, replace(sound, scales={**sound.scales, "images": sound.scales["images"] / 8}))
    assert "boxes:" in bench.failures("int8", precision="int8", calibration=path, batch=1)


@pytest.mark.parametrize(
    "mix_up",
    [
        lambda tensor: np.roll(tensor, 1, axis=0),
        lambda tensor: tensor[np.minimum(np.arange(len(tensor)) + 1, len(tensor) - 1)],
        lambda tensor: tensor[::-1] if len(tensor) == 3 else tensor,
    ],
    ids=["rotated", "1234 as 2344", "only in a partial batch"],
)
def test_a_mixed_up_slot_is_caught_at_the_loosest_tolerance(bench, mix_up):
    assert "holds the result of slot" in bench.failures("int8", tamper=mix_up)


def test_an_empty_slot_is_caught(bench):
    def only_first(tensor):
        tensor[1:] = -20
        return tensor

    assert "batching: slot" in bench.failures("int8", tamper=only_first)


def test_one_nan_fails_the_loosest_tolerance(bench):
    def spoil(tensor):
        tensor.flat[-1] = np.nan
        return tensor

    assert "has NaN" in bench.failures("int8", tamper=spoil, batch=1)


def test_fp16_rounding_passes_as_fp16_and_not_as_much_more(bench):
    assert bench.failures("fp16", tamper=lambda tensor: tensor.astype(np.float16).astype(np.float32), batch=1) == ""
    assert "tensors:" in bench.failures("fp16", tamper=lambda tensor: tensor * 1.05, batch=1)


@pytest.mark.parametrize(("count", "size"), [(4, 4), (5, 4), (16, 3), (2, 2)])
def test_batches_cover_each_sample_with_no_twins_and_end_partial(count, size):
    plan = batches(count, size)
    assert {sample for batch in plan for sample in batch} == set(range(count))
    assert [len(set(batch)) for batch in plan] == [size] * (len(plan) - 1) + [size - 1]


@pytest.mark.parametrize(("int8_ms", "phrase"), [(2.5, "no faster than FP16"), (2.0, "no faster"), (1.0, "2.00x the")])
def test_int8_speed_is_set_against_fp16_at_the_same_batch(int8_ms, phrase):
    cells = [
        VerifyResult("m", "fp16", 1, engine_ms=9),
        VerifyResult("m", "fp16", 8, engine_ms=2),
        VerifyResult("m", "int8", 8, engine_ms=int8_ms),
    ]
    note_int8_speed(cells)
    assert phrase in cells[2].notes[0] and cells[2].status == "pass"


def move_empty(logits, boxes, empty):
    boxes[empty] += 0.3


def move_found(logits, boxes, empty):
    boxes[~empty] += 0.3


def wake_empty(logits, boxes, empty):
    logits[empty, 0] = logits.max() + 5


def lose_found(logits, boxes, empty):
    logits[~empty, -1] = logits.max() + 5


def spoil_empty(logits, boxes, empty):
    boxes[empty] = np.nan


def hand_over(logits, boxes, empty):
    pair = [np.argmin(empty), np.argmax(empty)]
    logits[pair], boxes[pair] = logits[pair[::-1]], boxes[pair[::-1]]


def hand_over_and_move(logits, boxes, empty):
    hand_over(logits, boxes, empty)
    boxes[np.argmax(empty)] += 0.3


def swap_only_boxes(logits, boxes, empty):
    boxes[~empty] = boxes[~empty][::-1]


def find_twice(logits, boxes, empty):
    found, spare = np.argmin(empty), np.argmax(empty)
    logits[spare], boxes[spare] = logits[found], boxes[found]


HARMLESS = [move_empty, hand_over]
FAULTS = [move_found, wake_empty, lose_found, spoil_empty, hand_over_and_move, swap_only_boxes, find_twice]


@pytest.mark.parametrize("change", HARMLESS + FAULTS)
def test_only_a_change_that_leaves_the_detections_alone_passes(tmp_path, change):
    """A DETR's empty queries may wander, whole queries may change places, and nothing else may change."""
    path = write_export(tmp_path, "detr")
    model, options = load_model({"model": path, "family": "detr", "model_dir": tmp_path})
    picture, _ = scene("detr", ("red", 1, 0), ("blue", 6, 3))
    reference = model_reference(model, options, [Frame.from_array(picture)])

    class Faulty(CpuRunner):
        def run(self, inputs):
            outputs = super().run(inputs)
            logits, boxes = outputs["logits"][0], outputs["pred_boxes"][0]
            change(logits, boxes, logits.argmax(axis=1) == logits.shape[1] - 1)
            return outputs

    cell = VerifyResult("detr", "fp16", 1)
    run_checks([cell], Faulty(model.network, options), None, reference)
    assert cell.status == ("pass" if change in HARMLESS else "fail"), cell.reason
