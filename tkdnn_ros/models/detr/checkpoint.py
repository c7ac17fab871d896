"""The tensors of a safetensors file: a length, a JSON table, then the bytes."""

import json
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.errors import TkdnnError

_MAX_TABLE_BYTES = 1 << 24
_TYPES = {"F32": "<f4", "F16": "<f2"}


class Checkpoint:
    """Reads a tensor only when it is asked for, so that a start from a cached engine reads just the table."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                self._table = json.loads(file.read(min(length, _MAX_TABLE_BYTES)))
            self._table.pop("__metadata__", None)
            self._start = 8 + length
            end = self._start + max(entry["data_offsets"][1] for entry in self._table.values())
        except OSError as error:
            raise TkdnnError(f"{path}: cannot read the weights: {error.strerror}. Check the path.") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise TkdnnError(f"{path}: this is no safetensors file. Use DETR's model.safetensors.") from error
        if (size := path.stat().st_size) < end:
            raise TkdnnError(f"{path}: the file is cut short, at {size} of {end} bytes. Download it again.")

    def __contains__(self, name: str) -> bool:
        return name in self._table

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise TkdnnError(
                f"{self.path}: there is no tensor {name}, so this is not DETR with a ResNet backbone. "
                "Export other models to ONNX."
            )
        return tuple(self._table[name]["shape"])

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        shape, entry = self.shape(name), self._table[name]
        if entry["dtype"] not in _TYPES:
            raise TkdnnError(f"{self.path}: {name} is of type {entry['dtype']}. Save the model in float32.")
        offset = self._start + entry["data_offsets"][0]
        values = np.fromfile(self.path, _TYPES[entry["dtype"]], math.prod(shape), offset=offset)
        return values.reshape(shape).astype(np.float32, copy=False)

    def numbered(self, prefix: str) -> list[str]:
        """`prefix.0`, `prefix.1` and so on, as far as the file has them."""
        names: list[str] = []
        while any(name.startswith(f"{prefix}.{len(names)}.") for name in self._table):
            names.append(f"{prefix}.{len(names)}")
        return names
