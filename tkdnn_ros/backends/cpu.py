"""The CPU's backend: onnxruntime, between the numpy twins of our kernels.

It is for machines with no GPU, and it is the reference for every kernel.
"""

import logging
import platform
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from threading import Lock
from time import perf_counter
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.inference_config import OutputMapper
from tkdnn_ros.backends.interface import BatchItem, Crop, NmsConfig, Runner, Tensors, Upload
from tkdnn_ros.detections import NO_CLASS, Detections, Timing
from tkdnn_ros.errors import ClosedError, TkdnnError
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.images.compressed import ShrunkFrame
from tkdnn_ros.images.masks import Patch
from tkdnn_ros.images.view import WHOLE_FRAME, View
from tkdnn_ros.models.head import (
    IGNORED,
    Head,
    HeadLevel,
    Map,
    Meaning,
    Nms,
    Tensor,
    activate,
    decode_boxes,
    read_map,
    read_view,
)
from tkdnn_ros.models.model import PAD_LEVEL, Model, Network, Placement, Preprocess
from tkdnn_ros.options import Options
from tkdnn_ros.perception.matching import bounds, folded, oriented_iou
from tkdnn_ros.precision.lower import lower
from tkdnn_ros.system.onnx_runtime import import_onnxruntime, session_options

_CANDIDATES_FOR_EACH = 6

_STRIP_ROWS = 32  # a whole frame of every class's logits would take gigabytes


# Candidates, NMS and the way back to source pixels, as in `kernels/boxes.cu`.

log = logging.getLogger(__name__)

_CROPS_AT_ONCE = 4  # a larger batch is no faster on a CPU, and takes more memory


@dataclass(frozen=True)
class Candidates:
    """Each (box, class) that passes the threshold, in the order of rows and then channels."""

    xyxy: Tensor
    """In the pixels of the network's input."""
    score: Tensor
    class_id: NDArray[np.int32]
    non_finite: int
    row: NDArray[np.intp]
    """Within its level."""


def decode(outputs: Tensors, head: Head, nms_config: NmsConfig) -> Candidates:
    """Finds each box and class in one frame's outputs that the NMS settings admit."""
    with np.errstate(over="ignore", invalid="ignore"):  # such values are dropped and counted
        parts = [_decode_level(outputs, head, level, nms_config) for level in head.levels]
    return Candidates(
        np.concatenate([part.xyxy for part in parts]),
        np.concatenate([part.score for part in parts]),
        np.concatenate([part.class_id for part in parts]),
        sum(part.non_finite for part in parts),
        np.concatenate([part.row for part in parts]),
    )


def read_extras(outputs: Tensors, head: Head, rows: NDArray[np.intp]) -> Tensor:
    """The coefficients, keypoints or angle of some rows."""
    if head.extras is None:
        return np.zeros((len(rows), 0), np.float32)
    return read_view(outputs, head.levels[0], head.extras, rows, head.extra_count)


def _decode_level(outputs: Tensors, head: Head, level: HeadLevel, nms_config: NmsConfig) -> Candidates:
    read = partial(read_view, outputs, level)
    threshold = np.float32(nms_config.threshold)
    rows: NDArray[np.intp] = np.arange(len(level.priors))
    objectness: Tensor = np.ones((len(rows), 1), np.float32)
    non_finite = 0
    if level.objectness is not None:
        raw = read(level.objectness, rows)
        objectness = activate(head.objectness_activation, raw)
        non_finite += int((~np.isfinite(raw)).sum())
        rows = np.flatnonzero(np.isfinite(raw) & (objectness >= threshold))

    channel_count = len(head.class_ids)
    raw = read(level.scores, rows, 1 if level.class_index else channel_count)
    scores = objectness[rows] * activate(head.score_activation, raw)
    sound = np.asarray(np.isfinite(raw).all(axis=1))
    class_ids = np.broadcast_to(nms_config.class_ids, (len(rows), channel_count))
    if level.class_index is not None:
        channel = read(level.class_index, rows)
        in_range = (channel >= 0) & (channel < channel_count)
        sound &= in_range[:, 0]
        class_ids = nms_config.class_ids[np.where(in_range, channel, 0).astype(int)]
    passes = sound[:, None] & (scores >= threshold) & (scores > 0) & (class_ids != IGNORED)

    boxes = decode_boxes(read(level.boxes, rows, 4), level.priors[rows], head)
    bad_box = passes.any(axis=1) & ~np.isfinite(boxes).all(axis=1)
    boxes[:, 2:] = np.maximum(boxes[:, :2], boxes[:, 2:])  # a planner must never get a negative size
    row, column = np.nonzero(passes & ~bad_box[:, None])
    non_finite += int((~sound).sum() + bad_box.sum())
    return Candidates(boxes[row], scores[row, column], class_ids[row, column], non_finite, rows[row])


def best_boxes(
    candidates: Candidates, head: Head, nms_config: NmsConfig, angles: Tensor | None = None
) -> NDArray[np.intp]:
    """The indices of the candidates that survive, by falling score. Of equal scores, the earlier wins.

    With a column of `angles`, each box is turned about its centre.
    """
    waiting = np.argsort(-candidates.score, kind="stable")[: head.max_candidates]
    if head.nms is Nms.NONE and not nms_config.is_agnostic:
        return waiting[: nms_config.max_detections]
    # A box is suppressed only by better ones, so the few best mostly settle it, and the rest need not be looked at.
    few = waiting[: _CANDIDATES_FOR_EACH * nms_config.max_detections]
    kept = _greedy_nms(few, candidates, head, nms_config, angles)
    if len(kept) < nms_config.max_detections and len(few) < len(waiting):
        kept = _greedy_nms(waiting, candidates, head, nms_config, angles)
    return kept


def _greedy_nms(
    waiting: NDArray[np.intp], candidates: Candidates, head: Head, nms_config: NmsConfig, angles: Tensor | None
) -> NDArray[np.intp]:
    kept: list[int] = []
    boxes = candidates.xyxy
    measure = partial(_overlap, head=head)
    if angles is not None:
        boxes = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], angles])
        measure = partial(oriented_iou)
    while len(waiting) and len(kept) < nms_config.max_detections:
        best = waiting[0]
        waiting = waiting[1:]
        kept.append(best)
        rivals = np.flatnonzero((candidates.class_id[waiting] == candidates.class_id[best]) | nms_config.is_agnostic)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):  # NaN suppresses nothing
            overlap = measure(boxes[best], boxes[waiting[rivals]])
        waiting = np.delete(waiting, rivals[overlap > np.float32(nms_config.nms_iou)])
    return np.array(kept, np.intp)


def to_source(xyxy: Tensor, place: Placement, width: int, height: int) -> Tensor:
    """Maps boxes from the network's input to the pixels of an image of this size, and clips them to it."""
    offset = np.array([place.left, place.top] * 2, np.float32)
    scale = np.array([place.scale_x, place.scale_y] * 2, np.float32)
    with np.errstate(over="ignore"):
        return np.clip((xyxy - offset) * scale, 0, np.array([width, height] * 2, np.float32))


def oriented_to_source(
    xyxy: Tensor, angles: Tensor, place: Placement, width: int, height: int
) -> tuple[Tensor, Tensor]:
    """As `to_source`, for boxes that are turned about their centres: their clipped bounds, and their xywhr."""
    first = xyxy[:, :2]
    second = xyxy[:, 2:]
    origin, scale = np.array([(place.left, place.top), (place.scale_x, place.scale_y)], np.float32)
    sides = (second - first) * scale[:1]  # a letterbox has one scale
    xywhr = np.hstack([((first + second) / 2 - origin) * scale, sides, folded(angles)])
    return bounds(xywhr).clip(0, np.array([width, height] * 2, np.float32)), xywhr


def _overlap(box: Tensor, others: Tensor, head: Head) -> Tensor:
    left, top, right, bottom = others.T
    width = np.maximum(np.minimum(box[2], right) - np.maximum(box[0], left), 0)
    height = np.maximum(np.minimum(box[3], bottom) - np.maximum(box[1], top), 0)
    shared = width * height
    iou = shared / ((box[2] - box[0]) * (box[3] - box[1]) + (right - left) * (bottom - top) - shared)
    if head.nms in (Nms.IOU, Nms.NONE):
        return iou
    enclosing = np.maximum(box[2:], others[:, 2:]) - np.minimum(box[:2], others[:, :2])
    apart = ((box[:2] + box[2:]) - (others[:, :2] + others[:, 2:])) / 2
    return iou - ((apart**2).sum(axis=1) / (enclosing**2).sum(axis=1)) ** np.float32(head.nms_beta)


# Masks, class maps and depth in a view's pixels, as in `kernels/maps.cu`.


def with_masks(
    found: Detections, planes: Tensor, mapper: OutputMapper, xyxy: Tensor, rows: NDArray[np.intp], extras: Tensor
) -> Detections:
    """Adds the mask of each of the view's boxes, from its coefficients or, if there are none, from its row's plane."""
    across, down = mapper.sampling
    regions = mapper.mask_regions(xyxy)
    words = []
    non_finite = found.non_finite
    for (left, top, right, bottom), row, coefficients in zip(regions.tolist(), rows, extras, strict=True):
        # Not a matrix product: waking the threads of BLAS for each box costs more than the sum.
        logits = np.einsum("c,chw->hw", coefficients, planes) if len(coefficients) else planes[row]
        logits = _bilinear(logits, across.cells(left, right), down.cells(top, bottom))
        is_sound = np.isfinite(logits)
        non_finite += is_sound.size - int(np.count_nonzero(is_sound))
        words.append(Patch.of(is_sound & (logits > 0)).words)
    return mapper.with_masks(replace(found, non_finite=non_finite), regions, words)


def dense_result(outputs: Tensors, mapper: OutputMapper, nms_config: NmsConfig) -> Detections:
    """The class map or the depth of a view."""
    head = mapper.model.head
    (width, height) = mapper.size
    assert head.map is not None
    planes = read_map(outputs, head.map)
    found = Detections.none(mapper.model.labels)
    x = mapper.sampling[0].cells(0, width)
    y = mapper.sampling[1].cells(0, height)
    if head.task == "depth":
        values = _bilinear(planes[0], x, y) * np.float32(head.map.scale) + np.float32(head.map.offset)
        is_sound = np.isfinite(values)
        depth = 1 / np.where(values > 0, values, 0) if head.map.is_inverse else values
        maps = {"depth": np.where(is_sound & (depth > 0), depth, np.float32(np.nan))}
    elif head.map.meaning is Meaning.CLASSES:
        numbers = planes[0][np.ix_((y + 0.5).astype(int), (x + 0.5).astype(int))]
        is_sound = np.isfinite(numbers)
        maps = {"class_map": _class_ids(numbers, nms_config)}
    else:
        strips = (_best(_bilinear(planes, x, y[top:][:_STRIP_ROWS]), head.map) for top in range(0, height, _STRIP_ROWS))
        numbers, likelihood = map(np.concatenate, zip(*strips, strict=True))
        is_sound = np.isfinite(numbers)
        class_map = _class_ids(numbers, nms_config)
        confidence = np.where(class_map == NO_CLASS, 0, np.rint(255 * likelihood.clip(0, 1))).astype(np.uint8)
        maps = {"class_map": class_map, "confidence": confidence}
    return mapper.with_maps(replace(found, non_finite=int((~is_sound).sum())), **maps)


def _bilinear(planes: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The values between the cells of the last two axes: across first, and then down, as in the kernels."""
    left = np.floor(x).astype(int)
    right = np.ceil(x).astype(int)
    above = np.floor(y).astype(int)
    below = np.ceil(y).astype(int)
    first = above[0] if len(y) else 0
    rows = planes[..., first : below.max(initial=0) + 1, :]
    wide = _between(rows.take(left, axis=-1), rows.take(right, axis=-1), x - np.floor(x))
    return _between(wide.take(above - first, axis=-2), wide.take(below - first, axis=-2), (y - np.floor(y))[:, None])


def _between(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    return start + (end - start) * share


def _best(values: Tensor, layout: Map) -> tuple[Tensor, Tensor]:
    """The number of each pixel's best channel, or NaN if a value is not finite, and how likely that channel is."""
    are_logits = layout.meaning is Meaning.LOGITS
    if layout.channels == 1:  # one class against the background
        values = np.concatenate([np.zeros_like(values) if are_logits else 1 - values, values])
    best = values.max(axis=0)
    numbers = np.where(np.isfinite(values).all(axis=0), values.argmax(axis=0), np.nan).astype(np.float32)
    return numbers, 1 / np.exp(values - best).sum(axis=0) if are_logits else best


def _class_ids(numbers: Tensor, nms_config: NmsConfig) -> NDArray[np.uint8]:
    table = np.append(np.where(nms_config.class_ids == IGNORED, NO_CLASS, nms_config.class_ids), NO_CLASS)
    is_class = (numbers >= 0) & (numbers < len(nms_config.class_ids))
    return table.astype(np.uint8)[np.where(is_class, numbers, -1).astype(int)]


def preprocess_frame(
    frame: Frame, preprocess: Preprocess, out: NDArray[Any] | None = None, view: View = WHOLE_FRAME
) -> NDArray[Any]:
    """The view as (channels, height, width): float32, or written into `out`, which may be float16.

    It is the numpy twin of `kernels/preprocess.cu`.
    """
    place = preprocess.place(*view.size(frame.width, frame.height))
    if isinstance(frame, ShrunkFrame):
        seen = view.shrunk(frame.factor).of(frame.small_bgr())
    else:
        seen = view.of(frame.to_bgr())
    if seen.shape[:2] == (1, 1):  # OpenCV 4.5 cannot take a lone pixel, and two alike give the same
        seen = seen.repeat(2, axis=1)
    resized = cv2.resize(seen, (place.width, place.height), interpolation=cv2.INTER_LINEAR)
    if preprocess.channels == "gray":
        planes = [cv2.cvtColor(resized, cv2.COLOR_BGR2GRAY)]
    else:
        planes = cv2.split(resized)[:: -1 if preprocess.channels == "rgb" else 1]
    tensor = np.empty(preprocess.shape, np.float32) if out is None else out
    bits = f"i{tensor.itemsize}"  # OpenCV looks up integers of any width, but no half floats
    inside = np.s_[place.top : place.top + place.height, place.left : place.left + place.width]
    for target, plane, levels in zip(tensor, planes, preprocess.levels().astype(tensor.dtype), strict=True):
        if plane.shape != target.shape:
            target[:] = levels[PAD_LEVEL]
        target.view(bits)[inside] = cv2.LUT(plane, levels[:PAD_LEVEL].view(bits))
    return tensor


class CpuRunner:
    """Runs the network alone in an onnxruntime session: tensors in, tensors out."""

    def __init__(self, network: Network, options: Options) -> None:
        if options.precision == "fp16":
            log.info("The CPU runs fp16 as FP32.")
        onnxruntime = import_onnxruntime()
        settings = session_options()
        graph = lower(network, options).SerializeToString()
        try:
            self._session = onnxruntime.InferenceSession(graph, settings, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base class
            raise TkdnnError(f"{network.name}: onnxruntime cannot load it. Export it again. {error}") from error
        self._output_names = [output.name for output in self._session.get_outputs()]
        self.max_batch = options.max_batch if network.batchable else 1
        self.identity = {
            "backend": "cpu",
            "device": f"CPU ({platform.machine()})",
            "precision": "int8" if options.precision == "int8" else "fp32",
            "runtime": f"onnxruntime {onnxruntime.__version__}",
        }

    def run(self, inputs: Tensors) -> Tensors:
        if (session := self._session) is None:
            raise ClosedError
        return dict(zip(self._output_names, session.run(None, dict(inputs)), strict=True))

    def time_engine(self, batch_size: int, inputs: Tensors, seconds: float = 0.3) -> float:
        """The median time of the network alone, in ms."""
        batch = {name: values[:batch_size] for name, values in inputs.items()}
        times: list[float] = []
        while sum(times) < seconds:
            start = perf_counter()
            self.run(batch)
            times.append(perf_counter() - start)
        return statistics.median(times) * 1e3

    def close(self) -> None:
        self._session = None


@dataclass(frozen=True)
class _FinishedBatch:
    detections: list[Detections]

    def ready(self) -> bool:
        return True

    def result(self) -> list[Detections]:
        return self.detections

    def uploads(self) -> list[Upload | None]:
        return [None] * len(self.detections)


class CpuBackend:
    """Runs a batch at once, in the caller's thread."""

    def __init__(self, model: Model, runner: Runner) -> None:
        self._model = model
        self.runner = runner
        # A new input for each batch would fragment the heap.
        self._input = np.empty((runner.max_batch, *model.preprocess.shape), np.float32)
        self._using_input = Lock()

    def submit(self, items: Sequence[BatchItem]) -> _FinishedBatch:
        """Runs the items, and returns a batch that has finished already."""
        model = self._model
        with self._using_input:
            start = perf_counter()
            batch = self._input[: len(items)]
            for item, tensor in zip(items, batch, strict=True):
                preprocess_frame(item.frame, model.preprocess, tensor, item.view)
            prepared = perf_counter()
            outputs = self.runner.run({model.input_name: batch})
        inferred = perf_counter()
        results = [
            postprocess({name: tensor[place] for name, tensor in outputs.items()}, model, nms_config, frame, view)
            for place, (frame, nms_config, view) in enumerate(items)
        ]
        timing = Timing(
            preprocess_ms=(prepared - start) * 1e3,
            inference_ms=(inferred - prepared) * 1e3,
            postprocess_ms=(perf_counter() - inferred) * 1e3,
            batch_size=len(items),
        )
        return _FinishedBatch([replace(result, timing=timing) for result in results])

    def pin(self, memory: Pixels) -> None:
        """Does nothing, since the CPU reads all memory alike."""

    def unpin(self, memory: Pixels) -> None:
        pass

    def close(self) -> None:
        self.runner.close()


@dataclass(frozen=True)
class _FinishedCrops:
    outputs: Tensor

    def ready(self) -> bool:
        return True

    def result(self) -> Tensor:
        return self.outputs


class CpuCropBackend:
    """Runs a second model's crops at once, in the caller's thread."""

    def __init__(self, model: Model, runner: Runner) -> None:
        self._model = model
        self.runner = runner

    def submit(self, crops: Sequence[Crop]) -> _FinishedCrops:
        """Runs the crops, and returns a batch that has finished already."""
        model = self._model
        assert model.head.vector is not None
        converted = {frame: _in_bgr(frame) for frame in {crop.frame for crop in crops}}
        size = min(self.runner.max_batch, _CROPS_AT_ONCE)
        outputs = []
        for start in range(0, len(crops), size):
            inputs = [
                preprocess_frame(converted[crop.frame], model.preprocess, view=crop.view)
                for crop in crops[start : start + size]
            ]
            outputs.append(self.runner.run({model.input_name: np.stack(inputs)})[model.head.vector.output])
        return _FinishedCrops(np.concatenate(outputs).reshape(len(crops), -1))

    def wait(self) -> None:
        pass

    def close(self) -> None:
        self.runner.close()


def _in_bgr(frame: Frame) -> Frame:
    """The frame in a form whose colours need not be converted again for each view."""
    return frame if isinstance(frame, ShrunkFrame) else Frame.from_array(frame.to_bgr())


def postprocess(
    outputs: Tensors, model: Model, nms_config: NmsConfig, frame: Frame, view: View = WHOLE_FRAME
) -> Detections:
    """One frame's raw outputs as its final result."""
    mapper = OutputMapper(model, view, frame.width, frame.height)
    with np.errstate(all="ignore"):  # what is not finite is dropped and counted
        if model.head.is_dense:
            return dense_result(outputs, mapper, nms_config)
        return _boxes(outputs, mapper, nms_config)


def _boxes(outputs: Tensors, mapper: OutputMapper, nms_config: NmsConfig) -> Detections:
    model = mapper.model
    head = mapper.model.head
    candidates = decode(outputs, head, nms_config)
    angles = read_extras(outputs, head, candidates.row) if head.task == "obb" else None
    kept = best_boxes(candidates, head, nms_config, angles)
    boxes = candidates.xyxy[kept]
    rows = candidates.row[kept]
    in_view = to_source(boxes, mapper.place, *mapper.size)
    extras = read_extras(outputs, head, rows)
    if head.task == "obb":
        in_view, extras = oriented_to_source(boxes, extras, mapper.place, *mapper.size)
    found = Detections(
        mapper.view.to_frame(in_view, mapper.width, mapper.height),
        candidates.score[kept],
        candidates.class_id[kept],
        model.labels,
        non_finite=candidates.non_finite,
    )
    if head.map:
        found = with_masks(found, read_map(outputs, head.map), mapper, in_view, rows, extras)
    return mapper.with_extras(found, extras)
