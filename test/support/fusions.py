"""Many small layer combinations side by side in one Darknet network, and their plain float64 evaluation."""

import itertools
from typing import NamedTuple

import numpy as np

from support.darknet import write_seeded
from tkdnn_ros.models.darknet import seeded_weights
from tkdnn_ros.models.load import darknet_architecture

SIDE, CHANNELS = 16, 16
ACTIVATIONS = {
    "linear": lambda x: x,
    "leaky": lambda x: np.where(x > 0, x, 0.1 * x),
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "swish": lambda x: x / (1 + np.exp(-x)),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
}
CONVOLUTIONS = list(itertools.product((1, 4), (0, 1)))
"""Groups, and batch norm."""
_PARTNERS = {"equal": 1, "narrower": 2, "wider": 3}
JOINS = [f"{partner}/{when}" for partner in _PARTNERS for when in ("before", "after")] + ["route/whole", "route/half"]
"""A shortcut's partner and where the activation stands, or a route."""


class Case(NamedTuple):
    groups: int
    batch_norm: int
    activation: str
    join: str


_PAIRS = list(itertools.product(ACTIVATIONS, JOINS))
ALL_CASES = [Case(*convolution, *pair) for convolution in CONVOLUTIONS for pair in _PAIRS]
EACH_PAIR = [Case(*CONVOLUTIONS[(n + n // len(JOINS)) % 4], *pair) for n, pair in enumerate(_PAIRS)]
"""Fewer cases, in which any two of convolution, activation and join still meet."""


def _conv(filters, size=1, activation="linear", **more):
    return {"kind": "convolutional", "filters": filters, "size": size, "pad": 1, "activation": activation, **more}


def _layers(cases, tail):
    # Each case reads its own slice of a stem, or an optimiser would merge the cases' convolutions into one.
    layers = [_conv(CHANNELS * len(cases), 3)]
    layers += [_conv(channels, activation="leaky") for channels in (CHANNELS, CHANNELS // 2, CHANNELS * 2)]
    for number, case in enumerate(cases):
        join, variant = case.join.split("/")
        before, after = ("linear", case.activation) if variant == "after" else (case.activation, "linear")
        layers.append({"kind": "route", "layers": [0], "groups": len(cases), "group_id": number})
        layers.append(_conv(CHANNELS, 3, before, groups=case.groups, batch_normalize=case.batch_norm))
        if join == "route":
            groups = 1 if variant == "whole" else 2
            layers.append({"kind": "route", "layers": [len(layers) - 1, 1], "groups": groups, "group_id": groups - 1})
        else:
            layers.append({"kind": "shortcut", "from": _PARTNERS[join], "activation": after})
        if tail:
            layers += [_conv(CHANNELS), _conv(CHANNELS)]
        mask = [0, 1] if variant == "whole" and not tail else [0]
        layers.append({"kind": "yolo", "mask": mask, "anchors": [4, 4, 8, 8], "num": 2, "classes": CHANNELS - 5})
    return layers


def write_network(cases, folder, tail=False):
    """The cfg's path, and a function from one input to each case's output.

    `tail` puts two convolutions after each case, which would otherwise be a head and so stay out of INT8.
    """
    layers = _layers(cases, tail)
    text = f"[net]\nwidth={SIDE}\nheight={SIDE}\nchannels=3\n"
    for layer in layers:
        values = (f"{key}={','.join(map(str, np.ravel(value)))}\n" for key, value in layer.items() if key != "kind")
        text += f"[{layer['kind']}]\n{''.join(values)}"
    cfg = write_seeded(text, folder)
    weights = seeded_weights(darknet_architecture({"model": cfg})[1])
    return cfg, lambda image: _evaluate(layers, weights, image.astype(np.float64))


def _evaluate(layers, weights, tensor):
    results, outputs = [], []
    for index, layer in enumerate(layers):
        if layer["kind"] == "convolutional":
            tensor = _convolve(tensor, weights[index], layer.get("groups", 1))
        elif layer["kind"] == "route":
            tensor = np.vstack([np.split(results[at], layer["groups"])[layer["group_id"]] for at in layer["layers"]])
        elif layer["kind"] == "shortcut":
            tensor, partner = tensor.copy(), results[layer["from"]]
            tensor[: len(partner)] += partner[: len(tensor)]
        else:
            outputs.append(tensor)
        tensor = ACTIVATIONS[layer.get("activation", "linear")](tensor)
        results.append(tensor)
    return outputs


def _convolve(tensor, weights, groups):
    size = weights.kernel.shape[-1]
    padded = np.pad(tensor, [(0, 0), (size // 2,) * 2, (size // 2,) * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(1, 2))
    parts = zip(np.split(weights.kernel.astype(np.float64), groups), np.split(windows, groups), strict=True)
    result = np.vstack([np.tensordot(kernel, window, ([1, 2, 3], [0, 3, 4])) for kernel, window in parts])
    if weights.batch_norm is not None:
        scale, mean, variance = weights.batch_norm.astype(np.float64)[..., None, None]
        result = scale * (result - mean) / np.sqrt(variance + 1e-5)
    return result + weights.bias[:, None, None]
