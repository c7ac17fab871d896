"""`Detector`: finds objects in pictures, from Python."""

import logging
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

from numpy.typing import NDArray

from tkdnn_ros.backends.choose import open_backend
from tkdnn_ros.backends.interface import Backend, Pending, Selection, Slot
from tkdnn_ros.backends.jpeg_decoder import JpegDecoder
from tkdnn_ros.backends.look import Look, Shot
from tkdnn_ros.backends.overlap import overlapped
from tkdnn_ros.backends.pinned_pool import MAX_BYTES, PinnedPool
from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import ClosedError, LimitError, TkdnnError, suggest
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.models.load import load_model
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import Options, declared, parse_options

log = logging.getLogger(__name__)

T = TypeVar("T")
Picture = Frame | NDArray[Any] | Any
"""A frame, or an array of numpy or of any library that has DLPack or `__cuda_array_interface__`."""


@dataclass(frozen=True)
class _Batches:
    parts: list[Pending]

    def ready(self) -> bool:
        return all(part.ready() for part in self.parts)

    def result(self) -> list[Detections]:
        return [detections for part in self.parts for detections in part.result()]


@dataclass(frozen=True)
class _Shots:
    shots: Sequence[Shot]
    pending: Pending

    def ready(self) -> bool:
        return self.pending.ready()

    def result(self) -> list[Detections]:
        parts = iter(self.pending.result())
        return [shot.merge([next(parts) for _ in shot.slots]) for shot in self.shots]


class Detector:
    """Finds objects in pictures. It takes `Options`, or a model and any of their fields as keyword arguments.

    with Detector("yolo4tiny", precision="fp16", max_batch=2) as detector:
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
        self.look = Look(model, options)
        if options.max_batch > 1 and not model.network.batchable:
            log.warning("%s is fixed at batch 1, so the frames of a batch run in turn.", model.name)
        self._backend = open_backend(model, options, cancel)
        self._parts = ExitStack()
        self._parts.callback(self._backend.close)
        self._jpeg_decoder: JpegDecoder | None = None
        self._close = weakref.finalize(self, self._parts.close)  # also at exit, while CUDA is still there
        self.pinned_pool = PinnedPool(self._backend)
        """Where `pinned_buffer` takes its memory from."""
        self.identity = {"model": model.name, **self._backend.runner.identity}
        """What runs: `model`, `backend`, `device`, `precision`, `runtime`, and more for an engine."""

    @property
    def labels(self) -> tuple[str, ...]:
        """The model's class names, by id."""
        return self.model.labels

    @property
    def selection(self) -> Selection:
        """Which boxes the backend reports."""
        return self.look.selection

    @property
    def backend(self) -> Backend:
        """What runs the model."""
        if not self._close.alive:
            raise ClosedError
        return self._backend

    def detect(self, pictures: Sequence[Picture]) -> list[Detections]:
        """The boxes in each picture: a `Frame`, or a BGR or grey array. They may differ in size."""
        return self.submit(pictures).result()

    def submit(self, pictures: Sequence[Picture]) -> Pending:
        """Starts `detect` and returns. Submit the next batch before taking `.result()` to overlap the two."""
        if getattr(pictures, "ndim", 4) != 4 or isinstance(pictures, Frame):
            raise TkdnnError("detect takes a list of pictures. For one picture, write detect([picture])[0].")
        look = self.look
        if look.is_plain:  # a small engine takes little longer than the host's work for it
            return self.submit_slots([Slot(_as_frame(picture), look.selection, look.view) for picture in pictures])
        return self.submit_shots([look.shot(_as_frame(picture)) for picture in pictures])

    def submit_shots(self, shots: Sequence[Shot]) -> Pending:
        """As `submit`, for frames that each have a `Look` of their own. A frame's slots share a batch if they fit."""
        if all(shot.look.is_plain and not shot.needs_sifting for shot in shots):
            return self.submit_slots([shot.slots[0] for shot in shots])
        batches: list[list[Slot]] = [[]]
        for shot in shots:
            if batches[-1] and len(batches[-1]) + len(shot.slots) > self.options.max_batch:
                batches.append([])
            batches[-1] += shot.slots
        return _Shots(shots, _Batches([self.submit_slots(slots) for slots in batches]))

    def submit_slots(self, slots: Sequence[Slot]) -> Pending:
        """As `submit`, for frames that each have a view and a selection of their own."""
        backend = self.backend
        size = backend.runner.max_batch
        if 0 < len(slots) <= size:
            return backend.submit(slots)
        return _Batches([backend.submit(slots[at : at + size]) for at in range(0, len(slots), size)])

    def stream(
        self, items: Iterable[T], picture_of: Callable[[T], Picture], ahead: int = 1
    ) -> Iterator[tuple[T, Detections]]:
        """Each item with its boxes, in order. While the caller handles a batch's results, `ahead` more batches run."""
        taken: deque[T] = deque()

        def frames() -> Iterator[Frame]:
            for item in items:
                taken.append(item)
                yield _as_frame(picture_of(item))

        for detections in overlapped(frames(), self.submit, self.options.max_batch, ahead):
            yield taken.popleft(), detections

    def pinned_buffer(self, *shape: int) -> Pixels:
        """A uint8 array from which the GPU fetches pictures with no copy by the CPU, such as (1080, 1920, 3).

        Fill it, submit it or a part of it, and leave it as it is until the result has been taken.
        """
        if not shape or not all(isinstance(length, int) and length > 0 for length in shape):
            raise TkdnnError(f"a buffer cannot have the shape {shape}. Write pinned_buffer(height, width, 3).")
        if not self._close.alive:
            raise ClosedError
        if (buffer := self.pinned_pool.take(math.prod(shape))) is None:
            raise LimitError(f"a detector lends at most {MAX_BYTES >> 20} MiB of pinned buffers. Use them again.")
        return buffer.reshape(shape)

    def jpeg_decoder(self) -> JpegDecoder:
        """What turns JPEG data into a `Frame`, as the option of that name says. The first call opens it."""
        if not self._close.alive:
            raise ClosedError
        if self._jpeg_decoder is None:
            self._jpeg_decoder = decoder = JpegDecoder(self.options, self.model.preprocess, self.look)
            self._parts.callback(decoder.close)
            self.identity["jpeg_decoder"] = decoder.name
        return self._jpeg_decoder

    def update(self, **changes: Any) -> None:
        """Changes live options, such as `threshold`, `classes` or `crop`. After an error, all stay as they were."""
        live = [name for name, option in declared(Options).items() if option.live]
        for name in changes:
            if name not in live:
                raise TkdnnError(f"{name} cannot change while the detector runs. {suggest(name, live)}")
        options = parse_options(Options, {**asdict(self.options), **changes})
        self.look = Look(self.model, options)
        if self._jpeg_decoder:
            self._jpeg_decoder.look = self.look
        self.options = options

    def close(self) -> None:
        """Frees the engine."""
        self._close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_frame(picture: Picture) -> Frame:
    return picture if isinstance(picture, Frame) else Frame.from_array(picture)
