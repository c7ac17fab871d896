"""A frame's results drawn on its image: boxes, masks, keypoints, a class map or depth."""

import colorsys
import re
import zlib

import cv2
import numpy as np

from tkdnn_ros.detections import Detections
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.images.captions import Caption, line_width, write_captions
from tkdnn_ros.images.instances import instances_of
from tkdnn_ros.images.painting import draw_keypoints, middles, tint_depth, tint_regions
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.perception.matching import box_corners

_BACKGROUND = re.compile(r"_*background_*", re.IGNORECASE)
_MOST_CAPTIONS = 20  # seen from above, things are small and close, and more captions would bury them
_GOLDEN_SECTION = 0.618034  # steps of this size round the hues keep consecutive ids far apart


def draw(frame: Frame, detections: Detections, max_width: int = 0) -> Pixels:
    """Draws all that a model gave on a copy of its frame. Lines and text grow with the image.

    A caption also gives the id and the range where they are known. The id is the object's, or else the track's.

    Args:
        frame: The frame in which the detections were found.
        detections: Its boxes, masks, keypoints, class map or depth.
        max_width: A wider image is scaled down to this first, so that the captions stay readable. 0 is no limit.

    Returns:
        A new BGR array of the shape (height, width, 3).

    Example:
        frame = read_image(Path("street.jpg"))
        (found,) = detector.detect([frame])
        cv2.imwrite("boxes.jpg", draw(frame, found, max_width=960))
    """
    scale = min(1.0, max_width / frame.width) or 1.0
    size = round(frame.width * scale), max(1, round(frame.height * scale))
    canvas = cv2.resize(frame.to_bgr(), size, interpolation=cv2.INTER_AREA)
    captions = draw_details(canvas, detections, scale)
    ids = _ids(detections)
    colours = box_colours(detections)
    boxes = (box_corners(detections) * scale).round().astype(np.int32)
    is_crowded = detections.xywhr is not None and len(detections) > _MOST_CAPTIONS
    for row, (name, box, colour) in enumerate(zip(detections.class_name, boxes, colours, strict=True)):
        if is_crowded and detections.class_id[row] in detections.class_id[:row]:
            continue
        text = f"{name} {detections.score[row]:.2f}"
        if ids[row] >= 0:
            text = f"#{ids[row]} {text}"
        if detections.range_m is not None and detections.range_m[row] > 0:
            text += f" {detections.range_m[row]:.1f}m"
        top_left = min(map(tuple, box.tolist()), key=lambda corner: corner[::-1])
        captions.append(Caption(text, colour, top_left))
    # Worst first, so that the best boxes end up on top.
    style = cv2.LINE_8 if detections.xywhr is None else cv2.LINE_AA
    for box, colour in zip(boxes[::-1], colours[::-1], strict=True):
        cv2.polylines(canvas, [np.ascontiguousarray(box)], True, colour, line_width(canvas), style)
    write_captions(canvas, captions)
    return canvas


def draw_details(canvas: Pixels, detections: Detections, scale: float) -> list[Caption]:
    """Draws all but the boxes on an image of `scale` times the frame's size. Returns captions that explain a map."""
    if detections.mask is not None:
        tint_regions(canvas, instances_of(detections.mask), dict(enumerate(box_colours(detections), 1)))
    if detections.keypoints is not None:
        for points, colour in zip(detections.keypoints, box_colours(detections), strict=True):
            draw_keypoints(canvas, points * [scale, scale, 1], colour)
    if detections.class_map is not None:
        names = {number: name for number, name in enumerate(detections.labels) if not _BACKGROUND.fullmatch(name)}
        colours = {number: _class_colour(name) for number, name in names.items()}
        shown = tint_regions(canvas, detections.class_map, colours)
        return [Caption(names[number], colours[number], at) for number, at in middles(shown, colours).items()]
    if detections.depth is not None:
        return tint_depth(canvas, detections.depth, " m" if detections.depth_is_metric else "")
    return []


def box_colours(detections: Detections) -> list[tuple[int, ...]]:
    """Each box's BGR colour: that of its id, or else that of its class."""
    rows = zip(_ids(detections), detections.class_name, strict=True)
    return [id_colour(number) if number >= 0 else _class_colour(name) for number, name in rows]


def _ids(detections: Detections) -> list[int]:
    ids = detections.track_id if detections.object_id is None else detections.object_id
    return [-1] * len(detections) if ids is None else ids.tolist()


def id_colour(number: int) -> tuple[int, ...]:
    """The BGR colour of a track or an object, as its marker has it."""
    return _light_colour(number * _GOLDEN_SECTION % 1)[::-1]


def _class_colour(name: str) -> tuple[int, ...]:
    """The same for a class under every model."""
    return _light_colour(zlib.crc32(coco_spelling(name).encode()) % 360 / 360)


def _light_colour(hue: float) -> tuple[int, ...]:
    """Light enough for black text."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.6, 1.0))
