"""What a family's loader is given, however the user named the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tkdnn_ros.system.files import sha256_of


@dataclass(frozen=True)
class ModelSpec:
    """None stands for what neither the options nor the model file say."""

    name: str
    files: Mapping[str, Path]
    """Local files by role: `cfg`, `weights` or `onnx`."""
    family: str | None = None
    labels: tuple[str, ...] | None = None
    input_size: tuple[int, int] | None = None
    checked: Mapping[str, str] = field(default_factory=dict)
    """The SHA-256 of each file that was just checked against its pinned hash, by role."""
    cache_dir: Path | None = None
    """Where a loader may keep what it found out about the files, to start faster next time."""
    labels_origin: str = "labels"
    """The file that `labels` came from, for messages."""
    task: str | None = None
    keypoints: tuple[int, int] | None = None
    """How many points a pose has, and how many values each."""
    output: Mapping[str, Any] = field(default_factory=dict)
    """What the model file says of a semantic or depth model's output."""
    has_preprocess: bool = False
    """Whether the model file says how the input is made."""

    def sha256(self, role: str) -> str:
        return self.checked.get(role) or sha256_of(self.files[role])
