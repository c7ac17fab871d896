"""Model files: YAML that names a model's files, and says how to feed and read it. See docs/models.md.

The zoo is the model files in `config/models/`, which are known by name.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.download import RemoteFile
from tkdnn_ros.models.head import Meaning, Nms
from tkdnn_ros.models.labels import listed_labels, read_labels
from tkdnn_ros.models.model import ALL_TASKS
from tkdnn_ros.options import Options, declared, format_value
from tkdnn_ros.options.kinds import PATH
from tkdnn_ros.system.files import resolve_path, share_dir
from tkdnn_ros.system.yaml_files import YamlEntry

VERSION = 1
_KEYS = (
    "version",
    "description",
    "license",
    "family",
    "files",
    "labels",
    "input_size",
    "preprocess",
    "nms",
    "calibration",
    "defaults",
    "task",
    "keypoints",
    "output",
)
_ROLES = ("cfg", "weights", "onnx")
_HASH_DIGITS = {"sha256": 64, "sha1": 40}
_URL = re.compile(r"https?://[^/\s]+/\S+|hf://[\w.-]+/[\w.-]+/\S+")


@dataclass(frozen=True)
class ModelFile:
    """A bare cfg or ONNX file is described in the same way, with only `files` filled in."""

    name: str
    path: Path
    files: Mapping[str, Path | RemoteFile]
    family: str | None = None
    labels: Path | tuple[str, ...] | None = None
    description: str = ""
    license: str = ""
    preprocess: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Preprocess`."""
    nms: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Head`."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Option values, with `input_size` and `calibration` among them."""
    task: str | None = None
    keypoints: tuple[int, int] | None = None
    output: Mapping[str, Any] = field(default_factory=dict)


def read_model_file(path: Path) -> ModelFile:
    root = YamlEntry.read(path, "model file")
    _check_version(root)
    entries = root.mapping(_KEYS)
    options = entries["defaults"].mapping(set(declared(Options)) - {"model"}) if "defaults" in entries else {}
    for name in ("input_size", "calibration"):
        if name in entries and options.setdefault(name, entries[name]) is not entries[name]:
            raise entries[name].error("is in defaults too. Keep one.")
    files = entries["files"].mapping(_ROLES) if "files" in entries else {}
    if "onnx" in files and len(files) > 1:
        raise entries["files"].error("holds onnx beside cfg or weights. Keep one kind of model.")
    return ModelFile(
        path.stem,
        path,
        files={role: _file(entry) for role, entry in files.items()},
        family=entries["family"].text().lower() if "family" in entries else None,
        labels=_labels(entries["labels"]) if "labels" in entries else None,
        description=entries["description"].text() if "description" in entries else "",
        license=entries["license"].text() if "license" in entries else "",
        preprocess=_preprocess(entries["preprocess"]) if "preprocess" in entries else {},
        nms=_nms(entries["nms"]) if "nms" in entries else {},
        defaults={name: _option(name, entry) for name, entry in options.items()},
        task=entries["task"].choice(ALL_TASKS) if "task" in entries else None,
        keypoints=_keypoints(entries["keypoints"]) if "keypoints" in entries else None,
        output=_output(entries["output"]) if "output" in entries else {},
    )


def _check_version(root: YamlEntry) -> None:
    """Before the keys are checked: a later version may have others."""
    version = root.mapping().get("version")
    if version is None:
        root.mapping(_KEYS)
        raise root.error(f"has no version. Start it with `version: {VERSION}`.")
    if version.text() != str(VERSION):
        raise version.error(f"is {version.text()}, and this tkdnn_ros reads version {VERSION}. Upgrade tkdnn_ros.")


def _path(entry: YamlEntry) -> Path:
    if _URL.fullmatch(entry.text()):
        raise entry.error("is a URL. Give a path; under files, `{url: ..., sha256: ...}` pins a download.")
    return resolve_path(entry.text(), entry.path.parent)


def _file(entry: YamlEntry) -> Path | RemoteFile:
    if entry.is_text:
        return _path(entry)
    fields = entry.mapping(("url", "name", *_HASH_DIGITS))
    algorithms = [name for name in _HASH_DIGITS if name in fields]
    if "url" not in fields or len(algorithms) != 1:
        raise entry.error("needs a url and one hash. Give `url` and `sha256`, which sha256sum prints.")
    urls = [item.text() for item in fields["url"].items()]
    algorithm = algorithms[0]
    if not urls or not all(map(_URL.fullmatch, urls)):
        raise fields["url"].error("must be http://, https:// or hf://OWNER/REPOSITORY/FILE, with no spaces.")
    url, *mirrors = urls
    digest = fields[algorithm].text().lower()
    if not re.fullmatch(f"[0-9a-f]{{{_HASH_DIGITS[algorithm]}}}", digest):
        raise fields[algorithm].error(f"must be {_HASH_DIGITS[algorithm]} hexadecimal digits.")
    if "name" in fields:
        name = fields["name"].text()
    else:
        without_query = re.split("[?#]", url)[0]
        name = unquote(without_query.rpartition("/")[2])
    if not re.fullmatch(r"[^./\0][^/\0]*", name):
        raise entry.error(f"cannot be stored as {name!r}. Give a plain file name with `name`.")
    return RemoteFile(url, name, algorithm, digest, tuple(mirrors))


def _labels(entry: YamlEntry) -> Path | tuple[str, ...]:
    return _path(entry) if entry.is_text else listed_labels(entry)


def _preprocess(entry: YamlEntry) -> dict[str, Any]:
    readers = {
        "resize": lambda value: value.choice(("stretch", "letterbox", "letterbox_top_left", "centre_crop")),
        "channels": lambda value: value.choice(("rgb", "bgr", "gray")),
        "scale": lambda value: value.number(1e-6),
        "mean": lambda value: tuple(item.number() for item in value.items()),
        "std": lambda value: tuple(item.number(1e-6) for item in value.items()),
        "pad": lambda value: value.number(0, 255),
    }
    return {name: readers[name](value) for name, value in entry.mapping(readers).items()}


def _nms(entry: YamlEntry) -> dict[str, Any]:
    fields = {"kind": entry} if entry.is_text else entry.mapping(("kind", "beta"))
    changes: dict[str, Any] = {}
    if "kind" in fields:
        changes["nms"] = fields["kind"].member(Nms)
    if "beta" in fields:
        changes["nms_beta"] = fields["beta"].number(0.01, 10)
    return changes


def _keypoints(entry: YamlEntry) -> tuple[int, int]:
    match [item.text() for item in entry.items()]:
        case [count, "2" | "3" as values] if re.fullmatch("[1-9][0-9]{0,3}", count):
            return int(count), int(values)
    raise entry.error("must be the number of points and their 2 or 3 values, such as [17, 3].")


def _output(entry: YamlEntry) -> dict[str, Any]:
    readers = {
        "name": YamlEntry.text,
        "layout": lambda value: value.choice(("nchw", "nhwc")),
        "values": lambda value: value.member(Meaning),
        "scale": YamlEntry.number,
        "offset": YamlEntry.number,
    }
    fields = {"name": entry} if entry.is_text else entry.mapping(readers)
    return {name: readers[name](value) for name, value in fields.items()}


def _option(name: str, entry: YamlEntry) -> Any:
    option = declared(Options)[name]
    value = [item.text() for item in entry.items()] if entry.is_list else entry.text()
    try:
        parsed = option.parse(value)
    except TkdnnError as error:
        raise TkdnnError(f"{entry.place}: {error}") from error
    return _path(entry) if option.kind is PATH and parsed is not None else parsed


@dataclass(frozen=True)
class ZooEntry:
    """A row of `tkdnn models`."""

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
    remotes = {source for file in files for source in file.files.values() if isinstance(source, RemoteFile)}
    cached = {remote for remote in remotes if remote.find(model_dir)}  # several entries share one large file
    entries = []
    for file in files:
        needs_weights = not {"weights", "onnx"} & set(file.files)
        labels = read_labels(file.labels) if isinstance(file.labels, Path) else file.labels
        entries.append(
            ZooEntry(
                file.name,
                file.family,
                format_value(file.defaults.get("input_size")),
                len(labels or ()),
                file.license,
                file.description,
                needs_weights,
                cached=not needs_weights and cached.issuperset(file.files.values()),
                urls=[source.url for source in file.files.values() if isinstance(source, RemoteFile)],
            )
        )
    return entries
