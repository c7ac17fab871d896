"""How an image becomes the network's input. Both backends read this description."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

PAD_LEVEL = 256
"""The column of `Preprocess.levels` that holds the padding."""


@dataclass(frozen=True)
class Placement:
    """Where the resized image lies in the network's input."""

    left: int
    top: int
    width: int
    height: int
    scale_x: float
    """Source pixels for each input pixel."""
    scale_y: float


@dataclass(frozen=True)
class Preprocess:
    """Resize in 8 bits, then `(value * scale - mean) / std`, with mean and std in the order of `channels`."""

    width: int
    height: int
    resize: Literal["stretch", "letterbox", "letterbox_top_left", "centre_crop"] = "stretch"
    """`centre_crop` is for a model that looks at each box: it stretches that box's `region`."""
    channels: Literal["rgb", "bgr", "gray"] = "rgb"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    pad: float = 114.0
    """The letterbox's border, from 0 to 255."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return (1 if self.channels == "gray" else 3, self.height, self.width)

    @property
    def is_letterbox(self) -> bool:
        return self.resize in ("letterbox", "letterbox_top_left")

    def recipe(self) -> dict[str, Any]:
        """All but the size, as plain values that are equal just where two descriptions give the same input."""
        recipe = {
            "resize": self.resize,
            "channels": self.channels,
            "scale": self.scale,
            "mean": np.broadcast_to(self.mean, self.shape[:1]).astype(float).tolist(),
            "std": np.broadcast_to(self.std, self.shape[:1]).astype(float).tolist(),
        }
        if self.is_letterbox:
            recipe["pad"] = float(self.pad)
        return recipe

    def levels(self) -> NDArray[np.float32]:
        """For each channel, the input value of each 8-bit level and then of the padding."""
        values = np.append(np.arange(PAD_LEVEL), self.pad) * self.scale
        table = (values - np.array(self.mean)[:, None]) / np.array(self.std)[:, None]
        return np.ascontiguousarray(np.broadcast_to(table, (self.shape[0], PAD_LEVEL + 1)), np.float32)

    def region(self, left: int, top: int, width: int, height: int) -> tuple[int, int, int, int]:
        """The part of a box that the network gets: all of it, or its largest centred part of the input's shape."""
        if self.resize != "centre_crop":
            return left, top, width, height
        ratio = min(width / self.width, height / self.height)
        across = max(1, round(self.width * ratio))
        down = max(1, round(self.height * ratio))
        return left + (width - across) // 2, top + (height - down) // 2, across, down

    def place(self, width: int, height: int) -> Placement:
        if not self.is_letterbox:
            return Placement(0, 0, self.width, self.height, width / self.width, height / self.height)
        ratio = min(self.width / width, self.height / height)
        if self.resize == "letterbox_top_left":  # YOLOX truncates the size
            return Placement(0, 0, max(1, int(width * ratio)), max(1, int(height * ratio)), 1 / ratio, 1 / ratio)
        new_width = max(1, round(width * ratio))
        new_height = max(1, round(height * ratio))
        left = (self.width - new_width) // 2
        top = (self.height - new_height) // 2
        return Placement(left, top, new_width, new_height, 1 / ratio, 1 / ratio)
