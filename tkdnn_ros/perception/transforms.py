"""The tree of coordinate frames over time, by tf2's rules but with no ROS."""

import math
from functools import lru_cache, reduce
from typing import NamedTuple

from tkdnn_ros.errors import GeometryError, suggest
from tkdnn_ros.perception.moving_edge import Link, MovingEdge
from tkdnn_ros.perception.objects import Floats
from tkdnn_ros.perception.rigid import Rigid, compose, invert, to_matrix

MAX_FRAMES = 1000
"""Of static frames, and of moving ones. One more displaces the frame that has been silent for longest."""
MAX_SAMPLES = 100_000
"""Shared equally by the moving frames."""
MAX_NAME_LENGTH = 255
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


class TransformBuffer:
    """The static transforms, and the last 10 s of the moving ones. Threads must share it under their own lock."""

    def __init__(self) -> None:
        # Both are by child frame, in the order in which they were last heard of.
        self._static: dict[str, Link] = {}
        self._moving: dict[str, MovingEdge] = {}

    def add(self, transform: Transform, is_static: bool = False) -> None:
        """Stores a transform. Raises `GeometryError` for one that tf2 refuses too."""
        child, link = _checked(transform)
        self._static.pop(child, None)
        edge = self._moving.pop(child, None)
        if is_static:
            self._static[child] = link
        elif edge is None:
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

    def lookup(self, target: str, source: str, stamp_ns: int) -> Floats:
        """The 4 x 4 matrix that takes points from `source` to `target` at a stamp, or else a `GeometryError`.

        It never extrapolates, and unlike in tf2, a stamp of zero does not mean "latest".
        """
        target, source = target.removeprefix("/"), source.removeprefix("/")
        if not (target and source):
            raise GeometryError("unknown_frame", "a frame has no name. Make the sensor's driver set header.frame_id.")
        above_source, above_target = self._ancestors(source, stamp_ns), self._ancestors(target, stamp_ns)
        common = next((frame for frame in above_source if frame in above_target), None)
        if common is None:
            raise self._why_unconnected(above_target, above_source, stamp_ns)
        upwards = self._climb(above_source, common, stamp_ns)
        return to_matrix(compose(invert(self._climb(above_target, common, stamp_ns)), upwards))

    def _ancestors(self, frame: str, stamp_ns: int) -> list[str]:
        """The frame, its parent, and so on. In a loop, the list ends with the first frame to come again."""
        chain, seen = [frame], set()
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


@lru_cache(maxsize=16)  # a waiting picture asks again after every message, and the suggestion is slow
def _say_unknown(frame: str, known: frozenset[str]) -> str:
    hint = suggest(frame, sorted(known)) if known else "No transform has arrived at all."
    return f"no transform names the frame {frame!r}. Publish it on /tf or /tf_static, or correct the name. {hint}"


def _loop_error(chain: list[str]) -> GeometryError:
    loop = ", ".join(map(repr, chain[chain.index(chain[-1]) : -1][:10]))
    message = f"the frames {loop} are each other's parents. Stop publishing one of those transforms."
    return GeometryError("transform_loop", message)


def _checked(transform: Transform) -> tuple[str, Link]:
    """The child's name and its link, with the quaternion brought to unit length."""
    parent, child = transform.parent.removeprefix("/"), transform.child.removeprefix("/")
    (x, y, z), (i, j, k, w) = transform.translation, transform.rotation
    square = i * i + j * j + k * k + w * w
    if not (0 < len(parent) <= MAX_NAME_LENGTH and 0 < len(child) <= MAX_NAME_LENGTH):
        fault = f"has a frame name that is empty, or longer than {MAX_NAME_LENGTH} characters"
    elif parent == child:
        fault = "makes a frame its own parent"
    elif not math.isfinite(x + y + z + square):
        fault = "holds NaN or infinity"
    elif abs(square - 1) >= _UNIT_TOLERANCE:
        fault = f"has a quaternion of length {math.sqrt(square):.3g}, and not 1"
    else:
        length = math.sqrt(square)
        return child, Link(parent, (x, y, z, i / length, j / length, k / length, w / length))
    edge = f"from {parent[:MAX_NAME_LENGTH]!r} to {child[:MAX_NAME_LENGTH]!r}"
    raise GeometryError("bad_transform", f"the transform {edge} {fault}, so it is ignored. Correct its publisher.")
