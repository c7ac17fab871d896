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
from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.track_filter import (
    HEIGHT,
    UNCONFIRMED,
    WIDTH,
    Floats,
    Indices,
    Record,
    Records,
    X,
    Y,
    area,
    iou,
    overlap,
    stands_behind,
)

# Distances, as `ReidGallery.distance` gives them. `benchmarks/tracking.py --reid` judges the constants.
_SAME = 0.38
"""Within this it is the same person, wherever they were last seen."""
_SURPRISE = 0.45
"""An embedding this far from its track's recent ones is a cause for doubt."""
_UNLIKE = 0.7
"""Beyond this it is another person, whatever motion says."""
_MARGIN = 0.08
"""By how much the best identity must beat the next."""
_OWN_PRIOR = 0.22
_NEIGHBOUR_PRIOR = 0.17
"""How much motion adds to `_SAME`, for a track's own identity and for one that it may have been confused with."""

# Weights of embeddings. One weighs its box's score, times the square of the share that is not hidden.
_LEAST_WEIGHT = 0.1
_HALF_SURE_WEIGHT = 0.2
_TOUCHING_WEIGHT = 0.3
"""What is left of a track's recent embeddings when it touches another."""
_VERDICT_WEIGHT = 1.2
_RECENT_WEIGHT = 3.0
"""It takes all of this to end a doubt, since the first crops after a meeting often show both people."""
_YOUNG_WEIGHT = 4.0
"""An identity with a lighter template may yet prove to be an older one."""
_TEMPLATE_WEIGHT = 15.0

_URGENT_S = 0.1
_LEARNING_S = 0.4
_RENEWAL_S = 0.6
_BLINK_S = 0.3
"""A track that was lost for longer than this is in doubt."""
_GAP_S = 1.0
"""One that was lost for longer than this shows no id until it has been embedded, or as long again has passed."""
_TOUCHING_IOU = 0.3
_MOST_HIDDEN = 0.4
_WANDERING = 0.7
"""How many box heights a second a lost person may stray."""
_CANDIDATES = 4


class TrackedFrame(NamedTuple):
    """What motion has made of a frame."""

    clock: float
    has_jumped: bool
    """Whether its stamp may prove a stray. Nothing is learnt from such a frame, and nothing forgotten."""
    tracks: Records
    boxes: Records
    xyxy: NDArray[np.float32]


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
    """It shows no id until then, or until its next embedding."""
    place: tuple[float, float] = (0.0, 0.0)
    height: float = 1.0

    def doubt(self, weight: float) -> None:
        """Puts it in doubt, and leaves its recent embeddings at most this weight."""
        self.is_in_doubt = True
        self.recent.weight = min(self.recent.weight, weight)

    def interval_s(self) -> float:
        """The time between its embeddings, which grows as first the recent ones and then the template fill up."""
        if self.recent.weight < _RECENT_WEIGHT:
            return _URGENT_S
        return _LEARNING_S if self.identity and self.identity.template.weight < _TEMPLATE_WEIGHT else _RENEWAL_S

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

    distance: float
    worth: float
    gain: float
    """The worth, less what the holder loses."""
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
        self._frame: TrackedFrame | None = None
        """One whose ids are out, and which has yet to be observed."""
        self._request: EmbeddingRequest | None = None

    def identify(self, frame: TrackedFrame, track_id: Indices, embeddings: ArrayLike | None) -> None:
        """Replaces the `track_id` of a frame's boxes. As those wait for this, the rest is left to `request`."""
        self.request()
        serials = frame.tracks["serial"]
        for index in (serials == 0).nonzero()[0].tolist():
            serials[index] = next(self._serials)
        with self._gallery.lock:
            self._request = None
            if embeddings is None:
                self._frame = frame
            else:
                rows = self._gallery.normalised(embeddings)
                self._learn([(crop, rows[crop.row]) for crop in self._observe(frame)])
            ids = track_id.tolist()
            gaps_s = frame.tracks["gap_s"].tolist()
            numbers = serials.tolist()
            for row, index in enumerate(frame.boxes["track"].tolist()):
                if ids[row] != UNCONFIRMED:
                    ids[row] = self._id_of(numbers[index], gaps_s[index], ids[row], frame.clock)
            track_id[:] = ids

    def request(self) -> EmbeddingRequest | None:
        """The request for the last frame's most urgent boxes, if any is due."""
        with self._gallery.lock:
            if frame := self._frame:
                self._frame = None
                if crops := sorted(self._observe(frame), reverse=True)[:CROPS_A_FRAME]:
                    xyxy = frame.xyxy[[crop.row for crop in crops]]
                    self._request = EmbeddingRequest(xyxy, partial(self._receive, crops))
            return self._request

    def _id_of(self, serial: int, gap_s: float, motion_id: int, now: float) -> int:
        """The id that a confirmed track shows. One that is nobody known becomes a new identity."""
        track = self._tracks.get(serial)
        if track is None:
            return motion_id
        is_just_back = gap_s > _GAP_S and track.seen_at != now
        if is_just_back or now < track.withheld_until:
            return UNCONFIRMED
        identity = track.identity
        if identity is None:
            number = next(self._gallery.ids) if track.has_had_id else motion_id
            identity = Identity(number, track.class_id, now, MeanEmbedding(_TEMPLATE_WEIGHT))
            identity.see(self._camera, now)
            self._hold(track, identity)
            track.is_in_doubt = False
            if track.recent.weight:
                self._teach(identity, track.recent.vector, track.recent.weight)
        track.has_had_id = True
        return identity.id

    def _observe(self, frame: TrackedFrame) -> list[_Crop]:
        """Notes where the tracks are and what puts them in doubt. Returns the boxes that are due to be embedded."""
        now = self._now = frame.clock
        crops = []
        for row, described in enumerate(_describe(frame.tracks, frame.boxes).tolist()):
            serial, class_id, gap_s, is_touching, weight, x, y, height = described
            track = self._tracks.get(int(serial))
            if track is None:
                if not (serial and self._gallery.knows_class(int(class_id))):
                    continue
                track = self._tracks[int(serial)] = _Track(int(class_id))
                if weight > _LEAST_WEIGHT and self._gallery.identities:  # it may be one of them
                    track.withheld_until = now + _GAP_S
            if gap_s > _GAP_S:
                track.withheld_until = now + _GAP_S
                track.doubt(0.0)
            elif is_touching or gap_s > _BLINK_S:
                track.doubt(_TOUCHING_WEIGHT)
            if track.identity and now >= track.withheld_until:
                track.identity.see(self._camera, now)
            track.seen_at = now
            track.place = (x, y)
            track.height = height
            urgency = abs(now - track.embedded_at) / track.interval_s()
            if urgency >= 1 and weight > _LEAST_WEIGHT:
                crops.append(_Crop(urgency, row, weight, track))
        if frame.has_jumped:
            return []
        if abs(now - self._tidied_at) > _URGENT_S:
            self._tidy(frame.tracks["serial"].tolist())
        return crops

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
        """Gives a track another identity, or takes its own away, or confirms that and teaches it the embedding."""
        own = track.identity
        is_withheld = self._now < track.withheld_until
        track.withheld_until = -math.inf
        if own is None:
            self._change_identity(track, self._candidates(track))
            return
        distance = self._distance(track, own)
        is_young = own.template.weight < _YOUNG_WEIGHT
        is_plain = distance < _SAME and not (track.is_in_doubt or is_young)
        others = {} if is_plain else self._candidates(track)
        if self._change_identity(track, others):
            return
        is_unlike = track.is_in_doubt and distance > _UNLIKE
        # A young template may show only the part that first came into view, so it gives way to an unbroken track.
        if is_unlike and (is_withheld or not is_young):
            if track.recent.weight >= _VERDICT_WEIGHT:
                self._hold(track, None)
            else:
                track.withheld_until = self._now + _GAP_S
            return
        is_confirmed = is_unlike or all(distance + _MARGIN / 2 < other for other in others.values())
        if is_confirmed and track.recent.weight >= (_VERDICT_WEIGHT if is_young else _RECENT_WEIGHT):
            track.is_in_doubt = False
            if not is_young:
                track.neighbours.clear()
        if not own.template.weight or (not track.is_in_doubt and (is_confirmed or is_young)):
            self._teach(own, embedding, weight)

    def _candidates(self, track: _Track) -> dict[Identity, float]:
        """The few other identities that a track is most like, with their distances."""
        candidates = (
            (identity, distance)
            for identity, distance in self._gallery.nearest(track.recent.vector, _UNLIKE)
            if identity is not track.identity and identity.class_id == track.class_id and self._is_remembered(identity)
        )
        return dict(itertools.islice(candidates, _CANDIDATES))

    def _change_identity(self, track: _Track, others: dict[Identity, float]) -> bool:
        """Gives a track the one of some identities, at these distances, that is clearly better than its own, if any."""
        move = self._clear_move(track, others)
        if move is None:
            return False
        own = track.identity
        # A young identity is made of the track's own embeddings, so their likeness says nothing.
        is_duplicate = own and own.template.weight < _YOUNG_WEIGHT and own.may_continue(move.identity, self._camera)
        if move.gain <= (0.0 if is_duplicate else self._worth(track, own)):
            return False
        self._hold(track, None)
        if holder := self._holders.get(move.identity):
            self._hold(holder, None if is_duplicate else move.exchange)
            holder.doubt(_RECENT_WEIGHT if holder.seen_at == self._now else 0.0)
        self._hold(track, move.identity)
        track.is_in_doubt = True
        if own and is_duplicate:
            self._gallery.forget(own)
        return True

    def _clear_move(self, track: _Track, others: dict[Identity, float]) -> _Move | None:
        """The best move to one of some identities, unless a track could as well be someone else, or nobody known."""
        moves = [self._move(track, identity, distance) for identity, distance in others.items()]
        best = max((move for move in moves if move.worth), key=lambda move: move.gain, default=None)
        if best is None:
            return None
        for rival in moves:
            if rival is best or not rival.identity.overlaps(best.identity):
                continue
            if rival.worth and rival.gain > best.gain - _MARGIN:
                return None
            # Even a look-alike who is accounted for shows that looks alone prove little.
            if best.identity not in track.neighbours and rival.distance < best.distance + _MARGIN:
                return None
        return best

    def _move(self, track: _Track, identity: Identity, distance: float) -> _Move:
        """What it would gain, for a track and the present holder together, to give it an identity."""
        worth = gain = self._worth(track, identity)
        exchange = None
        if holder := self._holders.get(identity):
            if track.identity in holder.neighbours or (identity in track.neighbours and holder.seen_at != self._now):
                exchange = track.identity
            gain += self._worth(holder, exchange) - self._worth(holder, identity)
        return _Move(distance, worth, gain, identity, exchange)

    def _worth(self, track: _Track, identity: Identity | None) -> float:
        """How much more speaks for a track being an identity than being someone new, or 0."""
        if identity is None:
            return 0.0
        is_own = identity is track.identity
        if track.seen_at != self._now:  # the claim of a lost track fades
            return _OWN_PRIOR * max(1 - abs(self._now - track.seen_at) / _GAP_S, 0.0) if is_own else 0.0
        sureness = track.recent.weight / (track.recent.weight + _HALF_SURE_WEIGHT) if identity.template.weight else 0.0
        likeness = _SAME - self._distance(track, identity)
        if is_own:
            return max(_OWN_PRIOR + sureness * likeness, 0.0)
        if identity in track.neighbours:
            likeness += _NEIGHBOUR_PRIOR
        return max(sureness * likeness, 0.0)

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
def _describe(tracks: Records, boxes: Records) -> Floats:
    """For each box: its track's serial or 0, its class, gap, whether it touches another, weight, x, y and height."""
    table = np.zeros((len(boxes), 8))
    for row in range(len(boxes)):
        box = boxes[row]
        if box["track"] < 0:
            continue
        track = tracks[box["track"]]
        value = box["value"]
        hidden = _hidden_share(boxes, row)
        table[row, 0] = track["serial"]
        table[row, 1] = box["class_id"]
        table[row, 2] = track["gap_s"]
        table[row, 3] = _is_touching(tracks, box)
        table[row, 4] = box["score"] * (1 - hidden) ** 2 if hidden < _MOST_HIDDEN else 0.0
        table[row, 5] = value[X]
        table[row, 6] = value[Y]
        table[row, 7] = value[HEIGHT]
    return table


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
def _hidden_share(boxes: Records, row: int) -> float:
    """The most that another tracked box of its class covers of a box, without clearly standing behind it."""
    value = boxes[row]["value"]
    covered = 0.0
    for other_row in range(len(boxes)):
        other = boxes[other_row]
        if other_row == row or other["track"] < 0 or other["class_id"] != boxes[row]["class_id"]:
            continue
        if not stands_behind(other["value"], value):
            covered = max(covered, overlap(value, other["value"]))
    return covered / area(value)
