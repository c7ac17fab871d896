"""A frame's results drawn on its image: boxes with captions that do not cover each other, masks, keypoints or maps."""

import colorsys
import math
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import compress, pairwise
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.detections import Detections
from tkdnn_ros.frame import Frame, Pixels
from tkdnn_ros.images.masks import instances_of
from tkdnn_ros.models.labels import coco_spelling
from tkdnn_ros.perception.matching import box_corners

Pair = tuple[int, int]

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_SHIFTS = sorted(
    ((across / 2, down) for across in range(-2, 3) for down in range(-6, 7)),
    key=lambda shift: 5 * abs(shift[0]) + abs(shift[1] + 0.1),
)
"""Where a caption may go, in its own widths and heights from its usual place, nearest first."""

_BACKGROUND = re.compile(r"_*background_*", re.IGNORECASE)
_MOST_CAPTIONS = 20  # seen from above, things are small and close, and more captions would bury them
_MOST_VAIN_SEARCHES = 10  # after that, a caption gets its usual place or none
_GOLDEN_SECTION = 0.618034  # steps of this size round the hues keep consecutive ids far apart

SEEN = 0.5
"""The score from which a keypoint counts as seen."""

_COCO_POINTS = 17
# Chains of COCO's points: ear to ear, wrist to wrist, ankle to ankle, and each side from shoulder to hip.
_COCO_CHAINS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
_COCO_BONES = [bone for chain in _COCO_CHAINS for bone in pairwise(chain)]
_REGION_OPACITY = 0.5
_DEPTH_OPACITY = 0.8
_DEPTH_COLOURS = cv2.applyColorMap(np.linspace(230, 40, 256).astype(np.uint8), cv2.COLORMAP_TURBO)[:, 0]
_DEPTH_SAMPLES = 20_000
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


def free_place(corner: Pair, size: Pair, limits: Pair, taken: Sequence[Sequence[int]]) -> Pair | None:
    """The top left of a caption of this size that is near a corner, inside the limits, and clear of each taken xyxy."""
    across, down = size
    rightmost = limits[0] - across
    lowest = limits[1] - down
    usual_x = min(corner[0], rightmost)
    usual_y = corner[1] - down if corner[1] >= down else corner[1]
    in_column: dict[int, list[tuple[int, int]]] = {}
    for widths, heights in _SHIFTS:
        x = max(0, min(usual_x + int(widths * (across + 1)), rightmost))
        y = max(0, min(usual_y + heights * (down + 1), lowest))
        if x not in in_column:
            in_column[x] = [(y1 - down, y2) for x1, y1, x2, y2 in taken if x1 - across <= x <= x2]
        for first, last in in_column[x]:
            if first <= y <= last:
                break
        else:
            return x, y
    return None


class Stroke(NamedTuple):
    """A line through some points, with round ends."""

    points: list[list[int]]
    colour: tuple[int, ...]
    width: int
    is_smooth: bool = False


class PlacedCaption(NamedTuple):
    """A caption, and where it lies."""

    caption: Caption
    shades: Pixels
    """How much of the colour each of its pixels has, out of 255."""
    xyxy: tuple[int, int, int, int]


class Figure(NamedTuple):
    """What is laid over an image, whatever its pixels: the strokes in order, and then the captions."""

    strokes: list[Stroke]
    captions: list[PlacedCaption]

    def paint(self, canvas: Pixels) -> None:
        """Draws it. The kernel `annotate` does the same on the GPU."""
        for points, colour, width, is_smooth in self.strokes:
            style = cv2.LINE_AA if is_smooth else cv2.LINE_8
            cv2.polylines(canvas, [np.array(points, np.int32)], False, colour, width, style)
        for caption, shades, (left, top, right, bottom) in self.captions:
            place = canvas[top : bottom + 1, left : right + 1]
            shown = shades[: place.shape[0], : place.shape[1]]
            place[:] = _looked_up(shown, _shades_of(caption.colour))


def write_captions(canvas: Pixels, captions: Iterable[Caption]) -> None:
    """Draws the captions on the canvas, giving earlier ones the best places.

    One that must move is tied to its corner by a line, and one that finds no room is left out.
    """
    _captioned(canvas, [], captions).paint(canvas)


def _captioned(canvas: Pixels, strokes: list[Stroke], captions: Iterable[Caption]) -> Figure:
    placed = _place_captions(canvas, captions)
    width = line_width(canvas)
    ties = []
    for caption, _, (left, top, right, bottom) in placed:
        x, y = caption.corner
        ties.append(Stroke([[x, y], [min(max(x, left), right), min(max(y, top), bottom)]], caption.colour, width))
    return Figure(strokes + ties, placed)


def _place_captions(canvas: Pixels, captions: Iterable[Caption]) -> list[PlacedCaption]:
    margin = line_width(canvas)
    height, width = canvas.shape[:2]
    placed: list[PlacedCaption] = []
    taken: list[tuple[int, int, int, int]] = []
    left_out = 0
    for caption in captions:
        shades = _caption_shades(caption.text, max(canvas.shape), margin)
        across = shades.shape[1] - 1
        down = len(shades) - 1
        x, y = caption.corner
        y -= down
        is_inside = 0 <= x <= width - across and 0 <= y <= height - down
        covers = any(x <= x2 and y <= y2 and x + across >= x1 and y + down >= y1 for x1, y1, x2, y2 in taken)
        if covers or not is_inside:  # the search is dear, and most captions find their usual place free
            is_full = left_out >= _MOST_VAIN_SEARCHES
            start = None if is_full else free_place(caption.corner, (across, down), (width, height), taken)
            if start is None:
                left_out += 1
                continue
            x, y = start
        taken.append((x, y, x + across, y + down))
        placed.append(PlacedCaption(caption, shades, taken[-1]))
    return placed


@lru_cache(maxsize=512)
def _caption_shades(text: str, image_side: int, margin: int) -> Pixels:
    """Smooth text is the dearest part of a drawing. A track's caption keeps changing, but its words come again."""
    words = [_word_shades(word, image_side, margin) for word in re.findall(r" *[^ ]+| +", text) or [""]]
    edge = np.full((len(words[0]), margin), 255, np.uint8)
    return np.hstack([edge, *words, edge])


@lru_cache(maxsize=1024)
def _word_shades(word: str, image_side: int, margin: int) -> Pixels:
    scale = max(0.35, image_side / 1400)
    stroke = max(1, round(image_side / 900))
    (_, height), descent = cv2.getTextSize("Ag", _FONT, scale, stroke)  # the same for all, so that they line up
    (width, _), _ = cv2.getTextSize(word, _FONT, scale, stroke)
    bottom = height + descent + 2 * margin
    shades = np.full((bottom + 1, width + 1), 255, np.uint8)
    cv2.putText(shades, word, (0, bottom - descent), _FONT, scale, (0,), stroke, cv2.LINE_AA)
    return shades


@lru_cache(maxsize=512)
def _shades_of(colour: tuple[int, ...]) -> Pixels:
    return ((np.arange(256).reshape(256, 1) * colour + 127) // 255).astype(np.uint8)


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
    _captioned(canvas, *_boxes(canvas, detections, scale, captions)).paint(canvas)


def figure_of(canvas: Pixels, detections: Detections) -> Figure | None:
    """What `draw_on` lays over a frame that has the canvas's size. None if masks or a map tint the frame itself."""
    if any(each is not None for each in (detections.mask, detections.class_map, detections.depth)):
        return None
    outlines, captions = _boxes(canvas, detections, 1.0, [])
    return _captioned(canvas, _keypoint_strokes(canvas, detections, 1.0) + outlines, captions)


def _boxes(
    canvas: Pixels, detections: Detections, scale: float, others: list[Caption]
) -> tuple[list[Stroke], list[Caption]]:
    """The boxes' outlines, with the best on top, and their captions. The `others` get the best places."""
    width = line_width(canvas)
    is_oriented = detections.xywhr is not None
    is_crowded = is_oriented and len(detections) > _MOST_CAPTIONS
    all_corners = (box_corners(detections) * scale).round().astype(np.int32).tolist()
    rows = zip(all_corners, box_colours(detections), _texts(detections), detections.class_id.tolist(), strict=True)
    outlines = []
    captions = list(others)
    named = set()
    for corners, colour, text, class_id in rows:
        outlines.append(Stroke([*corners, corners[0]], colour, width, is_oriented))
        if not (is_crowded and class_id in named):
            top, left = min((y, x) for x, y in corners)
            captions.append(Caption(text, colour, (left, top)))
        named.add(class_id)
    return outlines[::-1], captions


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
    Figure(_keypoint_strokes(canvas, detections, scale), []).paint(canvas)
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


@lru_cache(maxsize=2048)
def id_colour(number: int) -> tuple[int, ...]:
    """The BGR colour of a track or an object, as its marker has it."""
    return _light_colour(number * _GOLDEN_SECTION % 1)[::-1]


@lru_cache(maxsize=2048)
def _class_colour(name: str) -> tuple[int, ...]:
    """The same for a class under every model."""
    return _light_colour(zlib.crc32(coco_spelling(name).encode()) % 360 / 360)


def _light_colour(hue: float) -> tuple[int, ...]:
    """Light enough for black text."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.6, 1.0))


def tint_regions(canvas: Pixels, numbers: NDArray[Any], colours: Mapping[int, tuple[int, ...]]) -> NDArray[Any]:
    """Tints and outlines the pixels of each number that has a colour. Returns the numbers at the canvas's size."""
    numbers = _fitted(numbers, canvas)
    palette = np.zeros((max(256, int(numbers.max()) + 1, max(colours, default=0) + 1), 4), np.uint8)
    for number, colour in colours.items():
        palette[number] = (*colour, 1)
    table = palette.view(np.int32).ravel()
    # OpenCV looks up several times faster than numpy, but only bytes.
    words = cv2.LUT(numbers.astype(np.uint8, copy=False), table) if len(table) == 256 else table.take(numbers)
    paint = words.view(np.uint8).reshape(*numbers.shape, 4)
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
    known = depth[is_known]
    sample = known[:: known.size // _DEPTH_SAMPLES | 1]
    near, far = np.percentile(sample, [1, 99]).tolist()  # a few stray pixels must not use up the colours
    gain = 255 / max(math.log(far / near), 1e-6)
    logs = cv2.log(np.minimum(np.maximum(depth, np.float32(near)), np.float32(far)))
    levels = cv2.convertScaleAbs(logs, alpha=gain, beta=-gain * math.log(near))
    _blend(canvas, _looked_up(levels, _DEPTH_COLOURS), is_known.view(np.uint8), _DEPTH_OPACITY)
    ends = {f"near {near:.3g}{unit}": _DEPTH_COLOURS[0], f"far {far:.3g}{unit}": _DEPTH_COLOURS[-1]}
    return [Caption(text, tuple((128 + colour // 2).tolist()), (0, 0)) for text, colour in ends.items()]


def _keypoint_strokes(canvas: Pixels, detections: Detections, scale: float) -> list[Stroke]:
    """A dot for each point that is seen. Seventeen are taken for COCO's, and joined to a figure."""
    points = detections.keypoints
    if points is None:
        return []
    width = line_width(canvas)
    are_seen = ((points[..., 2] >= SEEN) & np.isfinite(points).all(axis=2)).tolist()
    all_places = (np.nan_to_num(points[..., :2]).clip(-1e5, 1e5) * scale).round().astype(int).tolist()
    bones = _COCO_BONES if points.shape[1] == _COCO_POINTS else ()
    strokes = []
    for places, is_seen, colour in zip(all_places, are_seen, box_colours(detections), strict=True):
        for start, end in bones:
            if is_seen[start] and is_seen[end]:
                strokes.append(Stroke([places[start], places[end]], colour, width, True))
        for place in compress(places, is_seen):
            strokes.append(Stroke([place, place], (0, 0, 0), 2 * (width + 3), True))
            strokes.append(Stroke([place, place], colour, 2 * (width + 2), True))
    return strokes


def _looked_up(levels: Pixels, colours: Pixels) -> Pixels:
    """The image that has each level's row of 256 colours."""
    return cv2.applyColorMap(levels, colours[:, None])


def _fitted(values: NDArray[Any], canvas: Pixels) -> NDArray[Any]:
    if values.shape == canvas.shape[:2]:
        return values
    return cv2.resize(values, canvas.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def _blend(canvas: Pixels, colours: NDArray[Any], where: NDArray[Any], opacity: float) -> None:
    cv2.copyTo(cv2.addWeighted(canvas, 1 - opacity, colours, opacity, 0), where, canvas)
