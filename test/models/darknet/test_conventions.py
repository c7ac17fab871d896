"""What OpenCV's reader leaves out, against answers that are worked out here."""

import numpy as np
import pytest

from support import toy
from support.darknet import random_input, write_seeded
from tkdnn_ros import Detector
from tkdnn_ros.models.darknet.weights import ConvolutionWeights, write_weights


def found(cfg, picture, **options):
    with Detector(cfg, backend="cpu", **options) as detector:
        return detector.detect([picture])[0]


def test_letter_box_centres_the_picture_on_grey(tmp_path):
    cfg = toy.write_model(tmp_path)
    cfg.write_text(toy.CFG.replace("[net]", "[net]\nletter_box=1"))
    picture = np.zeros((64, 128, 3), np.uint8)
    picture[16:32, 48:64] = toy.BGR["red"]
    assert found(cfg, picture).xyxy.tolist() == [pytest.approx([48, 16, 64, 32])]
    # A border of 0.5 gives each class the logit -14 and objectness the logit 10.
    border = found(cfg, picture, threshold=5e-7).score[1:]
    assert border[0] == pytest.approx(1 / (1 + np.exp(14)) / (1 + np.exp(-10)), rel=1e-3)


@pytest.mark.parametrize(("kind", "count"), [("greedynms", 1), ("diounms", 2)])
def test_diou_keeps_boxes_whose_centres_lie_apart(tmp_path, kind, count):
    """Two boxes of 24, 8 apart: IoU is 0.5, and (64 / 1600) ** 0.6 is 0.145."""
    cfg = toy.write_model(tmp_path)
    cfg.write_text(toy.CFG.replace("anchors=8,8", f"anchors=24,24\nnms_kind={kind}\nbeta_nms=0.6"))
    assert len(found(cfg, toy.picture(("red", 3, 3), ("red", 4, 3)), nms_iou=0.4)) == count


def test_input_size_changes_the_grid(toy_model):
    picture = np.zeros((32, 128, 3), np.uint8)
    picture[24:, 120:] = toy.BGR["blue"]
    assert found(toy_model, picture, input_size="128x32").xyxy.tolist() == [pytest.approx([120, 24, 128, 32])]


def test_relu6_and_scaling_by_place(tmp_path):
    cfg = write_seeded(
        "[net]\nwidth=8\nheight=8\n[conv]\nfilters=6\nactivation=relu6\n[conv]\nfilters=1\nactivation=linear\n"
        "[scale_channels]\nfrom=-2\nscale_wh=1\n[yolo]\nanchors=1,1\nclasses=1\n",
        tmp_path,
    )
    first, second = (np.random.default_rng(0).normal(0, 8, shape).astype("f4") for shape in ((6, 3), (1, 6)))
    layers = (ConvolutionWeights(kernel, np.zeros(len(kernel)), None) for kernel in (first, second))
    write_weights(cfg.with_suffix(".weights"), dict(enumerate(layers)))
    with Detector(cfg, backend="cpu") as detector:
        batch = random_input(detector.model)
        (output,) = detector.backend.runner.run({detector.model.input_name: batch}).values()
    hidden = np.tensordot(first, batch[0], 1).clip(0, 6)
    assert hidden.min() == 0 and hidden.max() == 6
    np.testing.assert_allclose(output[0], hidden * np.tensordot(second, hidden, 1), rtol=1e-3, atol=1e-3)


def test_weights_with_the_older_header(tmp_path):
    cfg = toy.write_model(tmp_path)
    weights = cfg.with_suffix(".weights")
    weights.write_bytes(np.array([0, 1, 0, 0], "<i4").tobytes() + weights.read_bytes()[20:])
    assert list(found(cfg, toy.picture(("green", 2, 5))).class_name) == ["green"]
