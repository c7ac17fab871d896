"""Says who each of one camera's tracks is, from a few embeddings that come after their frames.

Motion makes the tracks, and is trusted until it may have erred. A track is *in doubt* once it has touched another,
has been lost, or has changed its looks. It is then embedded often, until it looks like its own identity, like another,
or like none. Only a track that is not in doubt updates its identity's template, so a swap does not spoil that.
"""

import itertools
import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tkdnn_ros.perception.appearance import (
    CROPS_A_FRAME,
    Embedding,
    EmbeddingRequest,
    Identity,
    MeanEmbedding,
    ReidGallery,
)
from tkdnn_ros.perception.compiled import compiled
from tkdnn_ros.perception.track_boxes import HEIGHT, Floats, Indices, Records, X, Y, area, iou, overlap
from tkdnn_ros.perception.track_filter import UNCONFIRMED

# Distances, as `ReidGallery.distance` gives them. These and the rest were fitted to `benchmarks/tracking.py`.
_SAME = 0.37
"""Within this it is the same person, wherever they were last seen."""
_UNLIKE = 0.7
"""Beyond this it is another person, whatever motion says."""
_SURPRISE = 0.5
"""An embedding this far from its track's recent ones is a cause for doubt."""
_MARGIN = 0.08
"""By how much the best identity must beat the next."""
_NEIGHBOUR_PRIOR = 0.18
_OWN_PRIOR = 0.26

# Weights. A crop weighs its box's score, times the square of the share that is not hidden.
_HALF_SURE_WEIGHT = 0.2
_VERDICT_WEIGHT = 1.2
_RECENT_WEIGHT = 3.0
_TOUCHING_WEIGHT = 0.3
_YOUNG_WEIGHT = 4.0
_TEMPLATE_WEIGHT = 15.0
_LEAST_WEIGHT = 0.1

_URGENT_S = 0.1
_RENEWAL_S = 0.6
_GAP_S = 1.0
"""A track that comes back after this long shows no id until it has been recognised, for at most as long again."""
_TOUCHING_IOU = 0.3
_MOST_HIDDEN = 0.4
_WANDERING = 0.7
"""How many box heights a second a lost person may stray."""


@dataclass(eq=False, slots=True)
class _Track:
    """What is known of one track's appearance."""

    class_id: int
    identity: Identity | None = None
    recent: MeanEmbedding = field(default_factory=lambda: MeanEmbedding(_RECENT_WEIGHT))
    """Its embeddings since the last cause for doubt."""
    neighbours: set[Identity] = field(default_factory=set)
    """With whom motion may have confused it."""
    is_in_doubt: bool = False
    has_had_id: bool = False
    seen_at: float = math.nan
    embedded_at: float = -math.inf
    withheld_until: float = -math.inf
    place: tuple[float, float] = (0.0, 0.0)
    height: float = 1.0

    def doubt(self, weight: float) -> None:
        """Puts it in doubt, and leaves its recent embeddings at most this weight."""
        self.is_in_doubt = True
        self.recent.weight = min(self.recent.weight, weight)

    def is_near(self, other: "_Track") -> bool:
        """Whether motion could have taken the one for the other."""
        return math.dist(self.place, other.place) < self.height * (1 + _WANDERING * abs(self.seen_at - other.seen_at))


class _Crop(NamedTuple):
    """A box that is worth embedding."""

    urgency: float
    row: int
    weight: float
    track: _Track


class _Move(NamedTuple):
    """A track's taking another identity, whose holder in this camera gets `exchange` instead."""

    gain: float
    distance: float
    identity: Identity
    exchange: Identity | None


class Reidentifier:
    """Gives one camera's tracks the ids of the identities that they look like. No two of them hold the same."""

    def __init__(self, gallery: ReidGallery) -> None:
        self._gallery = gallery
        self._camera = next(gallery.cameras)
        self._tracks: dict[int, _Track] = {}
        self._holders: dict[Identity, _Track] = {}
        self._now = math.nan
        self._serials = itertools.count(1)
        self._tidied_at = -math.inf

    def identify(
        self,
        now: float,
        has_jumped: bool,
        tracks: Records,
        boxes: Records,
        xyxy: NDArray[np.float32],
        track_id: Indices,
        embeddings: ArrayLike | None,
    ) -> EmbeddingRequest | None:
        """Replaces the `track_id` of a frame's boxes. Without `embeddings`, it asks for those that are due.

        If the stamp `has_jumped`, it learns and forgets nothing.
        """
        serials = tracks["serial"]
        for index in (serials == 0).nonzero()[0].tolist():
            serials[index] = next(self._serials)
        table = _describe(tracks, boxes, _TOUCHING_IOU, _MOST_HIDDEN).tolist()
        with self._gallery.lock:
            self._now = now
            visible, crops = self._observe(table)
            if has_jumped:
                crops = []
            elif abs(now - self._tidied_at) > _URGENT_S:
                self._tidy(serials.tolist())
            if embeddings is not None:
                rows = self._gallery.normalised(embeddings)
                self._learn([(crop, rows[crop.row]) for crop in crops])
            motion_ids = track_id.tolist()
            for row, track in visible.items():
                if motion_ids[row] != UNCONFIRMED:
                    track_id[row] = self._id_of(track, motion_ids[row])
        if embeddings is not None or not crops:
            return None
        crops = sorted(crops, reverse=True)[:CROPS_A_FRAME]
        return EmbeddingRequest(xyxy[[crop.row for crop in crops]], partial(self._receive, crops))

    def _tidy(self, serials: list[int]) -> None:
        """Drops all tracks but these, and the identities of this camera whose time is up."""
        self._tidied_at = self._now
        for serial in self._tracks.keys() - serials:
            track = self._tracks.pop(serial)
            self._hold(track, None)
            track.seen_at = math.nan
        for identity in list(self._gallery.identities):
            if self._camera in identity.last_seen and not self._is_remembered(identity):
                self._gallery.forget(identity)

    def _observe(self, table: list[list[float]]) -> tuple[dict[int, _Track], list[_Crop]]:
        """The track of each box, and the boxes that are due to be embedded."""
        now = self._now
        class_ids = self._gallery.class_ids
        visible = {}
        crops = []
        for row, (serial, class_id, gap_s, is_touching, weight, x, y, height) in enumerate(table):
            track = self._tracks.get(int(serial))
            if track is None:
                if not serial or (class_ids is not None and class_id not in class_ids):
                    continue
                track = self._tracks[int(serial)] = _Track(int(class_id))
            if gap_s > _GAP_S and track.has_had_id:
                track.withheld_until = now + _GAP_S
                track.doubt(0.0)
            elif is_touching:
                track.doubt(_TOUCHING_WEIGHT)
            track.seen_at = now
            track.place = (x, y)
            track.height = height
            visible[row] = track
            urgency = abs(now - track.embedded_at) / (_URGENT_S if track.recent.weight < _RECENT_WEIGHT else _RENEWAL_S)
            if urgency >= 1 and weight > _LEAST_WEIGHT:
                crops.append(_Crop(urgency, row, weight, track))
        return visible, crops

    def _id_of(self, track: _Track, motion_id: int) -> int:
        """The id that a confirmed track shows. One that is nobody known becomes a new identity."""
        if self._now < track.withheld_until:
            return UNCONFIRMED
        identity = track.identity
        if identity is None:
            number = next(self._gallery.ids) if track.has_had_id else motion_id
            identity = Identity(number, track.class_id, self._now, MeanEmbedding(_TEMPLATE_WEIGHT))
            self._hold(track, identity)
            track.is_in_doubt = False
            if track.recent.weight:
                self._teach(identity, track.recent.vector, track.recent.weight)
        track.has_had_id = True
        identity.see(self._camera, self._now)
        return identity.id

    def _receive(self, crops: list[_Crop], embeddings: ArrayLike) -> None:
        with self._gallery.lock:
            self._learn(list(zip(crops, self._gallery.normalised(embeddings), strict=False)))

    def _learn(self, answers: list[tuple[_Crop, Embedding | None]]) -> None:
        """Takes a frame's embeddings. All are in before any is judged, since a swap shows in both its tracks."""
        usable = [(crop, each) for crop, each in answers if each is not None and not math.isnan(crop.track.seen_at)]
        for crop, embedding in usable:
            track = crop.track
            if track.recent.weight and self._gallery.distance(track.recent.vector, embedding) > _SURPRISE:
                track.doubt(0.0)
            if track.recent.weight <= _TOUCHING_WEIGHT:
                track.neighbours = {
                    identity
                    for identity, holder in self._holders.items()
                    if identity in track.neighbours or track.is_near(holder)
                }
            track.recent.add(embedding, crop.weight)
            track.embedded_at = self._now
        for crop, embedding in usable:
            self._judge(crop.track, embedding, crop.weight)

    def _judge(self, track: _Track, embedding: Embedding, weight: float) -> None:
        """Gives a track another identity, or takes its own away, or confirms that."""
        own = track.identity
        distances = {
            identity: distance
            for identity, distance in self._gallery.nearest(track.recent.vector, _UNLIKE)
            if identity is not own and identity.class_id == track.class_id and self._is_remembered(identity)
        }
        if self._change_identity(track, distances) or own is None:
            track.withheld_until = -math.inf
            return
        own_distance = self._distance(track, own)
        has_verdict = track.recent.weight >= _VERDICT_WEIGHT
        if track.is_in_doubt and own_distance > _UNLIKE:
            if has_verdict:
                self._hold(track, None)
                track.withheld_until = -math.inf
            return
        track.withheld_until = -math.inf
        is_nearest = own_distance + _MARGIN / 2 < min(distances.values(), default=math.inf)
        if has_verdict and is_nearest:
            track.is_in_doubt = False
            if own.template.weight > _YOUNG_WEIGHT:
                track.neighbours.clear()
        if not own.template.weight or (not track.is_in_doubt and (is_nearest or own.template.weight < 2)):
            self._teach(own, embedding, weight)

    def _change_identity(self, track: _Track, distances: dict[Identity, float]) -> bool:
        """Gives a track the identity that is clearly best for it, if that is not its own."""
        limit = _SAME + _NEIGHBOUR_PRIOR + _MARGIN
        moves = [self._move(track, identity, distance) for identity, distance in distances.items() if distance < limit]
        if not moves:
            return False
        best = max(moves, key=lambda move: move.gain)
        rivals = [move for move in moves if move is not best and move.identity.overlaps(best.identity)]
        if any(move.gain > best.gain - _MARGIN for move in rivals):
            return False
        if best.identity not in track.neighbours and any(move.distance < best.distance + _MARGIN for move in rivals):
            return False
        own = track.identity
        is_duplicate = (
            own is not None and own.template.weight < _YOUNG_WEIGHT and own.may_continue(best.identity, self._camera)
        )
        if best.gain <= (0 if is_duplicate else self._worth(track, own)) or not self._worth(track, best.identity):
            return False
        holder = self._holders.get(best.identity)
        self._hold(track, None)
        if holder:
            self._hold(holder, None if is_duplicate else best.exchange)
            holder.is_in_doubt = True
        self._hold(track, best.identity)
        track.is_in_doubt = True
        if own and is_duplicate:
            self._gallery.forget(own)
        return True

    def _move(self, track: _Track, identity: Identity, distance: float) -> _Move:
        """What it would gain, for a track and the present holder together, to give it an identity."""
        gain = self._worth(track, identity)
        exchange = None
        if holder := self._holders.get(identity):
            if track.identity in holder.neighbours or (identity in track.neighbours and holder.seen_at != self._now):
                exchange = track.identity
            gain += self._worth(holder, exchange) - self._worth(holder, identity)
        return _Move(gain, distance, identity, exchange)

    def _worth(self, track: _Track, identity: Identity | None) -> float:
        """How much more speaks for a track in view being an identity than being someone new, or 0."""
        if identity is None or track.seen_at != self._now:
            return 0.0
        prior = 0.0
        if identity is track.identity:
            prior = _OWN_PRIOR
        elif identity in track.neighbours:
            prior = _NEIGHBOUR_PRIOR
        sureness = track.recent.weight / (track.recent.weight + _HALF_SURE_WEIGHT) if identity.template.weight else 0.0
        return max(prior + sureness * (_SAME - self._distance(track, identity)), 0.0)

    def _distance(self, track: _Track, identity: Identity) -> float:
        if not (track.recent.weight and identity.template.weight):
            return 0.0
        return self._gallery.distance(track.recent.vector, identity.template.vector)

    def _teach(self, identity: Identity, embedding: Embedding, weight: float) -> None:
        if identity.template.weight < _VERDICT_WEIGHT <= identity.template.weight + weight:
            others = [each for each, holder in self._holders.items() if holder.seen_at == self._now]
            self._gallery.note_strangers(embedding, [each for each in others if each is not identity])
        self._gallery.teach(identity, embedding, weight)

    def _is_remembered(self, identity: Identity) -> bool:
        return identity in self._holders or abs(self._now - identity.seen_at) <= self._gallery.memory_s

    def _hold(self, track: _Track, identity: Identity | None) -> None:
        """Gives a track an identity that no other holds, or none. The one that it had may yet turn out right."""
        if track.identity:
            del self._holders[track.identity]
            track.neighbours.add(track.identity)
        track.identity = identity
        if identity:
            self._holders[identity] = track


@compiled
def _describe(tracks: Records, boxes: Records, touch: float, most: float) -> Floats:
    """For each box: its track's serial or 0, its class, gap, whether it touches another, weight, x, y and height."""
    table = np.zeros((len(boxes), 8))
    for row in range(len(boxes)):
        box = boxes[row]
        if box["track"] < 0:
            continue
        track = tracks[box["track"]]
        value = box["value"]
        is_touching = False
        for index in range(len(tracks)):
            other = tracks[index]
            if index != box["track"] and other["id"] != UNCONFIRMED and other["class_id"] == box["class_id"]:
                is_touching = is_touching or iou(other["value"], value) > touch
        hidden = 0.0
        for at in range(len(boxes)):
            front = boxes[at]["value"]
            if (
                at != row
                and boxes[at]["track"] >= 0
                and boxes[at]["class_id"] == box["class_id"]
                and front[Y] + front[HEIGHT] / 2 > value[Y] + 0.45 * value[HEIGHT]
            ):
                hidden = max(hidden, overlap(value, front) / area(value))
        table[row, 0] = track["serial"]
        table[row, 1] = box["class_id"]
        table[row, 2] = track["gap_s"]
        table[row, 3] = is_touching
        table[row, 4] = box["score"] * (1 - hidden) ** 2 if hidden < most else 0.0
        table[row, 5] = value[X]
        table[row, 6] = value[Y]
        table[row, 7] = value[HEIGHT]
    return table
