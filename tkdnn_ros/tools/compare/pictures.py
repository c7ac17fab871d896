"""Finds the camera pictures of the worst frames."""

import logging
from collections import Counter
from pathlib import Path

from tkdnn_ros.bags.frames.cameras import find_cameras, image_topics
from tkdnn_ros.bags.frames.video import picture_messages
from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.results.reader import FrameKey
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import Frame
from tkdnn_ros.messages.cameras import frame_of
from tkdnn_ros.tools.compare.comparison import Comparison

log = logging.getLogger(__name__)


def worst_pictures(comparison: Comparison, images: str | Path | None) -> dict[FrameKey, Frame]:
    """From the bag `images`, or else from whichever compared bag was written with its images."""
    wanted = {pair.reference.key for pair in comparison.worst}
    made = comparison.reference.provenance
    # Repeats of a stamp are counted from where the replay began.
    window = Window(made.start) if images else WHOLE
    for path in [images] if images else [comparison.reference.path, comparison.candidate.path]:
        with Bag(path) as bag:
            if images or image_topics(bag):
                recorded = comparison.candidate.provenance.cameras | made.cameras
                names = {topic: name for name, topic in recorded.items() if topic in bag.topics}
                found = _find(bag, names or {each.topic: each.name for each in find_cameras(bag)}, wanted, window)
                if len(found) < len(wanted):
                    log.warning("%s lacks the pictures of %d of the worst frames.", path, len(wanted) - len(found))
                return found
    return {}


def _find(bag: Bag, names: dict[str, str], wanted: set[FrameKey], window: Window) -> dict[FrameKey, Frame]:
    stamps = {(key.camera, key.stamp_ns) for key in wanted}
    repeats: Counter[tuple[str, int]] = Counter()
    found: dict[FrameKey, Frame] = {}
    for message in picture_messages(bag, names, window):
        if len(found) == len(wanted):
            break
        try:
            image = message.decode()
            stamp = names[message.topic], image.header.stamp_ns
            if stamp in stamps:
                frame = frame_of(image)
                if (key := FrameKey(*stamp, repeats[stamp])) in wanted:
                    found[key] = frame
                repeats[stamp] += 1
        except BadFrameError:
            continue  # it has no result either
    return found
