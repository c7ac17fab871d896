"""Model files: YAML that names a model's files, and says how to feed and read it. See docs/models.md.

The zoo is the model files in `config/models/`, which are known by name.
A file that is named by its URL is fetched once, and checked against a pinned hash at every start.
"""

import logging
import re
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.head import Meaning, Nms
from tkdnn_ros.models.labels import listed_labels, read_labels
from tkdnn_ros.models.model import ALL_TASKS
from tkdnn_ros.options import Options, declared, format_value
from tkdnn_ros.options.kinds import PATH
from tkdnn_ros.system.files import hashes_of, replacing, resolve_path, share_dir
from tkdnn_ros.system.yaml_files import YamlEntry

log = logging.getLogger(__name__)

_HUB_SCHEME = "hf://"
_CONNECT_SECONDS = 5
_READ_SECONDS = 30
_REPORT_SECONDS = 2.0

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
class RemoteFile:
    """A file on the network, with its pinned hash."""

    url: str
    """http, https, or `hf://OWNER/REPOSITORY/FILE` for Hugging Face."""
    name: str
    algorithm: str
    digest: str
    mirrors: tuple[str, ...] = ()
    """More addresses of the same file, which are tried in turn when `url` fails."""

    def places(self, model_dir: Path) -> tuple[Path, Path]:
        """The second is for when another file has the name: a user's file is never overwritten."""
        return model_dir / self.name, model_dir / self.digest[:16] / self.name

    def find(self, model_dir: Path) -> tuple[Path, str] | None:
        """The cached file and its SHA-256."""
        for path in self.places(model_dir):
            if path.is_file() and (sha256 := self.sha256_if_right(path)):
                return path, sha256
        return None

    def sha256_if_right(self, path: Path) -> str | None:
        hashes = hashes_of(path, ["sha256", self.algorithm])
        return hashes["sha256"] if hashes[self.algorithm] == self.digest else None


def obtain(remote: RemoteFile, model_dir: Path) -> tuple[Path, str]:
    """The local file and its SHA-256. The network is used only if `model_dir` lacks it."""
    if found := remote.find(model_dir):
        return found
    from filelock import FileLock

    try:
        model_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(model_dir / f".{remote.name}.lock"):
            return remote.find(model_dir) or _download_from_any(remote, model_dir)
    except OSError as error:
        raise TkdnnError(
            f"{model_dir}: cannot store {remote.name}: {error.strerror or error}. "
            "Check the folder's permissions and free space, or set model_dir."
        ) from error


def _download_from_any(remote: RemoteFile, model_dir: Path) -> tuple[Path, str]:
    *earlier, last = (replace(remote, url=url) for url in (remote.url, *remote.mirrors))
    for source in earlier:
        try:
            return _download(source, model_dir)
        except TkdnnError as error:
            reason = _reason(error) if error.__cause__ else "it sent another file"
            log.warning("%s failed: %s. Trying the next address.", _address(source), reason)
    return _download(last, model_dir)


def _download(remote: RemoteFile, model_dir: Path) -> tuple[Path, str]:
    usual, spare = remote.places(model_dir)
    target = spare if usual.exists() else usual
    for leftover in target.parent.glob(".*.partial"):
        if leftover.name.startswith(f".{remote.name}."):  # of a process that was killed
            leftover.unlink()
    clash = f" The {usual.name} that is there has another hash." if target == spare else ""
    log.info("Downloading %s to %s.%s", _address(remote), model_dir, clash)
    fetch = _from_hub if remote.url.startswith(_HUB_SCHEME) else _from_web
    with replacing(target) as scratch:
        try:
            fetch(remote, scratch)
        except Exception as error:  # the errors of the HTTP libraries share no base class
            raise TkdnnError(
                f"cannot download {_address(remote)}: {_reason(error)}. Check the network, or fetch it on "
                f"another machine and put it in {model_dir} as {remote.name}.{clash}"
            ) from error
        sha256 = remote.sha256_if_right(scratch)
        if sha256 is None:
            raise TkdnnError(
                f"{_address(remote)}: the download does not have the pinned {remote.algorithm} {remote.digest}, "
                "and was discarded. Try again; a proxy or a login page may be in the way. "
                "To use another file, name it with the weights option."
            )
    return target, sha256


def _from_web(remote: RemoteFile, target: Path) -> None:
    import pooch

    download = pooch.HTTPDownloader(
        progressbar=_Progress(remote.name),
        chunk_size=1 << 16,
        timeout=(_CONNECT_SECONDS, _READ_SECONDS),
        headers={"User-Agent": "Mozilla/5.0 (compatible; tkdnn_ros)"},  # pjreddie.com refuses some agents
    )
    download(remote.url, str(target), None)


def _from_hub(remote: RemoteFile, target: Path) -> None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download

    # With no network this fails at once, where the download would retry for half a minute.
    get_hf_file_metadata(_address(remote), timeout=_CONNECT_SECONDS)
    staging = target.with_name(f".{remote.name}.hub")
    try:
        downloaded = hf_hub_download(*_hub_file(remote), local_dir=staging, etag_timeout=_CONNECT_SECONDS)
        Path(downloaded).replace(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _hub_file(remote: RemoteFile) -> tuple[str, str]:
    owner, repository, file = remote.url.removeprefix(_HUB_SCHEME).split("/", 2)
    return f"{owner}/{repository}", file


def _address(remote: RemoteFile) -> str:
    """Where a browser finds it."""
    if not remote.url.startswith(_HUB_SCHEME):
        return remote.url
    from huggingface_hub import hf_hub_url

    return hf_hub_url(*_hub_file(remote))


def _reason(error: BaseException) -> str:
    """The innermost cause: the layers around it add only object addresses."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(getattr(error, "strerror", None) or error).partition("\n")[0].rstrip(".")


class _Progress:
    """What pooch expects of a progress bar, as log lines, which a launch console shows too."""

    def __init__(self, name: str) -> None:
        self.total = 0
        self._name = name
        self._done = 0
        self._reported = time.monotonic()

    def update(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._report()

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        self._report()

    def _report(self) -> None:
        self._reported = time.monotonic()
        if self.total:
            log.info("%s: %d%% of %.1f MB", self._name, min(100, 100 * self._done // self.total), self.total / 1e6)
        elif self._done:
            log.info("%s: %.1f MB", self._name, self._done / 1e6)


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
