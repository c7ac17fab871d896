"""A comparison as one HTML file that needs nothing else, and runs no script. `report.html` lays it out."""

import base64
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import jinja2
import numpy as np

from tkdnn_ros.bags.cameras import find_cameras, image_topics
from tkdnn_ros.bags.reader import WHOLE, Bag, Window
from tkdnn_ros.bags.results_reader import FrameKey, RecordedFrame
from tkdnn_ros.bags.video import image_messages
from tkdnn_ros.detections import NO_CLASS, Detections
from tkdnn_ros.drawing import draw_details, free_place, tint_regions, write_captions
from tkdnn_ros.errors import BadFrameError
from tkdnn_ros.frame import MAX_SIDE, Frame, Pixels
from tkdnn_ros.messages.cameras import frame_of
from tkdnn_ros.options import format_value
from tkdnn_ros.perception.matching import corners
from tkdnn_ros.system.files import replacing
from tkdnn_ros.tools.compare.boxes import CHANGES, BoxMatch, FramePair, MatchStatus, TimelinePoint
from tkdnn_ros.tools.compare.comparison import ComparedBag, Comparison
from tkdnn_ros.tools.compare.details import attribute_of
from tkdnn_ros.tools.compare.scenes import ObstacleView
from tkdnn_ros.tools.compare.tables import headline, tables
from tkdnn_ros.tools.compare.verdict import failures

log = logging.getLogger(__name__)

_SERIES = {status.value: word for status, word in CHANGES.items()} | {
    "altered": "with another mask, keypoints, attribute or map"
}
"""The words for each kind of change, by its class in the style sheet."""
_IMAGE_SIDE = 960
_PLAN_SIDE = 480
_PLAN_MIN_M = 8.0
# BGR, as in the style sheet.
_BLANK = (59, 48, 42)
_SAME = (214, 206, 201)
_MISSED = (82, 82, 255)
_EXTRA = (255, 168, 46)
_ALTERED = (61, 138, 255)

_ALWAYS_SHOWN = ("bag", "recording", "model", "precision", "device", "runtime", "threshold")
_MAX_BARS = 160
_OBSTACLE_SERIES = {
    "missed": "lack an obstacle",
    "extra": "add an obstacle",
    "unexpected": "come while the reference is silent",
}


class _Fact(NamedTuple):
    """One row of what made the two bags."""

    name: str
    reference: str
    candidate: str
    differs: bool


@dataclass
class _Bar:
    """A stretch of a timeline."""

    changes: Counter[str] = field(default_factory=Counter)
    compared: int = 0
    missing: int = 0

    def mean(self, key: str) -> float:
        """The changes of one kind for each frame or message."""
        return self.changes[key] / max(1, self.compared)


class _Timeline(NamedTuple):
    """The changes of one camera, or of the obstacles, over the length of the recording."""

    title: str
    unit: str
    series: dict[str, str]
    """The words for each part of a bar, by its class in the style sheet."""
    bars: list[_Bar]
    marks: dict[int, float]
    """The time of each worst frame, by its rank."""

    @property
    def highest(self) -> float:
        return max(sum(map(bar.mean, self.series)) for bar in self.bars) or 1.0


def write_report(path: Path, comparison: Comparison, images: str | Path | None = None) -> None:
    """Writes the verdict, the timelines, the worst frames and the tables as one HTML page.

    Args:
        path: The file, which is replaced only once the page is whole.
        comparison: What `compare` returned.
        images: The recording, whose images go under the boxes of the worst frames.

    Example:
        write_report(Path("report.html"), compare("baseline", "candidate"), images="drive")
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: f"{value:.6g}" if isinstance(value, float) else value,
    )
    found = _find_images(comparison, images)
    length_s = max([0.1, *(point.seconds for camera in comparison.cameras.values() for point in camera.timeline)])
    has_details = any(camera.details or camera.attributes.compared for camera in comparison.cameras.values())
    page = environment.get_template("report.html").render(
        comparison=comparison,
        failures=failures(comparison),
        headline=headline(comparison),
        facts=list(_facts(comparison)),
        tolerances={name: value for name, value in asdict(comparison.tolerances).items() if value is not None},
        series={key: words for key, words in _SERIES.items() if has_details or key != "altered"},
        timelines=list(_timelines(comparison, length_s)),
        length_s=length_s,
        ticks=_ticks(length_s),
        frames=[_frame_figure(pair, found.get(pair.reference.key)) for pair in comparison.worst],
        has_images=bool(found),
        clouds=[_obstacle_figure(view) for view in comparison.obstacles.worst] if comparison.obstacles else [],
        tables=tables(comparison),
    )
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def _facts(comparison: Comparison) -> Iterator[_Fact]:
    """What made each bag: the main facts, and whatever else differs."""
    ours = _facts_of(comparison.reference)
    theirs = _facts_of(comparison.candidate)
    for key in dict.fromkeys((*_ALWAYS_SHOWN, *ours, *theirs)):
        differs = key in ours and key in theirs and ours[key] != theirs[key] and key != "bag"
        is_main = key in _ALWAYS_SHOWN and (key in ours or key in theirs)
        if differs or is_main:
            yield _Fact(key, ours.get(key, "not recorded"), theirs.get(key, "not recorded"), differs)


def _facts_of(bag: ComparedBag) -> dict[str, str]:
    made = bag.provenance
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in made.options.items()}
    origin = {"recording": made.source, "made by": made.made_by} if made.made_by else {}
    facts = {"bag": bag.path, **origin, **options, **made.identity, "threshold": f"{bag.threshold:g}"}
    if "model_digest" in facts:
        facts["model_digest"] = str(facts["model_digest"])[:16]
    return {name: format_value(value) for name, value in facts.items()}


def _timelines(comparison: Comparison, length_s: float) -> Iterator[_Timeline]:
    worst = [pair.reference for pair in comparison.worst]
    for name, camera in comparison.cameras.items():
        if camera.timeline:
            marks = {rank: frame.seconds for rank, frame in enumerate(worst, 1) if frame.key.camera == name}
            yield _Timeline(name, "frames", _SERIES, _bars(camera.timeline, length_s), marks)
    if comparison.obstacles:
        pairing = comparison.topics["obstacles"]
        points = [
            *comparison.obstacles.timeline,
            *(TimelinePoint(seconds, None) for seconds in pairing.missing),
            *(TimelinePoint(seconds, {"unexpected": 1}) for seconds in pairing.extra),
        ]
        if points:
            yield _Timeline("obstacles", "messages", _OBSTACLE_SERIES, _bars(points, length_s), {})


def _bars(points: Sequence[TimelinePoint], length_s: float) -> list[_Bar]:
    bars = [_Bar() for _ in range(min(_MAX_BARS, len(points)))]
    for point in points:
        place = int(point.seconds / length_s * len(bars))
        bar = bars[min(max(place, 0), len(bars) - 1)]
        if point.changes is None:
            bar.missing += 1
        else:
            bar.compared += 1
            bar.changes.update(point.changes)
    return bars


def _ticks(length_s: float) -> list[float]:
    """At most eleven round times."""
    decade = 10.0 ** math.floor(math.log10(length_s / 10))
    step = next(decade * factor for factor in (1, 2, 5, 10) if length_s / (decade * factor) <= 10)
    return [tick * step for tick in range(int(length_s / step) + 1)]


class _BoxOutline(NamedTuple):
    """A box as a polygon."""

    title: str
    style: str
    corners: list[list[float]]


class _BoxLabel(NamedTuple):
    """A box's name, with a line from the box's corner to the nearest point of the text."""

    text: str
    style: str
    corner: tuple[int, int]
    tie: list[int]
    left: int
    baseline: float
    width: int
    font_size: float


@dataclass
class _Panel:
    """One image of a figure, with the boxes over it."""

    caption: str
    image_url: str = ""
    """Empty for a panel that shows its figure's `shared_url`."""
    boxes: list[_BoxOutline] = field(default_factory=list)
    labels: list[_BoxLabel] = field(default_factory=list)


@dataclass
class _FrameFigure:
    """One frame as the reference and the candidate saw it."""

    frame: RecordedFrame
    size: tuple[int, int]
    changes: dict[str, int]
    """By the keys of `_SERIES`."""
    panels: list[_Panel]
    shared_url: str = ""
    """The image under both sides, which is embedded once. Empty if there is none."""


class _ObstacleFigure(NamedTuple):
    """One pair of clouds from above, with x upwards and y to the left."""

    view: ObstacleView
    centre: list[float]
    side_m: float
    image_url: str


def _frame_figure(pair: FramePair, image: Frame | None) -> _FrameFigure:
    """The figure of one frame, over its image if that was found."""
    size = (image.width, image.height) if image else _extent(pair)
    changes = Counter(match.status.value for match in pair.matches)
    changes["altered"] = len(pair.details)
    sides = ("reference", "candidate")
    panels = [_Panel(side, boxes=list(_outlines(pair, side)), labels=list(_labels(pair, side, size))) for side in sides]
    figure = _FrameFigure(pair.reference, size, {key: changes[key] for key in _SERIES if changes[key]}, panels)
    if pair.reference.details or pair.candidate.details:
        panels[0].image_url = _url(_with_details(_canvas(image, size), size[0], pair.reference, pair.candidate))
        panels[1].image_url = _url(_with_details(_canvas(image, size), size[0], pair.candidate, pair.reference))
    elif image:
        figure.shared_url = _url(_canvas(image, size))
    for topic, differs in pair.details.maps.items():
        canvas = _canvas(image, size)
        tint_regions(canvas, differs.view(np.uint8), {1: _ALTERED})
        panels.append(_Panel(f"where {topic} differs", _url(canvas)))
    return figure


def _obstacle_figure(view: ObstacleView) -> _ObstacleFigure:
    """The figure of one pair of clouds, around the points that only one has."""
    changed = np.vstack([view.lost, view.extra])
    centre = (changed.min(axis=0) + changed.max(axis=0)) / 2
    side_m = max(_PLAN_MIN_M, 1.2 * float(np.ptp(changed, axis=0).max()))
    canvas = np.full((_PLAN_SIDE, _PLAN_SIDE, 3), _BLANK, np.uint8)
    for points, colour, dot in ((view.reference, _SAME, 2), (view.extra, _EXTRA, 4), (view.lost, _MISSED, 4)):
        places = _PLAN_SIDE * (0.5 - (points - centre) / side_m)
        rows, columns = places[((places >= 0) & (places < _PLAN_SIDE)).all(axis=1)].astype(int).T
        mask = np.zeros(canvas.shape[:2], np.uint8)
        mask[rows, columns] = 1
        canvas[cv2.dilate(mask, np.ones((dot, dot), np.uint8)) > 0] = colour
    return _ObstacleFigure(view, centre.tolist(), side_m, _url(canvas, "png"))


def _find_images(comparison: Comparison, recording: str | Path | None) -> dict[FrameKey, Frame]:
    """The images of the worst frames: from the recording, or else from a compared bag that was written with them."""
    wanted = {pair.reference.key for pair in comparison.worst}
    made = comparison.reference.provenance
    # Repeats of a stamp are counted from where the replay began.
    window = Window(made.start) if recording else WHOLE
    topics = comparison.candidate.provenance.cameras | made.cameras
    for path in [recording] if recording else [comparison.reference.path, comparison.candidate.path]:
        with Bag(path) as bag:
            if not (recording or image_topics(bag)):
                continue
            names = {topic: name for name, topic in topics.items() if topic in bag.topics}
            names = names or {each.topic: each.name for each in find_cameras(bag)}
            found = _read_images(bag, names, wanted, window)
            if len(found) < len(wanted):
                log.warning("%s lacks the images of %d of the worst frames.", path, len(wanted) - len(found))
            return found
    return {}


def _read_images(bag: Bag, names: dict[str, str], wanted: set[FrameKey], window: Window) -> dict[FrameKey, Frame]:
    stamps = {(key.camera, key.stamp_ns) for key in wanted}
    repeats: Counter[tuple[str, int]] = Counter()
    found: dict[FrameKey, Frame] = {}
    for message in image_messages(bag, names, window):
        if len(found) == len(wanted):
            break
        try:
            image = message.decode()
            stamp = (names[message.topic], image.header.stamp_ns)
            if stamp in stamps:
                frame = frame_of(image)
                if (key := FrameKey(*stamp, repeats[stamp])) in wanted:
                    found[key] = frame
                repeats[stamp] += 1
        except BadFrameError:
            continue  # it has no result either
    return found


def _outlines(pair: FramePair, side: str) -> Iterator[_BoxOutline]:
    """Unchanged boxes first, so that changed ones lie on top. A box that only the other side has is dashed."""
    other_side = "candidate" if side == "reference" else "reference"
    for match in sorted(pair.matches, key=lambda each: each.status in CHANGES):
        style = _style(pair, match)
        if getattr(match, side) is not None:
            yield _outline(getattr(pair, side).detections, getattr(match, side), style)
        elif match.status is not MatchStatus.BORDERLINE:
            yield _outline(getattr(pair, other_side).detections, getattr(match, other_side), f"{style} absent")


def _style(pair: FramePair, match: BoxMatch) -> str:
    if match.status is MatchStatus.SAME and match.reference in pair.details.rows:
        return "altered"
    return match.status.value


def _outline(detections: Detections, index: int, style: str) -> _BoxOutline:
    if detections.xywhr is None:
        points = detections.xyxy[index][[[0, 1], [2, 1], [2, 3], [0, 3]]]
    else:
        points = corners(detections.xywhr[index])
    return _BoxOutline(_title(detections, index), style, np.nan_to_num(points).tolist())


def _labels(pair: FramePair, side: str, size: tuple[int, int]) -> Iterator[_BoxLabel]:
    """Names the changed boxes, surest first. No label covers another, and one that finds no room is left out."""
    detections = getattr(pair, side).detections
    limits = (min(size[0], MAX_SIDE), min(size[1], MAX_SIDE))
    font_size = max(limits) / 48
    taken: list[tuple[int, int, int, int]] = []
    styles = {getattr(match, side): _style(pair, match) for match in pair.matches}
    changed = [index for index, style in styles.items() if index is not None and style in _SERIES]
    for index in sorted(changed, key=lambda index: -detections.score[index]):
        text = _title(detections, index)
        across = math.ceil(0.6 * len(text) * font_size)
        down = math.ceil(1.2 * font_size)
        x, y = np.nan_to_num(detections.xyxy[index, :2]).clip(0, MAX_SIDE).astype(int).tolist()
        start = free_place((x, y), (across, down), limits, taken)
        if start is None:
            continue
        left, top = start
        taken.append((left, top, left + across, top + down))
        tie = np.clip((x, y), start, taken[-1][2:]).tolist()
        yield _BoxLabel(text, styles[index], (x, y), tie, left, top + 0.9 * font_size, across, font_size)


def _title(detections: Detections, index: int) -> str:
    title = f"{detections.class_name[index]} {detections.score[index]:.2f}"
    attribute = attribute_of(detections, index)
    return f"{title}, {attribute.class_name} {attribute.score:.2f}" if attribute else title


def _extent(pair: FramePair) -> tuple[int, int]:
    """With no image, the size of a mask or a map, or else a canvas that holds the boxes."""
    for side in (pair.reference, pair.candidate):
        for pixels in (*side.maps.values(), side.detections.mask):
            if pixels is not None:
                return pixels.shape[-1], pixels.shape[-2]
    ends = np.vstack([pair.reference.detections.xyxy, pair.candidate.detections.xyxy])[:, 2:]
    width, height = np.nan_to_num(ends, posinf=0).max(axis=0, initial=32) * 1.05
    return round(max(width, height)), round(max(height, width / 2))


def _canvas(image: Frame | None, size: tuple[int, int]) -> Pixels:
    """The image, or a blank one, small enough to embed."""
    scale = min(1, _IMAGE_SIDE / max(size))
    width, height = (max(1, round(side * scale)) for side in size)
    if image is None:
        return np.full((height, width, 3), _BLANK, np.uint8)
    return cv2.resize(image.to_bgr(), (width, height), interpolation=cv2.INTER_AREA)


def _with_details(canvas: Pixels, frame_width: int, frame: RecordedFrame, other: RecordedFrame) -> Pixels:
    """Draws all of a frame's results but its boxes. Where its bag lacks the class names, the `other` side's serve."""
    shown = frame.detections
    if frame.maps and shown.mask is None:
        names = frame.class_names or other.class_names
        shown = replace(
            Detections.none(tuple(names.get(class_id, str(class_id)) for class_id in range(NO_CLASS))),
            class_map=frame.maps.get("classes"),
            depth=frame.maps.get("depth", frame.maps.get("relative_depth")),
            depth_is_metric="depth" in frame.maps,
        )
    write_captions(canvas, draw_details(canvas, shown, canvas.shape[1] / frame_width))
    return canvas


def _url(canvas: Pixels, kind: str = "jpeg") -> str:
    _, data = cv2.imencode(f".{kind}", canvas, [cv2.IMWRITE_JPEG_QUALITY, 80] if kind == "jpeg" else [])
    return f"data:image/{kind};base64,{base64.b64encode(data.tobytes()).decode()}"
