"""An ONNX file and its external weight files, as one model in memory."""

from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper as external

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.onnx_export.walk import all_tensors
from tkdnn_ros.models.onnx_export.weight_files import weight_file

MAX_BYTES = 2**31 - 2**24
"""A little under what one protobuf message holds."""


def read_onnx(path: Path) -> tuple[onnx.ModelProto, list[str]]:
    """The model with all its weights, and the names of the files beside it that held some of them."""
    _check_size(path, path.stat().st_size)
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise TkdnnError(
            f"{path}: this is no ONNX file, or it is cut short. Export or download it again; "
            "in a Git checkout, run `git lfs pull`."
        ) from error
    if not model.graph.node or not model.graph.output:
        raise TkdnnError(f"{path}: there is no network in this file. Export or download it again.")

    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    outside = [tensor for tensor in all_tensors(model.graph) if external.uses_external_data(tensor)]
    try:
        places = [external.ExternalDataInfo(tensor) for tensor in outside]
        files = {name: weight_file(path, name) for name in sorted({place.location for place in places})}
        _check_size(path, sum(file.stat().st_size for file in {path, *files.values()}))
        for tensor, place in zip(outside, places, strict=True):
            tensor.raw_data = _read_bytes(files[place.location], place.offset or 0, place.length)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    except ValueError as error:
        raise TkdnnError(f"{path}: its list of weight files is damaged. Export it again. {error}") from error
    return model, list(files)


def _read_bytes(path: Path, offset: int, length: int | None) -> bytes:
    if offset + (length or 0) > path.stat().st_size:
        raise TkdnnError(f"{path}: the weight file is cut short, or belongs to another export. Copy it again.")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise TkdnnError(f"{path}: the model takes {size / 2**30:.1f} GiB, and the limit is 2. Use a smaller one.")
