"""A comparison as one HTML file that needs nothing else, and runs no script. `report.html` lays it out."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2

from tkdnn_ros.options import format_value
from tkdnn_ros.system.files import replacing
from tkdnn_ros.tools.compare.cameras import TimelinePoint
from tkdnn_ros.tools.compare.comparison import ComparedBag, Comparison
from tkdnn_ros.tools.compare.figures import SERIES, find_images, frame_figure, obstacle_figure
from tkdnn_ros.tools.compare.tables import headline, tables
from tkdnn_ros.tools.compare.verdict import failures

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
    found = find_images(comparison, images)
    length_s = max([0.1, *(point.seconds for camera in comparison.cameras.values() for point in camera.timeline)])
    has_details = any(camera.details or camera.attributes.compared for camera in comparison.cameras.values())
    page = environment.get_template("report.html").render(
        comparison=comparison,
        failures=failures(comparison),
        headline=headline(comparison),
        facts=list(_facts(comparison)),
        tolerances={name: value for name, value in asdict(comparison.tolerances).items() if value is not None},
        series={key: words for key, words in SERIES.items() if has_details or key != "altered"},
        timelines=list(_timelines(comparison, length_s)),
        length_s=length_s,
        ticks=_ticks(length_s),
        frames=[frame_figure(pair, found.get(pair.reference.key)) for pair in comparison.worst],
        has_images=bool(found),
        clouds=[obstacle_figure(view) for view in comparison.obstacles.worst] if comparison.obstacles else [],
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
            yield _Timeline(name, "frames", SERIES, _bars(camera.timeline, length_s), marks)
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
