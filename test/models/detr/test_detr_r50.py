"""The trained DETR from Hugging Face, against `transformers` and in FP16."""

import cv2
import numpy as np
import pytest

from support.boxes import assert_same_boxes
from support.cli import flags, tkdnn
from support.data import coco_images
from tkdnn_ros import Detections, Detector

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def theirs():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers").DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()


def assert_agrees(detector, theirs, count):
    import torch
    from transformers import DetrImageProcessor

    processor = DetrImageProcessor(do_resize=False)
    size = detector.model.preprocess.width, detector.model.preprocess.height
    pictures = [cv2.imread(str(path)) for path in coco_images()[:count]]
    results = detector.detect(pictures)
    for picture, found in zip(pictures, results, strict=True):
        inputs = processor(cv2.cvtColor(cv2.resize(picture, size), cv2.COLOR_BGR2RGB), return_tensors="pt")
        with torch.no_grad():
            [result] = processor.post_process_object_detection(theirs(**inputs), 0.7, [picture.shape[:2]])
        class_ids = np.array([detector.labels.index(theirs.config.id2label[int(slot)]) for slot in result["labels"]])
        xyxy = result["boxes"].numpy().clip(0, picture.shape[1::-1] * 2)
        assert_same_boxes(found, Detections(xyxy, result["scores"].numpy(), class_ids, ()), pixels=0.1, score=0.001)
    assert sum(map(len, results)) > 3 * count


@pytest.mark.parametrize(("size", "count"), [(None, 8), ("500x333", 2)])
def test_agrees_with_transformers(data, theirs, size, count):
    with Detector("detr_r50", backend="cpu", input_size=size, threshold=0.7, max_batch=2) as detector:
        assert_agrees(detector, theirs, count)


def test_an_onnx_export_agrees_with_transformers(data, theirs, tmp_path):
    pytest.importorskip("onnxscript")
    import torch

    inputs = torch.rand(1, 3, 320, 416), torch.ones(1, 320, 416, dtype=torch.long)
    names = {"input_names": ["pixel_values", "pixel_mask"], "output_names": ["logits", "pred_boxes"]}
    torch.onnx.export(theirs, inputs, tmp_path / "detr.onnx", **names)
    options = {"weights": tmp_path / "detr.onnx", "input_size": "416x320", "model_dir": tmp_path}
    with Detector("detr_r50", backend="cpu", threshold=0.7, max_batch=2, **options) as detector:
        assert_agrees(detector, theirs, 2)


@pytest.mark.gpu
def test_passes_verify_in_fp16(data, gpu_options):
    arguments = ("--precision=fp16", "--batch=1", "--images", data / "coco" / "images")
    result = tkdnn("verify", "detr_r50", *arguments, *flags(gpu_options))
    print(result.stdout)
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
