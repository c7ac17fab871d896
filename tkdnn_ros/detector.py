"""`Detector`: finds objects in images, from Python."""

import logging
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, islice
from pathlib import Path
from threading import Event, Lock
from typing import Any, Protocol, TypeVar

import numpy as np

from tkdnn_ros.backends.choose import open_backend
from tkdnn_ros.backends.inference_config import FrameRequest, InferenceConfig
from tkdnn_ros.backends.interface import MAX_BYTES, Backend, BatchItem, NmsConfig, Pending, PinnedPool, Upload
from tkdnn_ros.backends.jpeg import JpegDecoder
from tkdnn_ros.crop_model import CropModel, FrameBoxes, ImageLike, as_frame, load_second_model
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import ClosedError, LimitError, TkdnnError, suggest
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import CROP_TASKS, Model
from tkdnn_ros.options import Options, declared, parse_options

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R", covariant=True)


@dataclass(frozen=True)
class _Batches:
    """Several batches on their way, as one."""

    parts: list[Pending]

    def ready(self) -> bool:
        return all(part.ready() for part in self.parts)

    def result(self) -> list[Detections]:
        return [detections for part in self.parts for detections in part.result()]

    def uploads(self) -> list[Upload | None]:
        return [upload for part in self.parts for upload in part.uploads()]


@dataclass(frozen=True)
class _MergedRequests:
    """Batches on their way, whose items' results are merged into one for each frame."""

    requests: Sequence[FrameRequest]
    pending: Pending

    def ready(self) -> bool:
        return self.pending.ready()

    def result(self) -> list[Detections]:
        parts = iter(self.pending.result())
        return [request.merge([next(parts) for _ in request.items]) for request in self.requests]

    def uploads(self) -> list[Upload | None]:
        uploads = self.pending.uploads()
        firsts = accumulate((len(request.items) for request in self.requests[:-1]), initial=0)
        return [uploads[first] for first in firsts] if self.requests else []


class _Classified:
    """Batches on their way, whose boxes go through the detector's classifier when their result is first asked for."""

    def __init__(self, detector: "Detector", pending: Pending, frames: list[Frame]) -> None:
        self._classified = detector.classified
        self._rotate = detector.options.rotate
        self._pending: Pending | None = pending
        self._frames = frames
        self._finishing = Lock()
        self._results: list[Detections] = []
        if detector.identity["backend"] == "cpu":  # it keeps no copy of an image, which the caller may now change
            self.result()

    def ready(self) -> bool:
        pending = self._pending
        return pending is None or pending.ready()

    def result(self) -> list[Detections]:
        with self._finishing:
            if self._pending:
                found = self._pending.result()
                parts = zip(self._frames, found, self._pending.uploads(), strict=True)
                boxes = [FrameBoxes(frame, each.xyxy, self._rotate, upload) for frame, each, upload in parts]
                self._results = self._classified(boxes, found)
                self._pending = None
                self._frames = []
            return self._results

    def uploads(self) -> list[Upload | None]:
        return [None] * len(self.result())


class Detector:
    """Finds objects in images, with TensorRT where there is an NVIDIA GPU, and on the CPU where there is none.

    The first use of a model on a GPU builds its engine, which takes minutes. Later ones load it from `engine_dir`.

    Args:
        model: A name in the zoo, the path of a model, or `Options` that name one.
        **options: Any fields of `Options`. They go over those of `model`.

    Attributes:
        options: The `Options` in force.
        identity: What runs: `model`, `backend`, `device`, `precision` and `runtime`.
        reid: The `CropModel` of the option `reid_model`, or None.
        classifier: That of the option `classifier`, or None. With it, `detect` gives each box an `attribute`.

    Raises:
        TkdnnError: If the model, an option or the machine is at fault.

    Example:
        with Detector("yolox_s", precision="fp16", max_batch=2) as detector:
            front, rear = detector.detect([front_bgr, rear_bgr])
    """

    def __init__(self, model: str | Path | Options = Options.model, **options: Any) -> None:
        given = model.given() if isinstance(model, Options) else {"model": model}
        self._open(*load_model({**given, **options}), cancel=None)

    @classmethod
    def from_model(cls, model: Model, options: Options, cancel: Event | None = None) -> "Detector":
        """Makes one from the result of `load_model`. Setting `cancel` ends an engine build with `CancelledError`."""
        detector = cls.__new__(cls)
        detector._open(model, options, cancel)
        return detector

    def _open(self, model: Model, options: Options, cancel: Event | None) -> None:
        self.model = model
        self.options = options
        self.inference_config = InferenceConfig(model, options)
        if options.max_batch > 1 and not model.network.batchable:
            log.warning("%s is fixed at batch 1, so the frames of a batch run in turn.", model.name)
        to_open = _load_second_models(model, options)  # a bad one need not wait for the first one's build
        self.reid_class_ids = _class_ids(model, options, "reid_model", "reid_classes")
        self.classifier_class_ids = _class_ids(model, options, "classifier", "classifier_classes")
        with ExitStack() as parts:
            self._backend = open_backend(model, options, cancel)
            parts.callback(self._backend.close)
            self.second_models: dict[str, CropModel] = {}
            """By the name of their option."""
            for name, (second, own) in to_open.items():
                chosen = replace(own, backend=self._backend.runner.identity["backend"])
                self.second_models[name] = parts.enter_context(CropModel.from_model(second, chosen, cancel))
            self._parts = parts.pop_all()
        self.reid = self.second_models.get("reid_model")
        self.classifier = self.second_models.get("classifier")
        self._jpeg_decoder: JpegDecoder | None = None
        self._close = weakref.finalize(self, self._parts.close)  # also at exit, while CUDA is still there
        self.pinned_pool = PinnedPool(self._backend)
        """Where `pinned_buffer` takes its memory from."""
        self.identity = {"model": model.name, **self._backend.runner.identity}
        """What runs: `model`, `backend`, `device`, `precision`, `runtime`, and more for an engine."""
        self.identity |= {name: crop_model.model.name for name, crop_model in self.second_models.items()}

    @property
    def labels(self) -> tuple[str, ...]:
        """The model's class names, by id.

        Example:
            person_id = detector.labels.index("person")
        """
        return self.model.labels

    @property
    def nms_config(self) -> NmsConfig:
        """Which boxes the backend reports."""
        return self.inference_config.nms_config

    @property
    def backend(self) -> Backend:
        """What runs the model."""
        if not self._close.alive:
            raise ClosedError
        return self._backend

    def detect(self, pictures: Sequence[ImageLike]) -> list[Detections]:
        """Finds the objects in some images, and waits for the results.

        Args:
            pictures: Any number of images, of any sizes. Each is a `Frame`, or a uint8 array in BGR, BGRA or grey,
                of numpy or of any library with DLPack or `__cuda_array_interface__`.

        Returns:
            A `Detections` for each image, in that image's pixels.

        Raises:
            BadFrameError: If an image cannot be read.

        Example:
            (found,) = detector.detect([cv2.imread("street.jpg")])
            print(found.class_name, found.score, found.xyxy)
        """
        return self.submit(pictures).result()

    def submit(self, pictures: Sequence[ImageLike]) -> Pending:
        """Starts `detect`, and returns. A batch that is submitted while another runs is uploaded meanwhile.

        Args:
            pictures: As for `detect`. One on the GPU or in a `pinned_buffer` must stay as it is until the result.

        Returns:
            An object whose `result()` waits for what `detect` returns, and whose `ready()` says if that is there.

        Example:
            running = detector.submit([first])
            following = detector.submit([second])
            results = running.result() + following.result()
        """
        check_is_list(pictures, "detect")
        config = self.inference_config
        frames = [as_frame(image) for image in pictures]
        if config.is_plain:  # a small engine takes little longer than the host's work for it
            pending = self.submit_items([BatchItem(frame, config.nms_config, config.view) for frame in frames])
        else:
            pending = self.submit_requests([config.request(frame) for frame in frames])
        return _Classified(self, pending, frames) if self.classifier else pending

    def submit_requests(self, requests: Sequence[FrameRequest]) -> Pending:
        """As `submit`, for frames that each have their own `InferenceConfig`.

        A frame's items share a batch if they fit.
        """
        if all(request.inference_config.is_plain and not request.needs_sifting for request in requests):
            return self.submit_items([request.items[0] for request in requests])
        batches: list[list[BatchItem]] = [[]]
        for request in requests:
            if batches[-1] and len(batches[-1]) + len(request.items) > self.options.max_batch:
                batches.append([])
            batches[-1] += request.items
        return _MergedRequests(requests, _Batches([self.submit_items(items) for items in batches]))

    def submit_items(self, items: Sequence[BatchItem]) -> Pending:
        """As `submit`, for frames that each have a view and NMS settings of their own."""
        backend = self.backend
        size = backend.runner.max_batch
        if 0 < len(items) <= size:
            return backend.submit(items)
        return _Batches([backend.submit(items[at : at + size]) for at in range(0, len(items), size)])

    def classified(self, frames: Sequence[FrameBoxes], found: Sequence[Detections]) -> list[Detections]:
        """Each frame's result, with the attribute of each box in `classifier_classes`. It waits for the classifier."""
        assert self.classifier is not None
        rows = [np.flatnonzero(np.isin(each.class_id, list(self.classifier_class_ids))) for each in found]
        chosen = [frame._replace(xyxy=frame.xyxy[own]) for frame, own in zip(frames, rows, strict=True)]
        results = []
        for each, own, table in zip(found, rows, self.classifier.submit(chosen).result(), strict=True):
            attributes = np.empty(len(each), object)
            for row, probabilities in zip(own, table, strict=True):
                if probabilities.any():
                    attributes[row] = self.classifier.attribute(probabilities, probabilities.argmax())
            results.append(replace(each, attribute=attributes))
        return results

    def stream(
        self, items: Iterable[T], picture_of: Callable[[T], ImageLike], ahead: int = 1
    ) -> Iterator[tuple[T, Detections]]:
        """Runs a stream of items in full batches, of which the next ones run while the caller handles the last.

        Args:
            items: Anything, such as paths or messages. They are taken only as they are needed.
            picture_of: Gives an item's image, in a form that `detect` takes.
            ahead: How many batches run ahead. At 2 the GPU waits less for a busy caller, and results come later.

        Yields:
            Each item with its `Detections`, in order. An error comes after the results of all earlier items.

        Example:
            for path, found in detector.stream(["front.jpg", "rear.jpg"], cv2.imread):
                print(path, len(found))
        """
        taken: deque[T] = deque()

        def frames() -> Iterator[Frame]:
            for item in items:
                taken.append(item)
                yield as_frame(picture_of(item))

        for detections in overlapped(frames(), self.submit, self.options.max_batch, ahead):
            yield taken.popleft(), detections

    def pinned_buffer(self, *shape: int) -> Pixels:
        """Lends memory from which the GPU fetches images with no copy by the CPU.

        Fill it, submit it or a part of it, and leave it as it is until the result has been taken.

        Args:
            *shape: The array's shape.

        Returns:
            A uint8 array with any content. Its memory is used again once nothing refers to it.

        Raises:
            TkdnnError: If the detector's buffers together would hold more than 1 GiB.

        Example:
            buffer = detector.pinned_buffer(*front_bgr.shape)
            buffer[:] = front_bgr  # better, the camera writes here
            (found,) = detector.detect([buffer])
        """
        if not shape or not all(isinstance(length, int) and length > 0 for length in shape):
            raise TkdnnError(f"a buffer cannot have the shape {shape}. Write pinned_buffer(height, width, 3).")
        if not self._close.alive:
            raise ClosedError
        if (buffer := self.pinned_pool.take(math.prod(shape))) is None:
            raise LimitError(f"a detector lends at most {MAX_BYTES >> 20} MiB of pinned buffers. Use them again.")
        return buffer.reshape(shape)

    def jpeg_decoder(self) -> JpegDecoder:
        """The JPEG decoder that the option `jpeg_decoder` asks for. The first call opens it.

        Returns:
            A function from a JPEG's bytes to a `Frame`, which any thread may call. It raises `BadFrameError`.

        Example:
            decode = detector.jpeg_decoder()
            (found,) = detector.detect([decode(Path("street.jpg").read_bytes())])
        """
        if not self._close.alive:
            raise ClosedError
        if self._jpeg_decoder is None:
            allocate = self.pinned_pool.take if self.identity["backend"] == "tensorrt" else None
            decoder = JpegDecoder(self.options, self.model.preprocess, self.inference_config, allocate)
            self._jpeg_decoder = decoder
            self._parts.callback(decoder.close)
            self.identity["jpeg_decoder"] = decoder.name
        return self._jpeg_decoder

    def update(self, **changes: Any) -> None:
        """Changes options such as `threshold` for the images that are submitted from now on, with no rebuild.

        Args:
            **changes: New values of options such as `threshold`, `classes` or `crop`.

        Raises:
            TkdnnError: If an option cannot change while it runs, or its value is wrong. Then no option changes.

        Example:
            detector.update(threshold=0.5, max_detections=10)
        """
        live = [name for name, option in declared(Options).items() if option.live]
        for name in changes:
            if name not in live:
                raise TkdnnError(f"{name} cannot change while the detector runs. {suggest(name, live)}")
        options = parse_options(Options, {**asdict(self.options), **changes})
        self.inference_config = InferenceConfig(self.model, options)
        if self._jpeg_decoder:
            self._jpeg_decoder.inference_config = self.inference_config
        self.options = options

    def close(self) -> None:
        """Frees the engine, as the end of a `with` block does. Another thread that is detecting gets `TkdnnError`.

        Example:
            detector = Detector("yolox_s")
            detector.close()
        """
        self._close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check_is_list(images: Sequence[ImageLike], method: str) -> None:
    """Refuses one image in place of a list, whose rows would else be taken for images."""
    if getattr(images, "ndim", 4) != 4 or isinstance(images, Frame):
        raise TkdnnError(f"{method} takes a list of images. For one image, write {method}([image])[0].")


def _load_second_models(model: Model, options: Options) -> dict[str, tuple[Model, Options]]:
    """The second models that a detector's options name, with their engines' options, by the option's name."""
    loaded = {}
    for task, name in CROP_TASKS.items():
        if not (path := getattr(options, name)):
            continue
        if model.head.is_dense:
            raise TkdnnError(f"{name}: {model.name} is a {model.head.task} model, which has no boxes. Leave it out.")
        loaded[name] = load_second_model(path, task, options)
    return loaded


def _class_ids(model: Model, options: Options, model_option: str, classes_option: str) -> frozenset[int]:
    """The detector's classes whose boxes a second model gets. It refuses a class that the detector does not have."""
    if not getattr(options, model_option):
        return frozenset()
    names = getattr(options, classes_option) or model.labels
    for name in names:
        if name not in model.labels:
            raise TkdnnError(f"{classes_option}: {model.name} has no class {name!r}. {suggest(name, model.labels)}")
    return frozenset(class_id for class_id, label in enumerate(model.labels) if label in names)


class Running(Protocol[R]):
    """A batch on its way."""

    def result(self) -> Iterable[R]: ...


def overlapped(items: Iterable[T], submit: Callable[[list[T]], Running[R]], size: int, ahead: int) -> Iterator[R]:
    """Each item's result, in order. Whoever raises an error, the results of the items before it come first."""
    if ahead < 0:
        raise TkdnnError(f"ahead cannot be {ahead}: give a number of batches, 0 or more.")
    remaining = iter(items)
    running: deque[Running[R]] = deque()

    def results(leaving: int) -> Iterator[R]:
        while len(running) > leaving:
            yield from running.popleft().result()

    while True:
        batch: list[T] = []
        try:
            try:
                batch.extend(islice(remaining, size))
            finally:
                if batch:
                    running.append(submit(batch))
        except Exception:
            yield from results(leaving=0)
            raise
        if not batch:
            break
        yield from results(leaving=ahead)
    yield from results(leaving=0)
