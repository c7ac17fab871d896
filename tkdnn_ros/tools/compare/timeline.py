"""One camera's changes over the length of the recording, as SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from tkdnn_ros.tools.compare.changes import CHANGES
from tkdnn_ros.tools.compare.comparison import Moment
from tkdnn_ros.tools.compare.markup import tag
from tkdnn_ros.tools.compare.verdict import WORDS

_WIDTH, _HEIGHT = 1100, 150
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 1076, 28, 124
_MAX_BARS = 160
SERIES = {**{fate.value: WORDS[fate] for fate in CHANGES}, "altered": "with another mask, keypoints or map"}
"""The words for each part of a bar, by its class in the style sheet."""


def timeline(moments: Sequence[Moment], length: float, marks: Mapping[int, float]) -> Element:
    """`length` is the axis's, in seconds. `marks` gives the time of each worst frame, by its rank."""
    bars = min(_MAX_BARS, len(moments))
    sums = np.zeros((bars, len(SERIES)), int)
    missing, compared = np.zeros((2, bars), int)
    for moment in moments:
        bar = min(bars - 1, max(0, int(moment.seconds / length * bars)))
        if moment.changes is None:
            missing[bar] += 1
        else:
            sums[bar] += (*moment.changes, moment.altered)
            compared[bar] += 1
    compared = compared.clip(1)
    highest = float((sums.sum(axis=1) / compared).max()) or 1.0
    width = (_RIGHT - _LEFT) / bars
    shapes = list(_axes(length, highest))
    for bar in np.flatnonzero(sums.any(axis=1) | (missing > 0)).tolist():
        span = f"{bar * length / bars:.1f} to {(bar + 1) * length / bars:.1f} s"
        full = highest * int(compared[bar])
        shapes.append(_bar(_LEFT + bar * width, width, sums[bar].tolist(), int(missing[bar]), full, span))
    for rank, seconds in sorted(marks.items(), reverse=True):
        x = _LEFT + (_RIGHT - _LEFT) * seconds / length
        badge = tag("circle", cx=x, cy=12, r=10), tag("text", rank, x=x, y=16)
        shapes.append(tag("a", *badge, href=f"#worst-{rank}", class_="mark"))
    return tag("svg", *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", class_="timeline", aria_label="Changes over time")


def _bar(x: float, width: float, counts: list[int], missing: int, full: float, span: str) -> Element:
    """`full` is the count that would reach the top."""
    told = [f"{count} {words}" for words, count in zip(SERIES.values(), counts, strict=True) if count]
    parts = []
    if missing:
        told.append(f"{missing} frames missing")
        parts.append(tag("rect", x=x, y=_TOP, width=width, height=_BOTTOM - _TOP, class_="gap"))
    top = float(_BOTTOM)
    for style, count in zip(SERIES, counts, strict=True):
        if count:
            height = (_BOTTOM - _TOP) * count / full
            top -= height
            parts.append(tag("rect", x=x + width * 0.1, y=top, width=width * 0.8, height=height, class_=style))
    return tag("g", tag("title", f"{span}: {', '.join(told)}"), *parts)


def _axes(length: float, highest: float) -> Iterator[Element]:
    for y, count in ((_BOTTOM, 0), (_TOP, highest)):
        yield tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y)
        yield tag("text", f"{count:.3g}", x=_LEFT - 8, y=y + 4, class_="count")
    decade = 10 ** math.floor(math.log10(length / 10))
    step = next(decade * factor for factor in (1, 2, 5, 10) if length / (decade * factor) <= 10)
    for tick in range(int(length / step) + 1):
        x = _LEFT + (_RIGHT - _LEFT) * tick * step / length
        yield tag("line", x1=x, x2=x, y1=_BOTTOM, y2=_BOTTOM + 5)
        yield tag("text", f"{tick * step:g} s", x=x, y=_BOTTOM + 20)
