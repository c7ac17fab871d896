"""The zoo's entries. Nothing here reaches their URLs."""

import json
import shutil

import cv2
import pytest

from support.boxes import assert_same_boxes
from support.cli import tkdnn
from support.data import coco_images
from tkdnn_ros import Detector
from tkdnn_ros.models.labels import coco_spelling, read_labels
from tkdnn_ros.models.load import darknet_architecture
from tkdnn_ros.models.model_file import read_model_file
from tkdnn_ros.models.zoo import zoo_files

PROMISED = """yolo2 yolo2tiny yolo3 yolo3tiny yolo4 yolo4_320 yolo4_416 yolo4_512 yolo4_608 yolo4tiny yolo4x yolo4_csp
    csresnext50_panet_spp mobilenetv2ssd mobilenetv2ssd512 resnet101_cnet dla34_cnet yolo_fastest yolox_nano
    yolox_tiny detr_r50"""
ZOO = {name: read_model_file(path) for name, path in zoo_files().items()}


def stock(model_dir, name, *sources):
    """Copies an entry's files in by hand, as on a robot with no network."""
    for source in sources:
        shutil.copy(source, model_dir)
    assert all(remote.find(model_dir) for remote in list(ZOO[name].files.values())[: len(sources)]), "wrong pin"


@pytest.fixture
def model_dir(data, tmp_path):
    stock(tmp_path, "yolo_fastest", *(data / "models" / f"yolo-fastest-1.1.{kind}" for kind in ("cfg", "weights")))
    return tmp_path


@pytest.mark.parametrize("name", [name for name, file in ZOO.items() if file.family == "darknet"])
def test_each_darknet_entry_pins_a_published_cfg_that_loads_in_silence(data, tmp_path, caplog, name):
    stock(tmp_path, name, next(data.rglob(ZOO[name].files["cfg"].name)))
    _, architecture = darknet_architecture({"model": name, "model_dir": tmp_path})
    assert architecture.classes == len(read_labels(ZOO[name].labels))
    assert architecture.input[:0:-1] == ZOO[name].defaults["input_size"]
    assert not caplog.text


@pytest.mark.parametrize(("name", "darknets"), [("yolo4", "coco.names"), ("mobilenetv2ssd", "voc.names")])
def test_classes_have_darknets_order_and_cocos_spelling(data, name, darknets):
    labels = read_labels(ZOO[name].labels)
    assert labels == tuple(map(coco_spelling, read_labels(data / "cfg" / "tkdnn" / darknets)))
    assert {"motorcycle", "couch", "tv"} <= set(labels)


@pytest.mark.parametrize(
    ("name", "file", "own"), [("yolo_fastest", "yolo-fastest-1.1.cfg", False), ("yolox_nano", "yolox_nano.onnx", True)]
)
def test_a_name_gives_the_boxes_of_its_file(data, model_dir, name, file, own):
    def detect(model, **options):
        with Detector(model, backend="cpu", model_dir=model_dir, **options) as detector:
            return detector.detect([cv2.imread(str(coco_images()[0]))])[0]

    path = data / "models" / file
    expected = detect(path, labels=data / "models" / "coco.names", family=ZOO[name].family)
    assert len(expected) > 3
    assert_same_boxes(detect(name, weights=path if own else None), expected, pixels=0, score=0)


def test_models_lists_each_promised_name(tmp_path):
    entries = json.loads(tkdnn("models", "--json", "--model-dir", tmp_path).stdout)["models"]
    assert sorted(entry["name"] for entry in entries) == sorted(PROMISED.split())
    for entry in entries:
        assert entry["input_size"] and entry["license"] and entry["classes"] in (20, 80) and not entry["cached"]


def test_models_calls_only_whole_files_cached(model_dir):
    def row():
        lines = tkdnn("models", "--model-dir", model_dir).stdout.splitlines()
        return " ".join(next(line for line in lines if "yolo_fastest" in line).split())

    assert row() == "yolo_fastest Yolo-Fastest 1.1 320x320 80 public domain yes"
    (model_dir / "yolo-fastest-1.1.weights").write_bytes(b"half")
    assert row().endswith(" no")
