"""Whether two runs told a planner the same.

Objects must have the same places, sizes, headings and velocities. Obstacles are compared as seen from above.
A share of points would hide a post beside a wall. So the points that only one run has are grouped into regions, and a
region counts whatever its size: by how many messages have one, and by how long one stays.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from tkdnn_ros.bags.results_reader import Floats, ObjectList, ObstacleCloud
from tkdnn_ros.images.masks import Flags
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.tools.compare.boxes import LATE_DETECTIONS, IdMatches, TimelinePoint
from tkdnn_ros.tools.compare.pairing import FrameStamps, MessagePair
from tkdnn_ros.tools.compare.tolerances import Tolerances

UNKNOWN = "unknown"
"""The class of an object that no box explains."""
REACH_M = 2.0
"""A thing this far beyond the tolerance is taken for another one."""
_SIZE_FLOOR_M = 0.1
"""A side may always change by this much, which is one cell of the points that it is measured on."""
_OBLONG_RATIO = 1.5
_OBLONG_EXCESS_M = 0.3
"""Only a footprint that is longer than it is wide, by that ratio and by this much, has a heading to speak of."""
_SPEED_SHARE = 0.1
"""A velocity may change by this share of the speed, on top of its tolerance."""

_WORST_MESSAGES = 4
_WORST_APART_S = 1.0
_MIN_POINTS = 4
"""A region with fewer is noise at the edge of the height band. Nav2's collision monitor passes over it too."""
_REGION_CELL_M = 0.2
"""Points in cells of this size that touch are one region."""
_FRINGE = 2
"""Points within this many tolerances of the other run's are its fringe."""
_STRIDE_M = 1.0
"""A region this near to one of the message before is the same thing, which may have moved."""
_MIN_TOLERANCE_M = 0.001
_FARTHEST_M = 1e7  # keeps the cells' numbers within 64 bits, whatever a bag holds


@dataclass
class ObjectCounts:
    """What became of some objects. Each counts once in every pair of messages."""

    same: int = 0
    """In the same place."""
    displaced: int = 0
    missed: int = 0
    extra: int = 0
    resized: int = 0
    oblong: int = 0
    """The pairs whose headings were compared."""
    turned: int = 0
    moving: int = 0
    """The pairs that move in either bag."""
    velocity_changed: int = 0

    @property
    def paired(self) -> int:
        """How many have a partner."""
        return self.same + self.displaced

    @property
    def changed(self) -> int:
        """How many are displaced, or are in one bag only."""
        return self.displaced + self.missed + self.extra


@dataclass
class ObjectComparison(ObjectCounts):
    """What became of all objects."""

    classes: dict[str, ObjectCounts] = field(default_factory=lambda: defaultdict(ObjectCounts))
    farthest_m: float = 0.0
    """The largest distance between an object and its partner."""
    other_frames: tuple[str, str] | None = None
    """The coordinate frames of the two bags, if they differ."""
    ids: IdMatches = field(default_factory=IdMatches)

    def count(self, class_name: str, name: str) -> None:
        """Adds one to a field of `ObjectCounts`, for the class and for the whole."""
        for counts in (self, self.classes[coco_spelling(class_name)]):
            setattr(counts, name, getattr(counts, name) + 1)

    def of_classes(self, names: Iterable[str]) -> ObjectCounts:
        """The sum over these classes."""
        total: Counter[str] = Counter()
        for name in names:
            total.update(vars(self.classes[name]))
        return ObjectCounts(**total)


class ObjectMatch(NamedTuple):
    """An object and its partner, by their rows."""

    metres: float
    reference: int
    candidate: int


def compare_objects(
    reference: Sequence[ObjectList],
    candidate: Sequence[ObjectList],
    pairs: Iterable[MessagePair],
    tolerances: Tolerances,
) -> ObjectComparison:
    """Compares the paired lists. One that lies between two of the other bag is held to the one that it is more like."""
    found = ObjectComparison()
    velocity_changes: Counter[str] = Counter()
    for pair in pairs:
        choices = [(reference[ours], candidate[theirs]) for ours, theirs in product(pair.reference, pair.candidate)]
        ours, theirs, matches = _most_alike(choices, tolerances.position_tolerance)
        if ours.frame_id != theirs.frame_id:
            found.other_frames = (ours.frame_id, theirs.frame_id)
            continue
        for row in set(range(len(ours))) - {match.reference for match in matches}:
            found.count(ours.class_name[row], "missed")
        for row in set(range(len(theirs))) - {match.candidate for match in matches}:
            found.count(theirs.class_name[row], "extra")
        for match in matches:
            object_id = ours.ids[match.reference]
            found.farthest_m = max(found.farthest_m, match.metres)
            found.ids.add(object_id, theirs.ids[match.candidate])
            for name in _findings(ours, theirs, match, tolerances):
                if name == "velocity_changed":
                    velocity_changes[object_id] += 1
                    if velocity_changes[object_id] <= LATE_DETECTIONS:
                        continue
                found.count(ours.class_name[match.reference], name)
    return found


def match_objects(reference: ObjectList, candidate: ObjectList, tolerance_m: float) -> list[ObjectMatch]:
    """Pairs the objects of one class, the nearest first, once the reference's have moved on to the candidate's time."""
    our_classes = np.array([*map(coco_spelling, reference.class_name)], object)
    their_classes = np.array([*map(coco_spelling, candidate.class_name)], object)
    with np.errstate(all="ignore"):  # a position that is not finite finds no partner
        position = reference.position
        if reference.velocity is not None:
            position = position + np.nan_to_num(reference.velocity) * ((candidate.stamp_ns - reference.stamp_ns) / 1e9)
        metres = np.linalg.norm(position[:, None] - candidate.position, axis=2)
    rows, columns = np.nonzero((our_classes[:, None] == their_classes) & (metres <= tolerance_m + REACH_M))
    matches: dict[int, ObjectMatch] = {}
    taken = set()
    for match in sorted(map(ObjectMatch, metres[rows, columns].tolist(), rows.tolist(), columns.tolist())):
        if match.reference not in matches and match.candidate not in taken:
            matches[match.reference] = match
            taken.add(match.candidate)
    return list(matches.values())


def _most_alike(
    choices: list[tuple[ObjectList, ObjectList]], tolerance_m: float
) -> tuple[ObjectList, ObjectList, list[ObjectMatch]]:
    """The first pair of lists with the fewest changes, and its matches."""
    matched = []
    changes = []
    for ours, theirs in choices:
        matches = match_objects(ours, theirs, tolerance_m)
        matched.append((ours, theirs, matches))
        changes.append(len(ours) + len(theirs) - 2 * sum(match.metres <= tolerance_m for match in matches))
    return matched[changes.index(min(changes))]


def _findings(ours: ObjectList, theirs: ObjectList, match: ObjectMatch, tolerances: Tolerances) -> Iterable[str]:
    """The fields of `ObjectCounts` that one pair adds to. Each test is written so that NaN is a change."""
    yield "same" if match.metres <= tolerances.position_tolerance else "displaced"

    our_size, our_heading = _along_longer_side(ours, match.reference)
    their_size, their_heading = _along_longer_side(theirs, match.candidate)
    allowed = np.maximum(_SIZE_FLOOR_M, tolerances.size_tolerance * np.minimum(our_size, their_size))
    if not (abs(our_size - their_size) <= allowed).all():
        yield "resized"

    if _is_oblong(our_size) and _is_oblong(their_size):
        yield "oblong"
        turn = (their_heading - our_heading + 90) % 180 - 90
        if not abs(turn) <= tolerances.heading_tolerance:
            yield "turned"

    if ours.velocity is not None and theirs.velocity is not None:
        velocities = np.array([ours.velocity[match.reference], theirs.velocity[match.candidate]])
        speed = np.linalg.norm(velocities, axis=1).max()
        change = np.linalg.norm(velocities[0] - velocities[1])
        has_changed = not change <= tolerances.velocity_tolerance + _SPEED_SHARE * speed
        if has_changed or speed > tolerances.velocity_tolerance:
            yield "moving"
        if has_changed:
            yield "velocity_changed"


def _along_longer_side(objects: ObjectList, row: int) -> tuple[Floats, float]:
    """An object's size with the longer side first, and that side's direction in degrees. Either may be its length."""
    length, width, height = objects.size[row]
    heading = float(np.degrees(objects.heading[row]))
    if width > length:
        return np.array([width, length, height]), heading + 90
    return objects.size[row], heading


def _is_oblong(size: Floats) -> bool:
    return size[0] >= max(_OBLONG_RATIO * size[1], size[1] + _OBLONG_EXCESS_M)


@dataclass
class ObstacleChanges:
    """The obstacles that only one of the two runs has."""

    points: int = 0
    """All points of that run, in the messages that were compared."""
    unmatched_points: int = 0
    """Those with no point of the other run nearby, even if they are excused."""
    messages: int = 0
    """How many messages have such an obstacle."""
    longest_s: float = 0.0
    """The longest that one stayed."""
    longest_from_s: float = 0.0
    """When that began, from the start of the reference."""
    longest_at: tuple[float, float] | None = None
    """Its x and y at the end."""


class ObstacleView(NamedTuple):
    """One pair of messages, for the report."""

    seconds: float
    frame_id: str
    reference: Floats
    """N x 2: all of the reference's points."""
    lost: Floats
    extra: Floats


@dataclass
class ObstacleComparison:
    """What became of the obstacles."""

    compared: int = 0
    """Pairs of messages."""
    lost: ObstacleChanges = field(default_factory=ObstacleChanges)
    extra: ObstacleChanges = field(default_factory=ObstacleChanges)
    cleared: list[float] = field(default_factory=list)
    """The time of each message in which the candidate has nothing even near most of the reference's points."""
    other_frames: tuple[str, str] | None = None
    """The coordinate frames of the two bags, if they differ."""
    timeline: list[TimelinePoint] = field(default_factory=list)
    worst: list[ObstacleView] = field(default_factory=list)


class ObstacleMessage(NamedTuple):
    """One cloud of a bag, which is read when it is needed, and the objects that were published with it."""

    stamp_ns: int
    load: Callable[[], ObstacleCloud]
    objects: ObjectList | None


def compare_obstacles(
    reference: Sequence[ObstacleMessage],
    candidate: Sequence[ObstacleMessage],
    pairs: Sequence[MessagePair],
    frames: FrameStamps,
    threshold: float,
    tolerances: Tolerances,
    progress: Callable[[int], None],
) -> ObstacleComparison:
    """Compares the paired clouds. `threshold` is the lower of the two detectors'."""
    found = ObstacleComparison()
    lost_regions = _RegionTracker(found.lost, frames)
    extra_regions = _RegionTracker(found.extra, frames)
    our_cloud = lru_cache(4)(lambda number: _Cloud(reference[number]))
    their_cloud = lru_cache(4)(lambda number: _Cloud(candidate[number]))
    faint_score = threshold + tolerances.score_tolerance
    for done, pair in enumerate(pairs, 1):
        progress(done)
        ours = [our_cloud(number) for number in pair.reference]
        theirs = [their_cloud(number) for number in pair.candidate]
        if ours[0].frame_id != theirs[0].frame_id:
            found.other_frames = (ours[0].frame_id, theirs[0].frame_id)
            continue
        found.compared += 1
        seconds = frames.seconds(pair.stamp_ns)
        tolerance_m = max(tolerances.position_tolerance, _MIN_TOLERANCE_M) + _travel_m(ours[0], theirs[0])
        lost = _difference(ours, theirs, tolerance_m, faint_score, found.lost)
        extra = _difference(theirs, ours, tolerance_m, faint_score, found.extra)
        lost_points, has_lost = lost_regions.follow(lost, pair.stamp_ns)
        extra_points, has_extra = extra_regions.follow(extra, pair.stamp_ns)
        # A box at the threshold gives a footprint at once, and no object to say where. It can excuse only a brief one.
        if not frames.has_borderline_box(pair.stamp_ns):
            found.lost.messages += has_lost
            found.extra.messages += has_extra
            if _is_cleared(lost.points, ours[0], theirs[0], tolerance_m):
                found.cleared.append(seconds)
        changes = {"missed": int(len(lost_points) > 0), "extra": int(len(extra_points) > 0)}
        found.timeline.append(TimelinePoint(seconds, changes))
        if any(changes.values()):
            view = ObstacleView(seconds, ours[0].frame_id, ours[0].points, lost_points, extra_points)
            found.worst = _with_view(found.worst, view)
    return found


def _with_view(worst: list[ObstacleView], view: ObstacleView) -> list[ObstacleView]:
    """The worst views, by their lost points and then their extra ones. Of those at about one time, one is kept."""
    kept: list[ObstacleView] = []
    for each in sorted([*worst, view], key=lambda each: (-len(each.lost), -len(each.extra))):
        if all(abs(each.seconds - other.seconds) >= _WORST_APART_S for other in kept):
            kept.append(each)
    return kept[:_WORST_MESSAGES]


class _Cloud:
    """One message's points, with the indices that find their neighbours."""

    def __init__(self, message: ObstacleMessage) -> None:
        cloud = message.load()
        self.stamp_ns = cloud.stamp_ns
        self.frame_id = cloud.frame_id
        self.points = cloud.points.clip(-_FARTHEST_M, _FARTHEST_M).astype(float)
        self.objects = message.objects

    def is_near(self, points: Floats, distance_m: float) -> Flags:
        """Which of the points have one of this cloud within the distance."""
        if np.array_equal(points, self.points):
            return np.ones(len(points), bool)
        if not len(points) or not len(self.points):
            return np.zeros(len(points), bool)
        # Points that share a cell with this diagonal are near. That leaves few for the tree, which is slower.
        side_m = distance_m / np.sqrt(2)
        taken = np.sort(_cell_numbers(self.points, side_m))
        cells = _cell_numbers(points, side_m)
        is_near = taken.take(taken.searchsorted(cells), mode="clip") == cells
        if not is_near.all():
            metres, _ = self._tree.query(points[~is_near], distance_upper_bound=distance_m)
            is_near[~is_near] = np.isfinite(metres)
        return is_near

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points, leafsize=64, balanced_tree=False, compact_nodes=False)


def _cell_numbers(points: Floats, side_m: float) -> NDArray[np.int64]:
    cells = np.floor(points / side_m).astype(np.int64)
    return (cells[:, 0] << 32) + cells[:, 1]


def _travel_m(ours: _Cloud, theirs: _Cloud) -> float:
    """How far the reference's fastest object goes between the two stamps."""
    if ours.stamp_ns == theirs.stamp_ns or ours.objects is None or ours.objects.velocity is None:
        return 0.0
    speeds = np.linalg.norm(ours.objects.velocity, axis=1)
    return float(speeds[np.isfinite(speeds)].max(initial=0)) * abs(ours.stamp_ns - theirs.stamp_ns) / 1e9


class _Difference(NamedTuple):
    """The points that only one run has."""

    points: Floats
    is_marginal: Flags
    """Those that count only if they stay: the fringe of what both runs have, and a footprint that has shifted."""


def _difference(
    own: list[_Cloud], others: list[_Cloud], tolerance_m: float, faint_score: float, changes: ObstacleChanges
) -> _Difference:
    """The points that all of one side's clouds have and none of the other's has, but for doubtful footprints."""
    points = own[0].points
    changes.points += len(points)
    for cloud in others:
        points = points[~cloud.is_near(points, tolerance_m)]
    for cloud in own[1:]:
        points = points[cloud.is_near(points, tolerance_m)]
    changes.unmatched_points += len(points)
    # A sensor's ring that grazes the edge of the height band comes and goes in patches, beside what stays of it.
    is_fringe = others[0].is_near(points, _FRINGE * tolerance_m)
    if len(points) < _MIN_POINTS or own[0].objects is None or others[0].objects is None:
        return _Difference(points, is_fringe)
    is_doubtful, is_shifted = _in_footprints(points, own[0].objects, others[0].objects, tolerance_m, faint_score)
    return _Difference(points[~is_doubtful], (is_fringe | is_shifted)[~is_doubtful])


def _in_footprints(
    points: Floats, own: ObjectList, other: ObjectList, tolerance_m: float, faint_score: float
) -> tuple[Flags, Flags]:
    """Which points are of a doubtful object, and which of one that the other run has elsewhere.

    Rounding can add or shift a doubtful one for good: it is at the threshold, or is in both runs and has a range that
    is less sure than the tolerance. The checks of objects judge both kinds.
    """
    partners = {match.reference: match.candidate for match in match_objects(own, other, tolerance_m)}
    is_doubtful = np.zeros(len(points), bool)
    is_shifted = np.zeros(len(points), bool)
    for row in range(len(own)):
        is_faint = own.score[row] <= faint_score and own.class_name[row] != UNKNOWN
        is_unsure = row in partners and own.position_std[row] >= tolerance_m
        inside = np.flatnonzero(_outside_by(points, own, row) <= tolerance_m / 2)
        if row in partners:  # the other run owes the points on its own outline
            inside = inside[abs(_outside_by(points[inside], other, partners[row])) > tolerance_m / 2]
            is_shifted[inside] = True
        if is_faint or is_unsure:
            is_doubtful[inside] = True
    return is_doubtful, is_shifted


def _outside_by(points: Floats, objects: ObjectList, row: int) -> Floats:
    """How far each point lies beyond the sides of an object's footprint. It is negative inside."""
    cosine = np.cos(objects.heading[row])
    sine = np.sin(objects.heading[row])
    local = (points - objects.position[row, :2]) @ np.array([[cosine, -sine], [sine, cosine]])
    return (abs(local) - objects.size[row, :2] / 2).max(axis=1)


def _is_cleared(lost: Floats, ours: _Cloud, theirs: _Cloud, tolerance_m: float) -> bool:
    """Whether most of the reference's points are gone, with nothing that could be the same things elsewhere."""
    most = max(_MIN_POINTS, len(ours.points) // 2 + 1)
    return len(lost) >= most and bool(np.count_nonzero(~theirs.is_near(lost, tolerance_m + REACH_M)) >= most)


class _RegionTracker:
    """Groups each message's unmatched points into regions, and notes how long a region stays."""

    def __init__(self, changes: ObstacleChanges, frames: FrameStamps) -> None:
        self._changes = changes
        self._frames = frames
        self._places: Floats = np.empty((0, 2))
        self._since_ns: NDArray[np.int64] = np.empty(0, np.int64)
        """For each of those places of the last message, the stamp at which its region began."""

    def follow(self, difference: _Difference, stamp_ns: int) -> tuple[Floats, bool]:
        """Takes the next message. Returns the points that are in a region, and whether the message counts for them."""
        points = difference.points
        if len(points) < _MIN_POINTS:
            self._places = points[:0]
            return points[:0], False
        _, firsts, cell_of_point = np.unique(
            _cell_numbers(points, _REGION_CELL_M), return_index=True, return_inverse=True
        )
        region_of_cell = _connect(np.floor(points[firsts] / _REGION_CELL_M))
        is_large = np.bincount(region_of_cell[cell_of_point]) >= _MIN_POINTS
        is_kept = is_large[region_of_cell]
        places = points[firsts[is_kept]]
        regions = region_of_cell[is_kept]

        since_ns = np.full(len(is_large), stamp_ns)
        if len(self._places) and len(places):
            metres, nearest = KDTree(self._places).query(places, distance_upper_bound=_STRIDE_M)
            goes_on = np.isfinite(metres)
            np.minimum.at(since_ns, regions[goes_on], self._since_ns[nearest[goes_on]])
        self._places = places
        self._since_ns = since_ns[regions]
        if len(places):
            self._note_oldest(stamp_ns)
        plain_points = np.bincount(region_of_cell[cell_of_point], weights=~difference.is_marginal)
        return points[is_kept[cell_of_point]], bool(plain_points.max() >= _MIN_POINTS)

    def _note_oldest(self, stamp_ns: int) -> None:
        oldest = self._since_ns.argmin()
        since_ns = int(self._since_ns[oldest])
        seconds = (stamp_ns - since_ns) / 1e9
        if self._changes.longest_at is None or seconds > self._changes.longest_s:
            x, y = self._places[oldest].tolist()
            self._changes.longest_s = seconds
            self._changes.longest_from_s = self._frames.seconds(since_ns)
            self._changes.longest_at = (x, y)


def _connect(cells: Floats) -> NDArray[np.int32]:
    """A number for each cell of a grid, which is the same for those that touch by a side or a corner."""
    first, second = KDTree(cells).query_pairs(1.5, output_type="ndarray").T
    links = coo_matrix((np.ones(len(first), bool), (first, second)), shape=(len(cells), len(cells)))
    return connected_components(links, directed=False)[1]
