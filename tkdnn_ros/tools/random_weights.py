"""Lets a Darknet cfg run without trained weights, to measure speed.

The random weights load the pipeline as trained ones do. One pass over sample images measures each convolution, as
batch norm does in training. Each is then scaled to unit size, and each head is set so that an ordinary image gives a
few dozen boxes.
"""

import hashlib
import logging
from collections.abc import Collection, Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from tkdnn_ros.backends.cpu import preprocess_frame
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.darknet import (
    INPUT_NAME,
    ConvolutionWeights,
    Weights,
    darknet_head,
    seeded_weights,
    to_onnx,
    write_weights,
)
from tkdnn_ros.models.darknet_cfg import Architecture, Shortcut, Yolo
from tkdnn_ros.models.load import darknet_architecture, locate
from tkdnn_ros.models.model import Preprocess
from tkdnn_ros.options import Options, parse_options
from tkdnn_ros.system.files import replacing, resolve_path
from tkdnn_ros.system.onnx_runtime import import_onnxruntime, session_options
from tkdnn_ros.tools.samples import sample_image

log = logging.getLogger(__name__)

_RECIPE_VERSION = 1
"""Raise it when `_measured_weights` changes, so that cached files are made again."""

_Array = NDArray[Any]

_IMAGES = 3
_SHIFT = 1.2
"""Added before each activation. Without it a deep random network is chaotic, and FP16 gives other boxes."""
_BRANCH_GAIN = 0.3
_CANDIDATES = 50
"""For each image, before NMS."""
_BACKGROUND_LOGIT = -9.0
_THRESHOLD_LOGIT = -0.7
"""The objectness that, with a sure class, scores 0.3."""


def with_random_weights(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with generated `weights`, and generated `labels` where the model has none.

    The files are kept under `model_dir`, one for each network and input size.
    """
    options = parse_options(Options, given)
    cfg, architecture = darknet_architecture(given)
    folder = resolve_path(options.model_dir) / "random"
    key = hashlib.sha256(repr((_RECIPE_VERSION, architecture)).encode()).hexdigest()[:16]
    generated = {"weights": folder / f"{key}.weights"}
    if not generated["weights"].exists():
        log.info("Making random weights for %s at %s.", cfg.name, architecture.input)
        with replacing(generated["weights"]) as scratch:
            write_weights(scratch, _measured_weights(architecture))

    if not (options.labels or locate(options.model).labels or cfg.with_suffix(".names").exists()):
        classes = len(darknet_head(architecture).class_ids)
        generated["labels"] = folder / f"{classes}.names"
        with replacing(generated["labels"]) as scratch:
            scratch.write_text("".join(f"class{number}\n" for number in range(classes)))
    return {**given, **generated}


def _measured_weights(architecture: Architecture) -> Weights:
    """Random weights for a network, scaled so that an ordinary image gives a few dozen boxes."""
    weights = dict(seeded_weights(architecture))
    for index, layer in weights.items():
        weights[index] = _plain(layer, layer.kernel, np.zeros_like(layer.bias))
    heads = {layer.sources[0]: layer for layer in architecture.layers if isinstance(layer, Yolo)}
    branches = {layer.sources[0] for layer in architecture.layers if isinstance(layer, Shortcut)}
    gains = {index: _BRANCH_GAIN if index in branches else 1.0 for index in weights if index not in heads}

    measured = _run(_measuring_graph(to_onnx("measure", architecture, weights), gains, heads), architecture)
    for index, gain in gains.items():
        scale = gain / measured[f"{index}/deviation"].ravel()
        bias = gain * _SHIFT - scale * measured[f"{index}/mean"].ravel()
        weights[index] = _plain(weights[index], weights[index].kernel * scale[:, None, None, None], bias)
    coarsest = min(heads, key=lambda index: heads[index].shape.width)
    for index, head in heads.items():
        weights[index] = _head(weights[index], head, measured[f"{index}/raw"], finds_objects=index == coarsest)
    return weights


def _plain(like: ConvolutionWeights, kernel: _Array, bias: _Array) -> ConvolutionWeights:
    """A convolution with this kernel and bias. Where the cfg has a batch norm, it gets one that changes nothing."""
    identity = np.array([[1], [0], [1]], np.float32).repeat(len(bias), axis=1)
    return ConvolutionWeights(kernel, bias, None if like.batch_norm is None else identity)


def _measuring_graph(model: onnx.ModelProto, gains: Mapping[int, float], heads: Collection[int]) -> onnx.ModelProto:
    """Normalises each convolution in `gains` over the batch, and gives out its statistics and the raw heads."""
    convolutions = {f"layer{index}/conv": index for index in (*gains, *heads)}
    nodes = []
    outputs = []

    def add(operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(name: str, value: float) -> str:
        return add("Constant", name, value=numpy_helper.from_array(np.array(value, np.float32)))

    floor = constant("floor", 1e-6)
    shift = constant("shift", _SHIFT)
    for node in model.graph.node:
        nodes.append(node)
        if (index := convolutions.get(node.name)) is None:
            continue
        if index in heads:
            outputs.append(add("Identity", f"{index}/raw", node.name))
            continue
        node.output[0] = raw = f"{index}/raw"
        mean = add("ReduceMean", f"{index}/mean", raw, axes=[0, 2, 3])
        centred = add("Sub", f"{index}/centred", raw, mean)
        squares = add("Mul", f"{index}/squares", centred, centred)
        variance = add("ReduceMean", f"{index}/variance", squares, axes=[0, 2, 3])
        deviation = add("Sqrt", f"{index}/deviation", add("Add", f"{index}/floored", variance, floor))
        shifted = add("Add", f"{index}/shifted", add("Div", f"{index}/unit", centred, deviation), shift)
        add("Mul", node.name, shifted, constant(f"{index}/gain", gains[index]))
        outputs += [mean, deviation]

    results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
    for field, entries in ((model.graph.node, nodes), (model.graph.output, results)):
        del field[:]
        field.extend(entries)
    return model


def _run(model: onnx.ModelProto, architecture: Architecture) -> dict[str, _Array]:
    channels, height, width = architecture.input
    preprocess = Preprocess(width, height, channels="gray" if channels == 1 else "rgb")
    images = (sample_image(seed, 640, 480) for seed in range(_IMAGES))
    batch = [preprocess_frame(Frame.from_array(image), preprocess) for image in images]
    onnxruntime = import_onnxruntime()
    settings = session_options()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {INPUT_NAME: np.stack(batch)}), strict=True))


def _head(layer: ConvolutionWeights, head: Yolo, raw: _Array, finds_objects: bool) -> ConvolutionWeights:
    """Each anchor gets boxes of about its own size, and one likely class. Only the coarsest head finds objects:
    on a finer one so few cells may fire that their number would swing with each image's contrast.
    """
    anchors = len(head.anchors)
    values = 5 + head.classes
    objectness = np.arange(anchors) * values + 4
    mix = np.eye(anchors * values)
    if finds_objects:
        mix[objectness] = _local_mixes(raw)[objectness]
    mixed = np.tensordot(mix, raw, (1, 1)).reshape(len(mix), -1)

    spread = np.ones((anchors, values))
    centre = np.zeros((anchors, values))
    spread[:, 2:4] = 0.3
    centre[:, 2:4] = -0.3
    centre[:, 4] = _BACKGROUND_LOGIT
    centre[:, 5:] = -7.0
    centre[np.arange(anchors), 5 + np.arange(anchors) % head.classes] = 3.0
    if finds_objects:
        share = min(_CANDIDATES / mixed[objectness].size * _IMAGES, 0.5)
        spread[:, 4] = 3.0
        centre[:, 4] = _THRESHOLD_LOGIT - spread[:, 4] * NormalDist().inv_cdf(1 - share)

    scale = spread.ravel() / (mixed.std(axis=1) + 1e-6)
    kernel = np.tensordot(scale[:, None] * mix, layer.kernel, 1)
    bias = centre.ravel() - scale * mixed.mean(axis=1)
    return _plain(layer, kernel.astype(np.float32), bias.astype(np.float32))


def _local_mixes(raw: _Array) -> _Array:
    """For each channel, a mix of channels that is blind to what whole rows and columns share.

    Those hold an image's brightness and tint, which would make all cells fire at once or none.
    """
    centred = raw - raw.mean(axis=(0, 2, 3), keepdims=True)
    stripes = np.concatenate([centred.mean(axis=2), centred.mean(axis=3)], axis=2)
    covariance = np.tensordot(stripes, stripes, ((0, 2), (0, 2)))
    ridge = 0.1 * covariance.diagonal().mean() + 1e-6
    return np.linalg.inv(np.eye(len(covariance)) + covariance / ridge)
