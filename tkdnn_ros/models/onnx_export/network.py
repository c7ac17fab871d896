"""Any ONNX file as a `Network`, with or without a detector's head."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.model import ModelSpec, Network
from tkdnn_ros.models.onnx_export.probe import PROBE_VERSION, OnnxProbe, read_probe, weight_file, write_probe
from tkdnn_ros.options import format_value
from tkdnn_ros.system.files import sha256_of

if TYPE_CHECKING:
    import onnx


def load_network(path: Path, input_size: tuple[int, int] | None = None, cache_dir: Path | None = None) -> Network:
    """It may have several inputs, of any rank. With a `cache_dir`, only the first load runs it."""
    return probed_network(ModelSpec(path.stem, {"onnx": path}, input_size=input_size, cache_dir=cache_dir))[0]


def probed_network(spec: ModelSpec) -> tuple[Network, OnnxProbe]:
    path = spec.files["onnx"]
    try:
        digest = spec.sha256("onnx")
        probe = _cached_probe(spec, digest)
        for name in probe.weight_files:
            digest = extend_digest(digest, sha256_of(weight_file(path, name)))
    except OSError as error:
        raise TkdnnError(
            f"{error.filename or path}: cannot read the model: {error.strerror}. Check the path."
        ) from error

    def make_graph() -> "onnx.ModelProto":
        from tkdnn_ros.models.onnx_export import normalise

        return normalise.make_graph(path, spec.input_size, probe)

    return Network(spec.name, digest, probe.inputs, make_graph, probe.batchable), probe


def extend_digest(digest: str, more: str) -> str:
    return hashlib.sha256(f"{digest} {more}".encode()).hexdigest()


def _cached_probe(spec: ModelSpec, digest: str) -> OnnxProbe:
    path = spec.files["onnx"]
    name = f"{digest}-{format_value(spec.input_size) or 'own'}.v{PROBE_VERSION}.json"
    saved = spec.cache_dir and spec.cache_dir / "surveys" / name
    probe = read_probe(saved) if saved else None
    if probe is None or not all((path.parent / file).is_file() for file in probe.weight_files):
        from tkdnn_ros.models.onnx_export.normalise import probe_onnx

        try:
            probe = probe_onnx(path, spec.input_size)
            if saved:
                write_probe(probe, saved)
        except (TypeError, UnicodeDecodeError) as error:  # protobuf hands out bytes for a name that is not text
            raise TkdnnError(f"{path}: the file is damaged. Export or download it again. {error}") from error
    return probe
