"""A comparison as one HTML file that needs nothing else, and runs no script."""

from collections.abc import Iterator
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from tkdnn_ros.options import format_value
from tkdnn_ros.system.files import replacing
from tkdnn_ros.tools.compare.comparison import Comparison, Side
from tkdnn_ros.tools.compare.markup import tag
from tkdnn_ros.tools.compare.pictures import worst_pictures
from tkdnn_ros.tools.compare.side_by_side import side_by_side
from tkdnn_ros.tools.compare.tables import Table, headline, tables
from tkdnn_ros.tools.compare.timeline import SERIES, timeline
from tkdnn_ros.tools.compare.verdict import failures

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_ALWAYS_SHOWN = ("bag", "recording", "model", "precision", "device", "runtime", "threshold")


def write_report(path: Path, comparison: Comparison, images: str | Path | None = None) -> None:
    """`images` is the recording, whose pictures go under the boxes of the worst frames."""
    failed = failures(comparison)
    verdict = "Regression" if failed else "No regression"
    if comparison.reference.damage or comparison.candidate.damage:
        verdict += " in the part that could be read"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{verdict}: {comparison.candidate.path.name} against {comparison.reference.path.name}"),
        tag("style", resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")),
    )
    summary = tag(
        "section",
        tag("h1", verdict),
        tag("p", headline(comparison)),
        *([tag("ul", *(tag("li", line) for line in failed))] if failed else []),
        *(tag("p", note, class_="note") for note in comparison.notes),
        class_="fail" if failed else "pass",
    )
    sections = [
        _runs(comparison),
        *_timelines(comparison),
        *_worst_frames(comparison, images),
        *map(_table, tables(comparison)),
    ]
    summary.append(_navigation(sections))
    body = tag("body", summary, *sections)
    page = "<!DOCTYPE html>\n" + tostring(tag("html", head, body, lang="en"), encoding="unicode", method="html")
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def _navigation(sections: list[Element]) -> Element:
    for number, section in enumerate(sections):
        section.set("id", f"section-{number}")
    return tag("nav", *(tag("a", each.findtext("h2", ""), href=f"#{each.get('id')}") for each in sections))


def _runs(comparison: Comparison) -> Element:
    """What made each bag: the main facts, and whatever else differs."""
    ours, theirs = _facts(comparison.reference), _facts(comparison.candidate)
    rows = [tag("tr", tag("th"), tag("th", "reference"), tag("th", "candidate"))]
    for key in dict.fromkeys((*_ALWAYS_SHOWN, *ours, *theirs)):
        differs = key in ours and key in theirs and ours[key] != theirs[key] and key != "bag"
        if differs or (key in _ALWAYS_SHOWN and (key in ours or key in theirs)):
            cells = (tag("td", facts.get(key, "not recorded")) for facts in (ours, theirs))
            rows.append(tag("tr", tag("th", key), *cells, class_="differs" if differs else ""))
    limits = (f"{name} {value:g}" for name, value in asdict(comparison.tolerances).items() if value is not None)
    tolerances = tag("p", f"Tolerances: {', '.join(limits)}.", class_="note")
    return tag("section", tag("h2", "Runs"), tag("table", *rows), tolerances)


def _facts(side: Side) -> dict[str, str]:
    made = side.provenance
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in made.options.items()}
    origin = {"recording": made.source, "made by": made.made_by} if made.made_by else {}
    facts = {"bag": side.path, **origin, **options, **made.identity, "threshold": f"{side.threshold:g}"}
    if "model_digest" in facts:
        facts["model_digest"] = str(facts["model_digest"])[:16]
    return {name: format_value(value) for name, value in facts.items()}


def _timelines(comparison: Comparison) -> Iterator[Element]:
    cameras = {name: camera.timeline for name, camera in comparison.cameras.items() if camera.timeline}
    if not cameras:
        return
    length = max(0.1, *(moment.seconds for moments in cameras.values() for moment in moments))
    parts = [tag("p", *_legend(comparison), tag("span", "frames missing", class_="key gap"))]
    for name, moments in cameras.items():
        ranked = enumerate((pair.reference for pair in comparison.worst), 1)
        marks = {rank: result.seconds for rank, result in ranked if result.key.camera == name}
        parts += [tag("h3", name), timeline(moments, length, marks)]
    note = tag("p", "Bars show changes per frame. A number leads to one of the worst frames.", class_="note")
    yield tag("section", tag("h2", "Timeline"), *parts, note)


def _legend(comparison: Comparison) -> list[Element]:
    has_details = any(camera.details for camera in comparison.cameras.values())
    return [tag("span", words, class_=f"key {key}") for key, words in SERIES.items() if has_details or key != "altered"]


def _table(table: Table) -> Element:
    styles = ["number" if isinstance(cell, int) else "text" for cell in table.rows[0]]
    rows = [tag("tr", *(tag("th", name, class_=style) for name, style in zip(table.header, styles, strict=True)))]
    for row in table.rows:
        cells = zip(row, styles, strict=True)
        rows.append(tag("tr", *(tag("td", str(cell), class_=style + " zero" * (cell == 0)) for cell, style in cells)))
    return tag("section", tag("h2", table.title), tag("table", *rows))


def _worst_frames(comparison: Comparison, images: str | Path | None) -> Iterator[Element]:
    pictures = worst_pictures(comparison, images)
    if not comparison.worst:
        return
    note = "A dashed box is one that only the other side has. Point at any box for its class and score."
    if not pictures:
        note += " Pass the recording as --images to see the pictures."
    yield tag(
        "section",
        tag("h2", "Worst frames"),
        tag("p", *_legend(comparison), tag("span", "unchanged, or at the threshold", class_="key same")),
        tag("p", note, class_="note"),
        *(side_by_side(rank, pair, pictures.get(pair.reference.key)) for rank, pair in enumerate(comparison.worst, 1)),
    )
