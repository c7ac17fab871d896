"""Darknet's layers, with their shapes worked out."""

from dataclasses import dataclass
from typing import NamedTuple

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
class Reorg(Layer):
    stride: int


@dataclass(frozen=True)
class AveragePool(Layer):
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
    input: Shape
    layers: list[Layer]

    def shape(self, index: int) -> Shape:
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
