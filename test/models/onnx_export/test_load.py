"""What cannot run, or could be read in more than one way, gets a message and no guess.

Trained detectors are held to results that were computed with onnxruntime alone.
"""

import cv2
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from support.boxes import assert_same_boxes
from support.cli import assert_refused, flags, tkdnn
from support.data import REPOSITORY, coco_ap, coco_images, reference_ap
from support.toy_onnx import ULTRALYTICS, Graph, write_export
from tkdnn_ros import Detections, Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.load import load_model

YOLOX = {"family": "yolox", "labels": REPOSITORY / "config" / "models" / "coco.names"}
OPTIONS = {"yolox_nano": YOLOX, "yolov5n": {}, "yolov8n_int8": {}}


def load(path, **options):
    return load_model({"model": path, "model_dir": path.parent, **options})[0]


def shaped(folder, shapes, metadata=None, image=(1, 3, 32, 32), kind=TensorProto.FLOAT):
    """An export with outputs of these shapes."""
    g = Graph()
    mean = g.ReduceMean(g.Cast(g.input("images", image, kind), to=TensorProto.FLOAT), keepdims=0)
    outputs = {f"output{index}": g.Add(mean, np.full(shape, 9.0)) for index, shape in enumerate(shapes)}
    return g.save(folder / "best.onnx", outputs, metadata)


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("yolox", "yolox, yolov5, yolov7"),
        ("yolov8", "yolov8, yolov9, yolo11, yolo12, yolov10, yolo26"),
        ("rtdetr_newer", "yolov10, yolo26, rtdetr"),
        ("rtdetr_authors", "rtdetr, dfine, deim, deimv2_atto, .*, deimv2_x"),
    ],
)
def test_without_metadata_it_lists_the_families_that_fit(tmp_path, name, choices):
    with pytest.raises(TkdnnError, match=f"fit: {choices}. Set the family"):
        load(write_export(tmp_path, name, metadata={}))


def test_six_columns_of_small_boxes_need_the_head_to_be_named(tmp_path):
    with pytest.raises(TkdnnError, match="yolov10, yolo26, rtdetr"):
        load(write_export(tmp_path, "rtdetr_newer", metadata=ULTRALYTICS))


def test_the_command_gives_the_choices(tmp_path):
    path = write_export(tmp_path, "yolox")
    cv2.imwrite(str(tmp_path / "black.png"), np.zeros((8, 8), np.uint8))
    assert_refused(tkdnn("detect", path, tmp_path, "--model-dir", tmp_path), path, "yolox", "family")


@pytest.mark.parametrize(
    ("name", "family", "phrase"),
    [
        ("yolox", "yolx", "Did you mean 'yolox'"),
        ("yolox", "detr", r"detr gives logits.*output \[84, 8\].*They fit: yolox"),
        ("yolov7", "yolox", "a row for each cell"),
        ("rtdetr_newer", "yolov10", "metadata says rtdetr"),
        ("yolov8", "yolov5", "metadata says yolov8"),
    ],
)
def test_refuses_a_wrong_family(tmp_path, name, family, phrase):
    with pytest.raises(TkdnnError, match=phrase):
        load(write_export(tmp_path, name), family=family)


def test_takes_other_spellings_of_a_family(tmp_path):
    assert load(write_export(tmp_path, "yolov8"), family="YOLOv11").head.class_count == 3


@pytest.mark.parametrize(
    ("shapes", "metadata", "phrase"),
    [
        ([(1, 3)], {**ULTRALYTICS, "task": "classify"}, "its task is classify, so it finds no boxes"),
        ([(1, 3)], {**ULTRALYTICS, "task": "caption"}, "its task is caption, which cannot run"),
        ([(1, 3, 4, 4, 8), (1, 3, 2, 2, 8), (1, 3, 1, 1, 8)], {}, "export.py .* --grid"),
        ([(1, 1000)], {}, "fit no family"),
    ],
)
def test_refuses_other_kinds_of_model_by_name(tmp_path, shapes, metadata, phrase):
    with pytest.raises(TkdnnError, match=phrase):
        load(shaped(tmp_path, shapes, metadata))


@pytest.mark.parametrize(
    ("image", "kind", "phrase"),
    [
        ((1, 32, 32, 3), TensorProto.FLOAT, r"takes \[32, 32, 3\]"),
        ((1, 3, 32, 32), TensorProto.UINT8, "whole numbers"),
        ((4, 3, 32, 32), TensorProto.FLOAT, "fixed at batch 4"),
    ],
)
def test_refuses_an_input_that_is_no_image_of_floats(tmp_path, image, kind, phrase):
    with pytest.raises(TkdnnError, match=phrase):
        load(shaped(tmp_path, [(image[0], 7, 21)], ULTRALYTICS, image, kind))


@pytest.mark.parametrize("operator", ["NonMaxSuppression", "EfficientNMS_TRT"])
def test_refuses_nms_with_no_table_before_it_with_the_command_to_export_again(tmp_path, operator):
    g = Graph()
    path = g.save(tmp_path / "best.onnx", {"output": getattr(g, operator)(g.input("images", [1, 3, 32, 32]))})
    with pytest.raises(TkdnnError, match=f"{operator}.*nms=False.*--grid"):
        load(path, family="yolov7")


@pytest.mark.parametrize("name", ["yolov8", "yolov10"])
def test_the_labels_option_beats_the_metadata_but_must_be_as_long(tmp_path, name):
    path = write_export(tmp_path, name)
    labels = tmp_path / "german.txt"
    labels.write_text("rot\ngrün\nblau\n", encoding="utf-8")
    assert load(path, labels=labels).labels == ("rot", "grün", "blau")
    labels.write_text("rot\nblau\n")
    with pytest.raises(TkdnnError, match="3 classes, but there are 2 names"):
        load(path, labels=labels)


@pytest.mark.parametrize("names", ["", "{0: 'a', 2: 'b', 3: 'c'}", "[name for name in 'abc']", "[" * 500])
def test_asks_for_labels_where_the_metadata_has_no_plain_list(tmp_path, names):
    with pytest.raises(TkdnnError, match=r"yolov8\.names beside it, or use the labels option"):
        load(write_export(tmp_path, "yolov8", metadata={**ULTRALYTICS, "names": names}))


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
