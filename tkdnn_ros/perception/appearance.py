"""What people look like: the gallery that all cameras share, and the request for a frame's embeddings."""

import itertools
import math
import statistics
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tkdnn_ros.errors import TkdnnError

Embedding = NDArray[np.float32]
"""A vector of length 1."""

CROPS_A_FRAME = 8
"""The most boxes of one frame that a tracker asks to have embedded."""
MAX_IDENTITIES = 256
"""Past this many, a gallery forgets those that it has not seen for longest."""

_USUAL_STRANGER_DISTANCE = 0.46
"""The cosine distance between two people under OSNet. It stands until people have been seen side by side."""
_LEAST_STRANGER_DISTANCE = 0.01
_STRANGER_SAMPLES = 30


class MeanEmbedding:
    """The weighted mean direction of some embeddings, in which the old ones fade once it has `most_weight`."""

    def __init__(self, most_weight: float) -> None:
        self._most_weight = most_weight
        self.vector: Embedding = np.empty(0, np.float32)
        self.weight = 0.0

    def add(self, embedding: Embedding, weight: float) -> None:
        """Moves the mean towards an embedding."""
        total = self.vector * (self.weight / weight) + embedding if self.weight else embedding
        self.vector = np.divide(total, max(math.sqrt(total.dot(total)), 1e-6), dtype=np.float32)
        self.weight = min(self.weight + weight, self._most_weight)


@dataclass(eq=False, slots=True)
class Identity:
    """One person, or other thing, that has an id."""

    id: int
    class_id: int
    first_seen: float
    template: MeanEmbedding
    seen_at: float = -math.inf
    last_seen: dict[int, float] = field(default_factory=dict)
    """By the number of each camera that has seen it."""

    def see(self, camera: int, now: float) -> None:
        """Notes that a camera shows its id."""
        self.seen_at = self.last_seen[camera] = now

    def overlaps(self, other: "Identity") -> bool:
        """Whether each was there before the other was last seen. If not, they may be one person twice."""
        return self.first_seen <= other.seen_at and other.first_seen <= self.seen_at

    def may_continue(self, other: "Identity", camera: int) -> bool:
        """Whether another is older, and had left a camera before this one came."""
        is_older = (other.first_seen, other.id) < (self.first_seen, self.id)
        return is_older and other.last_seen.get(camera, -math.inf) < self.first_seen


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
        self.memory_s = memory_s
        self._class_ids = None if class_ids is None else frozenset(class_ids)
        self.cameras = itertools.count()
        self.lock = threading.Lock()
        self.identities: list[Identity] = []
        self.ids: Iterator[int] = itertools.count(1)
        self._has_trackers = False
        self._templates = np.empty((0, 0), np.float32)
        """A row for each of `identities`, so that one product compares them all."""
        self._stranger_distance = _USUAL_STRANGER_DISTANCE
        self._strangers = 1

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

    def knows_class(self, class_id: int) -> bool:
        """Whether the embeddings can tell the things of a class apart."""
        return self._class_ids is None or class_id in self._class_ids

    def normalised(self, embeddings: ArrayLike) -> list[Embedding | None]:
        """Each row with the length 1, or None if it has no direction."""
        rows = np.asarray(embeddings, np.float32)
        if not rows.size:
            return [None] * len(rows)
        if not self._templates.size:
            self._templates = np.zeros((MAX_IDENTITIES, rows.shape[1]), np.float32)
        if rows.shape[1] != self._templates.shape[1]:
            raise TkdnnError(
                f"The embeddings have {rows.shape[1]} numbers each, and earlier ones had {self._templates.shape[1]}. "
                "Give each model a ReidGallery of its own."
            )
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows)).tolist()
        return [row / norm if 0 < norm < math.inf else None for row, norm in zip(rows, norms, strict=True)]

    def distance(self, first: Embedding, second: Embedding) -> float:
        """How unlike two embeddings are: 0 for the same, and about 1 for two strangers, whatever the model."""
        return (1 - float(first.dot(second))) / self._stranger_distance

    def nearest(self, embedding: Embedding, limit: float) -> Iterator[tuple[Identity, float]]:
        """The identities whose templates are within a `distance` of an embedding, with theirs, the nearest first."""
        # Not with BLAS, whose threads would spin on the host's other cores.
        cosines = np.einsum("ij,j->i", self._templates[: len(self.identities)], embedding)
        for row in cosines.argsort()[::-1].tolist():
            distance = (1 - cosines.item(row)) / self._stranger_distance
            if distance > limit:
                break
            yield self.identities[row], distance

    def note_strangers(self, embedding: Embedding, others: list[Identity]) -> None:
        """Learns how much people differ, from someone and the others who are in the same image."""
        distances = [self.distance(embedding, each.template.vector) for each in others if each.template.weight]
        if distances:
            self._strangers = min(self._strangers + 1, _STRANGER_SAMPLES)
            learnt = self._stranger_distance * (1 + (statistics.fmean(distances) - 1) / self._strangers)
            self._stranger_distance = max(learnt, _LEAST_STRANGER_DISTANCE)

    def teach(self, identity: Identity, embedding: Embedding, weight: float) -> None:
        """Adds an embedding to an identity's template, and the identity to the gallery."""
        if identity not in self.identities:
            if len(self.identities) == MAX_IDENTITIES:
                self.forget(min(self.identities, key=lambda each: each.seen_at))
            self.identities.append(identity)
        identity.template.add(embedding, weight)
        self._templates[self.identities.index(identity)] = identity.template.vector

    def forget(self, identity: Identity) -> None:
        """Takes an identity out, if it is in."""
        if identity in self.identities:
            row = self.identities.index(identity)
            last = len(self.identities) - 1
            self.identities[row] = self.identities[last]
            self._templates[row] = self._templates[last]
            self._templates[last] = 0
            self.identities.pop()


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
