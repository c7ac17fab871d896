"""What a frame's embeddings say: which identity each of a camera's tracks is, and what those look like.

Looks and place give each pair of a track and an identity a worth, and the assignment with the greatest total holds.
Only a track that is not in doubt updates its identity's template, so a swap does not spoil that.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from tkdnn_ros.perception.appearance import NOBODY
from tkdnn_ros.perception.association import assign
from tkdnn_ros.perception.compiled import compiled, compiled_helper
from tkdnn_ros.perception.track_filter import HEIGHT, HORIZON_S, NEEDS_ID, Floats, Indices, Record, Records, X, Y

Vectors = NDArray[np.float32]

# Distances, as `_distance` gives them. `benchmarks/tracking.py --reid` judges the constants.
_SAME = 0.38
"""Within this it is the same person, wherever they were last seen."""
_SURPRISE = 0.45
"""An embedding this far from its track's recent ones is a cause for doubt."""
_UNLIKE = 0.77
"""Beyond this it is another person, whatever motion says."""
_MARGIN = 0.06
"""By how much the best identity must beat the next."""
_PRIOR = 0.3
"""How much motion adds to `_SAME`, for a track's own identity or for one that was just seen in its place."""
_NEAR = 0.7
_WANDERING = 0.4
_FADING_S = 5.0
"""That place is `_NEAR` box heights wide, grows by `_WANDERING` each second, and fades in this time."""
_LEAST_STRANGER_DISTANCE = 0.01
_STRANGER_SAMPLES = 30.0
_CANDIDATES = 4

# Sums of the weights of embeddings. A clear and sure box weighs about 0.7.
_VERDICT_WEIGHT = 1.2
RECENT_WEIGHT = 2.5
"""It takes all of this to end a doubt, since the first crops after a meeting often show both people."""
_YOUNG_WEIGHT = 3.3
"""An identity with a lighter template may yet prove to be an older one."""
TEMPLATE_WEIGHT = 12.0

WITHHELD_S = 1.0
"""For how long a track shows no id while it waits for an embedding."""

SIGHTING = np.dtype([("id", "i8"), ("seen_at", "f8"), ("x", "f8"), ("y", "f8")])


class CameraMemory(NamedTuple):
    """What one camera knows of people at one moment. The first three are those of its `ReidGallery`."""

    identities: Records
    templates: Vectors
    strangers: Floats
    sightings: Records
    """When and where this camera last showed each identity. A row counts only if it has that identity's id."""
    recent: Vectors
    """The mean of each track's embeddings since the last cause for doubt."""
    now: float
    memory_s: float


@compiled
def learn(tracks: Records, memory: CameraMemory, serials: Indices, weights: Floats, embeddings: Vectors) -> None:
    """Takes the embeddings of the tracks with these serials, and corrects the ids of all tracks.

    All are in before any is judged, since a swap shows in both its tracks.
    """
    answers = _take_in(tracks, memory, serials, weights, embeddings)
    owns, holders = holdings(tracks, memory.identities)
    choices = np.full((len(tracks), 1 + _CANDIDATES), -1)  # its own identity comes first
    distances = np.zeros((len(tracks), 1 + _CANDIDATES))
    worths = np.zeros((len(tracks), 1 + _CANDIDATES))
    for index in range(len(tracks)):
        choices[index, 0] = owns[index]
        _find_candidates(tracks[index], memory, holders, answers[index] >= 0, choices[index], distances[index])
        _weigh(tracks[index], memory, choices[index], distances[index], worths[index])
    chosen = assign(choices, worths, len(holders))
    for index in range(len(tracks)):
        if chosen[index] >= 0:
            holders[chosen[index]] = index

    for index in range(len(tracks)):
        track = tracks[index]
        own = owns[index]
        answer = answers[index]
        if chosen[index] >= 0 and chosen[index] != own:
            track["id"] = memory.identities[chosen[index]]["id"]
            track["is_in_doubt"] = True
            if own >= 0 and holders[own] == index and _is_duplicate(memory, own, chosen[index]):
                forget(memory, own)
        elif own >= 0 and holders[own] != index:
            track["id"] = NEEDS_ID
            doubt(track, 0.0 if track["misses"] else RECENT_WEIGHT)
            if answer < 0:
                track["withheld_until"] = memory.now + WITHHELD_S
        elif own >= 0 and answer >= 0 and _judge_own(track, memory, choices[index], distances[index]):
            _teach(memory, own, embeddings[answer], weights[answer], tracks, owns)
        track["is_withheld"] = memory.now < track["withheld_until"]
    for index in range(len(tracks)):  # last, since this may take the row of an identity that was chosen
        track = tracks[index]
        if answers[index] >= 0 and track["id"] >= 0 and owns[index] < 0 and chosen[index] < 0:
            owns[index] = _enrol(track, memory)
            _teach(memory, owns[index], memory.recent[track["recent"]], track["weight"], tracks, owns)


@compiled_helper
def holdings(tracks: Records, identities: Records) -> tuple[Indices, Indices]:
    """The row of each track's identity, and the track that holds each identity. -1 is none."""
    owns = np.full(len(tracks), -1)
    holders = np.full(len(identities), -1)
    for row in range(len(identities)):
        if identities[row]["id"] == NOBODY:
            continue
        for index in range(len(tracks)):
            if tracks[index]["id"] == identities[row]["id"]:
                owns[index] = row
                holders[row] = index
    return owns, holders


@compiled_helper
def doubt(track: Record, weight: float) -> None:
    """Puts a track in doubt, and leaves its recent embeddings at most this weight."""
    track["is_in_doubt"] = True
    track["weight"] = min(track["weight"], weight)


@compiled_helper
def see(memory: CameraMemory, row: int, track: Record) -> None:
    """Notes that a track shows an identity's id."""
    sighting = memory.sightings[row]
    memory.identities[row]["seen_at"] = sighting["seen_at"] = memory.now
    sighting["id"] = track["id"]
    sighting["x"] = track["value"][X]
    sighting["y"] = track["value"][Y]


@compiled_helper
def is_recent(memory: CameraMemory, row: int) -> bool:
    """Whether an identity was seen within the memory's time."""
    return bool(abs(memory.now - memory.identities[row]["seen_at"]) <= memory.memory_s)


@compiled_helper
def forget(memory: CameraMemory, row: int) -> None:
    """Frees an identity's row, and wipes its template."""
    memory.identities[row]["id"] = NOBODY
    for at in range(memory.templates.shape[1]):
        memory.templates[row, at] = 0.0


@compiled_helper
def _take_in(tracks: Records, memory: CameraMemory, serials: Indices, weights: Floats, embeddings: Vectors) -> Indices:
    """Normalises the embeddings, and adds them to their tracks' recent ones. Returns the row of each track's, or -1."""
    answers = np.full(len(tracks), -1)
    users = np.full(len(memory.recent), -1)
    for index in range(len(tracks)):
        if tracks[index]["recent"] >= 0:
            users[tracks[index]["recent"]] = index
    free = 0
    for index in range(len(tracks)):
        track = tracks[index]
        for row in range(len(embeddings)):
            if serials[row] != track["serial"] or not _normalise(embeddings[row]):
                continue
            while track["recent"] < 0:
                if users[free] < 0:
                    track["recent"] = free
                free += 1
            mean = memory.recent[track["recent"]]
            if track["weight"] and _distance(memory, mean, embeddings[row]) > _SURPRISE:
                doubt(track, 0.0)
            track["weight"] = min(_add(mean, track["weight"], embeddings[row], weights[row]), RECENT_WEIGHT)
            track["embedded_at"] = memory.now
            track["withheld_until"] = -math.inf
            answers[index] = row
    return answers


@compiled_helper
def _find_candidates(
    track: Record, memory: CameraMemory, holders: Indices, is_embedded: bool, choices: Indices, distances: Floats
) -> None:
    """Measures how far a track is from its own identity. If that leaves a question, the few nearest others follow."""
    if not track["weight"]:
        return
    own = choices[0]
    mean = memory.recent[track["recent"]]
    is_plain = False
    if own >= 0:
        distances[0] = _distance(memory, mean, memory.templates[own])
        is_plain = distances[0] < _SAME and not (track["is_in_doubt"] or _is_young(memory, own))
    if is_plain or not is_embedded:
        return
    for row in range(len(memory.identities)):
        identity = memory.identities[row]
        if identity["id"] == NOBODY or row == own or identity["class_id"] != track["class_id"]:
            continue
        distance = _distance(memory, mean, memory.templates[row])
        if distance > _UNLIKE or not (holders[row] >= 0 or is_recent(memory, row)):
            continue
        slot = len(choices)
        while slot > 1 and (choices[slot - 1] < 0 or distances[slot - 1] > distance):
            slot -= 1
            if slot < _CANDIDATES:
                choices[slot + 1] = choices[slot]
                distances[slot + 1] = distances[slot]
            choices[slot] = row
            distances[slot] = distance


@compiled_helper
def _weigh(track: Record, memory: CameraMemory, choices: Indices, distances: Floats, worths: Floats) -> None:
    """Works out how much more speaks for a track being each of some identities than being someone new."""
    if track["misses"]:  # the claim of a lost track fades
        worths[0] = _PRIOR * max(1 - track["unseen_s"] / HORIZON_S, 0.0)
    elif track["weight"]:
        worths[0] = max(_PRIOR + _SAME - distances[0], 0.0)
    else:
        worths[0] = _PRIOR
    for slot in range(1, len(choices)):
        row = choices[slot]
        if row < 0:
            return
        prior = _place_prior(track, memory, row)
        worth = prior + _SAME - distances[slot]
        if worth <= 0 or (prior < _MARGIN and _has_look_alike(memory, choices, distances, slot)):
            continue
        # A duplicate is made of the track's own embeddings, so their likeness says nothing.
        is_duplicate = choices[0] >= 0 and _is_duplicate(memory, choices[0], row)
        worths[slot] = worth + worths[0] if is_duplicate else worth


@compiled_helper
def _place_prior(track: Record, memory: CameraMemory, row: int) -> float:
    """How much it speaks for an identity that this camera saw it near a track, and lately."""
    sighting = memory.sightings[row]
    if sighting["id"] != memory.identities[row]["id"]:
        return 0.0
    seconds = abs(memory.now - sighting["seen_at"])
    apart = math.hypot(track["value"][X] - sighting["x"], track["value"][Y] - sighting["y"])
    reach = track["value"][HEIGHT] * (_NEAR + _WANDERING * seconds)
    return _PRIOR * math.exp(-((apart / reach) ** 2) - seconds / _FADING_S)


@compiled_helper
def _has_look_alike(memory: CameraMemory, choices: Indices, distances: Floats, slot: int) -> bool:
    """Whether a track is about as like another person. Even one who is accounted for shows that looks prove little.

    Two identities that were never there at the same time may be one person twice.
    """
    identity = memory.identities[choices[slot]]
    for other in range(1, len(choices)):
        if other == slot or choices[other] < 0 or distances[other] > distances[slot] + _MARGIN:
            continue
        rival = memory.identities[choices[other]]
        if identity["first_seen"] <= rival["seen_at"] and rival["first_seen"] <= identity["seen_at"]:
            return True
    return False


@compiled_helper
def _is_young(memory: CameraMemory, row: int) -> bool:
    return bool(memory.identities[row]["weight"] < _YOUNG_WEIGHT)


@compiled_helper
def _is_duplicate(memory: CameraMemory, own: int, row: int) -> bool:
    """Whether an identity is young, and may continue an older one that had left this camera before it came."""
    first_seen = memory.identities[own]["first_seen"]
    other = memory.identities[row]
    sighting = memory.sightings[row]
    is_older = (other["first_seen"], other["id"]) < (first_seen, memory.identities[own]["id"])
    has_left = sighting["id"] != other["id"] or sighting["seen_at"] < first_seen
    return bool(_is_young(memory, own) and is_older and has_left)


@compiled_helper
def _judge_own(track: Record, memory: CameraMemory, choices: Indices, distances: Floats) -> bool:
    """Confirms a track's own identity, or takes it away. Returns whether the identity may learn from the track."""
    is_young = _is_young(memory, choices[0])
    is_unlike = track["is_in_doubt"] and distances[0] > _UNLIKE
    # A young template may show only the part that first came into view, so it gives way to an unbroken track.
    if is_unlike and (track["is_withheld"] or not is_young):
        if track["weight"] >= _VERDICT_WEIGHT:
            track["id"] = NEEDS_ID
        else:
            track["withheld_until"] = memory.now + WITHHELD_S
        return False
    is_confirmed = is_unlike or choices[1] < 0 or distances[0] + _MARGIN / 2 < distances[1]
    if is_confirmed and track["weight"] >= (_VERDICT_WEIGHT if is_young else RECENT_WEIGHT):
        track["is_in_doubt"] = False
    return bool(not track["is_in_doubt"] and (is_confirmed or is_young))


@compiled_helper
def _enrol(track: Record, memory: CameraMemory) -> int:
    """Gives a track's id a free row of the gallery, or else that of whoever was seen longest ago."""
    identities = memory.identities
    oldest = 0
    for row in range(len(identities)):
        if identities[row]["id"] == NOBODY:
            oldest = row
            break
        if identities[row]["seen_at"] < identities[oldest]["seen_at"]:
            oldest = row
    identity = identities[oldest]
    identity["id"] = track["id"]
    identity["class_id"] = track["class_id"]
    identity["first_seen"] = memory.now
    identity["weight"] = 0.0
    see(memory, oldest, track)
    track["is_in_doubt"] = False
    return oldest


@compiled_helper
def _teach(memory: CameraMemory, row: int, embedding: Vectors, weight: float, tracks: Records, owns: Indices) -> None:
    """Adds an embedding to an identity's template. Once for each, the others in view show how much people differ."""
    identity = memory.identities[row]
    if identity["weight"] < _VERDICT_WEIGHT <= identity["weight"] + weight:
        total = others = 0.0
        for index in range(len(tracks)):
            other = owns[index]
            is_in_view = other >= 0 and memory.identities[other]["id"] != NOBODY and not tracks[index]["misses"]
            if is_in_view and other != row:
                total += _distance(memory, embedding, memory.templates[other])
                others += 1
        if others:
            strangers = memory.strangers
            strangers[1] = min(strangers[1] + 1, _STRANGER_SAMPLES)
            strangers[0] = max(strangers[0] * (1 + (total / others - 1) / strangers[1]), _LEAST_STRANGER_DISTANCE)
    identity["weight"] = min(_add(memory.templates[row], identity["weight"], embedding, weight), TEMPLATE_WEIGHT)


@compiled_helper
def _distance(memory: CameraMemory, first: Vectors, second: Vectors) -> float:
    """How unlike two embeddings are: 0 for the same, and about 1 for two strangers, whatever the model."""
    return float((1 - _dot(first, second)) / memory.strangers[0])


@compiled_helper
def _add(mean: Vectors, mean_weight: float, embedding: Vectors, weight: float) -> float:
    """Moves a mean direction towards an embedding, and returns the weight of both."""
    for at in range(len(mean)):
        mean[at] = mean[at] * mean_weight + embedding[at] * weight
    _normalise(mean)
    return mean_weight + weight


@compiled_helper
def _normalise(vector: Vectors) -> bool:
    """Gives a vector the length 1, if it has a direction."""
    length = math.sqrt(_dot(vector, vector))
    if not 0 < length < math.inf:
        return False
    for at in range(len(vector)):
        vector[at] *= 1 / length
    return True


_in_any_order: Callable[..., Callable[[Vectors, Vectors], float]] = njit(fastmath={"reassoc"})


@_in_any_order  # which lets the processor add several products at once
def _dot(first: Vectors, second: Vectors) -> float:
    total = np.float32(0)
    for at in range(len(first)):
        total += first[at] * second[at]
    return float(total)
