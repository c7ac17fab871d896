"""A Darknet cfg, its weights and its class list, as a `Model`."""

import hashlib
import json
from typing import TYPE_CHECKING

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.labels import read_labels
from tkdnn_ros.models.darknet.cfg import read_cfg
from tkdnn_ros.models.darknet.head import INPUT_NAME, darknet_head
from tkdnn_ros.models.darknet.layers import read_architecture
from tkdnn_ros.models.darknet.weights import check_weights, read_weights
from tkdnn_ros.models.model import Model, Network
from tkdnn_ros.models.preprocess import Preprocess
from tkdnn_ros.models.spec import ModelSpec

if TYPE_CHECKING:
    import onnx


def load_darknet(spec: ModelSpec) -> Model:
    cfg = spec.files["cfg"]
    sections = read_cfg(cfg)
    architecture = read_architecture(sections, spec.input_size)
    head = darknet_head(architecture)
    weights_path = spec.files["weights"]
    check_weights(weights_path, architecture, cfg)

    labels_path = cfg.with_suffix(".names")
    if spec.labels is None and not labels_path.exists():
        raise TkdnnError(f"{labels_path}: no class list. Put it beside {cfg.name}, or use the labels option.")
    names = spec.labels or read_labels(labels_path)
    if len(names) != len(head.class_ids):
        raise TkdnnError(
            f"{labels_path}: {len(names)} names, but {cfg.name} has {len(head.class_ids)} classes. "
            "Use the class list that the model was trained with."
        )

    def make_graph() -> "onnx.ModelProto":
        from tkdnn_ros.models.darknet.graph import to_onnx

        return to_onnx(cfg.stem, architecture, read_weights(weights_path, architecture, cfg))

    # Parsed values, so that comments and line ends do not make another model of it.
    content = [[section.kind, section.values] for section in sections[1:]], spec.sha256("weights")
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    channels, height, width = architecture.input
    preprocess = Preprocess(
        width,
        height,
        resize="letterbox" if sections[0].integer("letter_box", 0, minimum=0) else "stretch",
        channels="gray" if channels == 1 else "rgb",
        pad=127.5,
    )
    return Model(Network(spec.name, digest, {INPUT_NAME: preprocess.shape}, make_graph), preprocess, head, names)
