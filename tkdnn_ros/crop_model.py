"""`CropModel`: a second model, which embeds or classifies each of a detector's boxes."""

import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tkdnn_ros.backends.choose import open_crop_backend
from tkdnn_ros.backends.interface import MAX_CROPS, Crop, CropBackend, PendingCrops, Upload
from tkdnn_ros.detections import Attribute
from tkdnn_ros.errors import ClosedError, TkdnnError
from tkdnn_ros.frame import Frame
from tkdnn_ros.images.view import View
from tkdnn_ros.models.head import Tensor, read_vectors
from tkdnn_ros.models.load import load_crop_model
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options, parse_options
from tkdnn_ros.perception.appearance import CROPS_A_FRAME
from tkdnn_ros.system.terminal import Throttle

log = logging.getLogger(__name__)

_WARNING_PERIOD_S = 60.0

ImageLike = Frame | NDArray[Any] | Any
"""A frame, or an array of numpy or of any library that has DLPack or `__cuda_array_interface__`."""


def as_frame(image: ImageLike) -> Frame:
    return image if isinstance(image, Frame) else Frame.from_array(image)


class FrameBoxes(NamedTuple):
    """Some boxes of one frame."""

    frame: Frame
    xyxy: Tensor
    rotate: int = 0
    """The clockwise turn that makes the frame upright."""
    upload: Upload | None = None


@dataclass(frozen=True)
class PendingVectors:
    """The boxes of some frames on their way through a second model."""

    model: Model
    parts: list[PendingCrops]
    counts: list[int]
    warnings: Throttle

    def ready(self) -> bool:
        """Whether `result` would return at once."""
        return all(part.ready() for part in self.parts)

    def result(self) -> list[Tensor]:
        """For each frame, its boxes' embeddings or probabilities. A row of zeros stands for NaN or infinity."""
        vector = self.model.head.vector
        assert vector is not None
        raw = np.concatenate([part.result() for part in self.parts] or [np.empty((0, vector.size), np.float32)])
        vectors = read_vectors({vector.output: raw}, self.model.head)
        if not vectors.any(axis=1).all() and self.warnings.allows():
            log.warning("%s gave NaN or infinity for a box, which is left out. Try precision fp32.", self.model.name)
        return [vectors[start:end] for start, end in pairwise(accumulate(self.counts, initial=0))]


class CropModel:
    """Embeds or classifies boxes of an image. On a GPU, the boxes are cut out and resized there.

    A `Detector` with `reid_model` or `classifier` makes these itself. Make one for boxes from anywhere else.

    Args:
        model: The path of a model whose task is `embed` or `classify`.
        **options: Fields of `Options` that say how it runs, such as `backend`, `precision` and `engine_dir`.
            `max_batch` counts images, as for a `Detector`.

    Attributes:
        labels: A classifier's class names, by id.
        identity: What runs: `model`, `backend`, `device`, `precision` and `runtime`.

    Raises:
        TkdnnError: If the model is of another task, or an option or the machine is at fault.

    Example:
        with CropModel("osnet.yaml") as reid:
            left, right = reid.embed(cv2.imread("street.jpg"), [[40, 60, 120, 300], [200, 50, 290, 310]])
        print("alike by", left @ right)
    """

    def __init__(self, model: str | Path, **options: Any) -> None:
        self._open(*load_second_model(model, None, parse_options(Options, options)), cancel=None)

    @classmethod
    def from_model(cls, model: Model, options: Options, cancel: Event | None = None) -> "CropModel":
        """Makes one from the result of `load_second_model`. Setting `cancel` ends a build with `CancelledError`."""
        crop_model = cls.__new__(cls)
        crop_model._open(model, options, cancel)
        return crop_model

    def _open(self, model: Model, options: Options, cancel: Event | None) -> None:
        self.model = model
        self.labels = model.labels
        self._warnings = Throttle(_WARNING_PERIOD_S)
        self._backend = open_crop_backend(model, options, cancel)
        self._close = weakref.finalize(self, self._backend.close)  # also at exit, while CUDA is still there
        self.identity = {"model": model.name, **self._backend.runner.identity}

    @property
    def backend(self) -> CropBackend:
        """What runs the model."""
        if not self._close.alive:
            raise ClosedError
        return self._backend

    def embed(self, image: ImageLike, xyxy: ArrayLike, rotate: int = 0) -> Tensor:
        """Describes what each box looks like, with a model whose task is `embed`.

        Args:
            image: In any form that `Detector.detect` takes.
            xyxy: The left, top, right and bottom of each box, in the image's pixels.
            rotate: The clockwise turn that makes the image upright.

        Returns:
            A vector of length 1 for each box. The dot product of two is larger the more they look alike.

        Raises:
            TkdnnError: If the model is a classifier, or a box lies outside the image.

        Example:
            embeddings = reid.embed(image, found.xyxy)
            similarity = embeddings @ embeddings.T
        """
        return self._run("embed", as_frame(image), xyxy, rotate)

    def classify(self, image: ImageLike, xyxy: ArrayLike, rotate: int = 0) -> Tensor:
        """Says how likely each class is for each box, with a model whose task is `classify`.

        Args:
            image: In any form that `Detector.detect` takes.
            xyxy: The left, top, right and bottom of each box, in the image's pixels.
            rotate: The clockwise turn that makes the image upright.

        Returns:
            A row for each box, with the probability of each of `labels`.

        Raises:
            TkdnnError: If the model is no classifier, or a box lies outside the image.

        Example:
            best = classifier.classify(image, found.xyxy).argmax(axis=1)
            print([classifier.labels[class_id] for class_id in best])
        """
        return self._run("classify", as_frame(image), xyxy, rotate)

    def submit(self, frames: Sequence[FrameBoxes]) -> PendingVectors:
        """Starts the boxes of several frames together, and returns."""
        backend = self.backend
        crops = [
            Crop(each.frame, self._view(box, each.frame, each.rotate), each.upload)
            for each in frames
            for box in each.xyxy.tolist()
        ]
        parts = [backend.submit(crops[at : at + MAX_CROPS]) for at in range(0, len(crops), MAX_CROPS)]
        return PendingVectors(self.model, parts, [len(each.xyxy) for each in frames], self._warnings)

    def attribute(self, probabilities: Tensor, class_id: int) -> Attribute:
        """One of a classifier's classes, with its probability."""
        return Attribute(self.labels[class_id], float(probabilities[class_id]))

    def close(self) -> None:
        """Frees the engine, as the end of a `with` block does.

        Example:
            CropModel("osnet.yaml").close()
        """
        self._close()

    def __enter__(self) -> "CropModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, task: str, frame: Frame, xyxy: ArrayLike, rotate: int) -> Tensor:
        if task != self.model.head.task:
            own = self.model.head.task
            raise TkdnnError(f"the task of {self.model.name} is {own}, so it cannot {task}. Call {own}.")
        turn = parse_options(Options, {"rotate": rotate}).rotate
        return self.submit([FrameBoxes(frame, _checked_boxes(xyxy, frame), turn)]).result()[0]

    def _view(self, box: list[float], frame: Frame, rotate: int) -> View:
        """The box in whole pixels inside the frame, as far as the model looks at it."""
        left, width = _span(box[0], box[2], frame.width)
        top, height = _span(box[1], box[3], frame.height)
        region = self.model.preprocess.region
        if rotate in (90, 270):
            top, left, height, width = region(top, left, height, width)
            return View((left, top, width, height), rotate)
        return View(region(left, top, width, height), rotate)


def load_second_model(model: str | Path, task: str | None, detector: Options) -> tuple[Model, Options]:
    """A second model, and the options of an engine that takes the crops of one of this detector's batches at once."""
    return load_crop_model(model, task, detector, min(CROPS_A_FRAME * detector.max_batch, MAX_CROPS))


def _span(start: float, end: float, limit: int) -> tuple[int, int]:
    """The first pixel and the length, which is at least 1."""
    first = min(max(round(start), 0), limit - 1)
    return first, max(min(round(end), limit) - first, 1)


def _checked_boxes(xyxy: ArrayLike, frame: Frame) -> Tensor:
    fix = "Give a row of left, top, right and bottom for each box, in the image's pixels."
    try:
        boxes = np.asarray(xyxy, np.float32)
    except (TypeError, ValueError) as error:
        raise TkdnnError(f"xyxy is no table of numbers. {fix}") from error
    if not boxes.size:
        return boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,):
        raise TkdnnError(f"xyxy has the shape {boxes.shape}. {fix}")
    starts = boxes[:, :2]
    ends = boxes[:, 2:]
    is_inside = (starts <= ends) & (ends >= 0) & (starts <= (frame.width, frame.height))
    for box in boxes[~(is_inside.all(axis=1) & np.isfinite(boxes).all(axis=1))]:
        raise TkdnnError(f"{box.tolist()} is no box in the {frame.width}x{frame.height} image. {fix}")
    return boxes
