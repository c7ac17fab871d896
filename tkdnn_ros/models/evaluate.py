"""Runs a graph a few times on the CPU: with onnxruntime, or with numpy where onnxruntime cannot."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import onnx
from numpy.typing import NDArray

from tkdnn_ros.system.onnx_runtime import import_onnxruntime, onnxruntime_problem, session_options

log = logging.getLogger(__name__)

Tensors = dict[str, NDArray[np.float32]]
Feeds = Sequence[Mapping[str, NDArray[np.float32]]]

# The onnxruntime that works on JetPack 6 is older than some exports.
_TOO_NEW = re.compile("Unsupported model IR version|official support for domain ai.onnx is till opset")


class EvaluationError(Exception):
    """The graph cannot be loaded or run."""


def evaluate(model: onnx.ModelProto, feeds: Feeds) -> list[Tensors]:
    """The outputs for each feed."""
    names = [value.name for value in model.graph.output]
    try:
        results = _with_onnxruntime(model, names, feeds) or _with_numpy(model, names, feeds)
    except Exception as error:  # neither library's errors share a base class
        problem = onnxruntime_problem()
        note = f" (numpy ran it, since onnxruntime {problem}: see `tkdnn doctor`)" if problem else ""
        raise EvaluationError(f"{error}{note}") from error
    return [dict(zip(names, tensors, strict=True)) for tensors in results]


def _with_onnxruntime(model: onnx.ModelProto, names: list[str], feeds: Feeds) -> list[list[NDArray[np.float32]]] | None:
    if problem := onnxruntime_problem():
        _say_once(f"onnxruntime {problem}")
        return None
    onnxruntime, settings = import_onnxruntime(), session_options()
    settings.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    except Exception as error:
        if not _TOO_NEW.search(str(error)):
            raise
        _say_once(f"The model is newer than onnxruntime {onnxruntime.__version__}")
        return None
    return [session.run(names, dict(feed)) for feed in feeds]


def _with_numpy(model: onnx.ModelProto, names: list[str], feeds: Feeds) -> list[list[NDArray[np.float32]]]:
    from onnx.reference import ReferenceEvaluator

    from tkdnn_ros.models.numpy_operators import OPERATORS

    evaluator = ReferenceEvaluator(model, new_ops=list(OPERATORS))
    with np.errstate(all="ignore"):
        return [list(map(np.asarray, evaluator.run(names, dict(feed)))) for feed in feeds]


@cache
def _say_once(cause: str) -> None:
    log.warning("%s, so numpy examines the model. That is slower, but happens only at its first start.", cause)
