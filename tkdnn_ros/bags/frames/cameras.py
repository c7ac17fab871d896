"""Which of a bag's topics are cameras, and what their results are called."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from tkdnn_ros.bags.reader import Bag
from tkdnn_ros.bags.types import Message
from tkdnn_ros.errors import BadFrameError, TkdnnError, suggest
from tkdnn_ros.images.encodings import DEPTH_ENCODINGS
from tkdnn_ros.messages.cameras import Camera, name_cameras
from tkdnn_ros.messages.topics import COMPRESSED_IMAGE, IMAGE

log = logging.getLogger(__name__)

_MESSAGES_TO_PROBE = 200


def image_topics(bag: Bag) -> list[str]:
    return [topic.name for topic in bag.topics.values() if topic.type in (IMAGE, COMPRESSED_IMAGE) and topic.count]


def find_cameras(bag: Bag, topics: Sequence[str] = (), names: Sequence[str] = ()) -> list[Camera]:
    """The given topics, or else every camera in the bag. They have the names that the node would give them."""
    available = image_topics(bag)
    if not available:
        raise TkdnnError(f"{bag.path} holds no images. Record an image topic. {bag.describe_topics()}")
    chosen = [_resolve(bag, topic, available) for topic in topics] or _distinct_cameras(bag, available)
    if len(set(chosen)) < len(chosen):
        raise TkdnnError(f"cameras names a topic twice: {', '.join(chosen)}. Name each once.")
    return name_cameras(chosen, names or _names(chosen))


def legal_name(topic: str) -> str:
    """Without its leading slash, and with underscores where ROS 1 or a converter allowed more than ROS 2 does."""
    return re.sub(r"\b(?=\d)", "_", re.sub(r"[^\w/]", "_", topic, flags=re.ASCII)).strip("/")


def _resolve(bag: Bag, topic: str, available: list[str]) -> str:
    for candidate in (topic, f"/{topic}", topic.lstrip("/")):  # ROS 1 records relative names too
        if candidate in available:
            return candidate
    raise TkdnnError(f"{bag.path} has no images on {topic}. {suggest(topic, available)}")


def _distinct_cameras(bag: Bag, available: list[str]) -> list[str]:
    reasons = dict.fromkeys(_depth_topics(bag, available), "it holds depth images")
    for topic in available:
        original = topic.removesuffix("/compressed")
        if original != topic and original in available:
            reasons.setdefault(topic, f"it repeats {original}")
        elif topic.endswith("/annotated") and topic.removesuffix("annotated") + "detections" in bag.topics:
            reasons[topic] = "it is a detector's drawing"
    if len(reasons) == len(available):
        raise TkdnnError(f"{bag.path} holds no colour or grey camera images. Record some. {bag.describe_topics()}")
    for topic, reason in reasons.items():
        log.info("Leaving out %s: %s.", topic, reason)
    return [topic for topic in available if topic not in reasons]


def _depth_topics(bag: Bag, topics: list[str]) -> list[str]:
    first: dict[str, bool] = {}
    for message in islice(bag.messages(topics), _MESSAGES_TO_PROBE):
        if message.topic not in first:
            first[message.topic] = _is_depth(message)
        if len(first) == len(topics):
            break
    return [topic for topic in topics if first.get(topic) or topic.endswith("/compressedDepth")]


def _is_depth(message: Message) -> bool:
    try:
        image = message.decode()
    except BadFrameError:
        return False
    return (image.encoding if message.type == IMAGE else image.format).startswith(DEPTH_ENCODINGS)


def _names(topics: list[str]) -> list[str]:
    """Where the node would ask for `camera_names`, the whole topic serves, in legal characters."""
    legal = list(map(legal_name, topics))
    usual = [name_cameras([topic])[0].name for topic in legal]
    counts = Counter(usual)
    return [name if counts[name] == 1 else topic for name, topic in zip(usual, legal, strict=True)]
