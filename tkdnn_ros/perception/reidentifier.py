"""Follows who each of one camera's tracks is, from a few embeddings that come after their frames.

Motion makes the tracks, and is trusted until it may have erred. A track is *in doubt* once it has touched another,
has been lost, or has changed its looks. It is then embedded often, until it looks like its own identity, like another,
or like none. `recognition.py` judges that, and writes into the tracks between frames. So the boxes wait for neither.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tkdnn_ros.perception.appearance import (
    ANY_CLASS,
    CROPS_A_FRAME,
    MAX_IDENTITIES,
    NOBODY,
    EmbeddingRequest,
    ReidGallery,
)
from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.recognition import (
    RECENT_WEIGHT,
    SIGHTING,
    TEMPLATE_WEIGHT,
    WITHHELD_S,
    CameraMemory,
    Vectors,
    doubt,
    forget,
    holdings,
    is_recent,
    learn,
    see,
)
from tkdnn_ros.perception.track_filter import (
    BOX,
    TRACK,
    UNCONFIRMED,
    WIDTH,
    Floats,
    Indices,
    Record,
    Records,
    X,
    area,
    iou,
    overlap,
    stands_behind,
)

_ROUND_S = 0.1
"""Tracks are embedded in rounds, which start together in all cameras. Most frames so need no crop at all."""
_LEARNING_ROUNDS = 4.0
_RENEWAL_ROUNDS = 8.0
"""How many rounds a track that is not in doubt may wait, before and after its template is full."""
_GAP_S = 1.0
"""A track that is lost for longer shows no id again until it has been embedded."""
_TOUCHING_IOU = 0.3
_TOUCHING_WEIGHT = 0.25
"""What is left of a track's recent embeddings when it touches another."""
_MOST_HIDDEN = 0.4
_LEAST_WEIGHT = 0.04


class TrackedFrame(NamedTuple):
    """What motion has made of a frame."""

    clock: float
    has_jumped: bool
    """Whether its stamp may prove a stray. Nothing is learnt from such a frame, and nothing forgotten."""
    tracks: Records
    boxes: Records
    xyxy: NDArray[np.float32]


_NO_FRAME = TrackedFrame(math.inf, True, np.empty(0, TRACK), np.empty(0, BOX), np.empty((0, 4), np.float32))


class Reidentifier:
    """Gives one camera's tracks the ids of the identities that they look like. No two of them hold the same.

    Call `catch_up` and `take` under the gallery's lock.
    """

    def __init__(self, gallery: ReidGallery) -> None:
        self._gallery = gallery
        self._sightings = np.zeros(MAX_IDENTITIES, SIGHTING)
        self._sightings["id"] = NOBODY
        self._recent: Vectors = np.zeros((0, 0), np.float32)
        self._next_serial = 1
        self._frame = _NO_FRAME
        self._is_observed = True
        self._asked_at = math.inf
        self._request: EmbeddingRequest | None = None

    def take(self, frame: TrackedFrame, embeddings: ArrayLike | None) -> None:
        """Goes on to the next frame. It is worked on at once only if its embeddings come with it."""
        self._frame = frame
        self._request = None
        self._is_observed = False
        if embeddings is not None:
            rows, serials, weights = self._observe(len(frame.boxes))
            self._learn(serials, weights, self._gallery.checked(embeddings)[rows])
            self._asked_at = frame.clock

    def catch_up(self) -> None:
        """Does what `take` has put off."""
        if not self._is_observed:
            rows, serials, weights = self._observe(CROPS_A_FRAME)
            if len(rows):
                xyxy = self._frame.xyxy.take(rows, axis=0)
                self._request = EmbeddingRequest(xyxy, partial(self._receive, serials, weights))

    def request(self) -> EmbeddingRequest | None:
        """The request for the last frame's most urgent boxes, if any is due."""
        with self._gallery.lock:
            self.catch_up()
            self._asked_at = self._frame.clock
            return self._request

    def _observe(self, most: int) -> tuple[Indices, Indices, Floats]:
        frame = self._frame
        most = 0 if frame.has_jumped else most
        class_ids = self._gallery.class_ids
        due = _observe(frame.tracks, frame.boxes, self._memory(), class_ids, self._asked_at, self._next_serial, most)
        self._next_serial += len(frame.tracks)
        self._is_observed = True
        return due

    def _receive(self, serials: Indices, weights: Floats, embeddings: ArrayLike) -> None:
        with self._gallery.lock:
            self.catch_up()
            vectors = self._gallery.checked(embeddings)
            if not self._frame.has_jumped:
                self._learn(serials, weights, vectors)

    def _learn(self, serials: Indices, weights: Floats, embeddings: Vectors) -> None:
        tracks = self._frame.tracks
        rows, length = self._recent.shape
        if rows < len(tracks) or length < embeddings.shape[1]:
            self._recent = np.pad(self._recent, ((0, len(tracks)), (0, embeddings.shape[1] - length)))
        learn(tracks, self._memory(), serials, weights, embeddings)

    def _memory(self) -> CameraMemory:
        gallery = self._gallery
        frame = self._frame
        # However short the memory, an id that a swap has set free must last until its track is judged.
        memory_s = math.inf if frame.has_jumped else max(gallery.memory_s, WITHHELD_S)
        tables = (gallery.identities, gallery.templates, gallery.strangers, self._sightings, self._recent)
        return CameraMemory(*tables, frame.clock, memory_s)


@compiled
def _observe(
    tracks: Records,
    boxes: Records,
    memory: CameraMemory,
    class_ids: Indices,
    before: float,
    first_serial: int,
    most: int,
) -> tuple[Indices, Indices, Floats]:
    """Notes where the identities are and what puts tracks in doubt. It was last asked for boxes at `before`.

    Returns the rows, tracks' serials and weights of the `most` urgent of the boxes that are due to be embedded.
    """
    now = memory.now
    owns, holders = holdings(tracks, memory.identities)
    knows_anyone = _forget_stale(memory, holders)
    for index in range(len(tracks)):
        track = tracks[index]
        if not track["serial"]:
            _start(track, first_serial + index)
        gap_s = track["unseen_s"] * (1 + 1 / max(track["misses"], 1))  # if it is back in the next frame
        if owns[index] >= 0 and gap_s > _GAP_S:
            doubt(track, 0.0)
            track["withheld_until"] = now + WITHHELD_S

    urgencies = np.zeros(len(boxes))
    for row in range(len(boxes)):
        index = boxes[row]["track"]
        if index < 0 or not _is_among(boxes[row]["class_id"], class_ids):
            continue
        track = tracks[index]
        if _is_touching(tracks, boxes[row]):
            doubt(track, _TOUCHING_WEIGHT)
        if owns[index] >= 0 and now >= track["withheld_until"]:
            see(memory, owns[index], track)
        if knows_anyone and track["serial"] >= first_serial and _weight(boxes, row) > _LEAST_WEIGHT:
            track["withheld_until"] = now + WITHHELD_S  # it is new, and may be someone known
        urgency = _urgency(track, memory, owns[index], before)
        if urgency >= 1 and _weight(boxes, row) > _LEAST_WEIGHT:
            urgencies[row] = urgency
    for index in range(len(tracks)):
        tracks[index]["is_withheld"] = now < tracks[index]["withheld_until"]
    return _most_urgent(tracks, boxes, urgencies, most)


@compiled_helper
def _forget_stale(memory: CameraMemory, holders: Indices) -> bool:
    """Forgets this camera's identities whose time is up, and tells whether the gallery has any left."""
    knows_anyone = False
    for row in range(len(holders)):
        identity = memory.identities[row]
        if identity["id"] == NOBODY:
            continue
        is_ours = memory.sightings[row]["id"] == identity["id"]  # another camera may have another clock
        if is_ours and holders[row] < 0 and not is_recent(memory, row):
            forget(memory, row)
        else:
            knows_anyone = True
    return knows_anyone


@compiled_helper
def _start(track: Record, serial: int) -> None:
    track["serial"] = serial
    track["recent"] = -1
    track["weight"] = 0.0
    track["is_in_doubt"] = False
    track["embedded_at"] = track["withheld_until"] = -math.inf


@compiled_helper
def _urgency(track: Record, memory: CameraMemory, own: int, before: float) -> float:
    """How overdue a track's embedding is, from 1 on. One that waits for its id, or has had none, needs no round."""
    if track["id"] != UNCONFIRMED and (memory.now < track["withheld_until"] or track["recent"] < 0):
        return math.inf
    if not _rounds(before, memory.now):
        return 0.0
    rounds = _rounds(track["embedded_at"], memory.now)
    if own < 0 or track["weight"] < RECENT_WEIGHT:
        return rounds
    return rounds / (_LEARNING_ROUNDS if memory.identities[own]["weight"] < TEMPLATE_WEIGHT else _RENEWAL_ROUNDS)


@compiled_helper
def _rounds(first: float, second: float) -> float:
    """How many rounds start between two times."""
    return float(abs(np.rint(second / _ROUND_S) - np.rint(first / _ROUND_S)))


@compiled_helper
def _most_urgent(tracks: Records, boxes: Records, urgencies: Floats, most: int) -> tuple[Indices, Indices, Floats]:
    rows = np.empty(most, np.int64)
    serials = np.empty(most, np.int64)
    weights = np.empty(most)
    count = 0
    while count < most and len(boxes):
        best = 0
        for row in range(len(boxes)):
            if urgencies[row] > urgencies[best]:
                best = row
        if not urgencies[best]:
            break
        urgencies[best] = 0.0
        rows[count] = best
        serials[count] = tracks[boxes[best]["track"]]["serial"]
        weights[count] = _weight(boxes, best)
        count += 1
    return rows[:count], serials[:count], weights[:count]


@compiled_helper
def _is_among(class_id: int, class_ids: Indices) -> bool:
    is_among = False
    for each in class_ids:
        is_among |= each in (class_id, ANY_CLASS)
    return is_among


@compiled_helper
def _is_touching(tracks: Records, box: Record) -> bool:
    """Whether a box lies on another confirmed track of its class, be that in view or lost."""
    for index in range(len(tracks)):
        other = tracks[index]
        if abs(other["value"][X] - box["value"][X]) > box["value"][WIDTH] or index == box["track"]:
            continue
        is_rival = other["id"] != UNCONFIRMED and other["class_id"] == box["class_id"]
        if is_rival and iou(other["value"], box["value"]) > _TOUCHING_IOU:
            return True
    return False


@compiled_helper
def _weight(boxes: Records, row: int) -> float:
    """The weight of a box's embedding. A tracked box of its class hides it, unless that clearly stands behind."""
    box = boxes[row]
    hidden = 0.0
    for other_row in range(len(boxes)):
        other = boxes[other_row]
        if other_row == row or other["track"] < 0 or other["class_id"] != box["class_id"]:
            continue
        if not stands_behind(other["value"], box["value"]):
            hidden = max(hidden, overlap(box["value"], other["value"]) / area(box["value"]))
    return float((box["score"] * (1 - hidden)) ** 2) if hidden < _MOST_HIDDEN else 0.0
