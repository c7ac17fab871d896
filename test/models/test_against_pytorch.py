"""SSD-Lite and CenterNet, from images to boxes, against PyTorch with seeded weights."""

import cv2
import numpy as np
import pytest

from support.boxes import assert_same_boxes
from tkdnn_ros import Detections, Detector
from tkdnn_ros.tools.samples import sample_image

pytestmark = pytest.mark.slow
IMAGES = [sample_image(seed, 640, 480) for seed in range(4)]
CLOSE = {"pixels": 0.1, "score": 0.0005}


@pytest.fixture(scope="module")
def torch():
    for package in ("torchvision", "timm"):
        pytest.importorskip(package)
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def oracle(torch):
    from support import torch_models

    return torch_models


def as_batch(torch, images):
    return torch.tensor(np.stack(images).transpose(0, 3, 1, 2), dtype=torch.float32).contiguous()


def assert_detects(name, weights, expected, threshold, **options):
    """Returns the largest difference from the debug tensors, if there are any."""
    with Detector(
        name, weights=weights, backend="cpu", max_batch=2, threshold=threshold, max_detections=1000, **options
    ) as detector:
        for found, wanted in zip(detector.detect(IMAGES[:2]), expected, strict=True):
            assert len(wanted) >= 10
            assert_same_boxes(found, wanted, threshold=threshold, **CLOSE)
        if exported := detector.model.exported():
            pairs = exported.pairs(detector.backend.runner.run({detector.model.input_name: exported.input}))
            return max(np.abs(ours - theirs).max() for ours, theirs in pairs.values())
    return None


def ssd_case(torch, oracle, side, classes):
    from torchvision.ops import batched_nms

    images = as_batch(torch, [(cv2.resize(image, (side, side))[..., ::-1] - 127.0) / 128 for image in IMAGES])
    network = oracle.seeded(lambda: oracle.SsdLite(classes), images)
    decoding = oracle.DecodingSsdLite(network, side).eval()
    scores, corners = decoding(images[:2])
    threshold = float(scores[..., 1:].flatten(1).topk(150).values[:, -1].max())
    expected = []
    for score, boxes in zip(scores[..., 1:], corners, strict=True):
        row, class_id = torch.nonzero(score >= threshold, as_tuple=True)
        kept = batched_nms(boxes[row], score[row, class_id], class_id, 0.45)
        xyxy = boxes[row].clamp(0, 1) * torch.tensor([640, 480] * 2)
        expected.append(Detections(*(part[kept].numpy() for part in (xyxy, score[row, class_id], class_id)), ()))
    return network, decoding, images[:1], expected, threshold


@pytest.mark.parametrize(("name", "side", "classes"), [("mobilenetv2ssd", 300, 20), ("mobilenetv2ssd512", 512, 80)])
def test_ssd_from_exported_weights(torch, oracle, tmp_path, record_property, name, side, classes):
    network, _, image, expected, threshold = ssd_case(torch, oracle, side, classes)
    difference = assert_detects(name, oracle.export(network, image, tmp_path), expected, threshold)
    record_property("difference", difference)
    assert difference < 0.002


@pytest.mark.parametrize("decoded", [False, True])
def test_ssd_from_an_onnx_export(torch, oracle, tmp_path, decoded):
    network, decoding, image, expected, threshold = ssd_case(torch, oracle, 300, 20)
    path = tmp_path / "ssd.onnx"
    torch.onnx.export(
        decoding if decoded else network,
        (image,),
        path,
        output_names=["scores", "boxes"],
        opset_version=17,
        dynamo=False,
    )
    assert_detects("mobilenetv2ssd", path, expected, threshold, model_dir=tmp_path)


def centernet_case(torch, oracle, make):
    """At 256x192, which the images fill: a flat border has no clear peaks."""
    mean = (0.408, 0.447, 0.470)
    std = (0.289, 0.274, 0.278)
    images = as_batch(torch, [(cv2.resize(image, (256, 192)) / 255 - mean) / std for image in IMAGES])
    network = oracle.seeded(make, images)
    frames = []
    for heat, size, offset in zip(*network(images[:2]), strict=True):
        peaks = heat.sigmoid() * (heat == torch.nn.functional.max_pool2d(heat, 3, 1, 1))
        score, place = peaks.flatten().topk(100)
        class_id, row, column = torch.unravel_index(place, heat.shape)
        centre = torch.stack([column, row]) + offset[:, row, column]
        half = size[:, row, column] / 2
        xyxy = (torch.cat([centre - half, centre + half]).T * 4 * 2.5).numpy().clip(0, [640, 480] * 2)
        frames.append((xyxy, score.numpy(), class_id.numpy()))
    threshold = max(float(score[60]) for _, score, _ in frames)
    expected = [Detections(*(part[frame[1] >= threshold] for part in frame), ()) for frame in frames]
    return network, images[:1], expected, threshold


@pytest.mark.parametrize("name", ["dla34_cnet", "resnet101_cnet"])
def test_centernet_from_exported_weights(torch, oracle, tmp_path, record_property, name):
    kind = oracle.DlaCenterNet if name == "dla34_cnet" else oracle.ResNetCenterNet
    network, image, expected, threshold = centernet_case(torch, oracle, lambda: kind(80))
    difference = assert_detects(
        name, oracle.export(network, image, tmp_path), expected, threshold, input_size="256x192"
    )
    record_property("difference", difference)
    assert difference < 0.002


def test_centernet_from_an_onnx_export(torch, oracle, tmp_path):
    def make():  # PyTorch cannot export a deformable convolution at opset 17
        return oracle.ResNetCenterNet(
            80, 18, lambda channels, filters: torch.nn.Conv2d(channels, filters, 3, padding=1)
        )

    network, image, expected, threshold = centernet_case(torch, oracle, make)
    path = tmp_path / "centernet.onnx"
    torch.onnx.export(network, (image,), path, output_names=["hm", "wh", "reg"], opset_version=17, dynamo=False)
    assert_detects("resnet101_cnet", path, expected, threshold, input_size="256x192", model_dir=tmp_path)
