"""Any ONNX file as a `Network`, with or without a detector's head."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.model import Network
from tkdnn_ros.models.onnx_export.survey import VERSION, Survey, recall, remember
from tkdnn_ros.models.onnx_export.weight_files import weight_file
from tkdnn_ros.models.spec import ModelSpec
from tkdnn_ros.options import format_value
from tkdnn_ros.system.files import sha256_of

if TYPE_CHECKING:
    import onnx


def load_network(path: Path, input_size: tuple[int, int] | None = None, cache_dir: Path | None = None) -> Network:
    """It may have several inputs, of any rank. With a `cache_dir`, only the first load runs it."""
    return surveyed_network(ModelSpec(path.stem, {"onnx": path}, input_size=input_size, cache_dir=cache_dir))[0]


def surveyed_network(spec: ModelSpec) -> tuple[Network, Survey]:
    path = spec.files["onnx"]
    try:
        digest = spec.sha256("onnx")
        survey = _survey(spec, digest)
        for name in survey.weight_files:
            digest = extend_digest(digest, sha256_of(weight_file(path, name)))
    except OSError as error:
        raise TkdnnError(
            f"{error.filename or path}: cannot read the model: {error.strerror}. Check the path."
        ) from error

    def make_graph() -> "onnx.ModelProto":
        from tkdnn_ros.models.onnx_export import normalise

        return normalise.make_graph(path, spec.input_size, survey)

    return Network(spec.name, digest, survey.inputs, make_graph, survey.batchable), survey


def extend_digest(digest: str, more: str) -> str:
    return hashlib.sha256(f"{digest} {more}".encode()).hexdigest()


def _survey(spec: ModelSpec, digest: str) -> Survey:
    path = spec.files["onnx"]
    name = f"{digest}-{format_value(spec.input_size) or 'own'}.v{VERSION}.json"
    saved = spec.cache_dir and spec.cache_dir / "surveys" / name
    survey = recall(saved) if saved else None
    if survey is None or not all((path.parent / file).is_file() for file in survey.weight_files):
        from tkdnn_ros.models.onnx_export.normalise import examine

        try:
            survey = examine(path, spec.input_size)
            if saved:
                remember(survey, saved)
        except (TypeError, UnicodeDecodeError) as error:  # protobuf hands out bytes for a name that is not text
            raise TkdnnError(f"{path}: the file is damaged. Export or download it again. {error}") from error
    return survey
