"""The models that are known by name: one model file each, in `config/models/`."""

from dataclasses import dataclass
from pathlib import Path

from tkdnn_ros.models.download import Remote
from tkdnn_ros.models.labels import read_labels
from tkdnn_ros.models.model_file import read_model_file
from tkdnn_ros.options import format_value
from tkdnn_ros.system.resources import share_dir


@dataclass(frozen=True)
class ZooEntry:
    name: str
    family: str | None
    input_size: str
    classes: int
    license: str
    description: str
    needs_weights: bool
    """No download is pinned, so the `weights` option must name them."""
    cached: bool
    """It starts with no network: each file is in `model_dir`, with the right hash."""
    urls: list[str]


def zoo_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted((share_dir() / "config" / "models").glob("*.yaml"))}


def list_zoo(model_dir: Path) -> list[ZooEntry]:
    files = [read_model_file(path) for path in zoo_files().values()]
    remotes = {source for file in files for source in file.files.values() if isinstance(source, Remote)}
    cached = {remote for remote in remotes if remote.find(model_dir)}  # several entries share one large file
    entries = []
    for file in files:
        needs_weights = not {"weights", "onnx"} & set(file.files)
        entries.append(
            ZooEntry(
                file.name,
                file.family,
                format_value(file.defaults.get("input_size")),
                len(read_labels(file.labels) if isinstance(file.labels, Path) else file.labels or ()),
                file.license,
                file.description,
                needs_weights,
                cached=not needs_weights and cached.issuperset(file.files.values()),
                urls=[source.url for source in file.files.values() if isinstance(source, Remote)],
            )
        )
    return entries
