"""`verify`, `calibrate`, `bench` and the engine check judge masks, keypoints, angles and maps, and not only boxes."""

import json

import cv2
import numpy as np
import pytest
from onnx import TensorProto

from support import toy_tasks
from support.cli import assert_refused, flags, tkdnn
from support.toy_onnx import scene
from support.toy_tasks import BOX_TASKS, TASKS, write_task
from tkdnn_ros import Detector, Frame, TkdnnError
from tkdnn_ros.backends import engine_check
from tkdnn_ros.backends.cpu import CpuBackend, CpuRunner, preprocess_frame
from tkdnn_ros.models.evaluate import evaluate
from tkdnn_ros.models.load import load_model
from tkdnn_ros.precision.half import to_half
from tkdnn_ros.tools.agreement import measure_agreement
from tkdnn_ros.tools.bench.run import baseline_result
from tkdnn_ros.tools.verify.checks import VerifyResult, model_reference, run_batch, run_checks

PICTURES = [scene("yolov8", ("red", n, 0), ("green", 7 - n, 2), ("blue", n + 1, 3))[0] for n in range(6)]
FRAMES = [Frame.from_array(picture) for picture in PICTURES[:2]]
MEASURES = {
    "segment": "mask_iou",
    "pose": "keypoint_match",
    "obb": "iou",
    "semantic": "class_iou",
    "depth": "depth_ratio",
}


def load(path):
    return load_model({"model": path, "model_dir": path.parent, "max_batch": 2})


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for number, picture in enumerate(PICTURES):
        cv2.imwrite(str(folder / f"{number}.jpg"), picture, [cv2.IMWRITE_JPEG_QUALITY, 100])
    return folder


def spoiling(head, columns, change):
    """Changes some of the extra values of each row, or with no `columns` the map, and leaves boxes and scores alone."""

    def spoil(outputs):
        name = head.map.output if columns is None else head.extras.output
        tensor = outputs[name].copy()
        is_by_column = head.extras and head.extras.channel_stride > 1
        part = tensor if columns is None else (tensor.swapaxes(1, 2) if is_by_column else tensor)[..., columns]
        part[:] = change(part)
        return {**outputs, name: tensor}

    return spoil


FAULTS = {
    "coefficients": ("segment", slice(-2, None), np.negative),
    "prototypes": ("segment", None, lambda planes: planes[:, ::-1]),
    "keypoints": ("pose", slice(-3, -2), lambda x: x + 6),
    "keypoints' scores": ("pose", slice(-4, None, 3), lambda scores: 1 - scores),
    "angles": ("obb", slice(-1, None), lambda angles: angles + 0.5),
    "classes": ("semantic", None, lambda logits: logits[:, [1, 0, 2, 3]]),
    "depth": ("depth", None, lambda metres: metres * 1.3),
}


def verified(path, precision, tamper, frames=FRAMES):
    class Tampered(CpuRunner):
        def run(self, inputs):
            return tamper(super().run(inputs))

    (model, options), cell = load(path), VerifyResult("model", precision, 2)
    runner = Tampered(model.network, options)
    run_checks([cell], runner, CpuBackend(model, runner), model_reference(model, options, frames))
    return cell


@pytest.mark.parametrize("fault", FAULTS)
def test_verify_catches_a_fault_in_each_tasks_own_result_at_the_loosest_tolerance(tmp_path, fault):
    task, *how = FAULTS[fault]
    path = write_task(tmp_path, task)
    sound = verified(path, "fp32", lambda outputs: outputs)
    figures = sound.to_json()["boxes" if task in BOX_TASKS else "map"]
    assert sound.status == "pass" and figures[MEASURES[task]] == pytest.approx(1, abs=1e-4)
    reason = verified(path, "int8", spoiling(load(path)[0].head, *how)).reason
    assert f"{MEASURES[task].replace('_', ' ')} is" in reason.lower()


def test_verify_takes_a_class_maps_error_as_the_share_of_pixels_that_differ(tmp_path):
    def flip_a_pixel(outputs):
        outputs["output0"][:, 30, 30] += 3
        return outputs

    (tmp_path / "m.yaml").write_text("version: 1\ntask: semantic\nfiles: {onnx: semantic.onnx}\npreprocess: {std: 1}")
    write_task(tmp_path, "semantic", metadata={})
    cell = verified(tmp_path / "m.yaml", "fp16", flip_a_pixel)
    assert cell.tensor_error == 1 / 64**2 and "tensors" not in cell.reason


def test_verify_says_when_the_class_maps_show_nothing(tmp_path):
    dark = [Frame.from_array(np.full((64, 64), level, np.uint8)) for level in (0, 90)]
    assert "one class only" in verified(write_task(tmp_path, "semantic"), "fp32", dict, dark).notes[0]


@pytest.mark.slow
def test_the_table_of_verify_has_a_column_for_each_measure(tmp_path, images):
    models = [write_task(tmp_path, task) for task in ("segment", "depth")]
    given = ("--backend=cpu", "--precision=fp32", "--batch=2", "--model-dir", tmp_path)
    result = tkdnn("verify", *models, "--images", images, *given)
    assert result.returncode == 0 and "2 passed" in result.stdout
    assert "mask IoU" in result.stdout and "depth ratio" in result.stdout


@pytest.mark.parametrize(
    ("fault", "layout"),
    [(fault, "raw") for fault in FAULTS] + [(fault, "end2end") for fault in FAULTS if FAULTS[fault][0] in BOX_TASKS],
)
def test_the_engine_check_refuses_each_fault_and_passes_rounding(tmp_path, monkeypatch, images, fault, layout):
    monkeypatch.setattr(engine_check, "photographs_dir", lambda: images)  # the toy sees nothing in photographs
    task, *how = FAULTS[fault]
    model, options = load(write_task(tmp_path, task, layout))
    exact = CpuRunner(model.network, options).run

    def check(change):
        return engine_check.check_engine(lambda inputs: change(exact(inputs)), 2, model.network, options, "TensorRT")

    assert check(lambda outputs: {name: x.astype("f2").astype("f4") for name, x in outputs.items()}) == ""
    with pytest.raises(TkdnnError, match=f"{'its output' if how[0] is None else fault}.* is off by"):
        check(spoiling(model.head, *how))


@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_calibrated_by_its_own_measure_and_runs_in_int8(tmp_path, images, task):
    path, scales = toy_tasks.with_a_layer_for_int8(write_task(tmp_path, task)), tmp_path / "int8.json"
    report = json.loads(tkdnn("calibrate", path, images, "-o", scales, "--model-dir", tmp_path, "--json").stdout)
    assert report["passed"] and report["int8_share"] > 0.3
    assert report["loss"] == pytest.approx(1 - report[MEASURES[task]], abs=2e-4)
    with Detector(path, backend="cpu", model_dir=tmp_path, precision="int8", calibration=scales) as detector:
        exact = Detector(path, backend="cpu", model_dir=tmp_path).detect(PICTURES)
        pairs = list(zip(exact, detector.detect(PICTURES), strict=True))
        assert measure_agreement(pairs, detector.nms_config).loss < 0.02


def test_frames_of_one_class_cannot_calibrate_a_class_map(tmp_path):
    path = toy_tasks.with_a_layer_for_int8(write_task(tmp_path, "semantic"))
    for number in range(3):
        cv2.imwrite(str(tmp_path / f"{number}.png"), np.full((64, 64), number, np.uint8))
    result = tkdnn("calibrate", path, *tmp_path.glob("*.png"), "-o", tmp_path / "s.json", "--model-dir", tmp_path)
    assert_refused(result, "finds nothing")


@pytest.mark.parametrize(("task", "layout"), [("pose", "raw"), ("obb", "raw"), ("obb", "end2end"), ("semantic", "raw")])
def test_fp16_rounds_no_keypoint_angle_or_class_number(tmp_path, task, layout):
    path = write_task(tmp_path, task, layout, metadata={} if task == "semantic" else None)
    model, _ = load_model({"model": path, "task": task, "model_dir": tmp_path})
    feed = preprocess_frame(FRAMES[0], model.preprocess)[None]
    half = to_half(model.network.make_graph(), model.network.decoded_outputs)
    (exact,) = evaluate(model.network.make_graph(), [{"images": feed}])
    (rounded,) = evaluate(half, [{"images": feed.astype(np.float16)}])
    if task == "semantic":
        np.testing.assert_array_equal(rounded["output0"], exact["output0"])
    else:
        extras = np.s_[:, 7:] if layout == "raw" else np.s_[..., 6:]
        assert half.graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT
        np.testing.assert_array_equal(rounded["output0"][extras], exact["output0"][extras])


@pytest.mark.parametrize("task", [*TASKS, "rfdetr"])
def test_the_usual_code_that_bench_measures_gives_our_results(tmp_path, task):
    path = toy_tasks.write_rfdetr_masks(tmp_path) if task == "rfdetr" else write_task(tmp_path, task)
    with Detector(path, backend="cpu", model_dir=tmp_path) as detector:
        model, (ours,) = detector.model, detector.detect(FRAMES[:1])
        (outputs,) = run_batch(detector.backend.runner, [{"images": preprocess_frame(FRAMES[0], model.preprocess)}])
        usual = baseline_result(outputs, model, detector.nms_config, (FRAMES[0].width, FRAMES[0].height))
    ours, usual = (found[np.lexsort(found.xyxy.T[:2])] for found in (ours, usual))
    assert len(usual) == len(ours) and (len(ours) >= 3 or model.head.is_dense)
    if task == "semantic":
        assert (usual.class_map != ours.class_map).mean() < 0.02
    else:
        column = {"pose": "keypoints", "obb": "xywhr", "depth": "depth"}.get(task, "mask")
        np.testing.assert_allclose(getattr(usual, column), np.asarray(getattr(ours, column), float), atol=1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_bench_measures_each_task(tmp_path, images, task):
    given = ("--backend=cpu", "--seconds=0.01", "--frame-size=256x128", "--model-dir", tmp_path, "--json")
    (row,) = json.loads(tkdnn("bench", write_task(tmp_path, task), images, *given).stdout)["rows"]
    assert row["flat_out"]["boxes_per_frame"] == (3 if task in BOX_TASKS else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("task", TASKS)
def test_on_a_gpu_each_task_passes_verify_and_has_a_baseline(tmp_path, images, gpu_options, task):
    path, given = write_task(tmp_path, task), flags({**gpu_options, "model_dir": tmp_path, "precision": "fp16"})
    result = tkdnn("verify", path, "--images", images, "--batch=2", *given)
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout
    one = min(images.iterdir())  # the two timed loops would end on different pictures of several
    (row,) = json.loads(tkdnn("bench", path, one, "--baseline", "--seconds=0.05", "--json", *given).stdout)["rows"]
    assert row["baseline"]["boxes_per_frame"] == row["flat_out"]["boxes_per_frame"]
    assert (row["flat_out"]["boxes_per_frame"] > 0) == (task in BOX_TASKS)
