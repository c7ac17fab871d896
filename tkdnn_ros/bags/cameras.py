"""Which of a bag's topics are cameras, and what their results are called."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.storage import Message
from tkdnn_ros.bags.video import video_packet
from tkdnn_ros.errors import BadFrameError, TkdnnError, suggest
from tkdnn_ros.messages.cameras import Camera, is_depth, name_cameras
from tkdnn_ros.messages.topics import CAMERA_TYPES, IMAGE, MAP_ENCODINGS

log = logging.getLogger(__name__)

_MESSAGES_TO_PROBE = 200
_TRANSPORT = re.compile(r"(?<=\w)/(compressed|ffmpeg|foxglove)$")
"""What image_transport adds to the name of a camera's raw topic."""
_IMAGE_OF_DEPTH = re.compile(
    r"/(depth|disparity|aligned_depth_to_\w+)(_\d+|_registered)?/image(?!_color)[^/]*(/data)?$", re.I
)
_NEARLY_ALL = 0.9


def image_topics(bag: Bag) -> list[str]:
    """The topics that hold images or video. A detector's masks and maps are none."""
    return [topic for topic in _of_any_image(bag) if not _is_map(bag, topic)]


def depth_topics(bag: Bag) -> list[str]:
    """The topics that hold depth images."""
    topics = [topic for topic in _of_any_image(bag) if topic.endswith("/depth") or not _is_map(bag, topic)]
    first = _first_messages(bag, topics)
    return [topic for topic in topics if topic.endswith("/compressedDepth") or _holds_depth(first.get(topic))]


def find_cameras(bag: Bag, topics: Sequence[str] = (), names: Sequence[str] = ()) -> list[Camera]:
    """The given topics, or else every camera in the bag. They have the names that the node would give them."""
    available = image_topics(bag)
    if not available:
        raise TkdnnError(f"{bag.path} holds no images. Record an image topic. {bag.describe_topics()}")
    chosen = [_resolve(bag, topic, available) for topic in topics] or _distinct_cameras(bag, available)
    if len(set(chosen)) < len(chosen):
        raise TkdnnError(f"cameras names a topic twice: {', '.join(chosen)}. Name each once.")
    return name_cameras(chosen, names or _names(chosen))


def image_types(bag: Bag, topics: Sequence[str]) -> dict[str, str]:
    """The type of the messages that `image_messages` gives for each topic."""
    videos = [topic for topic, message in _first_messages(bag, topics).items() if video_packet(message)]
    return {topic: IMAGE if topic in videos else bag.topics[topic].type for topic in topics}


def legal_name(topic: str) -> str:
    """The topic without its leading slash, and with underscores where ROS 1 or a converter allowed more than ROS 2."""
    return re.sub(r"\b(?=\d)", "_", re.sub(r"[^\w/]", "_", topic, flags=re.ASCII)).strip("/")


def _of_any_image(bag: Bag) -> list[str]:
    return [topic.name for topic in bag.topics.values() if topic.type in CAMERA_TYPES and topic.count]


def _is_map(bag: Bag, topic: str) -> bool:
    parent, _, name = topic.rpartition("/")
    return name in MAP_ENCODINGS and f"{parent}/detections" in bag.topics


def _resolve(bag: Bag, topic: str, available: list[str]) -> str:
    for candidate in (topic, f"/{topic}", topic.lstrip("/")):  # ROS 1 records relative names too
        if candidate in available:
            return candidate
    raise TkdnnError(f"{bag.path} has no images on {topic}. {suggest(topic, available)}")


def _distinct_cameras(bag: Bag, available: list[str]) -> list[str]:
    depth = depth_topics(bag)
    reasons = {}
    for topic in available:
        if topic in depth:
            reasons[topic] = "it holds depth images"
        elif topic.endswith("/annotated") and topic.removesuffix("annotated") + "detections" in bag.topics:
            reasons[topic] = "it is a detector's drawing"
    # Depth that was coloured for people has a camera's encoding, so its name counts only beside another camera.
    coloured = [topic for topic in available if _IMAGE_OF_DEPTH.search(_TRANSPORT.sub("", topic))]
    if set(available) - set(coloured) - set(reasons):
        reasons = dict.fromkeys(coloured, "it is an image of depth") | reasons
    reasons |= _copies(bag, [topic for topic in available if topic not in reasons])
    if len(reasons) == len(available):
        raise TkdnnError(f"{bag.path} holds no colour or grey camera images. Record some. {bag.describe_topics()}")
    for topic, reason in reasons.items():
        if topic not in depth:  # it is no camera, but `locate` may well use it
            log.info("Leaving out %s, with %d frames: %s.", topic, bag.topics[topic].count, reason)
    return [topic for topic in available if topic not in reasons]


def _copies(bag: Bag, topics: list[str]) -> dict[str, str]:
    """Why each second topic of a camera is left out. The raw one is kept, unless it has lost many of the frames."""
    reasons = {}
    for topic in topics:
        twins = {
            each: bag.topics[each].count for each in topics if _TRANSPORT.sub("", each) == _TRANSPORT.sub("", topic)
        }
        kept = min(each for each, count in twins.items() if count >= _NEARLY_ALL * max(twins.values()))
        if topic != kept:
            reasons[topic] = f"it repeats {kept}, which has {twins[kept]}"
    return reasons


def _first_messages(bag: Bag, topics: Sequence[str]) -> dict[str, Message]:
    """Each topic's first message. A topic that starts late is sought without the others, which need not be read."""
    first: dict[str, Message] = {}
    while waiting := [topic for topic in topics if topic not in first]:
        for message in islice(bag.messages(waiting), _MESSAGES_TO_PROBE):
            first.setdefault(message.topic, message)
            if len(first) == len(topics):
                break
        if first.keys().isdisjoint(waiting):
            break
    return first


def _holds_depth(message: Message | None) -> bool:
    with suppress(BadFrameError):
        return message is not None and is_depth(message.decode(), message.topic)
    return False


def _names(topics: list[str]) -> list[str]:
    """Where the node would ask for `camera_names`, the whole topic serves, in legal characters."""
    legal = list(map(legal_name, topics))
    usual = [name_cameras([topic])[0].name for topic in legal]
    counts = Counter(usual)
    return [name if counts[name] == 1 else topic for name, topic in zip(usual, legal, strict=True)]
