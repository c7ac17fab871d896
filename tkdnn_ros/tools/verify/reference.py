"""What a model should give: its FP32 graph on the CPU, a frame at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tkdnn_ros.backends.cpu.backend import postprocess
from tkdnn_ros.backends.cpu.preprocess import preprocess_frame
from tkdnn_ros.backends.cpu.runner import CpuRunner
from tkdnn_ros.backends.engine_check import (
    has_ranked_rows,
    noise_samples,
    output_errors,
    paired_queries,
    stacked,
    unstacked,
)
from tkdnn_ros.backends.interface import Runner, Selection, Tensors
from tkdnn_ros.detections import Detections
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.exported import ExportedTensors
from tkdnn_ros.models.head import IGNORED, Activation, Head, Nms
from tkdnn_ros.models.model import Model, Network
from tkdnn_ros.options import Options
from tkdnn_ros.tools.shared.agreement import widened

_BEST_FEW = 10
_LOWEST_THRESHOLD = 0.01


@dataclass(frozen=True)
class Reference:
    """What a model should give for each sample. A network with no head has no frames and no results."""

    inputs: list[Tensors]
    outputs: list[Tensors]
    ranks_rows: bool
    head: Head | None = None
    frames: Sequence[Frame] = ()
    results: Sequence[Detections] = ()
    selection: Selection | None = None
    exported: ExportedTensors | None = None
    query_logits: str | None = None
    """For a head like DETR's, the output whose last channel says that a query holds no object."""

    def worst_error(self, actual: Tensors, expected: Tensors) -> tuple[float, str]:
        """The largest error among one sample's outputs, and that output's name."""
        actual = self._in_fixed_order(actual)
        expected = self._in_fixed_order(expected)
        if self.query_logits:
            actual = paired_queries(actual, expected, self.query_logits)
        return max((error, name) for name, error in output_errors(actual, expected, self.head).items())

    def _in_fixed_order(self, outputs: Tensors) -> Tensors:
        """Ranked rows are sorted, since rounding reorders them. The sign that marks a peak has no say in that."""
        if not self.ranks_rows:
            return outputs
        signed = self.head.signed_outputs if self.head else ()
        sizes = {name: np.abs(tensor) if name in signed else tensor for name, tensor in outputs.items()}
        return {name: np.sort(np.atleast_1d(tensor), axis=0) for name, tensor in sizes.items()}


def run_batch(runner: Runner, samples: Sequence[Tensors]) -> list[Tensors]:
    """Each sample's outputs, from one batch."""
    return unstacked(runner.run(stacked(samples)))


def network_reference(network: Network, count: int) -> Reference:
    """The reference of a network with no head, on `count` samples of noise."""
    return _run_reference(network, noise_samples(network, count))


def model_reference(model: Model, options: Options, frames: Sequence[Frame], meaningful: bool = True) -> Reference:
    """The reference of a model, from its FP32 graph on the CPU, a frame at a time.

    `meaningful` is false for random weights, where no score stands out. Near ties then decide what passes the
    threshold and NMS, so the best few boxes are compared, without NMS.
    """
    reference = _run_reference(
        model.network, [{model.input_name: preprocess_frame(frame, model.preprocess)} for frame in frames]
    )
    selection = Selection.of(model, options)
    if not meaningful:
        selection = replace(selection, threshold=_LOWEST_THRESHOLD, nms_iou=1.0, max_detections=_BEST_FEW)
    results = [
        postprocess(outputs, model, widened(selection), frame)
        for outputs, frame in zip(reference.outputs, frames, strict=True)
    ]
    head = model.head
    has_queries = head.nms is Nms.NONE and head.score_activation is Activation.SOFTMAX
    if meaningful and has_queries and head.class_ids[-1] == IGNORED:
        reference = replace(reference, query_logits=head.levels[0].scores.output)
    return replace(reference, head=head, frames=frames, results=results, selection=selection, exported=model.exported())


def _run_reference(network: Network, inputs: list[Tensors]) -> Reference:
    graph = network.make_graph()
    ranks_rows = has_ranked_rows(graph)
    runner = CpuRunner(replace(network, make_graph=lambda: graph), Options(precision="fp32"))
    return Reference(inputs, [run_batch(runner, [sample])[0] for sample in inputs], ranks_rows)
