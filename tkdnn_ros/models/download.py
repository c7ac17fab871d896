"""Model files that are fetched once, and checked against a pinned hash at every start."""

import logging
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import hashes_of, replacing

log = logging.getLogger(__name__)

_HUB_SCHEME = "hf://"
_CONNECT_SECONDS = 5
_READ_SECONDS = 30
_REPORT_SECONDS = 2.0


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
