"""What a family's loader is given, however the user named the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ModelSpec:
    """None stands for what neither the options nor the model file say."""

    name: str
    files: Mapping[str, Path]
    """Local files by role: `cfg`, `weights` or `onnx`."""
    family: str | None = None
    labels: tuple[str, ...] | None = None
    input_size: tuple[int, int] | None = None
