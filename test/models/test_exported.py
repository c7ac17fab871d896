"""tkDNN's exported folders."""

import shutil

import numpy as np
import pytest

from support import toy
from support.boxes import assert_same_boxes
from support.darknet import needs_opencv_darknet, write_seeded
from support.exported import save, write_centernet_export, write_darknet_export, write_ssd_export
from tkdnn_ros import Detector
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.load import load_model

NET = "[net]\nwidth=48\nheight=32\nchannels=3\n"
FIRST = "[convolutional]\nbatch_normalize=1\nfilters=8\nsize=3\nstride=2\npad=1\nactivation=leaky\n"
LAST = "[convolutional]\nfilters=8\nsize=1\nstride=1\nactivation="
HEADS = {
    "yolo": "linear\n[yolo]\nmask=1\nanchors=4,5, 10,14\nclasses=3\nnum=2\nscale_x_y=1.2\n",
    "new_coords": "logistic\n[yolo]\nmask=0\nanchors=10,14\nclasses=3\nnum=1\nscale_x_y=2\nnew_coords=1\n",
    "region": "linear\n[region]\nanchors=0.4,0.3\nclasses=3\nnum=1\nsoftmax=1\n",  # too small for OpenCV's NMS
}
IMAGE = toy.picture(("red", 1, 2), ("blue", 6, 5))


def boxes(model, **options):
    with Detector(model, backend="cpu", **options) as detector:
        return detector.detect([IMAGE])[0]


def differences(model, **options):
    with Detector(model, backend="cpu", **options) as detector:
        exported = detector.model.exported()
        pairs = exported.pairs(detector.backend.runner.run({detector.model.input_name: exported.input}))
    return {name: np.abs(ours - theirs).max() for name, (ours, theirs) in pairs.items()}


@pytest.fixture
def toy_layers(toy_model, tmp_path):
    values = np.fromfile(toy_model.with_suffix(".weights"), "<f4", offset=20)
    save(tmp_path / "layers" / "c0.bin", values[8:], values[:8])
    return tmp_path / "layers"


@needs_opencv_darknet
@pytest.mark.parametrize("head", HEADS)
def test_a_folder_gives_the_boxes_of_its_weights_file_and_matches_its_debug_tensors(tmp_path, head):
    cfg = write_seeded(NET + FIRST + LAST + HEADS[head], tmp_path)
    layers = write_darknet_export(cfg, cfg.with_suffix(".weights"), tmp_path / "export")
    expected = boxes(cfg, threshold=0.05)
    assert len(expected) > 5
    assert_same_boxes(boxes(cfg, weights=layers, threshold=0.05), expected, pixels=1e-3, score=1e-6)
    assert differences(cfg, weights=layers) == {"debug/layer2_out.bin": pytest.approx(0, abs=1e-4)}

    save(layers / "c0.bin", np.fromfile(layers / "c0.bin", "<f4") * 1.1)
    assert differences(cfg, weights=layers)["debug/layer2_out.bin"] > 0.02


def test_the_folder_above_layers_serves_too(toy_model, toy_layers):
    assert sorted(boxes(toy_model, weights=toy_layers.parent).class_name) == ["blue", "red"]
    assert load_model({"model": toy_model, "weights": toy_layers})[0].exported() is None


def test_the_folders_anchors_beat_the_cfgs(toy_model, toy_layers, caplog):
    save(toy_layers / "g1.bin", [1], [8, 8, 4, 2])
    found = boxes(toy_model, weights=toy_layers)
    assert (found.xyxy[:, 2:] - found.xyxy[:, :2]).tolist() == [pytest.approx([20, 7.5])] * 2
    assert "other anchors than the cfg" in caplog.text


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("layers/c0.bin", None, "c0.bin: the file is missing"),
        ("layers/c0.bin", np.zeros(10), "c0.bin: 10 values, where the layer takes 1544"),
        ("layers/c0.bin", np.full(1544, np.nan), "c0.bin: it holds NaN"),
        ("layers/g1.bin", [3, 8, 8], "g1.bin: this is not a mask"),
        ("debug/layer1_out.bin", np.zeros(5), "layer1_out.bin: 5 values, where that output has 512"),
    ],
)
def test_a_damaged_file_is_named(toy_model, toy_layers, name, values, message):
    save(toy_layers / "input.bin", np.zeros(3 * 64 * 64))
    path = toy_layers.parent / name
    path.unlink() if values is None else save(path, values)
    with pytest.raises(TkdnnError, match=message):
        differences(toy_model, weights=toy_layers)


def test_the_digest_follows_the_weights_and_not_the_test_input(toy_model, toy_layers):
    def digest():
        return load_model({"model": toy_model, "weights": toy_layers})[0].network.digest

    before = digest()
    save(toy_layers / "input.bin", [1])
    assert digest() == before
    save(toy_layers / "c0.bin", np.ones(1544))
    assert digest() != before


def set_last_layer(path, bias):
    """With no kernel left, each cell gives the bias."""
    save(path, np.zeros(path.stat().st_size // 4 - len(bias)), bias)


def test_ssd_decodes_a_known_prior(tmp_path):
    layers = write_ssd_export(tmp_path, classes=20)
    for path in layers.glob("classification_headers-?-3.bin"):
        set_last_layer(path, np.tile([20] + [0] * 20, 6))
    logits = np.tile([20.0] + [0] * 20, (6, 1))
    logits[2, 15] = 30  # the wide prior of ratio 2, clamped to 300 by 201.5
    set_last_layer(layers / "classification_headers-5.bin", logits.ravel())
    set_last_layer(layers / "regression_headers-5.bin", np.tile([1, 0, -5 * np.log(2), 0], 6))
    found = boxes("mobilenetv2ssd", weights=layers)
    assert list(found.class_name) == ["person"]
    half_height = 285 / 2**0.5 / 2
    assert found.xyxy[0] / [320, 240, 320, 240] * 300 == pytest.approx(
        [105, 150 - half_height, 255, 150 + half_height], abs=0.01
    )

    (tmp_path / "labels.txt").write_text("BACKGROUND\n" + "\n".join("abcdefghijklmnopqrst"))
    assert list(boxes("mobilenetv2ssd", weights=layers, labels=tmp_path / "labels.txt").class_name) == ["o"]
    with pytest.raises(TkdnnError, match="20 classes beside the background, but mobilenetv2ssd512 has 80 names"):
        load_model({"model": "mobilenetv2ssd512", "weights": layers})
    with pytest.raises(TkdnnError, match="Use 300x300 or 512x512"):
        load_model({"model": "mobilenetv2ssd", "weights": layers, "input_size": 320})
    with pytest.raises(TkdnnError, match="layers/ folder of an exported CenterNet"):
        load_model({"model": "dla34_cnet", "weights": layers})


def test_centernet_reports_the_best_peaks_and_one_box_for_a_plateau(tmp_path):
    layers = write_centernet_export(tmp_path, "dla34", classes=80)
    set_last_layer(layers / "wh-2.bin", [2, 1])
    set_last_layer(layers / "reg-2.bin", [1.5, 7.5])
    options = {"weights": layers, "input_size": "64x64", "max_detections": 1000}
    assert len(boxes("dla34_cnet", threshold=0.001, **options)) == 100

    set_last_layer(layers / "hm-2.bin", [-9, 2] + [-9] * 78)
    found = boxes("dla34_cnet", **options)
    assert list(found.class_name) == ["bicycle"]
    assert found.xyxy[0] == pytest.approx(np.array([2, 28 - 8, 10, 32 - 8]) * 5)  # the letterbox starts at row 8
    with pytest.raises(TkdnnError, match="multiples of 32"):
        load_model({"model": "dla34_cnet", "weights": layers, "input_size": 500})
    shutil.rmtree(layers)
