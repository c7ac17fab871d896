"""A Darknet cfg: its sections of `key=value` lines, and the layers that they describe, checked and with their shapes.

No weights are read here.
"""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.options.kinds import MAX_INPUT_SIDE
from tkdnn_ros.system.files import read_text

log = logging.getLogger(__name__)

T = TypeVar("T", int, float)

_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}

INPUT = -1

ACTIVATIONS = ("linear", "leaky", "relu", "relu6", "mish", "swish", "logistic")
_MAX_LAYER_VALUES = 1 << 29
_MAX_WEIGHTS = 500_000_000  # an ONNX graph holds 2 GB
_MAX_PREDICTIONS = 1 << 22
_MAX_WINDOW = 255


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
                "Fix it, or start it with #."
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


def _check_keys(section: Section) -> None:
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


class LayerShape(NamedTuple):
    channels: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.channels}"


@dataclass(frozen=True)
class Layer:
    shape: LayerShape
    sources: tuple[int, ...]
    """The numbers of the layers that it reads, or INPUT."""


@dataclass(frozen=True)
class Convolution(Layer):
    kernel_shape: tuple[int, int, int, int]
    stride: int
    padding: int
    groups: int
    batch_norm: bool
    activation: str


@dataclass(frozen=True)
class MaxPooling(Layer):
    size: int
    stride: int
    padding: int


@dataclass(frozen=True)
class Route(Layer):
    groups: int
    group_id: int


@dataclass(frozen=True)
class Shortcut(Layer):
    activation: str


@dataclass(frozen=True)
class Upsample(Layer):
    stride: int


@dataclass(frozen=True)
class Reorg(Layer):
    stride: int


@dataclass(frozen=True)
class GlobalAveragePooling(Layer):
    """Over the whole map."""


@dataclass(frozen=True)
class Product(Layer):
    """[scale_channels] and [sam]."""

    activation: str


@dataclass(frozen=True)
class Dropout(Layer):
    pass


@dataclass(frozen=True)
class Yolo(Layer):
    """[yolo], or YOLOv2's [region], which has `softmax`."""

    classes: int
    anchors: tuple[tuple[float, float], ...]
    """In input pixels."""
    scale_x_y: float = 1.0
    nms_kind: str = "default"
    nms_beta: float = 0.6
    new_coords: bool = False
    """The convolution before it has applied the sigmoid, and sizes are squared."""
    softmax: bool = False


@dataclass(frozen=True)
class Architecture:
    input: LayerShape
    layers: list[Layer]

    def shape(self, index: int) -> LayerShape:
        return self.input if index == INPUT else self.layers[index].shape

    @property
    def last(self) -> int:
        return len(self.layers) - 1

    @property
    def heads(self) -> dict[int, Yolo]:
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, Yolo)}

    @property
    def classes(self) -> int:
        return next(iter(self.heads.values())).classes


def read_architecture(sections: list[Section], input_size: tuple[int, int] | None = None) -> Architecture:
    net, *layer_sections = sections
    width, height = input_size or (net.integer(key, maximum=MAX_INPUT_SIDE) for key in ("width", "height"))
    channels = int(net.choice("channels", "3", ("1", "3")))
    architecture = Architecture(LayerShape(channels, height, width), [])
    weights = 0
    for section in layer_sections:
        if section.kind not in _READERS:
            raise section.error(f"is not a supported section. {suggest(section.kind, _READERS)}")
        _check_keys(section)
        layer = _READERS[section.kind](section, architecture)
        if isinstance(layer, Convolution):
            weights += math.prod(layer.kernel_shape)
        _check_layer(section, layer, architecture, weights)
        architecture.layers.append(layer)
    if not architecture.heads:
        raise net.error("has no [yolo] or [region] section after it, so it detects nothing. Use a detector's cfg.")
    return architecture


def _check_layer(section: Section, layer: Layer, net: Architecture, weights: int) -> None:
    if min(layer.shape) < 1:
        raise section.error(f"has an empty output ({layer.shape}). Use a larger input size.")
    if math.prod(layer.shape) > _MAX_LAYER_VALUES:
        raise section.error(
            f"has an output of {layer.shape}, over the limit of {_MAX_LAYER_VALUES:,} values. "
            "Check its numbers, and the input size."
        )
    if weights > _MAX_WEIGHTS:
        raise section.error(f"takes the network over the limit of {_MAX_WEIGHTS:,} weights. Check filters and size.")
    if any(source >= 0 and isinstance(net.layers[source], Yolo) for source in layer.sources):
        raise section.error("reads a head's output, which is not supported. Put a [route] to an earlier layer first.")
    if isinstance(layer, Yolo):
        heads = [*net.heads.values(), layer]
        if len({(head.classes, head.new_coords, head.softmax) for head in heads}) > 1:
            raise section.error("differs from the first head in its kind, classes or new_coords. Make them the same.")
        if sum(len(head.anchors) * head.shape.height * head.shape.width for head in heads) > _MAX_PREDICTIONS:
            raise section.error(f"takes the network over {_MAX_PREDICTIONS:,} boxes a frame. Use a smaller input size.")


def _convolution(section: Section, net: Architecture) -> Layer:
    source = net.shape(net.last)
    filters = section.integer("filters", 1)
    size = section.integer("size", 1, maximum=_MAX_WINDOW)
    stride = section.integer("stride", 1, maximum=_MAX_WINDOW)
    groups = section.integer("groups", 1)
    padding = size // 2 if section.integer("pad", 0, minimum=0) else section.integer("padding", 0, 0, _MAX_WINDOW)
    if source.channels % groups or filters % groups:
        raise section.error(
            f"groups={groups} must divide its {source.channels} input channels and {filters} filters.", "groups"
        )
    height = (source.height + 2 * padding - size) // stride + 1
    width = (source.width + 2 * padding - size) // stride + 1
    return Convolution(
        LayerShape(filters, height, width),
        (net.last,),
        kernel_shape=(filters, source.channels // groups, size, size),
        stride=stride,
        padding=padding,
        groups=groups,
        batch_norm=bool(section.integer("batch_normalize", 0, minimum=0)),
        activation=section.choice("activation", "logistic", ACTIVATIONS),
    )


def _max_pool(section: Section, net: Architecture) -> Layer:
    source = net.shape(net.last)
    stride = section.integer("stride", 1, maximum=_MAX_WINDOW)
    size = section.integer("size", stride, maximum=_MAX_WINDOW)
    padding = section.integer("padding", size - 1, minimum=0, maximum=2 * (size - 1))
    height = (source.height + padding - size) // stride + 1
    width = (source.width + padding - size) // stride + 1
    return MaxPooling(LayerShape(source.channels, height, width), (net.last,), size, stride, padding)


def _route(section: Section, net: Architecture) -> Layer:
    sources = _earlier_layers(section, "layers", net)
    groups = section.integer("groups", 1)
    group_id = section.integer("group_id", 0, minimum=0)
    shapes = _same_size(section, "layers", [net.shape(source) for source in sources])
    if group_id >= groups or any(shape.channels % groups for shape in shapes):
        raise section.error(f"groups={groups} must divide the channels, and exceed group_id.", "groups")
    channels = sum(shape.channels for shape in shapes) // groups
    return Route(shapes[0]._replace(channels=channels), sources, groups, group_id)


def _shortcut(section: Section, net: Architecture) -> Layer:
    sources = (net.last, *_earlier_layers(section, "from", net))
    shapes = _same_size(section, "from", [net.shape(source) for source in sources])
    return Shortcut(shapes[0], sources, section.choice("activation", "linear", ACTIVATIONS))


def _upsample(section: Section, net: Architecture) -> Layer:
    channels, height, width = net.shape(net.last)
    stride = section.integer("stride", 2)
    return Upsample(LayerShape(channels, height * stride, width * stride), (net.last,), stride)


def _reorg(section: Section, net: Architecture) -> Layer:
    source = net.shape(net.last)
    channels, height, width = source
    stride = section.integer("stride", 1)
    if height % stride or width % stride or channels % stride**2:
        raise section.error(f"stride={stride} does not divide its input, {source}. Use a multiple of 32 as input size.")
    return Reorg(LayerShape(channels * stride**2, height // stride, width // stride), (net.last,), stride)


def _average_pool(section: Section, net: Architecture) -> Layer:
    return GlobalAveragePooling(LayerShape(net.shape(net.last).channels, 1, 1), (net.last,))


def _product(section: Section, net: Architecture) -> Layer:
    source, *others = _earlier_layers(section, "from", net)
    shape = net.shape(source)
    factors = shape
    if section.kind == "scale_channels":
        by_place = section.integer("scale_wh", 0, minimum=0)
        factors = shape._replace(channels=1) if by_place else LayerShape(shape.channels, 1, 1)
    if others or net.shape(net.last) != factors:
        raise section.error(f"takes one layer in from, and {factors} before it, not {net.shape(net.last)}.", "from")
    return Product(shape, (net.last, source), section.choice("activation", "linear", ACTIVATIONS))


def _dropout(section: Section, net: Architecture) -> Layer:
    return Dropout(net.shape(net.last), (net.last,))


def _yolo(section: Section, net: Architecture) -> Layer:
    classes, anchors = _classes_and_anchors(section, net)
    return Yolo(
        net.shape(net.last),
        (net.last,),
        classes,
        anchors,
        scale_x_y=section.number("scale_x_y", 1.0),
        nms_kind=section.choice("nms_kind", "default", ("default", "greedynms", "diounms")),
        nms_beta=section.number("beta_nms", 0.6),
        new_coords=section.choice("new_coords", "0", ("0", "1")) == "1",
    )


def _region(section: Section, net: Architecture) -> Layer:
    source = net.shape(net.last)
    classes, in_cells = _classes_and_anchors(section, net)
    section.choice("softmax", "0", ("1",))
    cell_width = net.input.width / source.width
    cell_height = net.input.height / source.height
    anchors = tuple((width * cell_width, height * cell_height) for width, height in in_cells)
    return Yolo(source, (net.last,), classes, anchors, softmax=True)


def _classes_and_anchors(section: Section, net: Architecture) -> tuple[int, tuple[tuple[float, float], ...]]:
    classes = section.integer("classes", 20)
    sides = section.numbers("anchors")
    pairs = len(sides) // 2
    if section.kind == "yolo" and "mask" in section.values:
        mask = section.integers("mask")
    else:
        mask = list(range(section.integer("num", pairs, maximum=max(1, pairs))))
    if len(sides) % 2 or min(sides) <= 0 or not all(0 <= index < pairs for index in mask):
        raise section.error("anchors must be pairs of width and height, and mask must number them from 0.", "anchors")
    channels = net.shape(net.last).channels
    if channels != len(mask) * (5 + classes):
        raise section.error(
            f"gets {channels} channels, but {len(mask)} anchors and {classes} classes take "
            f"{len(mask) * (5 + classes)}. Set filters to that in the convolution before it.",
            "classes",
        )
    return classes, tuple((sides[2 * index], sides[2 * index + 1]) for index in mask)


def _earlier_layers(section: Section, key: str, net: Architecture) -> tuple[int, ...]:
    count = len(net.layers)
    indices = tuple(index if index >= 0 else count + index for index in section.integers(key))
    if not all(0 <= index < count for index in indices):
        raise section.error(f"{key}={section.values[key]} must name earlier layers: this is layer {count}.", key)
    return indices


def _same_size(section: Section, key: str, shapes: list[LayerShape]) -> list[LayerShape]:
    if len({shape[1:] for shape in shapes}) > 1:
        raise section.error(
            f"joins layers of different sizes ({', '.join(map(str, shapes))}). Check {key}, "
            "and that the input size is a multiple of the network's stride, usually 32.",
            key,
        )
    return shapes


_READERS: dict[str, Callable[[Section, Architecture], Layer]] = {
    "convolutional": _convolution,
    "maxpool": _max_pool,
    "route": _route,
    "shortcut": _shortcut,
    "upsample": _upsample,
    "reorg": _reorg,
    "avgpool": _average_pool,
    "scale_channels": _product,
    "sam": _product,
    "dropout": _dropout,
    "yolo": _yolo,
    "region": _region,
}
