"""Darknet's `.weights` files."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.darknet.layers import INPUT, Architecture, Convolution, Product, Shortcut
from tkdnn_ros.models.exported import has_negative_variance

_GAINS = {"leaky": 1.3, "relu": 1.3, "relu6": 1.3, "mish": 1.4, "swish": 1.5}


@dataclass(frozen=True)
class ConvolutionWeights:
    kernel: NDArray[np.float32]
    bias: NDArray[np.float32]
    batch_norm: NDArray[np.float32] | None
    """(3, filters): scale, mean, variance."""


Weights = Mapping[int, ConvolutionWeights]
"""By layer number."""


def convolutions(architecture: Architecture) -> dict[int, Convolution]:
    return {index: layer for index, layer in enumerate(architecture.layers) if isinstance(layer, Convolution)}


def check_weights(path: Path, architecture: Architecture, cfg: Path) -> int:
    """Refuses a file that does not fit the cfg, by its size alone. Returns the size of its header."""
    try:
        with path.open("rb") as file:
            major, minor = struct.unpack("<2i", file.read(8).ljust(8, b"\0"))
    except OSError as error:
        raise TkdnnError(
            f"{path}: cannot read the weights: {error.strerror}. "
            f"Put them beside {cfg.name}, or name them with the weights option."
        ) from error
    header = 20 if (major, minor) >= (0, 2) else 16
    size = path.stat().st_size
    counts = {index: value_count(layer) for index, layer in convolutions(architecture).items()}
    ends = dict(zip(counts, header + 4 * np.cumsum(list(counts.values())), strict=True))
    needed = header + 4 * sum(counts.values())
    if size < needed:
        layer = next((index for index, end in ends.items() if end > size), 0)
        raise TkdnnError(
            f"{path}: the weights end in layer {layer}: {size} bytes, where {cfg.name} takes {needed}. "
            "Download or copy them again, or use the cfg that they were trained with."
        )
    if size > needed:
        raise TkdnnError(
            f"{path}: {size - needed} bytes are left after the last layer of {cfg.name}. "
            "Use the cfg that the weights were trained with; check its classes and filters."
        )
    return header


def read_weights(path: Path, architecture: Architecture, cfg: Path) -> Weights:
    values = np.fromfile(path, "<f4", offset=check_weights(path, architecture, cfg))
    weights = {}
    for index, layer in convolutions(architecture).items():
        own, values = np.split(values, [value_count(layer)])
        vectors, kernel = np.split(own, [own.size - math.prod(layer.kernel_shape)])
        vectors = vectors.reshape(-1, layer.shape.channels)
        if not np.isfinite(own).all() or (layer.batch_norm and has_negative_variance(vectors[3])):
            raise TkdnnError(
                f"{path}: layer {index} holds NaN, infinity or a negative variance. The file is damaged, "
                f"its training diverged, or it does not belong to {cfg.name}: use other weights."
            )
        batch_norm = vectors[1:] if layer.batch_norm else None
        weights[index] = ConvolutionWeights(kernel.reshape(layer.kernel_shape), vectors[0], batch_norm)
    return weights


def write_weights(path: Path, weights: Weights) -> None:
    with path.open("wb") as file:
        file.write(struct.pack("<3iq", 0, 2, 5, 0))
        for layer in weights.values():
            for part in (layer.bias, layer.batch_norm, layer.kernel):
                if part is not None:
                    part.astype("<f4").tofile(file)


def seeded_weights(architecture: Architecture, seed: int = 0) -> Weights:
    """Random weights under which the signal neither dies nor explodes, for tests and benchmarks."""
    random = np.random.default_rng(seed)
    weights = {}
    input_sizes = _input_sizes(architecture)
    for index, layer in convolutions(architecture).items():
        filters, *window = layer.kernel_shape
        gain = _GAINS.get(layer.activation, 1.0) / input_sizes[index]
        kernel = random.standard_normal(layer.kernel_shape, np.float32) * (gain / math.sqrt(math.prod(window)))
        bias, scale, mean, variance = random.uniform(-0.2, 0.2, (4, filters)).astype(np.float32)
        batch_norm = np.stack([1 + scale, mean, 1 + variance]) if layer.batch_norm else None
        weights[index] = ConvolutionWeights(kernel, bias, batch_norm)
    return weights


def _input_sizes(architecture: Architecture) -> list[float]:
    """An estimate of each layer's input, where a convolution's output has size 1: sums grow, and gates shrink."""
    inputs = []
    outputs = {INPUT: 1.0}
    for index, layer in enumerate(architecture.layers):
        sizes = [outputs[source] for source in layer.sources]
        inputs.append(sizes[0])
        if isinstance(layer, Shortcut):
            outputs[index] = math.hypot(*sizes)
        elif isinstance(layer, Product):
            outputs[index] = sizes[1] / 2
        else:
            outputs[index] = 1.0 if isinstance(layer, Convolution) else max(sizes)
    return inputs


def value_count(layer: Convolution) -> int:
    return math.prod(layer.kernel_shape) + layer.shape.channels * (4 if layer.batch_norm else 1)
