"""Darknet's layers, checked and with their shapes worked out. No weights are read here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tkdnn_ros.errors import suggest
from tkdnn_ros.models.darknet.cfg import Section

ACTIVATIONS = ("linear", "leaky", "relu", "mish", "logistic")
INPUT = -1


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.channels}"


@dataclass(frozen=True)
class Layer:
    shape: Shape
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
class MaxPool(Layer):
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
class Dropout(Layer):
    pass


@dataclass(frozen=True)
class Yolo(Layer):
    classes: int
    anchors: tuple[tuple[float, float], ...]
    scale_x_y: float
    nms_kind: str
    nms_beta: float


@dataclass(frozen=True)
class Architecture:
    input: Shape
    layers: list[Layer]

    def shape(self, index: int) -> Shape:
        return self.input if index == INPUT else self.layers[index].shape

    @property
    def last(self) -> int:
        return len(self.layers) - 1


def read_architecture(sections: list[Section], input_size: tuple[int, int] | None = None) -> Architecture:
    net, *layer_sections = sections
    width, height = input_size or (net.integer("width"), net.integer("height"))
    channels = int(net.choice("channels", "3", ("1", "3")))
    architecture = Architecture(Shape(channels, height, width), [])
    for section in layer_sections:
        if section.kind not in _READERS:
            raise section.error(f"is not a supported section. {suggest(section.kind, _READERS)}")
        layer = _READERS[section.kind](section, architecture)
        if min(layer.shape) < 1:
            raise section.error(f"has an empty output ({layer.shape}). Use a larger input size.")
        architecture.layers.append(layer)
    if not any(isinstance(layer, Yolo) for layer in architecture.layers):
        raise net.error("has no [yolo] section after it, so it detects nothing. Use a detector's cfg.")
    return architecture


def _convolution(section: Section, net: Architecture) -> Layer:
    source = net.shape(net.last)
    filters, size = section.integer("filters", 1), section.integer("size", 1)
    stride, groups = section.integer("stride", 1), section.integer("groups", 1)
    padding = size // 2 if section.integer("pad", 0, minimum=0) else section.integer("padding", 0, minimum=0)
    if source.channels % groups or filters % groups:
        raise section.error(
            f"groups={groups} must divide its {source.channels} input channels and {filters} filters.", "groups"
        )
    height, width = ((side + 2 * padding - size) // stride + 1 for side in source[1:])
    return Convolution(
        Shape(filters, height, width),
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
    stride = section.integer("stride", 1)
    size = section.integer("size", stride)
    padding = section.integer("padding", size - 1, minimum=0)
    height, width = ((side + padding - size) // stride + 1 for side in source[1:])
    return MaxPool(Shape(source.channels, height, width), (net.last,), size, stride, padding)


def _route(section: Section, net: Architecture) -> Layer:
    sources = _earlier_layers(section, "layers", net)
    groups, group_id = section.integer("groups", 1), section.integer("group_id", 0, minimum=0)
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
    return Upsample(Shape(channels, height * stride, width * stride), (net.last,), stride)


def _dropout(section: Section, net: Architecture) -> Layer:
    return Dropout(net.shape(net.last), (net.last,))


def _yolo(section: Section, net: Architecture) -> Layer:
    source = net.shape(net.last)
    classes = section.integer("classes", 20)
    sides = section.numbers("anchors")
    mask = section.integers("mask") if "mask" in section.values else list(range(len(sides) // 2))
    if len(sides) % 2 or not all(0 <= index < len(sides) // 2 for index in mask):
        raise section.error("anchors must be pairs of width and height, and mask must number them from 0.", "mask")
    if source.channels != len(mask) * (5 + classes):
        raise section.error(
            f"gets {source.channels} channels, but {len(mask)} anchors and {classes} classes take "
            f"{len(mask) * (5 + classes)}. Set filters to that in the convolution before it.",
            "classes",
        )
    section.choice("new_coords", "0", ("0",))
    return Yolo(
        source,
        (net.last,),
        classes,
        anchors=tuple((sides[2 * index], sides[2 * index + 1]) for index in mask),
        scale_x_y=section.number("scale_x_y", 1.0),
        nms_kind=section.choice("nms_kind", "default", ("default", "greedynms", "diounms")),
        nms_beta=section.number("beta_nms", 0.6),
    )


def _earlier_layers(section: Section, key: str, net: Architecture) -> tuple[int, ...]:
    count = len(net.layers)
    indices = tuple(index if index >= 0 else count + index for index in section.integers(key))
    if not all(0 <= index < count for index in indices):
        raise section.error(f"{key}={section.values[key]} must name earlier layers: this is layer {count}.", key)
    return indices


def _same_size(section: Section, key: str, shapes: list[Shape]) -> list[Shape]:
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
    "dropout": _dropout,
    "yolo": _yolo,
}
