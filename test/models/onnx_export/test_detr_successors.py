"""RF-DETR, D-FINE, DEIM and DEIMv2: their inputs, their class slots, and what is refused."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

from support.boxes import assert_same_boxes
from support.data import REPOSITORY, coco_ap, coco_images
from support.toy_onnx import IMAGENET, LAYOUTS, Graph, scene, write_export
from tkdnn_ros import Detections, Detector
from tkdnn_ros.errors import TkdnnError

COCO = REPOSITORY / "config" / "models" / "coco.names"


def detect(path, pictures, **options):
    with Detector(path, backend="cpu", model_dir=path.parent, **options) as detector:
        return detector.detect(pictures)


def assert_finds_squares(path, name, **options):
    picture, expected = scene(name, ("red", 1, 0), ("blue", 6, 3))
    assert_same_boxes(detect(path, [picture], **options)[0], expected, pixels=0.2, score=0.005)


def with_output(monkeypatch, folder, name, extra):
    layout = LAYOUTS[name]
    more = replace(layout, outputs=lambda g, maps: {**layout.outputs(g, maps), extra: g.Relu(maps)})
    monkeypatch.setitem(LAYOUTS, name, more)
    return write_export(folder, name)


def rfdetr_sure_of(folder, slots, sure):
    """An RF-DETR that gives a box for each of the `sure` slots."""
    g = Graph()
    nothing = g.Reshape(g.Mul(g.ReduceMax(g.input("input", [1, 3, 32, 32])), 0.0), [1, 1, 1])
    logits = np.where(np.arange(slots) == np.array(sure)[:, None], 3.0, -9.0)
    boxes = np.tile([0.5, 0.5, 0.2, 0.4], (len(sure), 1))
    return g.save(folder / "rf.onnx", {"dets": g.Add(nothing, boxes), "labels": g.Add(nothing, logits)})


def test_trained_deimv2_reproduces_the_references_boxes_and_ap(data, tmp_path):
    reference = json.loads((data / "tasks" / "reference" / "deimv2_atto.json").read_text())
    options = {"family": "deimv2_atto", "labels": COCO, "threshold": 0.001, "max_batch": 4, "model_dir": tmp_path}
    with Detector(data / "tasks" / "deimv2_atto.onnx", backend="cpu", **options) as detector:
        results = {path.name: boxes for path, boxes in detector.stream(coco_images(), lambda p: cv2.imread(str(p)))}
        labels = detector.labels
    assert coco_ap(results.values()) == pytest.approx(reference["coco"]["box"]["AP"], abs=0.002)
    for name, boxes in reference["samples"].items():
        xyxy, score, label = ([box[key] for box in boxes] for key in ("xyxy", "score", "label"))
        expected = Detections(np.array(xyxy), np.array(score), np.array(list(map(labels.index, label))), labels)
        assert_same_boxes(results[name][results[name].score > 0.4], expected, pixels=0.1, score=0.001)


@pytest.mark.parametrize(
    ("family", "normalisation"),
    [(name, {}) for name in ("D-FINE", "deim", "deimv2_atto", "deimv2_femto", "deimv2_pico", "DEIMv2-N")]
    + [(f"deimv2_{size}", IMAGENET) for size in "smlx"],
)
def test_each_size_gets_its_own_input(tmp_path, monkeypatch, family, normalisation):
    monkeypatch.setitem(LAYOUTS, "sized", replace(LAYOUTS["rtdetr_authors"], **normalisation))
    assert_finds_squares(write_export(tmp_path, "sized"), "sized", family=family)


def test_deimv2_is_asked_for_its_size(tmp_path):
    with pytest.raises(TkdnnError, match=r"needs its size.*deimv2_atto, .*deimv2_x"):
        detect(write_export(tmp_path, "rtdetr_authors"), [], family="DEIMv2")


def test_rfdetr_is_known_by_the_names_of_its_outputs(tmp_path, caplog):
    assert_finds_squares(write_export(tmp_path, "rfdetr"), "rfdetr")
    assert not caplog.text


def test_the_same_shapes_under_other_names_are_not_taken_for_rfdetr(tmp_path):
    with pytest.raises(TkdnnError, match="does not say its family"):
        detect(write_export(tmp_path, "detr"), [])


def test_rfdetr_as_another_family_gets_a_warning(tmp_path, caplog):
    (tmp_path / "rf.names").write_text("a\nb\n")
    detect(rfdetr_sure_of(tmp_path, 2, [0]), [], family="rtdetr")
    assert "has RF-DETR's outputs, but is read as rtdetr" in caplog.text


@pytest.mark.parametrize(
    ("slots", "names", "sure", "expected"),
    [
        (91, None, [0, 1, 12, 13, 90], ["person", "stop sign", "toothbrush"]),
        (91, range(90), [0, 12, 90], ["0", "12"]),
        (81, None, [0, 79, 80], ["person", "toothbrush"]),
        (3, "abc", [0, 2], ["a", "c"]),
    ],
)
def test_rfdetrs_slots_follow_the_class_list(tmp_path, slots, names, sure, expected):
    (tmp_path / "rf.names").write_text("\n".join(map(str, names)) if names else COCO.read_text())
    [found] = detect(rfdetr_sure_of(tmp_path, slots, sure), [np.zeros((100, 200), np.uint8)])
    assert sorted(found.class_name) == expected
    np.testing.assert_allclose(found.xyxy[0], [80, 30, 120, 70], atol=1e-3)


def test_rfdetr_refuses_a_class_list_of_another_length(tmp_path):
    with pytest.raises(TkdnnError, match="as rfdetr it has 4 classes, but there are 80 names"):
        detect(rfdetr_sure_of(tmp_path, 5, [0]), [], labels=COCO)


@pytest.mark.parametrize(
    ("name", "extra", "family", "phrase"),
    [("rfdetr", "keypoints", "rfdetr", "keypoints is of no"), ("rtdetr_authors", "masks", "dfine", "masks is of no")],
)
def test_other_tasks_are_refused_by_name(tmp_path, monkeypatch, name, extra, family, phrase):
    with pytest.raises(TkdnnError, match=phrase):
        detect(with_output(monkeypatch, tmp_path, name, extra), [], family=family)
