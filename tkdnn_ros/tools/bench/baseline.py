"""The usual Python pipeline on the same engine: OpenCV before it, numpy and OpenCV after it.

It is meant to be a fair rival. It writes straight into pinned memory in the engine's own type, replays the
engine as a CUDA graph, and tests objectness before it reads anything else.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from time import perf_counter
from typing import TYPE_CHECKING

import cv2

from tkdnn_ros.backends.cpu.preprocess import preprocess_frame
from tkdnn_ros.backends.interface import Selection
from tkdnn_ros.detections import Detections, Timing
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.model import Model
from tkdnn_ros.tools.bench.usual import usual_result

if TYPE_CHECKING:
    from tkdnn_ros.backends.tensorrt.runner import TensorRtRunner


class UsualPipeline:
    def __init__(self, model: Model, runner: "TensorRtRunner", selection: Selection) -> None:
        if not hasattr(cv2.dnn, "NMSBoxesBatched"):
            raise TkdnnError(f"--baseline needs OpenCV 4.7 or later, not {cv2.__version__}. Leave it out.")
        self._model, self._runner, self._selection = model, runner, selection

    def detect(self, pictures: Sequence[Pixels]) -> list[Detections]:
        size = self._runner.max_batch
        frames = [Frame.from_array(picture) for picture in pictures]
        return [boxes for at in range(0, len(frames), size) for boxes in self._run(frames[at : at + size])]

    def _run(self, frames: list[Frame]) -> list[Detections]:
        model, times = self._model, [perf_counter()]
        for frame, target in zip(frames, self._runner.host_tensor(model.input_name), strict=False):
            preprocess_frame(frame, model.preprocess, out=target)
        times.append(perf_counter())
        outputs = self._runner.run_host_tensors(len(frames))
        times.append(perf_counter())
        results = []
        for slot, frame in enumerate(frames):
            own = {name: values[slot] for name, values in outputs.items()}
            results.append(usual_result(own, model, self._selection, (frame.width, frame.height)))
        before, engine, after = ((end - start) * 1e3 for start, end in pairwise([*times, perf_counter()]))
        return [replace(results[0], timing=Timing(0.0, before, engine, after, len(frames))), *results[1:]]
