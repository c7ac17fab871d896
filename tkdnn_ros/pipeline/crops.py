"""The stages that run a second model on boxes: for a tracker's embeddings, and for a track's attribute.

A frame's crops start once its boxes are out, and their results are taken before its camera's next frame is tracked.
So the boxes do not wait for them, and yet no result depends on how fast the machine is.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tkdnn_ros.crop_model import CropModel, FrameBoxes, PendingVectors
from tkdnn_ros.detections import Attribute
from tkdnn_ros.detector import Detector
from tkdnn_ros.models.head import Tensor
from tkdnn_ros.options import MAX_DETECTIONS
from tkdnn_ros.perception.appearance import CROPS_A_FRAME
from tkdnn_ros.pipeline.batch import Batch, FrameResult, Stage

RENEWAL_S = 0.25
"""How old a track's attribute may grow before its box is classified again."""
_LEAST_WEIGHT = 0.25
"""The share of the newest crop in a track's probabilities, once it has had a few."""
_LEAD = 1.5
"""How many times as likely another class must be to take over."""
_POLL_S = 0.002
_TRACKS_KEPT = 2 * MAX_DETECTIONS


class _Request(NamedTuple):
    """Boxes of one frame, and what takes their vectors."""

    xyxy: Tensor
    answer: Callable[[Tensor], None]


class _Job(NamedTuple):
    """One batch's requests, on the second model."""

    cameras: set[str]
    pending: PendingVectors
    requests: list[_Request]


class _CropStage(Stage):
    """Sends what each frame of a batch asks for through a second model, all together."""

    holds_engine = True

    def __init__(self, model: CropModel) -> None:
        self._model = model
        self._jobs: deque[_Job] = deque()

    def process(self, batch: Batch) -> None:
        while any(result.frame.camera.name in job.cameras for job in self._jobs for result in batch.results):
            self._finish_oldest()

    def after_boxes(self, batch: Batch) -> None:
        requests = {result: request for result in batch.results if (request := self._request(result))}
        if not requests:
            return
        pending = self._model.submit([_boxes_of(result, request.xyxy) for result, request in requests.items()])
        self._jobs.append(_Job({result.frame.camera.name for result in requests}, pending, list(requests.values())))

    def work_ahead(self) -> float:
        if not self._jobs:
            return math.inf
        if not self._jobs[0].pending.ready():
            return _POLL_S
        self._finish_oldest()
        return 0.0

    def _request(self, result: FrameResult) -> _Request | None:
        """At most `CROPS_A_FRAME` boxes."""
        raise NotImplementedError

    def _finish_oldest(self) -> None:
        job = self._jobs.popleft()
        for request, vectors in zip(job.requests, job.pending.result(), strict=True):
            request.answer(vectors)


def _boxes_of(result: FrameResult, xyxy: Tensor) -> FrameBoxes:
    return FrameBoxes(result.frame.decoded(), xyxy, result.config.inference.view.rotate, result.upload)


class Embeddings(_CropStage):
    """Answers each tracker's `embedding_request`. It comes before the tracking, which needs the last frame's answer."""

    def _request(self, result: FrameResult) -> _Request | None:
        request = result.embedding_request
        return _Request(request.xyxy, request.answer) if request else None


@dataclass(slots=True)
class _Verdict:
    """What the classifier has said of one track so far."""

    probabilities: Tensor | None = None
    crops: int = 0
    class_id: int = 0
    attribute: Attribute | None = None
    asked_at: float = -math.inf
    is_disputed: bool = False
    """Whether the newest crop shows another class. It is then classified in each frame, to follow a change soon."""

    def add(self, probabilities: Tensor) -> Tensor:
        """Takes one crop's probabilities into the running mean, which it returns, and chooses the class."""
        self.crops += 1
        mean = probabilities if self.probabilities is None else self.probabilities
        self.probabilities = mean = mean + max(1 / self.crops, _LEAST_WEIGHT) * (probabilities - mean)
        best = int(mean.argmax())
        if self.crops == 1 or mean[best] > _LEAD * mean[self.class_id]:
            self.class_id = best
        self.is_disputed = probabilities.max() > _LEAD * probabilities[self.class_id]
        return mean


class Attributes(_CropStage):
    """Gives each confirmed track of the classes in `class_ids` the classifier's steady verdict."""

    def __init__(self, model: CropModel, class_ids: Collection[int]) -> None:
        super().__init__(model)
        self._class_ids = class_ids
        self._verdicts: OrderedDict[tuple[str, int], _Verdict] = OrderedDict()
        """By camera and track, the one that was classified longest ago first."""

    def process(self, batch: Batch) -> None:
        super().process(batch)
        for result in batch.results:
            attributes = np.empty(len(result.detections), object)
            for row, key in self._tracks(result).items():
                if verdict := self._verdicts.get(key):
                    attributes[row] = verdict.attribute
            result.detections = result.detections.with_columns(attribute=attributes)

    def _tracks(self, result: FrameResult) -> dict[int, tuple[str, int]]:
        """The key of each box that is to have an attribute, by its row."""
        boxes = result.detections
        assert boxes.track_id is not None
        camera = result.frame.camera.name
        rows = enumerate(zip(boxes.track_id.tolist(), boxes.class_id.tolist(), strict=True))
        return {row: (camera, track) for row, (track, class_id) in rows if track >= 0 and class_id in self._class_ids}

    def _request(self, result: FrameResult) -> _Request | None:
        now = result.frame.seconds
        due = []
        for row, key in self._tracks(result).items():
            verdict = self._verdicts.get(key) or _Verdict()
            age_s = abs(now - verdict.asked_at)  # a clock can jump back
            if age_s >= RENEWAL_S or verdict.is_disputed or not age_s:
                due.append((-age_s, row, key, verdict))
        chosen = sorted(due)[:CROPS_A_FRAME]
        if not chosen:
            return None
        for *_, key, verdict in chosen:
            verdict.asked_at = now
            self._verdicts[key] = verdict
            self._verdicts.move_to_end(key)
        while len(self._verdicts) > _TRACKS_KEPT:
            self._verdicts.popitem(last=False)
        rows = [row for _, row, *_ in chosen]
        verdicts = [verdict for *_, verdict in chosen]
        return _Request(result.detections.xyxy[rows], partial(_note, self._model, verdicts))


def _note(model: CropModel, verdicts: list[_Verdict], probabilities: Tensor) -> None:
    """Takes the classifier's answer. As a method it would tie its stage into a cycle, which a reload cannot free."""
    for verdict, row in zip(verdicts, probabilities, strict=True):
        if row.any():
            mean = verdict.add(row)
            verdict.attribute = model.attribute(mean, verdict.class_id)


class StillAttributes(Stage):
    """Classifies each box of separate images at once, since there is no track to keep the result on."""

    holds_engine = True

    def __init__(self, detector: Detector) -> None:
        self._detector = detector

    def process(self, batch: Batch) -> None:
        for result in batch.results:
            boxes = _boxes_of(result, result.detections.xyxy)
            (result.detections,) = self._detector.classified([boxes], [result.detections])
