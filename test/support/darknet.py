"""Darknet models with seeded weights, and OpenCV DNN as their oracle."""

import re

import cv2
import numpy as np
import pytest

from tkdnn_ros.backends.cpu import CpuRunner, decode
from tkdnn_ros.backends.interface import NmsConfig
from tkdnn_ros.models.darknet import convolutions, seeded_weights, value_count, write_weights
from tkdnn_ros.models.load import darknet_architecture, load_model

_HEADER_VALUES = 5

needs_opencv_darknet = pytest.mark.skipif(
    not hasattr(cv2.dnn, "readNetFromDarknet") or cv2.__version__.startswith(("4.5.", "5.")),
    reason="needs OpenCV 4.6 or a later 4, whose Darknet reader is the oracle",
)


def write_seeded(text, folder, size=None):
    """Writes net.cfg, .weights and .names, and returns the cfg's path."""
    if size:
        for key, side in zip(("width", "height"), size, strict=True):
            text = re.sub(rf"(?m)^{key}\s*=.*", f"{key}={side}", text)
    cfg = folder / "net.cfg"
    cfg.write_text(text)
    _, architecture = darknet_architecture({"model": cfg})
    write_weights(folder / "net.weights", seeded_weights(architecture))
    (folder / "net.names").write_text("".join(f"class {number}\n" for number in range(architecture.classes)))
    return cfg


def random_input(model, count=1):
    """Blocks of colour: pure noise looks the same everywhere to a deep network."""
    channels, height, width = model.preprocess.shape
    random = np.random.default_rng(1)
    blocks = random.random((count, channels, height // 8 + 1, width // 8 + 1)).repeat(8, 2).repeat(8, 3)
    return (0.8 * blocks[..., :height, :width] + 0.2 * random.random((count, channels, height, width))).astype("f4")


def our_predictions(given, count=1):
    """The input, and for each of its frames every row as x1, y1, x2, y2 and the score of each class."""
    model, options = load_model({**given, "threshold": 0, "precision": "fp32", "max_batch": count})
    batch = random_input(model, count)
    outputs = CpuRunner(model.network, options).run({model.input_name: batch})
    frames = []
    for slot in range(count):
        found = decode(
            {name: tensor[slot] for name, tensor in outputs.items()}, model.head, NmsConfig.of(model, options)
        )
        classes = len(model.labels)
        frames.append(np.hstack([found.xyxy[::classes], found.score.reshape(-1, classes)]))
    return batch, frames


def opencv_heads(cfg, tensor, weights=None):
    """Each head's (anchors, rows, columns, 5 + classes): normalised cxcywh, objectness, and scores."""
    text = re.sub(r"(?m)^thresh\s*=.*", "", cfg.read_text())
    text = re.sub(r"(?m)^(\[yolo\]|\[region\])", r"\1\nthresh=0", text)  # or it zeroes the low scores
    architecture = darknet_architecture({"model": cfg})[1]
    values = np.fromfile(weights or cfg.with_suffix(".weights"), "<f4")
    start = _HEADER_VALUES
    for layer in convolutions(architecture).values():
        if layer.batch_norm:  # OpenCV's epsilon is 1e-6, and Darknet's 1e-5
            values[start + 3 * layer.shape.channels : start + 4 * layer.shape.channels] += 9e-6
        start += value_count(layer)
    net = cv2.dnn.readNetFromDarknet(np.frombuffer(text.encode(), np.uint8), values.view(np.uint8))
    net.setInput(tensor[None])
    names = [name for name in net.getLayerNames() if net.getLayer(net.getLayerId(name)).type == "Region"]
    return [
        output.reshape(*head.shape[1:], len(head.anchors), -1).transpose(2, 0, 1, 3)
        for output, head in zip(net.forward(names), architecture.heads.values(), strict=True)
    ]


def opencv_predictions(cfg, tensor):
    rows = np.vstack([head.reshape(-1, head.shape[-1]) for head in opencv_heads(cfg, tensor)])
    size = tensor.shape[:0:-1]
    centre, half = rows[:, :2] * size, rows[:, 2:4] * size / 2
    return np.hstack([centre - half, centre + half, rows[:, 5:]])
