"""Ultralytics' own exports, with seeded weights, against its own predictions in PyTorch."""

import cv2
import numpy as np
import pytest

from support.data import coco_images
from tkdnn_ros import Detector, Frame, Options
from tkdnn_ros.backends.cpu import CpuRunner, preprocess_frame
from tkdnn_ros.models.head import read_vectors
from tkdnn_ros.models.load import load_crop_model
from tkdnn_ros.perception.matching import oriented_iou
from tkdnn_ros.tools.samples import as_crop

pytestmark = pytest.mark.slow
SIDE = 320


def wide_image():
    """Its border is whole cells of a mask. Otherwise Ultralytics resizes a mask twice, where we do it once."""
    return cv2.imread(str(coco_images()[0]))[:352, :640]


@pytest.fixture
def seeded(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    torch = pytest.importorskip("torch")
    ultralytics = pytest.importorskip("ultralytics")
    ultralytics.settings.update(sync=False)

    def make(config, **changes):
        """A fresh network's activations fade to nothing, so its batch norms learn from the image."""
        torch.manual_seed(0)
        if changes:
            from ultralytics.nn.tasks import yaml_model_load

            ultralytics.utils.YAML.save(config, {**yaml_model_load(config), **changes})
            config = str(tmp_path / config)
        model = (ultralytics.RTDETR if "rtdetr" in config else ultralytics.YOLO)(config)
        for layer in model.model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.data.fill_(0.2)
        images = [wide_image(), np.pad(wide_image(), [(144, 144), (0, 0), (0, 0)], constant_values=114)]
        with torch.no_grad():
            model.model.train().predict(
                torch.tensor(cv2.dnn.blobFromImages(images, 1 / 255, (SIDE, SIDE), swapRB=True))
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
    model = seeded(config)
    image = wide_image()
    path = model.export(format="onnx", imgsz=SIDE, **settings)
    head = {key: value for key, value in settings.items() if key == "nms"}
    [result] = model.predict(image, imgsz=SIDE, rect=False, conf=1e-6, iou=1.0, max_det=20, **head)

    # Ultralytics keeps only the best class of a box, so its boxes are among ours.
    options = {"threshold": 1e-6, "nms_iou": 1.0, "max_detections": 1000, "max_batch": 2}
    with Detector(path, backend="cpu", model_dir=tmp_path, **options) as detector:
        _, found = detector.detect([image[::-1], image])
        assert detector.labels == tuple(result.names.values())
        assert detector.model.network.batchable == batchable
        assert detector.model.network.make_graph().opset_import[0].version == 17
    assert len(result.boxes) == 20
    for *box, score, class_id in result.boxes.data.tolist():
        near = np.abs(found.xyxy - np.clip(box, 0, image.shape[1::-1] * 2)).max(axis=1) < 0.5
        assert (near & (found.class_id == class_id) & np.isclose(found.score, score, rtol=0.01)).any()


def both_results(model, folder, settings):
    """Ours from the export, in the second slot of a batch, and Ultralytics' from PyTorch."""
    image = wide_image()
    path = model.export(format="onnx", imgsz=SIDE, **settings)
    head = {key: value for key, value in settings.items() if key == "nms"}
    [theirs] = model.predict(image, imgsz=SIDE, rect=False, conf=1e-6, iou=1.0, max_det=20, retina_masks=True, **head)
    options = {"threshold": 1e-6, "nms_iou": 1.0, "max_detections": 1000, "max_batch": 2}
    with Detector(path, backend="cpu", model_dir=folder, **options) as detector:
        assert detector.model.network.batchable and detector.model.head.task == model.task
        return detector.detect([image[::-1], image])[1], theirs


END_TO_END = {"nms": False}
DYNAMIC = {"dynamic": True}
FLAT_POINTS = {"kpt_shape": [5, 2], "nc": 3}


@pytest.mark.parametrize(
    ("config", "changes", "settings"),
    [
        *(
            (f"{name}-{task}.yaml", {}, settings)
            for task in ("seg", "pose", "obb")
            for name, settings in [("yolo11n", {}), ("yolo26n", END_TO_END), ("yolo26n", DYNAMIC)]
        ),
        ("yolo11n-pose.yaml", FLAT_POINTS, DYNAMIC),
        ("yolo26n-pose.yaml", FLAT_POINTS, END_TO_END | DYNAMIC),
        # With two classes, a raw row is as long as an end-to-end one.
        ("yolov8n-seg.yaml", {"nc": 2}, {}),
        ("yolo26n-seg.yaml", {"nc": 2}, END_TO_END | DYNAMIC),
        ("yolo26n-obb.yaml", {"nc": 2}, END_TO_END | DYNAMIC),
    ],
    ids=str,
)
def test_finds_ultralytics_masks_keypoints_and_angles(seeded, tmp_path, config, changes, settings):
    found, theirs = both_results(seeded(config, **changes), tmp_path, settings)
    boxes = theirs.boxes or theirs.obb
    assert len(boxes) >= 10
    for row, (score, class_id) in enumerate(zip(boxes.conf.tolist(), boxes.cls.tolist(), strict=True)):
        alike = found[(found.class_id == class_id) & np.isclose(found.score, score, rtol=0.01)]
        if theirs.obb is not None:
            assert oriented_iou(alike.xywhr, boxes.xywhr[row].numpy()).max() > 0.999
            continue
        same = alike[np.abs(alike.xyxy - boxes.xyxy[row].numpy()).max(axis=1) < 0.05]  # several, once clipped
        if theirs.masks is not None:
            mask = theirs.masks.data[row].numpy() > 0
            assert min((each != mask).sum() for each in same.mask) <= 0.001 * mask.sum()
        else:
            points = theirs.keypoints.data[row].numpy()
            assert np.abs(same.keypoints[..., : points.shape[1]] - points).max(axis=(1, 2)).min() < 0.01


@pytest.mark.parametrize(("changes", "dynamic"), [({}, False), ({}, True), ({"nc": 1}, False)], ids=str)
def test_gives_ultralytics_class_map(seeded, tmp_path, changes, dynamic):
    model = seeded("yolo26n-sem.yaml", **changes)
    model.model.model[-1].classifier[-1].bias.data.zero_()  # or one class would win everywhere
    found, theirs = both_results(model, tmp_path, {"dynamic": dynamic})
    expected = theirs.semantic_mask.data.numpy()
    assert np.bincount(expected.ravel()).max() < 0.95 * expected.size
    assert (found.class_map == expected).mean() > 0.999 and found.confidence.std() > 0


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_gives_ultralytics_depth(seeded, tmp_path, dynamic):
    """Its resize aligns the corner pixels' centres, which moves a value by up to half a pixel of the input."""
    found, theirs = both_results(seeded("yolo26n-depth.yaml"), tmp_path, {"dynamic": dynamic})
    expected = theirs.depth.data.numpy()
    assert found.depth_is_metric and np.abs(found.depth - expected).mean() < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("yolo11n.yaml", {}),
        ("yolov8n-seg.yaml", DYNAMIC | {"batch": 2}),
        ("yolov8n-pose.yaml", {}),
        ("yolov8n-obb.yaml", {}),
    ],
    ids=str,
)
def test_an_export_with_nms_gives_the_plain_ones_boxes(seeded, tmp_path, config, settings):
    model = seeded(config)
    results = []
    for more in ({}, {"nms": True}):
        path = model.export(format="onnx", imgsz=SIDE, **settings, **more)
        with Detector(path, backend="cpu", model_dir=tmp_path, threshold=1e-6, max_detections=20) as detector:
            results += detector.detect([wide_image()])
    plain, cut = results
    assert len(plain) > 0 and cut.class_name == plain.class_name
    np.testing.assert_allclose(cut.xyxy, plain.xyxy, atol=0.01)


@pytest.mark.parametrize("settings", [{}, {"dynamic": True}], ids=str)
def test_a_classifier_gives_ultralytics_probabilities(seeded, tmp_path, settings):
    """The image's shorter side is the input's, so that only the crop counts, and not the kind of resize."""
    model = seeded("yolo11n-cls.yaml", nc=5)
    model.model.model[-1].linear.weight.data *= 100  # or every class would be as likely
    image = wide_image()[:SIDE]
    path = model.export(format="onnx", imgsz=SIDE, **settings)
    [result] = model.predict(image, imgsz=SIDE)
    ours, options = load_crop_model(path, "classify", Options(backend="cpu", model_dir=tmp_path), max_batch=2)
    crop = preprocess_frame(as_crop(Frame.from_array(image), ours.preprocess), ours.preprocess)
    outputs = CpuRunner(ours.network, options).run({ours.input_name: np.stack([crop, crop])})
    expected = result.probs.data.numpy()
    assert np.ptp(expected) > 0.1 and ours.network.batchable and ours.labels == tuple(result.names.values())
    np.testing.assert_allclose(read_vectors(outputs, ours.head), [expected] * 2, atol=1e-4)
