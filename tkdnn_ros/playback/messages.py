"""Chooses what is played of a bag, and in which order: its cameras, and the geometry that places boxes in metres."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple

from tkdnn_ros.bags.cameras import depth_topics, legal_name
from tkdnn_ros.bags.frames import BagFrames
from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.storage import Message
from tkdnn_ros.bags.video import image_messages
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.messages.cameras import GEOMETRY_TIMEOUT_S, TF, TF_STATIC, Camera, GeometryTopic
from tkdnn_ros.messages.topics import CAMERA_INFO, CLOUD, TRANSFORMS
from tkdnn_ros.pipeline.outputs import OUTPUTS

_LEAD_NS = 10**9  # the first frames need the geometry just before them


class PlaybackMessage(NamedTuple):
    """One message to publish."""

    source: Camera | GeometryTopic
    time_ns: int
    data: Any
    """The message, or its CDR bytes."""


def geometry_topics(bag: Bag, cameras: Mapping[Camera, Camera], detector: str) -> dict[str, GeometryTopic]:
    """The bag's transforms, CameraInfo, depth and clouds as they are published, by their recorded topics."""
    depth = depth_topics(bag)
    taken = {camera.topic for camera in cameras}
    found = {
        name: GeometryTopic("/" + legal_name(name), topic.type)
        for name, topic in bag.topics.items()
        if topic.count and (topic.type in (TRANSFORMS, CAMERA_INFO, CLOUD) or name in depth)
        if name not in taken and not _is_result(bag, name, detector)
    }
    for source in (TF, TF_STATIC):  # a robot in a namespace often remaps these into it
        if source not in found.values() and (remapped := detector.rpartition("/")[0] + source.topic) in found:
            found[remapped] = source
    return found


def is_static(source: GeometryTopic) -> bool:
    """Whether a topic holds transforms that never change."""
    return source.type == TRANSFORMS and source.topic.endswith(TF_STATIC.topic)


def playback_messages(
    bag: Bag, cameras: Mapping[Camera, Camera], geometry: Mapping[str, GeometryTopic], in_step: bool
) -> Iterator[PlaybackMessage]:
    """The good messages, from just before the first frame. Older static transforms and CameraInfo come at the start."""
    frames = {recorded.topic: camera for recorded, camera in cameras.items()}
    first = next(bag.messages(frames), None) if geometry else None
    start_ns = first.time_ns - _LEAD_NS if first else 0
    lasting = {name for name, source in geometry.items() if is_static(source) or source.type == CAMERA_INFO}
    # Decoding images at the bag's own pace would take time from the detector that is being watched.
    messages = _in_step(bag, list(cameras), list(geometry)) if in_step else image_messages(bag, [*frames, *geometry])
    for message in messages:
        if message.time_ns >= start_ns or message.topic in frames or message.topic in lasting:
            with suppress(BadFrameError):
                message.decode()
                source = frames.get(message.topic) or geometry[message.topic]
                yield PlaybackMessage(source, max(message.time_ns, start_ns), bytes(message.cdr()))


def _in_step(bag: Bag, cameras: list[Camera], geometry: list[str]) -> Iterator[Message]:
    """The frames that will get a result, each after all the geometry that a detector would wait for.

    The next frame waits for this one's result, and so would a transform that was left in its place behind it.
    """
    with closing(BagFrames(bag, cameras, keep_data=True)) as frames, bag.reopened() as again:
        others = again.messages(geometry) if geometry else iter(())
        upcoming = next(others, None)
        for frame in frames:
            while upcoming and upcoming.time_ns <= frame.message.time_ns + round(GEOMETRY_TIMEOUT_S * 1e9):
                yield upcoming
                upcoming = next(others, None)
            yield frame.message


def _is_result(bag: Bag, topic: str, detector: str) -> bool:
    """Whether a detector published it, so that it would mix with the new results."""
    parent, _, name = topic.rpartition("/")
    if name in ("depth", "camera_info") and not topic.startswith(detector + "/"):
        return False  # another node's depth model can range this one's objects
    is_beside_results = any(f"{parent}/{each}" in bag.topics for each in ("objects", "detections", "label_info"))
    return is_beside_results and any(output.name == name for output in OUTPUTS)
