"""One frame as the reference and the candidate saw it: SVG boxes over embedded pictures."""

import base64
from collections import Counter
from collections.abc import Iterator
from itertools import permutations
from xml.etree.ElementTree import Element

import cv2
import numpy as np

from tkdnn_ros.detections import Detections
from tkdnn_ros.frame import MAX_SIDE, Frame, Pixels
from tkdnn_ros.images.captions import free_place
from tkdnn_ros.perception.oriented import corners
from tkdnn_ros.tools.compare.backdrops import with_details, with_difference
from tkdnn_ros.tools.compare.changes import CHANGES, Fate, Outcome
from tkdnn_ros.tools.compare.comparison import FramePair
from tkdnn_ros.tools.compare.markup import tag
from tkdnn_ros.tools.compare.timeline import SERIES
from tkdnn_ros.tools.compare.verdict import WORDS

_PICTURE_SIDE = 960
_BLANK = (59, 48, 42)


def side_by_side(rank: int, pair: FramePair, frame: Frame | None) -> Element:
    result = pair.reference
    size = (frame.width, frame.height) if frame else _extent(pair)
    backdrops = [tag("rect", width=size[0], height=size[1], class_="blank")] * 2
    if result.details or pair.candidate.details:
        drawn = (
            with_details(_canvas(frame, size), size[0], side, other)
            for side, other in permutations((result, pair.candidate))
        )
        backdrops = [_image(canvas, size) for canvas in drawn]
    elif frame:  # the second panel refers to the first one's picture, which halves the report
        picture = _image(_canvas(frame, size), size, id=f"picture-{rank}")
        backdrops = [picture, tag("use", href=f"#picture-{rank}")]
    panels = [
        tag(
            "figure",
            tag("figcaption", side),
            tag("svg", backdrop, *_boxes(pair, side), *_captions(pair, side, size), viewBox=f"0 0 {size[0]} {size[1]}"),
        )
        for side, backdrop in zip(("reference", "candidate"), backdrops, strict=True)
    ]
    for topic, differs in pair.altered.maps.items():
        picture = _image(with_difference(_canvas(frame, size), differs), size)
        caption = tag("figcaption", f"where {topic} differs")
        panels.append(tag("figure", caption, tag("svg", picture, viewBox=f"0 0 {size[0]} {size[1]}")))
    fates = Counter(each.fate for each in pair.outcomes)
    chips = [tag("span", f"{fates[each]} {WORDS[each]}", class_=f"key {each.value}") for each in CHANGES if fates[each]]
    if pair.altered:
        chips.append(tag("span", f"{len(pair.altered)} {SERIES['altered']}", class_="key altered"))
    seconds, nanoseconds = divmod(result.key.stamp_ns, 10**9)
    where = tag("small", f"frame {result.index}, stamp {seconds}.{nanoseconds:09d}")
    heading = tag("h3", f"{rank}. {result.key.camera} at {result.seconds:.2f} s ", where)
    return tag("article", tag("header", heading, *chips), tag("div", *panels, class_="pair"), id=f"worst-{rank}")


def _boxes(pair: FramePair, side: str) -> Iterator[Element]:
    """Unchanged boxes first, so that changed ones lie on top. A box that only the other side has is dashed."""
    other_side = "candidate" if side == "reference" else "reference"
    for outcome in sorted(pair.outcomes, key=lambda each: each.fate in CHANGES):
        index, style = getattr(outcome, side), f"box {_style(pair, outcome)}"
        if index is not None:
            yield _box(getattr(pair, side).detections, index, style)
        elif outcome.fate is not Fate.BORDERLINE:
            yield _box(getattr(pair, other_side).detections, getattr(outcome, other_side), f"{style} absent")


def _style(pair: FramePair, outcome: Outcome) -> str:
    return "altered" if outcome.fate is Fate.SAME and outcome.reference in pair.altered.rows else outcome.fate.value


def _box(detections: Detections, index: int, style: str) -> Element:
    if detections.xywhr is None:
        x1, y1, x2, y2 = np.nan_to_num(detections.xyxy[index]).tolist()
        outline = tag("rect", x=x1, y=y1, width=max(0.0, x2 - x1), height=max(0.0, y2 - y1))
    else:
        points = np.nan_to_num(corners(detections.xywhr[index])).tolist()
        outline = tag("polygon", points=" ".join(f"{x:.6g},{y:.6g}" for x, y in points))
    return tag("g", tag("title", _name(detections, index)), outline, class_=style)


def _captions(pair: FramePair, side: str, limits: tuple[int, int]) -> Iterator[Element]:
    """Names the changed boxes, surest first. No caption covers another, and one that finds no room is left out."""
    detections, font_size, taken = (
        getattr(pair, side).detections,
        min(max(limits), MAX_SIDE) / 48,
        np.empty((0, 4), int),
    )
    styles = {getattr(each, side): style for each in pair.outcomes if (style := _style(pair, each)) in SERIES}
    for index in sorted(styles.keys() - {None}, key=lambda index: -detections.score[index]):
        text = _name(detections, index)
        size = np.ceil(np.multiply((0.6 * len(text), 1.2), font_size)).astype(int)
        x, y = np.nan_to_num(detections.xyxy[index, :2]).clip(0, MAX_SIDE).astype(int).tolist()
        if (start := free_place((x, y), size, np.array([min(each, MAX_SIDE) for each in limits]), taken)) is not None:
            taken = np.vstack([taken, [*start, *(start + size)]])
            tie_x, tie_y = np.clip((x, y), start, start + size)
            place = {"x": start[0], "y": start[1] + 0.9 * font_size, "textLength": size[0]}
            yield tag(
                "g",
                tag("path", d=f"M{x} {y}L{tie_x} {tie_y}"),
                tag("text", text, font_size=font_size, stroke_width=font_size / 4, **place),
                class_=f"box {styles[index]}",
            )


def _name(detections: Detections, index: int) -> str:
    return f"{detections.class_name[index]} {detections.score[index]:.2f}"


def _extent(pair: FramePair) -> tuple[int, int]:
    """With no picture, the size of a mask or a map, or else a canvas that holds the boxes."""
    for side in (pair.reference, pair.candidate):
        for pixels in (*side.maps.values(), side.detections.mask):
            if pixels is not None:
                return pixels.shape[-1], pixels.shape[-2]
    ends = np.vstack([pair.reference.detections.xyxy, pair.candidate.detections.xyxy])[:, 2:]
    width, height = np.nan_to_num(ends, posinf=0).max(axis=0, initial=32) * 1.05
    return round(max(width, height)), round(max(height, width / 2))


def _canvas(frame: Frame | None, size: tuple[int, int]) -> Pixels:
    """The picture, or a blank one, small enough to embed."""
    width, height = (max(1, round(side * min(1, _PICTURE_SIDE / max(size)))) for side in size)
    if frame is None:
        return np.full((height, width, 3), _BLANK, np.uint8)
    return cv2.resize(frame.to_bgr(), (width, height), interpolation=cv2.INTER_AREA)


def _image(canvas: Pixels, size: tuple[int, int], **attributes: str) -> Element:
    jpeg = cv2.imencode(".jpg", canvas, [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg.tobytes()).decode()
    return tag("image", **attributes, href=url, width=size[0], height=size[1])
