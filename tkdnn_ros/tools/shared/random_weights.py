"""Lets a Darknet cfg run without trained weights, to measure speed."""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any

from tkdnn_ros.models.darknet.head import darknet_head
from tkdnn_ros.models.darknet.weights import write_weights
from tkdnn_ros.models.load import darknet_architecture
from tkdnn_ros.models.locate import locate
from tkdnn_ros.models.package_path import resolve_path
from tkdnn_ros.options import Options, parse_options
from tkdnn_ros.system.files import replacing

log = logging.getLogger(__name__)

_RECIPE_VERSION = 1
"""Raise it when `measured_weights` changes, so that cached files are made again."""


def with_random_weights(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with generated `weights`, and generated `labels` where the model has none.

    The files are kept under `model_dir`, one for each network and input size.
    """
    options = parse_options(Options, given)
    cfg, architecture = darknet_architecture(given)
    folder = resolve_path(options.model_dir) / "random"
    key = hashlib.sha256(repr((_RECIPE_VERSION, architecture)).encode()).hexdigest()[:16]
    generated = {"weights": folder / f"{key}.weights"}
    if not generated["weights"].exists():
        from tkdnn_ros.tools.shared.measured_weights import measured_weights

        log.info("Making random weights for %s at %s.", cfg.name, architecture.input)
        with replacing(generated["weights"]) as scratch:
            write_weights(scratch, measured_weights(architecture))

    if not (options.labels or locate(options.model).labels or cfg.with_suffix(".names").exists()):
        classes = len(darknet_head(architecture).class_ids)
        generated["labels"] = folder / f"{classes}.names"
        with replacing(generated["labels"]) as scratch:
            scratch.write_text("".join(f"class{number}\n" for number in range(classes)))
    return {**given, **generated}
