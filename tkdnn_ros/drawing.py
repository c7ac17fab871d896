"""A frame's results drawn on its image: boxes with captions that do not cover each other, masks, keypoints or maps."""

import colorsys
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.images.masks import instances_of
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.perception.matching import box_corners

Whole = NDArray[np.int_]
Region = tuple[slice, slice]
"""The rows and the columns of a part of an image."""

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_SHIFTS = np.array(
    sorted(
        ((across / 2, down) for across in range(-2, 3) for down in range(-6, 7)),
        key=lambda shift: 5 * abs(shift[0]) + abs(shift[1] + 0.1),
    )
)
"""Where a caption may go, in its own widths and heights from its usual place, nearest first."""

_BACKGROUND = re.compile(r"_*background_*", re.IGNORECASE)
_MOST_CAPTIONS = 20  # seen from above, things are small and close, and more captions would bury them
_GOLDEN_SECTION = 0.618034  # steps of this size round the hues keep consecutive ids far apart

SEEN = 0.5
"""The score from which a keypoint counts as seen."""

_COCO_POINTS = 17
# Chains of COCO's points: ear to ear, wrist to wrist, ankle to ankle, and each side from shoulder to hip.
_COCO_CHAINS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
_REGION_OPACITY = 0.5
_DEPTH_OPACITY = 0.8
_DEPTH_COLOURS = cv2.applyColorMap(np.linspace(230, 40, 256).astype(np.uint8), cv2.COLORMAP_TURBO)[:, 0]
_LEAST_NAMED_SHARE = 0.002
_COARSE_SIDE = 160


class Caption(NamedTuple):
    """Black text on a coloured patch."""

    text: str
    colour: tuple[int, ...]
    corner: tuple[int, int]
    """The top left corner of the thing that it names."""


def line_width(canvas: Pixels) -> int:
    """The width of lines that suits an image of this size."""
    return max(1, round(max(canvas.shape) / 400))


def free_place(corner: tuple[int, int], size: Whole, limits: Whole, taken: Whole) -> Whole | None:
    """The top left of a caption of this size that is near a corner, inside the limits, and clear of each taken xyxy."""
    x, y = corner
    usual = np.array([min(x, limits[0] - size[0]), y - size[1] if y >= size[1] else y])
    starts = np.minimum(usual + (_SHIFTS * (size + 1)).astype(int), limits - size).clip(0)
    covers = ((starts[:, None] <= taken[:, 2:]) & (starts[:, None] + size >= taken[:, :2])).all(axis=2).any(axis=1)
    return None if covers.all() else starts[covers.argmin()]


class _PlacedCaption(NamedTuple):
    caption: Caption
    patch: Pixels
    xyxy: tuple[int, int, int, int]


def write_captions(canvas: Pixels, captions: Iterable[Caption]) -> None:
    """Draws the captions on the canvas, giving earlier ones the best places.

    One that must move is tied to its corner by a line, and one that finds no room is left out.
    """
    _paint_captions(canvas, _place_captions(canvas, captions))


def _place_captions(canvas: Pixels, captions: Iterable[Caption]) -> list[_PlacedCaption]:
    margin = line_width(canvas)
    height, width = canvas.shape[:2]
    placed: list[_PlacedCaption] = []
    for caption in captions:
        patch = _caption_patch(caption.text, caption.colour, max(canvas.shape), margin)
        across = patch.shape[1] - 1
        down = len(patch) - 1
        taken = [each.xyxy for each in placed]
        x, y = caption.corner
        y -= down
        is_inside = 0 <= x <= width - across and 0 <= y <= height - down
        covers = any(x <= x2 and y <= y2 and x + across >= x1 and y + down >= y1 for x1, y1, x2, y2 in taken)
        if covers or not is_inside:  # the search is dear, and most captions find their usual place free
            size = np.array([across, down])
            start = free_place(caption.corner, size, np.array([width, height]), np.reshape(taken, (-1, 4)))
            if start is None:
                continue
            x, y = start.tolist()
        placed.append(_PlacedCaption(caption, patch, (x, y, x + across, y + down)))
    return placed


def _paint_captions(canvas: Pixels, placed: list[_PlacedCaption]) -> None:
    for caption, _, (left, top, right, bottom) in placed:
        x, y = caption.corner
        nearest = (min(max(x, left), right), min(max(y, top), bottom))
        cv2.line(canvas, caption.corner, nearest, caption.colour, line_width(canvas))
    for _, patch, (left, top, right, bottom) in placed:
        place = canvas[top : bottom + 1, left : right + 1]
        place[:] = patch[: place.shape[0], : place.shape[1]]


@lru_cache(maxsize=256)  # smooth text is the dearest part of a drawing, and the same captions come again and again
def _caption_patch(text: str, colour: tuple[int, ...], image_side: int, margin: int) -> Pixels:
    scale = max(0.35, image_side / 1400)
    stroke = max(1, round(image_side / 900))
    (width, height), descent = cv2.getTextSize(text, _FONT, scale, stroke)
    bottom = height + descent + 2 * margin
    patch = np.empty((bottom + 1, width + 2 * margin + 1, 3), np.uint8)
    cv2.rectangle(patch, (0, 0), patch.shape[1::-1], colour, cv2.FILLED)
    cv2.putText(patch, text, (margin, bottom - descent), _FONT, scale, (0, 0, 0), stroke, cv2.LINE_AA)
    return patch


def draw(frame: Frame, detections: Detections, max_width: int = 0) -> Pixels:
    """Draws all that a model gave on a copy of its frame. Lines and text grow with the image.

    A caption also gives the id, range and attribute, where known. The id is the object's, or else the track's.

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
    width, height = drawn_size(frame, max_width)
    canvas = np.empty((height, width, 3), np.uint8)
    draw_on(canvas, frame, detections)
    return canvas


def drawn_size(frame: Frame, max_width: int) -> tuple[int, int]:
    """The width and height of what `draw` gives."""
    scale = min(1.0, max_width / frame.width) or 1.0
    return round(frame.width * scale), max(1, round(frame.height * scale))


def draw_on(canvas: Pixels, frame: Frame, detections: Detections) -> None:
    """As `draw`, into memory of the caller's that has the `drawn_size`."""
    height, width, _ = canvas.shape
    scale = width / frame.width
    image = frame.to_bgr()
    # Averaging is slow but for an exact half, and it is needed only beyond that.
    while image.shape[1] >= 2 * width and len(image) >= 2 * height:
        even = image[: len(image) & ~1, : image.shape[1] & ~1]
        image = cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    cv2.resize(image, (width, height), canvas)
    captions = draw_details(canvas, detections, scale)
    _Boxes(canvas, detections, scale, box_colours(detections), captions).paint()


def draw_regions(canvas: Pixels, frame: Frame, detections: Detections) -> list[Region] | None:
    """As `draw_on`, but it fills only the regions that differ from the frame, and keeps the frame's order of colours.

    Copying a whole frame takes longer than all the drawing. Returns None, and draws nothing, where it cannot be spared.
    """
    details = (detections.mask, detections.keypoints, detections.class_map, detections.depth)
    is_packed = type(frame) is Frame and frame.encoding in ("bgr8", "rgb8") and frame.rows.shape[1] == 3 * frame.width
    if not is_packed or canvas.shape[1] != frame.width or any(each is not None for each in details):
        return None
    colours = [colour[::-1] if frame.encoding == "rgb8" else colour for colour in box_colours(detections)]
    boxes = _Boxes(canvas, detections, 1.0, colours, [])
    regions = boxes.regions()
    if sum(canvas[region].size for region in regions) > canvas.size:
        return None
    image = frame.rows.reshape(canvas.shape)
    for region in regions:
        canvas[region] = image[region]
    boxes.paint()
    return regions


class _Boxes:
    """A frame's boxes and their captions, laid out for a canvas. `captions` are others, which get the best places."""

    def __init__(
        self,
        canvas: Pixels,
        detections: Detections,
        scale: float,
        colours: list[tuple[int, ...]],
        captions: list[Caption],
    ) -> None:
        self._canvas = canvas
        self._colours = colours
        self._corners = np.ascontiguousarray((box_corners(detections) * scale).round(), np.int32)
        self._style = cv2.LINE_8 if detections.xywhr is None else cv2.LINE_AA
        is_crowded = detections.xywhr is not None and len(detections) > _MOST_CAPTIONS
        own = [
            Caption(text, colour, min(map(tuple, corners), key=lambda corner: corner[::-1]))
            for row, (text, colour, corners) in enumerate(
                zip(_texts(detections), colours, self._corners.tolist(), strict=True)
            )
            if not (is_crowded and detections.class_id[row] in detections.class_id[:row])
        ]
        self._captions = _place_captions(canvas, captions + own)

    def regions(self) -> list[Region]:
        """Parts of the canvas, none of them empty, outside which `paint` changes nothing."""
        margin = line_width(self._canvas) + 1
        shapes = self._corners.tolist()
        shapes += [[each.caption.corner, each.xyxy[:2], each.xyxy[2:]] for each in self._captions]
        regions = []
        for points in shapes:
            columns, rows = (
                slice(max(0, min(values) - margin), max(0, max(values) + margin + 1))
                for values in zip(*points, strict=True)
            )
            regions.append((rows, columns))
        return [region for region in regions if self._canvas[region].size]

    def paint(self) -> None:
        width = line_width(self._canvas)
        # Worst first, so that the best boxes end up on top.
        for corners, colour in zip(self._corners[::-1], self._colours[::-1], strict=True):
            cv2.polylines(self._canvas, [corners], True, colour, width, self._style)
        _paint_captions(self._canvas, self._captions)


def _texts(detections: Detections) -> Iterator[str]:
    for row, (name, number) in enumerate(zip(detections.class_name, _ids(detections), strict=True)):
        text = f"{name} {detections.score[row]:.2f}"
        if number >= 0:
            text = f"#{number} {text}"
        if detections.range_m is not None and detections.range_m[row] > 0:
            text += f" {detections.range_m[row]:.1f}m"
        if detections.attribute is not None and (attribute := detections.attribute[row]):
            text += f" {attribute.class_name}"
        yield text


def draw_details(canvas: Pixels, detections: Detections, scale: float) -> list[Caption]:
    """Draws all but the boxes on an image of `scale` times the frame's size. Returns captions that explain a map."""
    if detections.mask is not None:
        tint_regions(canvas, instances_of(detections.mask), dict(enumerate(box_colours(detections), 1)))
    if detections.keypoints is not None:
        for points, colour in zip(detections.keypoints, box_colours(detections), strict=True):
            _draw_keypoints(canvas, points * [scale, scale, 1], colour)
    if detections.class_map is not None:
        names = {number: name for number, name in enumerate(detections.labels) if not _BACKGROUND.fullmatch(name)}
        colours = {number: _class_colour(name) for number, name in names.items()}
        shown = tint_regions(canvas, detections.class_map, colours)
        return [Caption(names[number], colours[number], at) for number, at in _middles(shown, colours).items()]
    if detections.depth is not None:
        return _tint_depth(canvas, detections.depth, " m" if detections.depth_is_metric else "")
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


def tint_regions(canvas: Pixels, numbers: NDArray[Any], colours: Mapping[int, tuple[int, ...]]) -> NDArray[Any]:
    """Tints and outlines the pixels of each number that has a colour. Returns the numbers at the canvas's size."""
    numbers = _fitted(numbers, canvas)
    palette = np.zeros((np.iinfo(numbers.dtype).max + 1, 4), np.uint8)
    for number, colour in colours.items():
        palette[number] = (*colour, 1)
    paint = palette.view(np.uint32).take(numbers).view(np.uint8).reshape(*numbers.shape, 4)
    colour_layer = cv2.cvtColor(paint, cv2.COLOR_BGRA2BGR)
    is_painted = cv2.extractChannel(paint, 3)
    _blend(canvas, colour_layer, is_painted, _REGION_OPACITY)
    is_edge = cv2.morphologyEx(numbers, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
    cv2.copyTo(colour_layer, is_painted & is_edge, canvas)
    return numbers


def _middles(numbers: NDArray[Any], wanted: Collection[int]) -> dict[int, tuple[int, int]]:
    """A place deep inside each wanted number's pixels, the largest region first. Specks are left out."""
    step = max(1, max(numbers.shape) // _COARSE_SIDE)
    coarse = numbers[::step, ::step]
    places = {}
    areas = np.bincount(coarse.ravel())
    for number in np.argsort(-areas).tolist():
        if number in wanted and areas[number] > _LEAST_NAMED_SHARE * coarse.size:
            inside = np.pad(coarse == number, 1).view(np.uint8)
            x, y = cv2.minMaxLoc(cv2.distanceTransform(inside, cv2.DIST_L2, 3))[3]
            places[number] = (x - 1) * step, (y - 1) * step
    return places


def _tint_depth(canvas: Pixels, depth: NDArray[np.float32], unit: str) -> list[Caption]:
    """Tints each pixel that has a depth, from red for near to blue for far. Returns a caption for each end."""
    depth = _fitted(depth, canvas)
    is_known = np.isfinite(depth) & (depth > 0)
    if not is_known.any():
        return []
    near, far = np.percentile(depth[is_known][::7], [1, 99])  # a few stray pixels must not use up the colours
    levels = np.log(np.where(is_known, depth, near).clip(near, far) / near) * (255 / max(np.log(far / near), 1e-6))
    _blend(canvas, _DEPTH_COLOURS.take(levels.astype(np.uint8), axis=0), is_known.view(np.uint8), _DEPTH_OPACITY)
    ends = {f"near {near:.3g}{unit}": _DEPTH_COLOURS[0], f"far {far:.3g}{unit}": _DEPTH_COLOURS[-1]}
    return [Caption(text, tuple((128 + colour // 2).tolist()), (0, 0)) for text, colour in ends.items()]


def _draw_keypoints(canvas: Pixels, points: NDArray[Any], colour: tuple[int, ...]) -> None:
    """Draws those of one object's points that are seen. Seventeen are taken for COCO's, and joined to a figure."""
    width = line_width(canvas)
    is_seen = (points[:, 2] >= SEEN) & np.isfinite(points).all(axis=1)
    places = {
        row: points[row, :2].clip(-1e5, 1e5).round().astype(int).tolist() for row, seen in enumerate(is_seen) if seen
    }
    for chain in _COCO_CHAINS if len(points) == _COCO_POINTS else ():
        for start, end in pairwise(chain):
            if start in places and end in places:
                cv2.line(canvas, places[start], places[end], colour, width, cv2.LINE_AA)
    for place in places.values():
        cv2.circle(canvas, place, width + 3, (0, 0, 0), cv2.FILLED, cv2.LINE_AA)
        cv2.circle(canvas, place, width + 2, colour, cv2.FILLED, cv2.LINE_AA)


def _fitted(values: NDArray[Any], canvas: Pixels) -> NDArray[Any]:
    return cv2.resize(values, canvas.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def _blend(canvas: Pixels, colours: NDArray[Any], where: NDArray[Any], opacity: float) -> None:
    cv2.copyTo(cv2.addWeighted(canvas, 1 - opacity, colours, opacity, 0), where, canvas)
