"""A graph whose convolutions take their weights from tkDNN's exported files."""

from typing import NamedTuple

from tkdnn_ros.models.exported import INPUT_NAME, LayerFolder
from tkdnn_ros.models.graph_builder import GraphBuilder, fold_batch_norm
from tkdnn_ros.models.head_values import Floats


class FeatureMap(NamedTuple):
    """A tensor of feature maps."""

    name: str
    channels: int
    height: int
    width: int


class ExportedGraph(GraphBuilder):
    """Each layer has the name of its file."""

    def __init__(self, name: str, folder: LayerFolder, shape: tuple[int, int, int]) -> None:
        super().__init__(name, {INPUT_NAME: shape})
        self.input = FeatureMap(INPUT_NAME, *shape)
        self._folder = folder

    def weights(self, name: str, shape: tuple[int, ...], norm: bool, bias: bool) -> tuple[Floats, Floats]:
        """The kernel and the bias, with the batch norm folded in."""
        kernel, vectors = self._folder.read(name, shape, shape[0], bias + 4 * norm)
        if not norm:
            return kernel, vectors[0]
        shift, scale, mean, variance = vectors[-4:]
        return fold_batch_norm(kernel, shift, scale, mean - vectors[0] if bias else mean, variance)

    def convolution(
        self,
        name: str,
        source: FeatureMap,
        filters: int,
        size: int = 1,
        stride: int = 1,
        groups: int = 1,
        norm: bool = True,
        bias: bool = False,
    ) -> FeatureMap:
        """With a batch norm, a bias of its own, or both."""
        weights = self.weights(name, (filters, source.channels // groups, size, size), norm, bias or not norm)
        self.conv(name, source.name, *weights, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
        return FeatureMap(name, filters, -(-source.height // stride), -(-source.width // stride))

    def enlarge(self, name: str, source: FeatureMap, factor: int, depthwise: bool) -> FeatureMap:
        """A transposed convolution that keeps the channels: depthwise with a bias, or full with a batch norm."""
        channels = source.channels
        size = 2 * factor
        if depthwise:
            kernel, bias = self.weights(name, (channels, 1, size, size), norm=False, bias=True)
        else:  # this kernel has its input channels first
            kernel, vectors = self._folder.read(name, (channels, channels, size, size), channels, 4)
            kernel, bias = fold_batch_norm(kernel.swapaxes(0, 1), *vectors)
            kernel = kernel.swapaxes(0, 1)
        self.node(
            "ConvTranspose",
            name,
            source.name,
            self.constant(f"{name}/kernel", kernel),
            self.constant(f"{name}/bias", bias),
            kernel_shape=[size] * 2,
            strides=[factor] * 2,
            pads=[factor // 2] * 4,
            group=channels if depthwise else 1,
        )
        return FeatureMap(name, channels, source.height * factor, source.width * factor)

    def halve(self, name: str, source: FeatureMap, size: int) -> FeatureMap:
        self.node("MaxPool", name, source.name, kernel_shape=[size] * 2, strides=[2, 2], pads=[(size - 1) // 2] * 4)
        return FeatureMap(name, source.channels, source.height // 2, source.width // 2)

    def relu(self, source: FeatureMap) -> FeatureMap:
        return source._replace(name=self.node("Relu", f"{source.name}/relu", source.name))

    def relu6(self, source: FeatureMap) -> FeatureMap:
        return source._replace(name=self.clip(f"{source.name}/relu6", source.name, 0, 6))

    def add(self, source: FeatureMap, other: FeatureMap) -> FeatureMap:
        return source._replace(name=self.node("Add", f"{source.name}/sum", source.name, other.name))

    def join(self, name: str, parts: list[FeatureMap]) -> FeatureMap:
        self.node("Concat", name, *(part.name for part in parts), axis=1)
        return parts[0]._replace(name=name, channels=sum(part.channels for part in parts))
