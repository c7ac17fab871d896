"""What a backend takes and does, and a pool of the memory that it has pinned."""

import mmap
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.frame import Frame, Pinner, Pixels
from tkdnn_ros.images.view import WHOLE_FRAME, View
from tkdnn_ros.models.head import IGNORED
from tkdnn_ros.models.model import Model
from tkdnn_ros.options import MAX_BATCH, Options
from tkdnn_ros.perception.objects import UNKNOWN_NAME

Tensors = Mapping[str, NDArray[np.float32]]

MAX_CROPS = MAX_BATCH
MAX_BYTES = 1 << 30
_GRAIN = 1 << 16


@dataclass(frozen=True, eq=False)
class NmsConfig:
    """Which boxes to report. It can differ from one item of a batch to the next."""

    threshold: float
    nms_iou: float
    max_detections: int
    class_ids: NDArray[np.int32]
    """The head's `class_ids`, with IGNORED for each class that is not wanted."""
    is_agnostic: bool = False
    """Whether NMS ignores classes."""

    @classmethod
    def of(cls, model: Model, options: Options) -> "NmsConfig":
        """The NMS settings that the options ask for. It refuses a class that the model does not have."""
        for name in options.classes:
            if name not in (*model.labels, UNKNOWN_NAME):
                raise TkdnnError(f"classes: {model.name} has no class {name!r}. {suggest(name, model.labels)}")
        wanted = set(options.classes or model.labels)
        class_ids = [
            class_id if class_id != IGNORED and model.labels[class_id] in wanted else IGNORED
            for class_id in model.head.class_ids
        ]
        limits = (options.threshold, options.nms_iou, options.max_detections)
        return cls(*limits, np.array(class_ids, np.int32), options.agnostic_nms)


class BatchItem(NamedTuple):
    """One network input of a batch: a view of a frame. Items that share a frame upload it once."""

    frame: Frame
    nms_config: NmsConfig
    view: View = WHOLE_FRAME


class Upload(NamedTuple):
    """A whole frame's bytes on the GPU. They stay there for as long as anything refers to this."""

    memory: Any
    """What has their `address`."""
    kind: Any
    """The backend's description of them."""


class Crop(NamedTuple):
    """One input of a second model: a view of a frame, which is read from `upload` if there is one."""

    frame: Frame
    view: View
    upload: Upload | None = None


class Runner(Protocol):
    """The network alone: tensors in, tensors out."""

    max_batch: int
    identity: dict[str, str]
    """What runs, for logs and reports: `backend`, `device`, `precision`, `runtime`, and more for an engine."""

    def run(self, inputs: Tensors) -> Tensors: ...

    def time_engine(self, batch_size: int, inputs: Tensors, seconds: float = 0.3) -> float:
        """Median ms of the network alone."""

    def close(self) -> None: ...


class Pending(Protocol):
    """A batch on its way."""

    def ready(self) -> bool:
        """Whether `result` would return at once."""

    def result(self) -> list[Detections]:
        """Waits for the boxes of each item, in its frame's pixels. Batches finish in the order of submission.

        A class map or a depth map covers only the item's crop.
        """

    def uploads(self) -> list[Upload | None]:
        """Beside each result, its frame's copy on the GPU, where that is kept for a second model."""


class Backend(Protocol):
    """Frames in, boxes out."""

    @property
    def runner(self) -> Runner: ...

    def submit(self, items: Sequence[BatchItem]) -> Pending:
        """Starts 1 to `runner.max_batch` items. Only frames that are pinned or on the GPU are read afterwards."""

    def pin(self, memory: Pixels) -> None:
        """Saves a copy of each frame that lies within `memory`, until `unpin` or `close`.

        Such a frame must stay as it is until its batch's result has been taken.
        """

    def unpin(self, memory: Pixels) -> None: ...

    def close(self) -> None: ...


class PendingCrops(Protocol):
    """Crops on their way."""

    def ready(self) -> bool:
        """Whether `result` would return at once."""

    def result(self) -> NDArray[np.float32]:
        """Waits for the network's output, which has a row for each crop."""


class CropBackend(Protocol):
    """Crops in, vectors out."""

    @property
    def runner(self) -> Runner: ...

    def submit(self, crops: Sequence[Crop]) -> PendingCrops:
        """Starts 1 to `MAX_CROPS` crops. A frame that is pinned or on the GPU must stay as it is until the result."""

    def wait(self) -> None:
        """Returns once all crops that were submitted are done."""

    def close(self) -> None: ...


class PinnedPool:
    """Pins a block only when none is idle, and never more than `limit` bytes. Any thread may use it."""

    def __init__(self, pinner: Pinner, limit: int = MAX_BYTES) -> None:
        self._pinner = pinner
        self._limit = limit
        self._lock = Lock()
        self._idle: list[Pixels] = []
        self._returned: deque[Pixels] = deque()  # a finalizer can run at any moment, so it must not need the lock
        self.size = 0
        """The bytes in all blocks, lent or idle."""

    def take(self, size: int) -> Pixels | None:
        """A buffer with any content, which comes back once no array refers to it. None if the pool is used up."""
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.popleft())
            rounded = max(_GRAIN, size + -size % _GRAIN)
            fitting = [at for at, block in enumerate(self._idle) if rounded <= block.size < 2 * rounded]
            block = self._idle.pop(fitting[-1]) if fitting else self._add(rounded)
        if block is None:
            return None
        lent = np.frombuffer(block.data, np.uint8, size)  # an array of its own, which each view keeps alive
        weakref.finalize(lent, self._returned.append, block).atexit = False
        return lent

    def _add(self, size: int) -> Pixels | None:
        while self._idle and self.size + size > self._limit:
            self._pinner.unpin(self._idle[0])
            self.size -= self._idle.pop(0).size
        if self.size + size > self._limit:
            return None
        block = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        self._pinner.pin(block)
        self.size += size
        return block
