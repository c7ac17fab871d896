"""A Darknet network's weights and test tensors, as tkDNN's fork of Darknet exports them."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.darknet.head import output_name
from tkdnn_ros.models.darknet.layers import Architecture, Yolo
from tkdnn_ros.models.darknet.weights import ConvolutionWeights, Weights, convolutions, value_count
from tkdnn_ros.models.exported import ExportedTensors, Floats, LayerFolder, Pairing, sigmoid

log = logging.getLogger(__name__)


def check_folder(folder: LayerFolder, architecture: Architecture) -> None:
    for index, layer in convolutions(architecture).items():
        folder.check(f"c{index}", value_count(layer))


def read_folder(folder: LayerFolder, architecture: Architecture) -> Weights:
    weights = {}
    for index, layer in convolutions(architecture).items():
        vector_count = 4 if layer.batch_norm else 1
        kernel, vectors = folder.read(f"c{index}", layer.kernel_shape, layer.shape.channels, vector_count)
        weights[index] = ConvolutionWeights(kernel, vectors[0], vectors[1:] if layer.batch_norm else None)
    return weights


def with_exported_anchors(architecture: Architecture, folder: LayerFolder) -> Architecture:
    """tkDNN takes the anchors from the folder and never from the cfg, so its users' cfgs may hold others."""
    layers = list(architecture.layers)
    for index, head in architecture.heads.items():
        path = folder.file(f"g{index}")
        if head.softmax or not path.is_file():
            continue
        mask, sides = np.split(np.fromfile(path, "<f4"), [len(head.anchors)])
        pairs = len(sides) // 2
        if not pairs or len(sides) % 2 or not np.isin(mask, np.arange(pairs)).all() or not np.isfinite(sides).all():
            raise TkdnnError(
                f"{path}: this is not a mask of {len(head.anchors)} and the anchors that it numbers. "
                "Export it again, or use the cfg that the folder was exported from."
            )
        anchors = sides.reshape(-1, 2)[mask.astype(int)]
        if not np.allclose(anchors, head.anchors):
            log.warning("%s has other anchors than the cfg. They are used, as in tkDNN.", path)
            layers[index] = replace(head, anchors=tuple(map(tuple, anchors.tolist())))
    return replace(architecture, layers=layers)


def debug_tensors(folder: LayerFolder, architecture: Architecture) -> ExportedTensors | None:
    wanted: dict[Path, tuple[int, Pairing]] = {}
    for index, head in architecture.heads.items():
        path = folder.debug / f"layer{index}_out.bin"
        if head.softmax and not path.is_file():  # where tkDNN's YOLOv2 downloads have it
            path = folder.file("output")
        wanted[path] = math.prod(head.shape), partial(_pair, index, head)
    return folder.tensors(architecture.input, wanted)


def _pair(index: int, head: Yolo, outputs: Mapping[str, Floats], theirs: Floats) -> tuple[Floats, Floats]:
    """Darknet's head has applied its activations and `scale_x_y`; ours leaves them to the decoder."""
    raw = outputs[output_name(index)].reshape(len(head.anchors), 5 + head.classes, -1)
    ours = raw.copy() if head.new_coords else sigmoid(raw)
    ours[:, :2] = ours[:, :2] * head.scale_x_y - (head.scale_x_y - 1) / 2
    ours[:, 2:4] = raw[:, 2:4]
    if head.softmax:
        ours[:, 5:] = np.exp(raw[:, 5:] - np.logaddexp.reduce(raw[:, 5:], axis=1, keepdims=True))
    return ours.ravel(), theirs
