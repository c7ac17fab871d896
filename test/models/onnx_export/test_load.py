"""Trained ONNX detectors against results that were computed with onnxruntime alone."""

import cv2
import numpy as np
import onnxruntime
import pytest

from support.boxes import assert_same_boxes
from support.cli import assert_refused, flags, tkdnn
from support.data import REPOSITORY, coco_ap, coco_images, reference_ap
from tkdnn_ros import Detections, Detector

YOLOX = {"family": "yolox", "labels": REPOSITORY / "config" / "models" / "coco.names"}
OPTIONS = {"yolox_nano": YOLOX, "yolov5n": {}, "yolov8n_int8": {}}


@pytest.fixture
def face_options(tmp_path):
    (tmp_path / "face.names").write_text("face\n")
    return {"family": "scores_boxes", "labels": tmp_path / "face.names"}


def average_precision(data, name, **options):
    with Detector(data / "models" / f"{name}.onnx", threshold=0.001, **OPTIONS[name], **options) as detector:
        results = [boxes for _, boxes in detector.stream(coco_images(), lambda path: cv2.imread(str(path)))]
        return coco_ap(results), detector.model.network.batchable


@pytest.mark.parametrize("name", OPTIONS)
def test_cpu_reproduces_the_reference_ap(data, tmp_path, name, record_property):
    ap, batchable = average_precision(data, name, backend="cpu", max_batch=4, model_dir=tmp_path)
    record_property("AP", ap)
    assert ap == pytest.approx(reference_ap(name), abs=0.005)
    # Dynamic quantisation takes its scales over the whole batch, so a frame's boxes would depend on its neighbours.
    assert batchable == (name != "yolov8n_int8")


def test_ultraface_agrees_with_onnxruntime_and_opencvs_nms(data, tmp_path, face_options):
    path = data / "models" / "ultraface-RFB-320.onnx"
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), settings)
    images = [cv2.imread(str(file)) for file in coco_images()[:24]]
    with Detector(path, backend="cpu", threshold=0.7, max_batch=4, model_dir=tmp_path, **face_options) as detector:
        results = detector.detect(images)
    for image, found in zip(images, results, strict=True):
        blob = cv2.dnn.blobFromImage(image, 1 / 128, (320, 240), (127, 127, 127), swapRB=True)
        [scores], [boxes] = session.run(["scores", "boxes"], {"input": blob})
        xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        kept = np.array(cv2.dnn.NMSBoxes(xywh.tolist(), scores[:, 1].tolist(), 0.7, 0.45), int).ravel()
        xyxy = boxes[kept].clip(0, 1) * (image.shape[1::-1] * 2)
        assert_same_boxes(found, Detections(xyxy, scores[kept, 1], np.zeros(len(kept), int), ()), 0.1, 0.001)
    assert sum(map(len, results)) >= 5


@pytest.mark.gpu
def test_tensorrt_refuses_a_model_that_was_quantised_for_the_cpu(data, tmp_path):
    model = data / "models" / "yolov8n_int8.onnx"
    result = tkdnn("detect", model, coco_images()[0], f"--engine-dir={tmp_path}", f"--model-dir={tmp_path}")
    assert_refused(result, "images_QuantizeLinear", "ConvInteger", "FP32 export")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolox_nano", "yolov5n", "ultraface-RFB-320"])
def test_passes_verify_in_fp16(data, tmp_path, gpu_options, face_options, name):
    options = flags({**OPTIONS.get(name, face_options), **gpu_options, "model_dir": tmp_path})
    arguments = ("--precision=fp16", "--batch=1", "--images", data / "coco" / "images")
    result = tkdnn("verify", data / "models" / f"{name}.onnx", *arguments, *options)
    print(result.stdout)
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
    if name in OPTIONS:
        ap, _ = average_precision(data, name, model_dir=tmp_path, **gpu_options)
        print(f"AP in FP16: {ap:.4f}")
        assert ap == pytest.approx(reference_ap(name), abs=0.005)
