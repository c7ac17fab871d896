"""Holds a new engine to the FP32 graph on the CPU, since TensorRT can build a wrong one and report no error."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tkdnn_ros.backends.cpu.preprocess import preprocess_frame
from tkdnn_ros.backends.interface import Tensors
from tkdnn_ros.backends.mismatch import Mismatch, measure_mismatch
from tkdnn_ros.backends.task_parts import task_parts
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.evaluate import EvaluationError, evaluate
from tkdnn_ros.models.model import Network
from tkdnn_ros.options import Options
from tkdnn_ros.precision.lower import lower
from tkdnn_ros.system.resources import photographs_dir

log = logging.getLogger(__name__)

SKIP_VARIABLE = "TKDNN_SKIP_ENGINE_CHECK"
_NOISE_SAMPLES = 3


def check_engine(
    run: Callable[[Tensors], Tensors], batch: int, network: Network, options: Options, builder: str
) -> str:
    """Raises `TkdnnError` for a gross mismatch. Returns why the engine could not be checked, or nothing.

    `run` runs the engine on up to `batch` frames. `builder` names the TensorRT version and the GPU.
    """
    if os.environ.get(SKIP_VARIABLE):
        return f"{SKIP_VARIABLE} was set"
    samples, graph = _samples(network), network.make_graph()
    ranks_rows = any(node.op_type == "TopK" for node in graph.graph.node)
    try:
        expected = _each_frame(evaluate(graph, samples))
        # A poor calibration is no fault of the engine, so the same arithmetic on the CPU shows what to allow for.
        simulated = _each_frame(evaluate(lower(network, options), samples)) if options.precision == "int8" else expected
    except EvaluationError as error:
        return f"the FP32 reference does not run on the CPU ({str(error)[:300]})"

    def mismatches(outputs: Sequence[Tensors]) -> Iterator[Mismatch]:
        """Of the whole outputs, and then of the masks, keypoints or angles in them."""
        yield measure_mismatch(outputs, expected, network.head, ranks_rows)
        ours, theirs = task_parts(outputs, expected, network.head) if network.head else ({}, {})
        yield measure_mismatch([ours], [theirs], None, ranks_rows=False)

    honest, honest_parts = mismatches(simulated)
    for size in sorted({1, min(batch, len(samples))}):  # a lone frame and a batch each have kernels of their own
        measured = mismatches(_each_frame([run(inputs) for inputs in _batches(samples, size)])[: len(samples)])
        found = next(measured)
        log.debug("The engine for %s at batch %d: %s", network.name, size, found)
        if fault := found.fault(honest) or next(measured).fault(honest_parts):  # the parts need the right shapes
            remedy = "another optimization_level" if options.precision == "fp32" else "precision fp32"
            raise TkdnnError(
                f"{builder} built a wrong {options.precision} engine for {network.name}, which was not kept: against "
                f"FP32 on the CPU, at batch {size}, {fault}. Try {remedy}, another export of the model, or another "
                f"JetPack or TensorRT version. To keep it and look closer with `tkdnn verify`, set {SKIP_VARIABLE}=1."
            )
    if not found.output and not found.sure_boxes:
        return "only its boxes can be compared, and it finds none in the package's photographs"
    return ""


def _samples(network: Network) -> list[Tensors]:
    """Batches of one: the package's photographs, or noise for a network that is no detector's."""
    import cv2

    if network.preprocess is None:
        random = np.random.default_rng(0)
        shapes = network.inputs.items()
        return [{name: random.random((1, *shape), np.float32) for name, shape in shapes} for _ in range(_NOISE_SAMPLES)]
    frames = (Frame.from_array(cv2.imread(str(path))) for path in sorted(photographs_dir().glob("*.jpg")))
    return [dict.fromkeys(network.inputs, preprocess_frame(frame, network.preprocess)[None]) for frame in frames]


def _batches(samples: list[Tensors], size: int) -> list[Tensors]:
    """The last one is filled up from the start."""
    groups = [(samples * 2)[start : start + size] for start in range(0, len(samples), size)]
    return [{name: np.concatenate([sample[name] for sample in group]) for name in samples[0]} for group in groups]


def _each_frame(batches: Sequence[Tensors]) -> list[Tensors]:
    return [dict(zip(batch, frame, strict=True)) for batch in batches for frame in zip(*batch.values(), strict=True)]
