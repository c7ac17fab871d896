"""The usual Python pipeline on the same engine: OpenCV before it, numpy and OpenCV's NMS after it.

It is meant to be a fair rival. It writes straight into pinned memory in the engine's own type, replays the
engine as a CUDA graph, and tests objectness before it reads anything else.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.cpu.decode import Candidates, decode
from tkdnn_ros.backends.cpu.nms import to_source
from tkdnn_ros.backends.cpu.preprocess import preprocess_frame
from tkdnn_ros.backends.interface import Selection
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.head import Nms
from tkdnn_ros.models.model import Model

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
        model = self._model
        for frame, target in zip(frames, self._runner.host_tensor(model.input_name), strict=False):
            preprocess_frame(frame, model.preprocess, out=target)
        outputs = self._runner.run_host_tensors(len(frames))
        results = []
        for slot, frame in enumerate(frames):
            found = decode({name: values[slot] for name, values in outputs.items()}, model.head, self._selection)
            kept = self._best(found)[: self._selection.max_detections]
            place = model.preprocess.place(frame.width, frame.height)
            xyxy = to_source(found.xyxy[kept], place, frame.width, frame.height)
            results.append(Detections(xyxy, found.score[kept], found.class_id[kept], model.labels))
        return results

    def _best(self, found: Candidates) -> NDArray[np.intp]:
        if self._model.head.nms is Nms.NONE or not len(found.score):
            return np.argsort(-found.score)
        # OpenCV keeps classes apart by an offset, which works only for boxes with no negative corner.
        xywh = np.hstack([found.xyxy[:, :2] - found.xyxy.min(), found.xyxy[:, 2:] - found.xyxy[:, :2]])
        kept = cv2.dnn.NMSBoxesBatched(xywh, found.score, found.class_id, 0.0, self._selection.nms_iou)
        return np.asarray(kept, np.intp).reshape(-1)
