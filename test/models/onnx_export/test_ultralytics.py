"""Ultralytics' own exports, with seeded weights, against its own predictions in PyTorch."""

import cv2
import numpy as np
import pytest

from support.data import coco_images
from tkdnn_ros import Detector
from tkdnn_ros.errors import TkdnnError

pytestmark = pytest.mark.slow
SIDE = 320


def wide_picture():
    return cv2.imread(str(coco_images()[0]))[:360, :640]


@pytest.fixture
def seeded(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    torch, ultralytics = pytest.importorskip("torch"), pytest.importorskip("ultralytics")
    ultralytics.settings.update(sync=False)

    def make(config):
        """A fresh network's activations fade to nothing, so its batch norms learn from the picture."""
        torch.manual_seed(0)
        model = (ultralytics.RTDETR if "rtdetr" in config else ultralytics.YOLO)(config)
        for layer in model.model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.data.fill_(0.2)
        pictures = [wide_picture(), np.pad(wide_picture(), [(140, 140), (0, 0), (0, 0)], constant_values=114)]
        with torch.no_grad():
            model.model.train().predict(
                torch.tensor(cv2.dnn.blobFromImages(pictures, 1 / 255, (SIDE, SIDE), swapRB=True))
            )
        model.model.eval()
        return model

    return make


@pytest.mark.parametrize(
    ("config", "settings", "batchable"),
    [
        ("yolov8n.yaml", {}, True),
        ("yolo11n.yaml", {"dynamic": True}, True),
        ("yolo11n.yaml", {"batch": 4}, True),
        ("yolov10n.yaml", {"nms": False}, True),
        ("yolo26n.yaml", {}, True),
        ("yolo26n.yaml", {"nms": False}, True),
        ("rtdetr-l.yaml", {}, False),
        ("rtdetr-l.yaml", {"dynamic": True}, True),
    ],
    ids=str,
)
def test_finds_ultralytics_best_boxes(seeded, tmp_path, config, settings, batchable):
    model, picture = seeded(config), wide_picture()
    path = model.export(format="onnx", imgsz=SIDE, **settings)
    head = {key: value for key, value in settings.items() if key == "nms"}
    [result] = model.predict(picture, imgsz=SIDE, rect=False, conf=1e-6, iou=1.0, max_det=20, **head)

    # Ultralytics keeps only the best class of a box, so its boxes are among ours.
    options = {"threshold": 1e-6, "nms_iou": 1.0, "max_detections": 1000, "max_batch": 2}
    with Detector(path, backend="cpu", model_dir=tmp_path, **options) as detector:
        _, found = detector.detect([picture[::-1], picture])
        assert detector.labels == tuple(result.names.values())
        assert detector.model.network.batchable == batchable
        assert detector.model.network.make_graph().opset_import[0].version == 17
    assert len(result.boxes) == 20
    for *box, score, class_id in result.boxes.data.tolist():
        near = np.abs(found.xyxy - np.clip(box, 0, picture.shape[1::-1] * 2)).max(axis=1) < 0.5
        assert (near & (found.class_id == class_id) & np.isclose(found.score, score, rtol=0.01)).any()


@pytest.mark.parametrize(
    ("config", "settings", "phrase"),
    [
        ("yolo11n-obb.yaml", {"nms": True}, "NMS"),
        ("yolov8n.yaml", {"nms": True}, "NMS"),
    ],
)
def test_refuses_its_other_exports(seeded, tmp_path, config, settings, phrase):
    path = seeded(config).export(format="onnx", imgsz=SIDE, **settings)
    with pytest.raises(TkdnnError, match=f"(is a|does) {phrase}"):
        Detector(path, backend="cpu", model_dir=tmp_path)
