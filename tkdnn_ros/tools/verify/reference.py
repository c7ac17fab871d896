"""What a model should give: its FP32 graph on the CPU, a frame at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tkdnn_ros.backends.cpu.backend import postprocess
from tkdnn_ros.backends.cpu.preprocess import preprocess_frame
from tkdnn_ros.backends.cpu.runner import CpuRunner
from tkdnn_ros.backends.interface import Runner, Selection, Tensors
from tkdnn_ros.detections import Detections
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.exported import ExportedTensors
from tkdnn_ros.models.head import IGNORED, Activation, Meaning, Nms
from tkdnn_ros.models.model import Model, Network
from tkdnn_ros.options import Options
from tkdnn_ros.tools.shared.agreement import widened
from tkdnn_ros.tools.verify.queries import paired_queries

_BEST_FEW = 10
_LOWEST_THRESHOLD = 0.01


@dataclass(frozen=True)
class Reference:
    """Each list has an entry for each sample. A network with no head has no frames and no results."""

    inputs: list[Tensors]
    outputs: list[Tensors]
    ranks_rows: bool
    """Whether the graph picks its best rows itself, so that rounding can reorder them."""
    signed_outputs: Collection[str] = ()
    frames: Sequence[Frame] = ()
    results: Sequence[Detections] = ()
    selection: Selection | None = None
    exported: ExportedTensors | None = None
    query_logits: str | None = None
    """For a head like DETR's, the output whose last channel says that a query holds no object."""
    class_numbers: str | None = None
    """The output that is a class map."""

    def comparable(self, outputs: Tensors) -> Tensors:
        """Without what rounding can change by a leap: the order of ranked rows, and which cell is a peak."""
        sizes = {name: np.abs(tensor) if name in self.signed_outputs else tensor for name, tensor in outputs.items()}
        return {name: np.sort(np.atleast_1d(t), axis=0) for name, t in sizes.items()} if self.ranks_rows else sizes

    def aligned(self, actual: Tensors, expected: Tensors) -> Tensors:
        """`actual`, ready to be compared with `expected` value by value."""
        return paired_queries(actual, expected, self.query_logits) if self.query_logits else actual


def stacked(samples: Sequence[Tensors]) -> Tensors:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def run_batch(runner: Runner, samples: Sequence[Tensors]) -> list[Tensors]:
    """Each sample's outputs, from one batch."""
    outputs = runner.run(stacked(samples))
    return [{name: np.array(tensor[slot]) for name, tensor in outputs.items()} for slot in range(len(samples))]


def network_reference(network: Network, count: int) -> Reference:
    random = np.random.default_rng(0)
    shapes = network.inputs.items()
    return _run(network, [{name: random.random(shape, np.float32) for name, shape in shapes} for _ in range(count)])


def model_reference(model: Model, options: Options, frames: Sequence[Frame], meaningful: bool = True) -> Reference:
    """`meaningful` is false for random weights, where no score stands out.

    Near ties then decide what passes the threshold and NMS, so the best few boxes are compared, without NMS.
    """
    reference = _run(model.network, [{model.input_name: preprocess_frame(frame, model.preprocess)} for frame in frames])
    selection = Selection.of(model, options)
    if not meaningful:
        selection = replace(selection, threshold=_LOWEST_THRESHOLD, nms_iou=1.0, max_detections=_BEST_FEW)
    results = [
        postprocess(outputs, model, widened(selection), frame)
        for outputs, frame in zip(reference.outputs, frames, strict=True)
    ]
    head = model.head
    if (
        meaningful
        and head.nms is Nms.NONE
        and head.score_activation is Activation.SOFTMAX
        and head.class_ids[-1] == IGNORED
    ):
        reference = replace(reference, query_logits=head.levels[0].scores.output)
    if head.map and head.map.meaning is Meaning.CLASSES:
        reference = replace(reference, class_numbers=head.map.output)
    reference = replace(reference, signed_outputs=head.signed_outputs, exported=model.exported())
    return replace(reference, frames=frames, results=results, selection=selection)


def _run(network: Network, inputs: list[Tensors]) -> Reference:
    graph = network.make_graph()
    ranks_rows = any(node.op_type == "TopK" for node in graph.graph.node)
    runner = CpuRunner(replace(network, make_graph=lambda: graph), Options(precision="fp32"))
    return Reference(inputs, [run_batch(runner, [sample])[0] for sample in inputs], ranks_rows)
