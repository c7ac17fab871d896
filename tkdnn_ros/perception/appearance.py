"""What people look like: the gallery that all cameras share, and the request for a frame's embeddings."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tkdnn_ros.errors import TkdnnError

CROPS_A_FRAME = 8
"""The most boxes of one frame that a tracker asks to have embedded."""
MAX_IDENTITIES = 256
"""Past this many, a gallery forgets those that it has not seen for longest."""

ANY_CLASS = -1
NOBODY = -1

IDENTITY = np.dtype(
    [
        ("id", "i8"),  # `NOBODY` in a free row
        ("class_id", "i8"),
        ("first_seen", "f8"),
        ("seen_at", "f8"),
        ("weight", "f8"),  # of its template
    ]
)

_USUAL_STRANGER_DISTANCE = 0.46
"""The cosine distance between two people under OSNet. It stands until people have been seen side by side."""


class ReidGallery:
    """Remembers what each id looks like. Trackers that share one recognise each other's people.

    It holds at most `MAX_IDENTITIES` embeddings, in memory only.

    Args:
        memory_s: For how long after someone was last seen they can get their id back.
        class_ids: The classes that the embeddings can tell apart, or None for all.

    Example:
        gallery = ReidGallery(memory_s=60, class_ids=[detector.labels.index("person")])
        front = Tracker(gallery=gallery)
        rear = Tracker(gallery=gallery)
    """

    def __init__(self, memory_s: float = 30.0, class_ids: Collection[int] | None = None) -> None:
        if not memory_s >= 0:
            raise TkdnnError(f"memory_s is {memory_s}. Give a number of seconds from 0.")
        self.memory_s = float(memory_s)
        self.class_ids = np.array([ANY_CLASS] if class_ids is None else list(class_ids), np.int64)
        self.lock = threading.Lock()
        self.ids: Iterator[int] = itertools.count(1)
        self._has_trackers = False
        self.identities = np.zeros(MAX_IDENTITIES, IDENTITY)
        self.identities["id"] = NOBODY
        self.templates = np.zeros((MAX_IDENTITIES, 0), np.float32)
        """The mean embedding of each of `identities`."""
        self.strangers = np.array([_USUAL_STRANGER_DISTANCE, 1.0])
        """The cosine distance between two people, and from how many samples that is known."""

    def share_ids(self, ids: Iterator[int] | None) -> Iterator[int]:
        """The one source of ids for all its trackers, which the first of them may bring."""
        if ids is not None and ids is not self.ids:
            if self._has_trackers:
                raise TkdnnError(
                    "Trackers that share a ReidGallery must share their ids. Give them all the same, or none."
                )
            self.ids = ids
        self._has_trackers = True
        return self.ids

    def checked(self, embeddings: ArrayLike) -> NDArray[np.float32]:
        """A copy of some embeddings. The first that there are set the length of all."""
        rows = np.array(embeddings, np.float32, order="C")
        if not rows.size:
            return np.zeros((len(rows), self.templates.shape[1]), np.float32)
        if not self.templates.size:
            self.templates = np.zeros((MAX_IDENTITIES, rows.shape[1]), np.float32)
        if rows.shape[1] != self.templates.shape[1]:
            raise TkdnnError(
                f"The embeddings have {rows.shape[1]} numbers each, and earlier ones had {self.templates.shape[1]}. "
                "Give each model a ReidGallery of its own."
            )
        return rows


class EmbeddingRequest:
    """The boxes of a frame that a tracker would like to have embedded, the most urgent first.

    Attributes:
        xyxy: Their left, top, right and bottom in the frame's pixels, as (boxes, 4). There are at most `CROPS_A_FRAME`.

    Example:
        if request := tracker.embedding_request():
            request.answer(embed(image, request.xyxy))
    """

    def __init__(self, xyxy: NDArray[np.float32], receiver: Callable[[ArrayLike], None]) -> None:
        self.xyxy = xyxy
        self._receiver = receiver

    def answer(self, embeddings: ArrayLike) -> None:
        """Gives the tracker the embeddings, from any thread. They count from its next frame.

        Args:
            embeddings: A row of any scale for each box, or only for the first few. A row of zeros or with NaN is
                skipped. The tracker asks again for what it still lacks.

        Example:
            request.answer(embed(image, request.xyxy[:2]))
        """
        shape = np.shape(embeddings)
        if len(shape) != 2 or shape[0] > len(self.xyxy):
            raise TkdnnError(f"The embeddings have the shape {shape}. Give a row for each of {len(self.xyxy)} boxes.")
        self._receiver(embeddings)
