"""From the `model` option to a `Model`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.models.darknet.load import load_darknet
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options, parse_options


def load_model(given: Mapping[str, Any], fallback: Mapping[str, Any] | None = None) -> tuple[Model, Options]:
    """The model and the options in force: `given` beats the model file, which beats `fallback`."""
    options = parse_options(Options, given)
    path = Path(options.model).expanduser()
    if path.suffix.lower() != ".cfg":
        raise TkdnnError(f"{path}: this is no Darknet cfg. Name a .cfg file.")
    model = load_darknet(path, options.weights, options.labels, options.input_size)
    return model, parse_options(Options, {**(fallback or {}), **model.defaults, **given})
