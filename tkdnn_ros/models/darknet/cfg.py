"""The text of a Darknet cfg: sections of `key=value` lines, and which of the keys are understood."""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.system.files import read_text

log = logging.getLogger(__name__)

T = TypeVar("T", int, float)

_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}


@dataclass
class Section:
    path: Path
    line: int
    kind: str
    values: dict[str, str] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def error(self, problem: str, key: str = "") -> TkdnnError:
        return TkdnnError(f"{self.path}:{self.lines.get(key, self.line)}: [{self.kind}] {problem}")

    def integer(self, key: str, default: int | None = None, minimum: int = 1, maximum: float = math.inf) -> int:
        if key not in self.values and default is not None:
            return default
        values = self.integers(key)
        if len(values) != 1 or not minimum <= values[0] <= maximum:
            limits = f"{minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
            raise self.error(f"{key}={self.values[key]} must be one whole number, {limits}.", key)
        return values[0]

    def number(self, key: str, default: float) -> float:
        if key not in self.values:
            return default
        values = self.numbers(key)
        if len(values) != 1 or values[0] <= 0:
            raise self.error(f"{key}={self.values[key]} must be one number above 0, with a decimal point.", key)
        return values[0]

    def integers(self, key: str) -> list[int]:
        return self._list(key, int, "whole numbers")

    def numbers(self, key: str) -> list[float]:
        return self._list(key, float, "numbers")

    def choice(self, key: str, default: str, choices: Collection[str]) -> str:
        value = self.values.get(key, default)
        if value not in choices:
            raise self.error(f"{key}={value} is not supported. {suggest(value, choices)}", key)
        return value

    def _list(self, key: str, convert: Callable[[str], T], what: str) -> list[T]:
        if key not in self.values:
            raise self.error(f"has no {key}. Add a line `{key}=...`.")
        try:
            values = [convert(part) for part in self.values[key].rstrip(",").split(",")]
            if all(math.isfinite(value) for value in values):
                return values
        except (ValueError, OverflowError):
            pass
        raise self.error(f"{key}={self.values[key]} must hold {what}.", key)


def read_cfg(path: Path) -> list[Section]:
    sections: list[Section] = []
    for number, raw in enumerate(read_text(path, "cfg").splitlines(), start=1):
        line = "".join(raw.partition("#")[0].partition(";")[0].split())  # Darknet ignores every space
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(path, number, _ALIASES.get(line[1:-1], line[1:-1])))
        elif equals and sections:
            if key not in sections[-1].values:  # of two lines with one key, Darknet reads the first
                sections[-1].values[key] = value
                sections[-1].lines[key] = number
        elif line:
            raise TkdnnError(
                f"{path}:{number}: {raw.strip()[:60]!r} is neither a [section] nor a key=value line in one. "
                "Mend it, or start it with #."
            )
    if not sections or sections[0].kind != "net":
        raise TkdnnError(f"{path}: a Darknet cfg starts with [net]. Check that this is the right file.")
    return sections


_READ = {
    "convolutional": "filters size stride groups pad padding batch_normalize activation",
    "maxpool": "size stride padding",
    "route": "layers groups group_id",
    "shortcut": "from activation",
    "upsample": "stride",
    "reorg": "stride",
    "scale_channels": "from scale_wh activation",
    "sam": "from activation",
    "yolo": "classes anchors mask num scale_x_y new_coords nms_kind beta_nms",
    "region": "classes anchors num softmax",
}

# Each with the value at which it does nothing. None has no such value.
_UNSUPPORTED: dict[str, dict[str, str | None]] = {
    "convolutional": {
        "dilation": "1",
        "share_index": None,
        **dict.fromkeys(("antialiasing", "binary", "xnor", "bin_output", "flipped", "coordconv", "cbn"), "0"),
        **dict.fromkeys(("sway", "rotate", "stretch", "stretch_sway", "dontload", "dontloadscales"), "0"),
    },
    "maxpool": {"maxpool_depth": "0", "antialiasing": "0", "maxpool_zero_nonmax": "0"},
    "shortcut": {"weights_type": "none", "alpha": "1", "beta": "1"},
    "upsample": {"scale": "1"},
    "reorg": {"reverse": "0", "flatten": "0", "extra": "0"},
    "yolo": {"embedding_layer": None, "map": None, "yolo_point": "center"},
    "region": {"coords": "4", "classfix": "0", "background": "0", "tree": None, "map": None},
}

_FOR_TRAINING = """
    absolute angle assisted_excitation bias_match burnin_update class_scale clip cls_normalizer coord_scale
    counters_per_class delta_normalizer dets_for_show dets_for_track dont_update dot dropblock dropblock_size_abs
    dropblock_size_rel focal_loss grad_centr ignore_thresh iou_loss iou_normalizer iou_thresh iou_thresh_kind jitter
    label_smooth_eps learning_rate log mask_scale max max_delta noobject_scale obj_normalizer object_scale
    objectness_smooth onlyforward out_channels probability random rescore resize reverse show_details sim_thresh sqrt
    stopbackward stream thresh track_ciou_norm track_history_size train_only_bn truth_thresh wait_stream
    weights_normalization
"""


def check_keys(section: Section) -> None:
    """Refuses a key that would change the result and is not implemented, and warns of one that Darknet lacks."""
    read = _READ.get(section.kind, "").split()
    neutral = dict(_UNSUPPORTED.get(section.kind, {}))
    if section.kind in ("convolutional", "maxpool"):
        neutral |= dict.fromkeys(("stride_x", "stride_y"), section.values.get("stride", "1"))
    for key, value in section.values.items():
        if key in neutral:
            if value not in (neutral[key], f"{neutral[key]}.0"):
                raise section.error(
                    f"{key}={value} is not supported, and the boxes would be wrong without it. "
                    "Train without it, or export the network to ONNX.",
                    key,
                )
        elif key not in read and key not in _FOR_TRAINING.split():
            # Darknet skipped it in training too, so the weights fit the layer without it.
            advice = suggest(key, read) if read else "Remove it."
            log.warning("%s", section.error(f"{key} is no key of Darknet's, and is skipped. {advice}", key))
