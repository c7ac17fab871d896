"""A Darknet cfg, its weights and its class list, as a `Model`."""

import hashlib
import json
from typing import TYPE_CHECKING

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.darknet.architecture import read_architecture
from tkdnn_ros.models.darknet.cfg import read_cfg
from tkdnn_ros.models.darknet.exported import check_folder, debug_tensors, read_folder, with_exported_anchors
from tkdnn_ros.models.darknet.head import INPUT_NAME, darknet_head
from tkdnn_ros.models.darknet.weights import check_weights, read_weights
from tkdnn_ros.models.exported import LayerFolder
from tkdnn_ros.models.labels import read_labels
from tkdnn_ros.models.model import Model, Network
from tkdnn_ros.models.preprocess import Preprocess
from tkdnn_ros.models.spec import ModelSpec

if TYPE_CHECKING:
    import onnx


def load_darknet(spec: ModelSpec) -> Model:
    cfg = spec.files["cfg"]
    sections = read_cfg(cfg)
    architecture = read_architecture(sections, spec.input_size)
    weights_path = spec.files["weights"]
    folder = LayerFolder(weights_path) if weights_path.is_dir() else None
    if folder:
        check_folder(folder, architecture)
        architecture = with_exported_anchors(architecture, folder)
    else:
        check_weights(weights_path, architecture, cfg)
    labels = _labels(spec, architecture.classes)

    def make_graph() -> "onnx.ModelProto":
        from tkdnn_ros.models.darknet.graph import to_onnx

        weights = read_folder(folder, architecture) if folder else read_weights(weights_path, architecture, cfg)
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
        exported=lambda: debug_tensors(folder, architecture) if folder else None,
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
