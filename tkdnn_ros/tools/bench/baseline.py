"""The usual Python pipeline on the same engine: OpenCV before it, numpy and OpenCV after it.

It is meant to be a fair comparison. It writes straight into pinned memory in the engine's own type, replays the
engine as a CUDA graph, and tests objectness before it reads anything else.
"""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.cpu.backend import preprocess_frame
from tkdnn_ros.backends.cpu.decode import Candidates, decode, read_extras
from tkdnn_ros.backends.cpu.nms import to_source
from tkdnn_ros.backends.interface import NmsConfig, Tensors
from tkdnn_ros.detections import Detections, Timing
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.head import Head, Meaning, Nms, Tensor, read_map
from tkdnn_ros.models.model import Model

if TYPE_CHECKING:
    from tkdnn_ros.backends.tensorrt.runner import TensorRtRunner

_Size = tuple[int, int]


class BaselinePipeline:
    def __init__(self, model: Model, runner: "TensorRtRunner", nms_config: NmsConfig) -> None:
        if not hasattr(cv2.dnn, "NMSBoxesBatched"):
            raise TkdnnError(f"--baseline needs OpenCV 4.7 or later, not {cv2.__version__}. Leave it out.")
        self._model = model
        self._runner = runner
        self._nms_config = nms_config

    def detect(self, images: Sequence[Pixels]) -> list[Detections]:
        size = self._runner.max_batch
        frames = [Frame.from_array(image) for image in images]
        return [boxes for at in range(0, len(frames), size) for boxes in self._run(frames[at : at + size])]

    def _run(self, frames: list[Frame]) -> list[Detections]:
        model = self._model
        started = perf_counter()
        for frame, target in zip(frames, self._runner.host_tensor(model.input_name), strict=False):
            preprocess_frame(frame, model.preprocess, out=target)
        preprocessed = perf_counter()
        outputs = self._runner.run_host_tensors(len(frames))
        inferred = perf_counter()
        results = []
        for slot, frame in enumerate(frames):
            own = {name: values[slot] for name, values in outputs.items()}
            results.append(baseline_result(own, model, self._nms_config, (frame.width, frame.height)))
        finished = perf_counter()
        before_ms = (preprocessed - started) * 1e3
        engine_ms = (inferred - preprocessed) * 1e3
        after_ms = (finished - inferred) * 1e3
        results[0] = replace(results[0], timing=Timing(0.0, before_ms, engine_ms, after_ms, len(frames)))
        return results


def baseline_result(outputs: Tensors, model: Model, nms_config: NmsConfig, size: _Size) -> Detections:
    """One frame's result from its raw outputs. Masks are a plain array of the frame's size, as such code has them."""
    head = model.head
    place = model.preprocess.place(*size)
    if head.is_dense:
        return _dense(outputs, model, size)
    candidates = decode(outputs, head, nms_config)
    kept = _best(candidates, outputs, head, nms_config)[: nms_config.max_detections]
    boxes = candidates.xyxy[kept]
    rows = candidates.row[kept]
    found = Detections(to_source(boxes, place, *size), candidates.score[kept], candidates.class_id[kept], model.labels)
    if head.task == "detect":
        return found
    extras = read_extras(outputs, head, rows)
    origin = (place.left, place.top)
    scale = (place.scale_x, place.scale_y)
    if head.task == "pose":
        points = extras.reshape(len(rows), head.extra_count // head.point_size, head.point_size)
        in_input = points[..., :2] * head.levels[0].priors[0, 2:4]
        points[..., :2] = ((in_input - origin) * scale).clip(0, size)
        return replace(found, keypoints=points)
    if head.task == "obb":
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        sides = boxes[:, 2:] - boxes[:, :2]
        return replace(found, xywhr=np.hstack([(centres - origin) * scale, sides * scale, extras]))
    planes = _unpadded(outputs, model, size)
    masks: Any = np.zeros((len(rows), size[1], size[0]), bool)
    logits = np.tensordot(extras, planes, 1) if head.extras else planes[rows]
    for mask, plane, (x1, y1, x2, y2) in zip(masks, logits, np.ceil(found.xyxy).astype(int), strict=True):
        box = np.s_[y1:y2, x1:x2] if head.extras else np.s_[:, :]
        mask[box] = cv2.resize(plane, size)[box] > 0
    return replace(found, mask=masks)


def _best(found: Candidates, outputs: Tensors, head: Head, nms_config: NmsConfig) -> NDArray[np.intp]:
    if head.nms is Nms.NONE or not len(found.score):
        return np.argsort(-found.score)
    # OpenCV keeps classes apart by an offset, which works only for boxes with no negative corner.
    xywh = np.hstack([found.xyxy[:, :2] - found.xyxy.min(), found.xyxy[:, 2:] - found.xyxy[:, :2]])
    if head.task == "obb":
        centres = xywh[:, :2] + xywh[:, 2:] / 2 + found.class_id[:, None] * 2 * np.ptp(found.xyxy)
        degrees = np.degrees(read_extras(outputs, head, found.row)[:, 0])
        rectangles = list(zip(centres.tolist(), xywh[:, 2:].tolist(), degrees.tolist(), strict=True))
        kept = cv2.dnn.NMSBoxesRotated(rectangles, found.score, 0.0, nms_config.nms_iou)
    else:
        kept = cv2.dnn.NMSBoxesBatched(xywh, found.score, found.class_id, 0.0, nms_config.nms_iou)
    return np.asarray(kept, np.intp).reshape(-1)


def _dense(outputs: Tensors, model: Model, size: _Size) -> Detections:
    layout = model.head.map
    planes = _unpadded(outputs, model, size)
    found = Detections.none(model.labels)
    assert layout is not None
    if model.head.task == "depth":
        values = planes[0] if (layout.scale, layout.offset) == (1, 0) else planes[0] * layout.scale + layout.offset
        depth = 1 / values.clip(1e-6) if layout.is_inverse else values
        return replace(found, depth=cv2.resize(depth, size))
    if layout.meaning is Meaning.CLASSES:
        numbers = planes[0]
    elif layout.channels == 1:
        numbers = planes[0] > (0 if layout.meaning is Meaning.LOGITS else 0.5)
    else:
        numbers = planes.argmax(axis=0)  # before the resize, which is far cheaper and gives coarser edges
    return replace(found, class_map=cv2.resize(numbers.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST))


def _unpadded(outputs: Tensors, model: Model, size: _Size) -> Tensor:
    """The map's planes without the cells of the letterbox's border."""
    layout = model.head.map
    preprocess = model.preprocess
    place = model.preprocess.place(*size)
    assert layout is not None
    across = layout.width / preprocess.width
    down = layout.height / preprocess.height
    left = int(place.left * across)
    top = int(place.top * down)
    width = max(1, round(place.width * across))
    height = max(1, round(place.height * down))
    return read_map(outputs, layout)[:, top : top + height, left : left + width]
