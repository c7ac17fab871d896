"""Folders as tkDNN's exporters write them, with seeded weights and no PyTorch."""

import math

import numpy as np

from support.darknet import opencv_heads, random_input
from tkdnn_ros.models import centernet, ssd
from tkdnn_ros.models.darknet import read_weights
from tkdnn_ros.models.exported import ExportedGraph, LayerFolder
from tkdnn_ros.models.load import darknet_architecture, load_model


def save(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.concatenate([np.ravel(part) for part in parts]).astype("<f4").tofile(path)


def write_darknet_export(cfg, weights, folder):
    """Writes layers/ and debug/, the latter from OpenCV DNN, and returns layers/."""
    _, architecture = darknet_architecture({"model": cfg})
    for index, layer in read_weights(weights, architecture, cfg).items():
        save(
            folder / f"layers/c{index}.bin",
            layer.kernel,
            layer.bias,
            [] if layer.batch_norm is None else layer.batch_norm,
        )
    tensor = random_input(load_model({"model": cfg, "weights": weights})[0])[0]
    save(folder / "layers/input.bin", tensor)
    for (index, head), decoded in zip(architecture.heads.items(), opencv_heads(cfg, tensor, weights), strict=True):
        if not head.softmax:
            save(folder / f"layers/g{index}.bin", range(len(head.anchors)), head.anchors)
        save(folder / f"debug/layer{index}_out.bin", _undecoded(decoded.astype(float), head, tensor.shape[:0:-1]))
    return folder / "layers"


def _undecoded(decoded, head, size):
    _, rows, columns, _ = decoded.shape
    centre = decoded[..., :2] * (columns, rows) - np.stack(np.meshgrid(range(columns), range(rows)), axis=-1)
    ratio = decoded[..., 2:4] * size / np.array(head.anchors)[:, None, None]
    sizes = np.sqrt(ratio) / 2 if head.new_coords else np.log(ratio)
    objectness = decoded[..., 4:5]
    return np.concatenate([centre, sizes, objectness, decoded[..., 5:] / objectness], axis=-1).transpose(0, 3, 1, 2)


class _SeededFolder(LayerFolder):
    """Makes up each file when it is asked for. The shapes are the product's own; the PyTorch tests check those."""

    def __init__(self, path, style):
        (path / "layers").mkdir(parents=True)
        super().__init__(path)
        self._style, self._random = style, np.random.default_rng(0)

    def read(self, name, kernel_shape, filters, vectors):
        gain, bias = self._style(name, filters)
        kernel = self._random.standard_normal(kernel_shape, np.float32) * gain / math.sqrt(math.prod(kernel_shape[1:]))
        values = self._random.uniform(-0.2, 0.2, (vectors, filters))
        if vectors >= 4:
            values[[-3, -1]] += 1  # scale and variance
        values[-4 if vectors >= 4 else 0] += bias
        save(self.file(name), kernel, values)
        return super().read(name, kernel_shape, filters, vectors)


def write_ssd_export(folder, classes):
    def style(name, filters):
        if name.startswith("classification") and filters == 6 * (classes + 1):
            return 1.0, np.tile([4] + [0] * classes, 6)
        return 1.0, 0.0 if name.endswith("conv-6") else 0.3

    layers = _SeededFolder(folder, style)
    ssd.to_onnx(ExportedGraph("seeded", layers, (3, 300, 300)), classes)
    return layers.path


def write_centernet_export(folder, backbone, classes):
    def style(name, filters):
        if name.endswith("offset_mask"):
            return 0.3, np.linspace(-1.5, 1.5, filters)
        if "-up_" in name:
            return 2.0, 0.0
        branch = 0.3 if name.endswith("conv3") else 0.7 if name.endswith("conv2") else 1.2
        return {"hm-2": (3.0, -3.0), "wh-2": (1.0, 12.0), "reg-2": (0.2, 0.5)}.get(name, (branch, 0.1))

    layers = _SeededFolder(folder, style)
    centernet.to_onnx(ExportedGraph("seeded", layers, (3, 64, 64)), backbone, 64, classes)
    return layers.path
