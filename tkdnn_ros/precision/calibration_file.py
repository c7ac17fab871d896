"""The file that `tkdnn calibrate` writes."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.model import Network
from tkdnn_ros.system.files import read_text, replacing

FORMAT = "tkdnn_ros calibration"
VERSION = 2
"""Version 1 lacks `preprocess`."""
_LARGEST_SCALE = 1e30


@dataclass(frozen=True)
class Calibration:
    """The scales with which one network runs in INT8."""

    model: str
    model_digest: str
    scales: Mapping[str, float]
    """The size of one INT8 step, for each tensor that can be quantised."""
    float_layers: tuple[str, ...] = ()
    """The layers that are too sensitive for INT8. The heads always stay in float, and are not listed."""
    measured: Mapping[str, Any] = field(default_factory=dict)
    """For the reader: nothing depends on it."""
    preprocess: Mapping[str, Any] | None = None
    """How the frames were fed to the network, if the file says."""

    @property
    def digest(self) -> str:
        content = [self.scales, sorted(self.float_layers)]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write_calibration(path: Path, calibration: Calibration) -> None:
    fields = ("model", "model_digest", "preprocess", "measured", "float_layers", "scales")
    content = {"format": FORMAT, "version": VERSION, **{name: getattr(calibration, name) for name in fields}}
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
        if content["format"] != FORMAT:
            raise ValueError
        if content["version"] > VERSION:
            raise TkdnnError(
                f"{path}: the calibration file has version {content['version']}, and this release reads up to "
                f"{VERSION}. Update tkdnn_ros, or make the file again with {remedy}."
            )
        calibration = Calibration(
            str(content["model"]),
            str(content["model_digest"]),
            {name: float(scale) for name, scale in content["scales"].items()},
            tuple(map(str, content["float_layers"])),
            content.get("measured", {}),
            content.get("preprocess") and dict(content["preprocess"]),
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
