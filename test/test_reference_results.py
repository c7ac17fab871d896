"""Trained Darknet models against results that OpenCV DNN computed."""

import json

import cv2
import numpy as np
import pytest

from support.boxes import assert_same_boxes
from support.data import coco_ap, coco_images, reference_ap
from tkdnn_ros import Detections, Detector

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
