"""The CPU's backend: onnxruntime, between the numpy twins of our kernels."""

import logging
import platform
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from threading import Lock
from time import perf_counter
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.cpu.decode import (
    best_boxes,
    decode,
    dense_result,
    oriented_to_source,
    read_extras,
    to_source,
    with_masks,
)
from tkdnn_ros.backends.inference_config import OutputMapper
from tkdnn_ros.backends.interface import BatchItem, Crop, NmsConfig, Runner, Tensors, Upload
from tkdnn_ros.detections import Detections, Timing
from tkdnn_ros.errors import ClosedError, TkdnnError
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.images.compressed import ShrunkFrame
from tkdnn_ros.images.view import WHOLE_FRAME, View
from tkdnn_ros.models.head import Tensor, read_map
from tkdnn_ros.models.model import PAD_LEVEL, Model, Network, Preprocess
from tkdnn_ros.options import Options
from tkdnn_ros.precision.lower import lower
from tkdnn_ros.system.onnx_runtime import import_onnxruntime, session_options

log = logging.getLogger(__name__)

_CROPS_AT_ONCE = 4  # a larger batch is no faster on a CPU, and takes more memory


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
