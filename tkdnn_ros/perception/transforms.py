"""The tree of coordinate frames over time, by tf2's rules but with no ROS."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from tkdnn_ros.errors import GeometryError, suggest
from tkdnn_ros.perception.objects import Floats

Rigid = tuple[float, ...]
"""A translation x, y, z, and a unit quaternion x, y, z, w. For one motion at a time, floats are quicker than numpy."""

MAX_FRAMES = 1000
"""Of static frames, and of moving ones. One more displaces the frame that has been silent for longest."""
MAX_SAMPLES = 100_000
"""Shared equally by the moving frames."""
MAX_NAME_LENGTH = 255
HISTORY_NS = 10_000_000_000
MAX_LATENESS_NS = 1_000_000_000
"""A transform that is further than this behind the newest is a jump of the clock, and not a late message."""
_ANSWERS_KEPT = 256
_FARTHEST_M = 1e8  # more than any position on Earth
_UNIT_TOLERANCE = 0.01  # tf2's, for a quaternion's squared length
_IDENTITY: Rigid = (0, 0, 0, 0, 0, 0, 1)


class Transform(NamedTuple):
    """A `geometry_msgs/TransformStamped`, which takes points from the child frame to the parent."""

    parent: str
    child: str
    stamp_ns: int
    translation: tuple[float, float, float]
    rotation: tuple[float, float, float, float]
    """A quaternion: x, y, z, w."""


class Link(NamedTuple):
    """Where a frame is in its parent."""

    parent: str
    motion: Rigid


class Relative(NamedTuple):
    """Another frame of a frame's tree."""

    name: str
    pose: Floats
    """Takes its points into the frame whose relative it is."""
    is_parent: bool
    is_descendant: bool


class TransformBuffer:
    """The static transforms, and the last 10 s of the moving ones. Threads must share it under their own lock."""

    def __init__(self) -> None:
        # Both are by child frame, in the order in which they were last heard of.
        self._static: dict[str, Link] = {}
        self._moving: dict[str, MovingEdge] = {}
        self._answers: dict[tuple[str, str, int], Floats] = {}
        """Of late, since a frame's tracks, camera and scan ask the same. A newer transform changes none of them."""
        self.revision = 0
        """Rises when a frame is new, or a static transform changes."""

    def add(self, transform: Transform, is_static: bool = False) -> None:
        """Stores a transform. Raises `GeometryError` for one that tf2 refuses too."""
        child, link = _checked(transform)
        old_link = self._static.pop(child, None)
        edge = self._moving.pop(child, None)
        if is_static or edge is None or not edge.is_continued_by(transform.stamp_ns):
            self._answers.clear()
        if is_static:
            self._static[child] = link
            self.revision += link != old_link
        elif edge is None:
            self.revision += 1
            self._moving[child] = MovingEdge(child, transform.stamp_ns, link)
        else:
            self._moving[child] = edge
            edge.add(transform.stamp_ns, link, MAX_SAMPLES // len(self._moving))
        frames = self._static if is_static else self._moving
        if len(frames) > MAX_FRAMES:
            del frames[next(iter(frames))]

    def clear(self) -> None:
        """Forgets the moving transforms. The static ones stay, since they are not sent again."""
        self._moving.clear()
        self._answers.clear()
        self.revision += 1

    def lookup(self, target: str, source: str, stamp_ns: int) -> Floats:
        """The 4 x 4 matrix that takes points from `source` to `target` at a stamp, or else a `GeometryError`.

        It never extrapolates, and unlike in tf2, a stamp of zero does not mean "latest".
        """
        question = target, source, stamp_ns
        answer = self._answers.get(question)
        if answer is None:
            if len(self._answers) >= _ANSWERS_KEPT:
                self._answers.clear()
            answer = self._answers[question] = self._look_up(*question)
        return answer.copy()

    def _look_up(self, target: str, source: str, stamp_ns: int) -> Floats:
        target = target.removeprefix("/")
        source = source.removeprefix("/")
        if not (target and source):
            raise GeometryError("unknown_frame", "a frame has no name. Make the sensor's driver set header.frame_id.")
        above_source = self.ancestors(source, stamp_ns)
        above_target = self.ancestors(target, stamp_ns)
        common = next((frame for frame in above_source if frame in above_target), None)
        if common is None:
            raise self._why_unconnected(above_target, above_source, stamp_ns)
        upwards = self._climb(above_source, common, stamp_ns)
        if common == target:
            return to_matrix(upwards)
        return to_matrix(compose(invert(self._climb(above_target, common, stamp_ns)), upwards))

    def relatives(self, frame: str) -> list[Relative]:
        """All other frames of a frame's tree, where their newest transforms put them."""
        neighbours = defaultdict(list)
        links = self._static | {child: edge.newest for child, edge in self._moving.items()}
        for child, link in links.items():
            neighbours[link.parent].append((child, link.motion, True))
            neighbours[child].append((link.parent, invert(link.motion), False))
        frame = frame.removeprefix("/")
        found = []
        seen = {frame}
        queue = [(frame, _IDENTITY, True)]
        for name, motion, is_below in queue:
            for other, step, is_child in neighbours[name]:
                if other not in seen:
                    seen.add(other)
                    place = compose(motion, step)
                    is_descendant = is_below and is_child
                    queue.append((other, place, is_descendant))
                    found.append(Relative(other, to_matrix(place), name == frame and not is_child, is_descendant))
        return found

    def ancestors(self, frame: str, stamp_ns: int) -> list[str]:
        """The frame, its parent, and so on. In a loop, the list ends with the first frame to come again."""
        chain = [frame]
        seen = set()
        while frame not in seen:
            seen.add(frame)
            if frame in self._static:
                frame = self._static[frame].parent
            elif frame in self._moving:
                frame = self._moving[frame].parent_at(stamp_ns)
            else:
                break
            chain.append(frame)
        return chain

    def _climb(self, chain: list[str], top: str, stamp_ns: int) -> Rigid:
        """The motion that takes points from the first frame of a chain to its ancestor `top`."""
        children = chain[: chain.index(top)]
        if chain[-1] in children:
            raise _loop_error(chain)
        motions = [
            self._static[child].motion if child in self._static else self._moving[child].motion_at(stamp_ns)
            for child in reversed(children)
        ]
        return reduce(compose, motions) if motions else _IDENTITY

    def _why_unconnected(self, above_target: list[str], above_source: list[str], stamp_ns: int) -> GeometryError:
        known = {*self._static, *(link.parent for link in self._static.values())}
        known |= {*self._moving, *(edge.parent_at(stamp_ns) for edge in self._moving.values())}
        for chain in (above_target, above_source):
            if chain[-1] in chain[:-1]:
                return _loop_error(chain)
            if chain[0] not in known:
                return GeometryError("unknown_frame", _say_unknown(chain[0], frozenset(known)), is_pending=True)
        return GeometryError(
            "unconnected_frames",
            f"{above_target[0]!r} is in the tree of {above_target[-1]!r}, but {above_source[0]!r} is in the tree of "
            f"{above_source[-1]!r}. Publish a transform that joins the two, such as the sensor's place on the robot.",
            is_pending=True,
        )


class MovingEdge:
    """A frame's links, by stamp. A jump of the clock is believed only when the next stamp bears it out."""

    def __init__(self, child: str, stamp_ns: int, link: Link) -> None:
        self._child = child
        self._stamps = [stamp_ns]
        self._links = [link]
        self._stray: tuple[int, Link] | None = None
        self._interpolated: tuple[int, Rigid] | None = None
        """The last answer, since a frame's camera, ground and scan all ask about one stamp."""

    @property
    def newest(self) -> Link:
        """The link with the latest stamp."""
        return self._links[-1]

    def is_continued_by(self, stamp_ns: int) -> bool:
        """Whether a link with this stamp would only follow the newest."""
        return 0 < stamp_ns - self._stamps[-1] <= HISTORY_NS

    def add(self, stamp_ns: int, link: Link, max_samples: int) -> None:
        """Stores a link, in place of any with the same stamp, and forgets the oldest."""
        stamps = self._stamps
        links = self._links
        self._interpolated = None
        stray = self._stray
        self._stray = None
        if not _follows(stamp_ns, stamps[-1]):
            if stray is None:
                self._stray = stamp_ns, link
                return
            if _follows(stamp_ns, stray[0]):
                self._resume_at(*stray)
            else:
                self._resume_at(stamp_ns, link)
        if stamp_ns > stamps[-1]:
            stamps.append(stamp_ns)
            links.append(link)
        else:
            place = slice(bisect_left(stamps, stamp_ns), bisect_right(stamps, stamp_ns))
            stamps[place] = [stamp_ns]
            links[place] = [link]
        expired = max(bisect_left(stamps, stamps[-1] - HISTORY_NS), len(stamps) - max_samples)
        del stamps[:expired], links[:expired]

    def _resume_at(self, stamp_ns: int, link: Link) -> None:
        """Makes this the newest link."""
        future = slice(bisect_left(self._stamps, stamp_ns), None)
        self._stamps[future] = [stamp_ns]
        self._links[future] = [link]

    def parent_at(self, stamp_ns: int) -> str:
        """The frame's parent at a stamp, or the nearest that is known."""
        return self._links[max(bisect_right(self._stamps, stamp_ns) - 1, 0)].parent

    def motion_at(self, stamp_ns: int) -> Rigid:
        """Where the frame is in `parent_at(stamp_ns)`. Raises `GeometryError` outside the history."""
        if self._interpolated and self._interpolated[0] == stamp_ns:
            return self._interpolated[1]
        stamps = self._stamps
        if not stamps[0] <= stamp_ns <= stamps[-1]:
            raise self._outside(stamp_ns)
        index = bisect_right(stamps, stamp_ns) - 1
        before = self._links[index]
        if stamps[index] == stamp_ns or (after := self._links[index + 1]).parent != before.parent:
            return before.motion
        share = (stamp_ns - stamps[index]) / (stamps[index + 1] - stamps[index])
        self._interpolated = stamp_ns, interpolate(before.motion, after.motion, share)
        return self._interpolated[1]

    def _outside(self, stamp_ns: int) -> GeometryError:
        edge = f"transform from {self.parent_at(stamp_ns)!r} to {self._child!r}"
        clocks = "the camera and the transform's publisher use the same clock (use_sim_time)"
        if stamp_ns > self._stamps[-1]:
            return GeometryError(
                "transform_late",
                f"the stamp is {(stamp_ns - self._stamps[-1]) / 1e9:.3f} s newer than the newest {edge}. Check that "
                f"it is still published, and that {clocks}. A transform that never changes belongs on /tf_static.",
                is_pending=True,
            )
        return GeometryError(
            "stamp_too_old",
            f"the stamp is {(self._stamps[0] - stamp_ns) / 1e9:.3f} s older than the oldest {edge} that is kept. "
            f"If this goes on after the start, check that {clocks}.",
            is_pending=self._stray is not None and self._stray[0] <= stamp_ns,
        )


def _follows(stamp_ns: int, newest_ns: int) -> bool:
    return -MAX_LATENESS_NS <= stamp_ns - newest_ns <= HISTORY_NS


@lru_cache(maxsize=16)  # a waiting image asks again after every message, and the suggestion is slow
def _say_unknown(frame: str, known: frozenset[str]) -> str:
    hint = suggest(frame, sorted(known)) if known else "No transform has arrived at all."
    return f"no transform names the frame {frame!r}. Publish it on /tf or /tf_static, or correct the name. {hint}"


def _loop_error(chain: list[str]) -> GeometryError:
    loop = ", ".join(map(repr, chain[chain.index(chain[-1]) : -1][:10]))
    message = f"the frames {loop} are each other's parents. Stop publishing one of those transforms."
    return GeometryError("transform_loop", message)


def _checked(transform: Transform) -> tuple[str, Link]:
    """The child's name and its link, with the quaternion brought to unit length."""
    parent = transform.parent.removeprefix("/")
    child = transform.child.removeprefix("/")
    x, y, z = transform.translation
    i, j, k, w = transform.rotation
    square = i * i + j * j + k * k + w * w
    if not (0 < len(parent) <= MAX_NAME_LENGTH and 0 < len(child) <= MAX_NAME_LENGTH):
        fault = f"has a frame name that is empty, or longer than {MAX_NAME_LENGTH} characters"
    elif parent == child:
        fault = "makes a frame its own parent"
    elif not math.isfinite(x + y + z + square):
        fault = "holds NaN or infinity"
    elif max(abs(x), abs(y), abs(z)) > _FARTHEST_M:
        fault = f"has a translation of over {_FARTHEST_M:g} m"
    elif abs(square - 1) >= _UNIT_TOLERANCE:
        fault = f"has a quaternion of length {math.sqrt(square):.3g}, and not 1"
    else:
        length = math.sqrt(square)
        return child, Link(parent, (x, y, z, i / length, j / length, k / length, w / length))
    edge = f"from {parent[:MAX_NAME_LENGTH]!r} to {child[:MAX_NAME_LENGTH]!r}"
    raise GeometryError("bad_transform", f"the transform {edge} {fault}, so it is ignored. Correct its publisher.")


def interpolate(first: Rigid, second: Rigid, share: float) -> Rigid:
    """The motion `share` of the way from `first` to `second`, along a straight line and the shorter arc."""
    ax, ay, az, ai, aj, ak, aw = first
    bx, by, bz, bi, bj, bk, bw = second
    cosine = ai * bi + aj * bj + ak * bk + aw * bw
    of_a = 1 - share
    of_b = share
    if abs(cosine) < 1 - 1e-12:
        angle = math.acos(abs(cosine))
        of_a = math.sin(of_a * angle) / math.sin(angle)
        of_b = math.sin(of_b * angle) / math.sin(angle)
    of_b = math.copysign(of_b, cosine)  # a quaternion and its negative are the same rotation
    return (
        *(ax + (bx - ax) * share, ay + (by - ay) * share, az + (bz - az) * share),
        *(of_a * ai + of_b * bi, of_a * aj + of_b * bj, of_a * ak + of_b * bk, of_a * aw + of_b * bw),
    )


def compose(outer: Rigid, inner: Rigid) -> Rigid:
    """The motion that applies `inner`, and then `outer`."""
    ax, ay, az, ai, aj, ak, aw = outer
    x, y, z, bi, bj, bk, bw = inner
    cross_x = 2 * (aj * z - ak * y)
    cross_y = 2 * (ak * x - ai * z)
    cross_z = 2 * (ai * y - aj * x)
    return (
        ax + x + aw * cross_x + aj * cross_z - ak * cross_y,
        ay + y + aw * cross_y + ak * cross_x - ai * cross_z,
        az + z + aw * cross_z + ai * cross_y - aj * cross_x,
        aw * bi + ai * bw + aj * bk - ak * bj,
        aw * bj + aj * bw + ak * bi - ai * bk,
        aw * bk + ak * bw + ai * bj - aj * bi,
        aw * bw - ai * bi - aj * bj - ak * bk,
    )


def invert(motion: Rigid) -> Rigid:
    """The motion that undoes this one."""
    x, y, z, i, j, k, w = motion
    return compose((0, 0, 0, -i, -j, -k, w), (-x, -y, -z, 0, 0, 0, 1))


def to_matrix(motion: Rigid) -> Floats:
    """The motion as a 4 x 4 matrix."""
    x, y, z, i, j, k, w = motion
    rows = (
        *(1 - 2 * (j * j + k * k), 2 * (i * j - k * w), 2 * (i * k + j * w), x),
        *(2 * (i * j + k * w), 1 - 2 * (i * i + k * k), 2 * (j * k - i * w), y),
        *(2 * (i * k - j * w), 2 * (j * k + i * w), 1 - 2 * (i * i + j * j), z),
        *(0.0, 0.0, 0.0, 1.0),
    )
    return np.array(rows, np.float64).reshape(4, 4)
