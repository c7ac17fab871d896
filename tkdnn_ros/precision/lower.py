"""The graph that a backend runs at a precision, and the file from `tkdnn calibrate` that INT8 is made with."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.models.model import Network
from tkdnn_ros.options import Options
from tkdnn_ros.system.files import read_text, replacing

if TYPE_CHECKING:
    import onnx

CALIBRATION_FORMAT = "tkdnn_ros calibration"
_FILE_VERSION = 3
"""Before version 3 every head is in float. Version 1 also lacks `preprocess`."""
_LARGEST_SCALE = 1e30

LOWERING_VERSION = 1
"""Raise it when the same calibration gives another graph, so that cached INT8 engines are rebuilt."""

_HALF_SCALES_OPSET = 19


@dataclass(frozen=True)
class Calibration:
    """The scales with which one network runs in INT8."""

    model: str
    model_digest: str
    scales: Mapping[str, float]
    """The size of one INT8 step, for each tensor that can be quantised."""
    float_layers: tuple[str, ...] = ()
    """The layers that are too sensitive for INT8. Heads that are never quantised are not listed."""
    measured: Mapping[str, Any] = field(default_factory=dict)
    """For the reader: nothing depends on it."""
    preprocess: Mapping[str, Any] | None = None
    """How the frames were fed to the network, if the file says."""
    version: int = _FILE_VERSION

    @property
    def has_heads(self) -> bool:
        """Whether it was measured with the `raw_heads` in INT8."""
        return self.version >= 3

    @property
    def digest(self) -> str:
        content = [self.scales, sorted(self.float_layers)]
        if self.has_heads:  # the engines of earlier files stay valid
            content.append(["heads"])
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write_calibration(path: Path, calibration: Calibration) -> None:
    fields = ("version", "model", "model_digest", "preprocess", "measured", "float_layers", "scales")
    content = {"format": CALIBRATION_FORMAT}
    content |= {name: getattr(calibration, name) for name in fields}
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def read_calibration(path: Path | None, network: Network) -> Calibration:
    """Refuses a file that was made for other layers, weights or preprocessing than this network's."""
    remedy = "`tkdnn calibrate MODEL IMAGES -o FILE`"
    if path is None:
        raise TkdnnError(
            f"int8 needs a calibration file for {network.name}. Make one from your own images, videos or bags with "
            f"{remedy}, then give calibration:=FILE (launch) or --calibration FILE."
        )
    try:
        content = json.loads(read_text(path, "calibration file"))
        if content["format"] != CALIBRATION_FORMAT:
            raise ValueError
        if content["version"] > _FILE_VERSION:
            raise TkdnnError(
                f"{path}: the calibration file has version {content['version']}, and this release reads up to "
                f"{_FILE_VERSION}. Update tkdnn_ros, or make the file again with {remedy}."
            )
        calibration = Calibration(
            str(content["model"]),
            str(content["model_digest"]),
            {name: float(scale) for name, scale in content["scales"].items()},
            tuple(map(str, content["float_layers"])),
            content.get("measured", {}),
            content.get("preprocess") and dict(content["preprocess"]),
            content["version"],
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TkdnnError(
            f"{path}: this is no calibration file of tkdnn_ros, or a damaged one. Make one with {remedy}; "
            "the tables of TensorRT's own calibrators do not serve."
        ) from error
    if calibration.model_digest != network.digest:
        raise TkdnnError(
            f"{path}: this calibration is for another model ({calibration.model}, {calibration.model_digest[:12]}), "
            f"whose layers or weights differ from {network.name} ({network.digest[:12]}). Make a new one with {remedy}."
        )
    if calibration.preprocess and network.preprocess:
        changes = _changes(calibration.preprocess, network.preprocess.recipe())
    else:
        changes = ""
    if changes:
        raise TkdnnError(
            f"{path}: the preprocess of {network.name} has changed since this calibration was made ({changes}), "
            f"so its scales no longer fit. Make a new one with {remedy}."
        )
    for name, scale in calibration.scales.items():
        if not 0 < scale < _LARGEST_SCALE:
            raise TkdnnError(f"{path}: the scale of {name} is {scale}, but must be above 0. Run {remedy} again.")
    return calibration


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    def is_same(old: Any, new: Any) -> bool:
        try:  # 1/255 can be written as 0.00392157 too
            return bool(np.allclose(old, new, rtol=1e-4))
        except (TypeError, ValueError):
            return old == new

    return ", ".join(
        f"{key} was {then[key]} and is {now[key]}" for key in now if key in then and not is_same(then[key], now[key])
    )


def lowering_digest(network: Network, options: Options) -> str:
    """Names what `lower` reads beside the network and the precision, for the engine cache. Makes no graph."""
    if options.precision != "int8":
        return ""
    return f"{LOWERING_VERSION}-{read_calibration(options.calibration, network).digest}"


def fp32_share(network: Network, options: Options) -> float:
    """How much of an FP16 network's arithmetic, from its input on, stays in FP32.

    Rounding in a depth model's first layers shifts whole regions of its map by over 1%.
    """
    return 0.1 if options.precision == "fp16" and network.head and network.head.task == "depth" else 0


def fp32_until(network: Network, options: Options) -> str | None:
    """The tensor at which that share ends, or None where the network starts in FP16."""
    from tkdnn_ros.models.evaluate import EvaluationError
    from tkdnn_ros.precision.half import last_layer_within

    share = fp32_share(network, options)
    try:
        return last_layer_within(share, network.make_graph(), network.inputs) if share else None
    except EvaluationError as error:
        raise TkdnnError(
            f"{network.name}: a depth model's first layers stay in FP32, and the run on the CPU that finds them "
            f"failed ({error}). Use precision fp32, or export the model again with opset=17."
        ) from error


def lower(network: Network, options: Options, typed: bool = False) -> "onnx.ModelProto":
    """`typed` is for a strongly typed TensorRT, which takes precisions from the graph and not from flags."""
    model = _quantised(network, options, typed) if options.precision == "int8" else network.make_graph()
    if typed and options.precision != "fp32":
        from tkdnn_ros.precision.half import to_half

        return to_half(model, network.decoded_outputs, fp32_until(network, options))
    return model


def _quantised(network: Network, options: Options, typed: bool) -> "onnx.ModelProto":
    from tkdnn_ros.models.onnx_export.rewrite import raise_opset
    from tkdnn_ros.precision.int8 import (
        insert_qdq,
        place,
        quantisable_graph,
        quantisable_layers,
        raw_heads,
        unfused_stems,
    )

    calibration = read_calibration(options.calibration, network)
    model = quantisable_graph(network)
    layers = quantisable_layers(model.graph)
    for name in calibration.float_layers:
        if name not in layers:
            raise TkdnnError(
                f"{options.calibration}: float_layers: there is no layer {name!r}. {suggest(name, layers)}"
            )
    unmeasured = unfused_stems(model.graph).difference(calibration.scales)  # earlier releases left them in float
    chosen = set(layers) - set(calibration.float_layers)
    if not calibration.has_heads:
        chosen -= raw_heads(model.graph)
    placement = place(model.graph, chosen, unmeasured)
    try:
        scales = placement.shared(calibration.scales)
    except KeyError as error:
        raise TkdnnError(f"{options.calibration}: {error} has no scale. Run `tkdnn calibrate` again.") from error
    insert_qdq(model.graph, placement, scales)
    if typed:
        raise_opset(model, _HALF_SCALES_OPSET, "int8")
    return model
