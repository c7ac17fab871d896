"""Trained models against results that OpenCV DNN, Ultralytics or onnxruntime alone computed."""

import json

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask

from support.boxes import assert_same_boxes
from support.cli import flags, tkdnn
from support.data import coco_ap, coco_images, reference_ap
from tkdnn_ros import Detections, Detector
from tkdnn_ros.backends.cpu import preprocess_frame
from tkdnn_ros.backends.tensorrt.builder import BuildSettings, build_engine
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.evaluate import evaluate
from tkdnn_ros.models.load import load_model
from tkdnn_ros.precision.lower import lower

MODELS = ["yolo-fastest-1.1", "yolo-fastest-1.1-xl"]


def reference_boxes(data, name):
    reference = json.loads((data / "reference" / f"{name}.detections.json").read_text())
    assert reference["images"] and reference["detections"]
    for image in reference["images"]:
        rows = [row for row in reference["detections"] if row["image"] == image]
        columns = (np.array([row[key] for row in rows]) for key in ("xyxy", "score", "class_id"))
        xyxy, score, class_id = columns
        yield cv2.imread(str(data / "coco" / "images" / image)), Detections(xyxy.reshape(-1, 4), score, class_id, ())


def average_precision(cfg, **options):
    with Detector(cfg, threshold=0.001, **options) as detector:
        return coco_ap([boxes for _, boxes in detector.stream(coco_images(), lambda path: cv2.imread(str(path)))])


@pytest.mark.parametrize("name", MODELS)
def test_cpu_reproduces_the_reference_boxes(data, name):
    with Detector(data / "models" / f"{name}.cfg", backend="cpu", threshold=0.25) as detector:
        for image, expected in reference_boxes(data, name):
            assert_same_boxes(detector.detect([image])[0], expected)


@pytest.mark.parametrize("name", MODELS)
def test_cpu_reproduces_the_reference_ap(data, name):
    ap = average_precision(data / "models" / f"{name}.cfg", backend="cpu", max_batch=4)
    assert ap == pytest.approx(reference_ap(name), abs=0.005)


@pytest.mark.gpu
def test_tensorrt_fp32_reproduces_the_reference_boxes(data, gpu_options):
    cfg = data / "models" / f"{MODELS[0]}.cfg"
    with Detector(cfg, precision="fp32", max_batch=4, threshold=0.25, **gpu_options) as detector:
        for image, expected in reference_boxes(data, MODELS[0]):
            assert_same_boxes(detector.detect([image])[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tensorrt_reproduces_the_reference_ap(data, gpu_options, precision, record_property):
    ap = average_precision(data / "models" / f"{MODELS[0]}.cfg", precision=precision, max_batch=4, **gpu_options)
    record_property("AP", ap)
    assert ap == pytest.approx(reference_ap(MODELS[0]), abs=0.005)


@pytest.fixture(params=["cpu", pytest.param("fp16", marks=pytest.mark.gpu)])
def options(request, tmp_path_factory):
    on_gpu = {**request.getfixturevalue("gpu_options"), "precision": "fp16"} if request.param == "fp16" else {}
    return {"backend": "cpu", "model_dir": tmp_path_factory.getbasetemp() / "surveys", **on_gpu}


@pytest.fixture
def task_model(data, tmp_path):
    """Gives a model of `tasks/`, as a model file where it needs one, and its reference results."""
    lines = {
        "deeplabv3_mnv2_257": "task: semantic\npreprocess: {scale: 1, mean: 127.5, std: 127.5}",
        "pydnet": "task: depth\npreprocess: {scale: 1/255}",
    }

    def find(name):
        path = data / "tasks" / f"{name}.onnx"
        if name in lines:
            text, path = f"version: 1\nfiles: {{onnx: '{path}'}}\n{lines[name]}", tmp_path / f"{name}.yaml"
            path.write_text(text)
        return path, json.loads((data / "tasks" / "reference" / f"{name}.json").read_text())

    return find


def evaluation(model, images, labels, options):
    result = tkdnn("eval", model, images, labels, "--json", *flags(options))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def samples(data, model, reference, **options):
    """Our result and the reference's, for each picture that it lists."""
    with Detector(model, threshold=0.25, **options) as detector:
        for name, expected in reference["samples"].items():
            yield detector.detect([cv2.imread(str(data / "coco" / "images" / name))])[0], expected


@pytest.mark.parametrize(
    ("name", "labels", "figure", "expected"),
    [
        ("yolo11n-seg", "instances", "mask_AP", lambda coco: coco["mask"]["AP"]),
        ("yolo11n-pose", "person_keypoints", "keypoint_AP", lambda coco: coco["keypoints"]["AP"]),
        ("deeplabv3_mnv2_257", "instances", "mIoU", lambda coco: coco["mIoU"]),
    ],
    ids=["segment", "pose", "semantic"],
)
def test_eval_gives_each_tasks_reference_figure(
    data, task_model, options, record_property, name, labels, figure, expected
):
    model, reference = task_model(name)
    measured = evaluation(model, data / "coco" / "images", data / "coco" / f"{labels}.json", options)[figure]
    record_property(figure, measured)
    assert measured == pytest.approx(expected(reference["coco"]), abs=0.005)


@pytest.mark.parametrize("picture", ["P0706", "P1888"])
def test_eval_gives_the_reference_ap50_of_oriented_boxes(data, task_model, options, tmp_path, record_property, picture):
    """The reference scores each picture by itself."""
    (model, reference), folder = task_model("yolo26n-obb"), data / "tasks" / "dota"
    (tmp_path / "one.txt").write_text(str(folder / f"{picture}.png"))
    report = evaluation(model, tmp_path / "one.txt", folder, {**options, "threshold": 0.01})
    measured = {entry["name"]: entry["AP50"] for entry in report["classes"]}
    record_property("AP50", measured)
    assert measured == pytest.approx({name: each["AP50"] for name, each in reference[picture].items()}, abs=0.005)


def depth_error(depth, expected):
    """The largest relative one, after averaging to the reference's 8x6 cells."""
    return float(np.abs(cv2.resize(depth, (8, 6), interpolation=cv2.INTER_AREA) / expected - 1).max())


def test_depth_is_the_references_within_one_per_cent(data, task_model, options, record_property):
    pairs = samples(data, *task_model("pydnet"), **options)
    errors = [depth_error(found.depth, expected) for found, expected in pairs]
    record_property("depth_errors", errors)
    assert len(errors) == 3 and np.max(errors) <= 0.01


def test_a_depth_models_fp16_graph_does_not_round_its_first_layers(data, task_model, tmp_path):
    """Rounding only the input to FP16 moves this picture's depth by over 0.5%."""
    path, reference = task_model("pydnet")
    model, options = load_model({"model": path, "precision": "fp16", "model_dir": tmp_path})
    name, expected = next(iter(reference["samples"].items()))
    feed = preprocess_frame(Frame.from_array(cv2.imread(str(data / "coco" / "images" / name))), model.preprocess)
    half = lower(model.network, options, typed=True)
    (outputs,) = evaluate(half, [{model.input_name: feed[None]}])
    assert outputs["depth"].dtype == np.float16
    assert depth_error(outputs["depth"][0, 0].astype(np.float32), expected) < 0.003
    trt = pytest.importorskip("tensorrt_rtx_bindings", reason="needs TensorRT for RTX, which builds with no GPU")
    assert build_engine(trt, half.SerializeToString(), BuildSettings("fp16", 1, 0)).plan


@pytest.mark.parametrize("name", ["yolo11n-seg", "yolo11n-pose"])
def test_cpu_reproduces_ultralytics_masks_and_keypoints(data, task_model, tmp_path, name):
    results = samples(data, *task_model(name), backend="cpu", model_dir=tmp_path)
    pairs = [(found, box) for found, boxes in results for box in boxes]
    assert len(pairs) > 10
    for found, box in pairs:
        ours = found[np.abs(found.xyxy - box["xyxy"]).max(axis=1).argmin()].to_json()[0]
        np.testing.assert_allclose(ours["xyxy"], box["xyxy"], atol=0.1)
        if "mask" in box:
            assert coco_mask.iou([ours["mask"]], [box["mask"]], [0]) > 0.95
        else:
            np.testing.assert_allclose(ours["keypoints"], box["keypoints"], atol=0.1)
