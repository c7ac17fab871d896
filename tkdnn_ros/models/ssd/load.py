"""MobileNetV2-SSD-Lite from tkDNN's exported weights, as a `Model`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.exported import INPUT_NAME, ExportedTensors, Floats, LayerFolder, Pairing
from tkdnn_ros.models.model import Model, Network
from tkdnn_ros.models.spec import ModelSpec
from tkdnn_ros.models.ssd.head import PRIORS_PER_CELL, map_sides, output_names, ssd_head, ssd_preprocess

if TYPE_CHECKING:
    import onnx

_LAST_MAP_CHANNELS = 64


def load_ssd(spec: ModelSpec) -> Model:
    folder = LayerFolder(spec.files["weights"])
    size = spec.input_size or (300, 300)
    classes = folder.count("classification_headers-5") // (PRIORS_PER_CELL * (_LAST_MAP_CHANNELS + 1)) - 1
    labels = spec.labels or ()
    if len(labels) == classes + 1 and labels[0].strip("_").lower() == "background":  # as pytorch-ssd lists them
        labels = labels[1:]
    if not labels or len(labels) != classes:
        raise TkdnnError(
            f"{folder.path}: the weights have {classes} classes beside the background, but {spec.name} has "
            f"{len(labels)} names. Give the class list that they were trained with, as labels."
        )
    preprocess = ssd_preprocess(size)

    def make_graph() -> "onnx.ModelProto":
        from tkdnn_ros.models.exported_graph import ExportedGraph
        from tkdnn_ros.models.ssd.graph import to_onnx

        return to_onnx(ExportedGraph(spec.name, folder, preprocess.shape), classes)

    def exported() -> ExportedTensors | None:
        wanted: dict[Path, tuple[int, Pairing]] = {}
        for level, side in enumerate(map_sides(size)):
            headers = {"classification": classes + 1, "regression": 4}
            for (kind, values), output in zip(headers.items(), output_names(level), strict=True):
                count = PRIORS_PER_CELL * values * side * side
                wanted[folder.debug / f"{kind}_headers-{level}.bin"] = count, partial(_pair, output)
        return folder.tensors(preprocess.shape, wanted)

    head = ssd_head(size, classes)
    network = Network(spec.name, folder.digest(), {INPUT_NAME: preprocess.shape}, make_graph)
    return Model(network, preprocess, head, labels, exported=exported)


def _pair(output: str, ours: Mapping[str, Floats], theirs: Floats) -> tuple[Floats, Floats]:
    return ours[output].ravel(), theirs
