"""What a family's loader is given, however the user named the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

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

    def sha256(self, role: str) -> str:
        return self.checked.get(role) or sha256_of(self.files[role])
