"""What cannot run, or could be read in more than one way, gets a message and no guess."""

import cv2
import numpy as np
import pytest
from onnx import TensorProto

from support.cli import assert_refused, tkdnn
from support.toy_onnx import ULTRALYTICS, Graph, write_export
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.load import load_model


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
