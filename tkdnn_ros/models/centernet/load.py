"""CenterNet from tkDNN's exported weights, as a `Model`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.centernet.head import BOXES, SCORES, centernet_head, centernet_preprocess
from tkdnn_ros.models.exported import INPUT_NAME, ExportedTensors, Floats, LayerFolder, sigmoid
from tkdnn_ros.models.model import Model, Network
from tkdnn_ros.models.spec import ModelSpec

if TYPE_CHECKING:
    import onnx

_COARSEST_STRIDE = 32
_FIRST_LAYERS = {"dla34": "base-base_layer-0", "resnet101": "conv1"}


def load_centernet(spec: ModelSpec) -> Model:
    folder = LayerFolder(spec.files["weights"])
    backbone = next((name for name, layer in _FIRST_LAYERS.items() if folder.file(layer).is_file()), None)
    if backbone is None:
        raise TkdnnError(
            f"{folder.path}: it holds neither DLA-34's base-base_layer-0.bin nor ResNet-101's conv1.bin. "
            "Give the layers/ folder of an exported CenterNet."
        )
    size = spec.input_size or (512, 512)
    if any(side % _COARSEST_STRIDE for side in size):
        raise TkdnnError(f"input_size cannot be {size[0]}x{size[1]}: give CenterNet multiples of {_COARSEST_STRIDE}.")
    hidden = max(1, folder.count("wh-2") // 2 - 1)
    classes = folder.count("hm-2") // (hidden + 1)
    labels = spec.labels or ()
    if not labels or len(labels) != classes:
        raise TkdnnError(
            f"{folder.path}: the weights have {classes} classes, but {spec.name} has {len(labels)} names. "
            "Give the class list that they were trained with, as labels."
        )
    preprocess, head = centernet_preprocess(size), centernet_head(size, classes)

    def make_graph() -> "onnx.ModelProto":
        from tkdnn_ros.models.centernet.graph import to_onnx
        from tkdnn_ros.models.exported_graph import ExportedGraph

        return to_onnx(ExportedGraph(spec.name, folder, preprocess.shape), backbone, hidden, classes)

    def exported() -> ExportedTensors | None:
        wanted = {
            folder.debug / "hm.bin": (classes * head.rows, _pair_heat),
            folder.debug / "wh.bin": (2 * head.rows, lambda ours, theirs: (ours[BOXES][2:].ravel(), theirs.clip(0))),
            folder.debug / "reg.bin": (2 * head.rows, lambda ours, theirs: (ours[BOXES][:2].ravel(), theirs)),
        }
        return folder.tensors(preprocess.shape, wanted)

    network = Network(spec.name, folder.digest(), {INPUT_NAME: preprocess.shape}, make_graph)
    return Model(network, preprocess, head, labels, exported=exported)


def _pair_heat(outputs: Mapping[str, Floats], logits: Floats) -> tuple[Floats, Floats]:
    return np.abs(outputs[SCORES]).ravel(), sigmoid(logits)
