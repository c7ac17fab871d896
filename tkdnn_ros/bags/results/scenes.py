"""What a planner was told, as a bag of results holds it: objects, their velocities, and obstacles."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.results.reader import best_hypothesis
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.messages.cameras import header_of
from tkdnn_ros.messages.topics import CLOUD, OBJECTS

Floats = NDArray[np.float64]
T = TypeVar("T")

SCENE_TYPES = {"objects": OBJECTS, "object_states": CLOUD, "obstacles": CLOUD}
"""The type of each topic that covers all cameras, by the last part of its name."""
_FIELD_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), start=1))  # as PointField numbers them


@dataclass(frozen=True, eq=False)
class ObjectList:
    """One message of `~/objects`, with a row for each object."""

    stamp_ns: int
    frame_id: str
    ids: list[str]
    class_name: list[str]
    score: Floats
    position: Floats
    """N x 3."""
    position_std: Floats
    """The standard deviation of the position as seen from above, in metres."""
    size: Floats
    """N x 3: the length along the heading, the width and the height."""
    heading: Floats
    velocity: Floats | None = None
    """N x 3, if the bag has the message of `~/object_states` too. NaN for an object which that message lacks."""

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, eq=False)
class ObjectStates:
    """One message of `~/object_states`."""

    stamp_ns: int
    velocity: dict[str, Floats]
    """By the object's id."""


@dataclass(frozen=True, eq=False)
class ObstacleCloud:
    """One message of `~/obstacles`, as seen from above."""

    stamp_ns: int
    frame_id: str
    points: NDArray[np.float32]
    """N x 2, all finite."""


class SceneReader:
    """Reads one node's topics of `SCENE_TYPES`. A message that cannot be read is noted as damage to the bag."""

    def __init__(self, bag: Bag, node: str) -> None:
        self._bag = bag
        self._node = node

    def has(self, name: str) -> bool:
        """Whether the bag has the topic with this last name, even with no message."""
        topic = self._bag.topics.get(f"{self._node}/{name}")
        return topic is not None and topic.type == SCENE_TYPES[name]

    def objects(self, is_chosen: Callable[[str], bool]) -> Iterator[ObjectList]:
        """The lists of objects, with only the classes whose names are chosen, and with no velocities."""
        return self._read("objects", lambda array: _object_list(array, is_chosen))

    def states(self) -> Iterator[ObjectStates]:
        """The objects' velocities."""
        return self._read("object_states", _object_states)

    def obstacles(self) -> Iterator[ObstacleCloud]:
        """The clouds of obstacles."""
        return self._read("obstacles", _obstacle_cloud)

    def _read(self, name: str, parse: Callable[[Any], T]) -> Iterator[T]:
        if not self.has(name):
            return
        for message in self._bag.messages({f"{self._node}/{name}"}):
            try:
                yield parse(message.decode())
            except BadFrameError as error:
                self._bag.warn(f"{self._bag.path}, {message.topic}: {error}", is_damage=True)


def with_velocities(lists: Sequence[ObjectList], states: Sequence[ObjectStates]) -> list[ObjectList]:
    """The lists, each with the velocities of the states that have its stamp, and its order within that stamp."""
    by_key = dict(zip(_keys(states), states, strict=True))
    unknown = np.full(3, np.nan)
    joined = []
    for key, objects in zip(_keys(lists), lists, strict=True):
        if key in by_key:
            rows = [by_key[key].velocity.get(each, unknown) for each in objects.ids]
            objects = replace(objects, velocity=np.reshape(rows, (-1, 3)))
        joined.append(objects)
    return joined


def _keys(messages: Sequence[ObjectList | ObjectStates]) -> Iterator[tuple[int, int]]:
    repeats: Counter[int] = Counter()
    for message in messages:
        yield message.stamp_ns, repeats[message.stamp_ns]
        repeats[message.stamp_ns] += 1


def _object_list(array: Any, is_chosen: Callable[[str], bool]) -> ObjectList:
    detections = [each for each in array.detections if is_chosen(best_hypothesis(each)[0])]
    hypotheses = [best_hypothesis(each) for each in detections]
    boxes = [each.bbox for each in detections]
    variances = [each.results[0].pose.covariance[[0, 7]].sum() if each.results else 0 for each in detections]
    x, y, z, w = _columns([box.center.orientation for box in boxes], "xyzw").T
    with np.errstate(all="ignore"):  # a bag can hold any number
        return ObjectList(
            stamp_ns=header_of(array).stamp_ns,
            frame_id=array.header.frame_id,
            ids=[each.id for each in detections],
            class_name=[name for name, _ in hypotheses],
            score=np.array([score for _, score in hypotheses], float),
            position=_columns([box.center.position for box in boxes], "xyz"),
            position_std=np.sqrt(np.array(variances, float)),
            size=_columns([box.size for box in boxes], "xyz"),
            heading=np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z)),
        )


def _columns(vectors: Sequence[Any], axes: str) -> Floats:
    return np.array([[getattr(vector, axis) for axis in axes] for vector in vectors], float).reshape(-1, len(axes))


def _object_states(cloud: Any) -> ObjectStates:
    ids, *axes = _cloud_fields(cloud, ("id", "vx", "vy", "vz"))
    velocities = np.column_stack(axes).astype(float)
    return ObjectStates(header_of(cloud).stamp_ns, dict(zip(map(str, ids.tolist()), velocities, strict=True)))


def _obstacle_cloud(cloud: Any) -> ObstacleCloud:
    x, y, z = _cloud_fields(cloud, ("x", "y", "z"))
    is_finite = np.isfinite(x) & np.isfinite(y) & np.isfinite(z)
    points = np.column_stack([x[is_finite], y[is_finite]]).astype(np.float32)
    return ObstacleCloud(header_of(cloud).stamp_ns, cloud.header.frame_id, points)


def _cloud_fields(cloud: Any, names: Sequence[str]) -> list[NDArray[Any]]:
    """A column for each of these fields. They go by name, since releases add fields."""
    fields = {field.name: field for field in cloud.fields}
    order = ">" if cloud.is_bigendian else "<"
    shape = (cloud.height, cloud.width)
    strides = (cloud.row_step, cloud.point_step)
    if 0 in shape:
        return [np.empty(0) for _ in names]
    problem = f"it is no whole cloud with the fields {', '.join(names)}."
    if cloud.height * cloud.width > len(cloud.data):
        raise BadFrameError(problem)
    try:
        return [
            np.ndarray(shape, order + _FIELD_TYPES[field.datatype], cloud.data, field.offset, strides).ravel()
            for field in (fields[name] for name in names)
        ]
    except (KeyError, ValueError, TypeError) as error:
        raise BadFrameError(problem) from error
