"""DETR's `model.safetensors`, as a `Model`."""

from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.detr import head as detr
from tkdnn_ros.models.detr.checkpoint import Checkpoint
from tkdnn_ros.models.model import Model, Network
from tkdnn_ros.models.spec import ModelSpec
from tkdnn_ros.system.yaml_files import read_yaml

if TYPE_CHECKING:
    import onnx

DEFAULT_SIZE = (640, 480)
MAX_PIXELS = 2048 * 2048
"""Attention takes memory by the square of the area: 0.5 GB a layer at this size."""

_SETTINGS = {
    "model_type": "detr",
    "dilation": False,
    "activation_function": "relu",
    "position_embedding_type": "sine",
    "encoder_attention_heads": detr.ATTENTION_HEADS,
    "decoder_attention_heads": detr.ATTENTION_HEADS,
}


def load_detr(spec: ModelSpec) -> Model:
    if "weights" not in spec.files:
        raise TkdnnError(f"{spec.name}: DETR needs its model.safetensors. Name it with the weights option.")
    weights = Checkpoint(spec.files["weights"])
    _check_settings(weights.path.with_name("config.json"))
    width, height = spec.input_size or DEFAULT_SIZE
    if width * height > MAX_PIXELS:
        raise TkdnnError(f"{spec.name}: input_size {width}x{height} is too large for DETR. Stay within 2048x2048.")

    shape = weights.shape(detr.QUERIES)[0], weights.shape(f"{detr.CLASSIFIER}.bias")[0]
    head = detr.detr_head(detr.LOGITS, detr.BOXES, shape, (width, height), spec.labels)
    if spec.labels is None or len(spec.labels) != head.class_count:
        raise TkdnnError(
            f"{spec.name} has {head.class_count} classes, but {len(spec.labels or ())} names. "
            "Give the class list that it was trained with as the labels option."
        )

    def make_graph() -> "onnx.ModelProto":
        from tkdnn_ros.models.detr.graph import to_onnx

        return to_onnx(spec.name, weights, width, height)

    preprocess = detr.detr_preprocess(width, height)
    network = Network(spec.name, spec.sha256("weights"), {detr.INPUT_NAME: preprocess.shape}, make_graph)
    return Model(network, preprocess, head, spec.labels)


def _check_settings(config: Path) -> None:
    """Some variants, such as DC5, have the same tensors. Only their config tells them apart."""
    settings = read_yaml(config, "model's config") if config.is_file() else None
    for key, built in _SETTINGS.items():
        if isinstance(settings, dict) and settings.get(key, built) != built:
            raise TkdnnError(
                f"{config}: {key} is {settings[key]!r}, but only {built!r} can be built from safetensors. "
                "Export this model to ONNX."
            )
