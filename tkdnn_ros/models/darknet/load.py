"""A Darknet cfg and its class list as a `Model`, with a `.weights` file or the folder that tkDNN's Darknet exports."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.darknet.cfg import read_cfg
from tkdnn_ros.models.darknet.graph import INPUT_NAME, darknet_head, output_name, to_onnx
from tkdnn_ros.models.darknet.layers import Architecture, Yolo, read_architecture
from tkdnn_ros.models.darknet.weights import (
    ConvolutionWeights,
    Weights,
    check_weights,
    convolutions,
    read_weights,
    value_count,
)
from tkdnn_ros.models.exported import ExportedTensors, LayerFolder, Pairing, sigmoid
from tkdnn_ros.models.head import Tensor
from tkdnn_ros.models.labels import read_labels
from tkdnn_ros.models.model import Model, ModelSpec, Network
from tkdnn_ros.models.preprocess import Preprocess

if TYPE_CHECKING:
    import onnx

log = logging.getLogger(__name__)


def load_darknet(spec: ModelSpec) -> Model:
    cfg = spec.files["cfg"]
    sections = read_cfg(cfg)
    architecture = read_architecture(sections, spec.input_size)
    weights_path = spec.files["weights"]
    folder = LayerFolder(weights_path) if weights_path.is_dir() else None
    if folder:
        _check_folder(folder, architecture)
        architecture = _with_exported_anchors(architecture, folder)
    else:
        check_weights(weights_path, architecture, cfg)
    labels = _labels(spec, architecture.classes)

    def make_graph() -> "onnx.ModelProto":
        weights = _read_folder(folder, architecture) if folder else read_weights(weights_path, architecture, cfg)
        return to_onnx(spec.name, architecture, weights)

    # Parsed values, so that comments and line ends do not make another model of it.
    layers = [[section.kind, section.values] for section in sections[1:]]
    content = layers, folder.digest() if folder else spec.sha256("weights")
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    channels, height, width = architecture.input
    preprocess = Preprocess(
        width,
        height,
        resize="letterbox" if sections[0].integer("letter_box", 0, minimum=0) else "stretch",
        channels="gray" if channels == 1 else "rgb",
        pad=127.5,
    )
    return Model(
        Network(spec.name, digest, {INPUT_NAME: preprocess.shape}, make_graph),
        preprocess,
        darknet_head(architecture),
        labels,
        exported=lambda: _debug_tensors(folder, architecture) if folder else None,
    )


def _labels(spec: ModelSpec, classes: int) -> tuple[str, ...]:
    cfg = spec.files["cfg"]
    beside = cfg.with_suffix(".names")
    if spec.labels is None and not beside.exists():
        raise TkdnnError(f"{beside}: no class list. Put it beside {cfg.name}, or use the labels option.")
    labels = spec.labels or read_labels(beside)
    if len(labels) != classes:
        origin = spec.labels_origin if spec.labels else beside
        raise TkdnnError(
            f"{origin}: {len(labels)} names, but {cfg.name} has {classes} classes. "
            "Use the class list that the model was trained with."
        )
    return labels


def _check_folder(folder: LayerFolder, architecture: Architecture) -> None:
    for index, layer in convolutions(architecture).items():
        folder.check(f"c{index}", value_count(layer))


def _read_folder(folder: LayerFolder, architecture: Architecture) -> Weights:
    weights = {}
    for index, layer in convolutions(architecture).items():
        vector_count = 4 if layer.batch_norm else 1
        kernel, vectors = folder.read(f"c{index}", layer.kernel_shape, layer.shape.channels, vector_count)
        weights[index] = ConvolutionWeights(kernel, vectors[0], vectors[1:] if layer.batch_norm else None)
    return weights


def _with_exported_anchors(architecture: Architecture, folder: LayerFolder) -> Architecture:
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


def _debug_tensors(folder: LayerFolder, architecture: Architecture) -> ExportedTensors | None:
    wanted: dict[Path, tuple[int, Pairing]] = {}
    for index, head in architecture.heads.items():
        path = folder.debug / f"layer{index}_out.bin"
        if head.softmax and not path.is_file():  # where tkDNN's YOLOv2 downloads have it
            path = folder.file("output")
        wanted[path] = math.prod(head.shape), partial(_pair, index, head)
    return folder.tensors(architecture.input, wanted)


def _pair(index: int, head: Yolo, outputs: Mapping[str, Tensor], theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Darknet's head has applied its activations and `scale_x_y`; ours leaves them to the decoder."""
    raw = outputs[output_name(index)].reshape(len(head.anchors), 5 + head.classes, -1)
    ours = raw.copy() if head.new_coords else sigmoid(raw)
    ours[:, :2] = ours[:, :2] * head.scale_x_y - (head.scale_x_y - 1) / 2
    ours[:, 2:4] = raw[:, 2:4]
    if head.softmax:
        ours[:, 5:] = np.exp(raw[:, 5:] - np.logaddexp.reduce(raw[:, 5:], axis=1, keepdims=True))
    return ours.ravel(), theirs
