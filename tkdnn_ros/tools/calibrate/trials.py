"""The quantised model against FP32, on frames that the scales were not taken from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx

from tkdnn_ros.backends.cpu.backend import postprocess
from tkdnn_ros.backends.interface import Selection
from tkdnn_ros.detections import Detections
from tkdnn_ros.frame import Frame
from tkdnn_ros.models.head import Nms
from tkdnn_ros.models.model import Model
from tkdnn_ros.perception.matching import match_boxes
from tkdnn_ros.precision.placement import place
from tkdnn_ros.precision.qdq import insert_qdq
from tkdnn_ros.tools.calibrate.observe import GraphRunner, copy_of
from tkdnn_ros.tools.shared.agreement import Agreement, measure_agreement, widened

_PROBE_FRAMES = 4
_PROBE_BOXES = 200


class Trials:
    def __init__(
        self,
        model: Model,
        graph: onnx.ModelProto,
        scales: Mapping[str, float],
        frames: Sequence[Frame],
        selection: Selection,
    ) -> None:
        self._model, self._graph, self._scales, self._frames, self._selection = model, graph, scales, frames, selection
        exact = GraphRunner(model, graph)
        self._expected = self._boxes(exact)
        self.has_boxes = any((boxes.score >= selection.threshold).any() for boxes in self._expected)
        richest = sorted(range(len(frames)), key=lambda index: -len(set(self._expected[index].class_id.tolist())))
        self._probe_frames = [frames[index] for index in richest[:_PROBE_FRAMES]]
        self._probe_expected = self._candidates(exact)

    def agreement(self, layers: Collection[str]) -> Agreement:
        """With these layers in INT8, on the very graph that lowering makes."""
        found = self._boxes(self._quantised(layers, self._scales))
        return measure_agreement(zip(self._expected, found, strict=True), self._selection)

    def harm(self, layer: str, scales: Mapping[str, float]) -> float:
        """The squared error that this layer alone causes in the best candidates.

        They are compared before NMS, whose sudden choices would drown the effect of one layer.
        """
        total = 0.0
        for expected, found in zip(
            self._probe_expected, self._candidates(self._quantised([layer], scales)), strict=True
        ):
            matches = match_boxes(expected, found)
            floor = float(expected.score[-1]) if len(expected) == _PROBE_BOXES else self._selection.threshold / 4
            for first, second, iou in matches.pairs:
                score = float(expected.score[first])
                total += (score - float(found.score[second])) ** 2 + (score * (1 - iou)) ** 2
            for scores in (expected.score[matches.missed], found.score[matches.extra]):
                total += float(((scores - floor) ** 2).sum())
        return total

    def _quantised(self, layers: Collection[str], scales: Mapping[str, float]) -> GraphRunner:
        graph = copy_of(self._graph)
        placement = place(graph.graph, layers)
        insert_qdq(graph.graph, placement, placement.shared(scales))
        return GraphRunner(self._model, graph)

    def _boxes(self, runner: GraphRunner) -> list[Detections]:
        return [postprocess(runner.run(frame), self._model, widened(self._selection), frame) for frame in self._frames]

    def _candidates(self, runner: GraphRunner) -> list[Detections]:
        model = replace(self._model, head=replace(self._model.head, nms=Nms.NONE))
        selection = replace(self._selection, threshold=self._selection.threshold / 4, max_detections=_PROBE_BOXES)
        return [postprocess(runner.run(frame), model, selection, frame) for frame in self._probe_frames]
