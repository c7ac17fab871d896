"""How the tools report: their progress, JUnit XML for CI servers, and matplotlib charts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from tkdnn_ros.system.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


ProgressCallback = Callable[[str, int, int | None], None]
"""Takes a step's name, how much of it is done, and its total if that is known."""


@dataclass(frozen=True)
class Case:
    """One test in a report. It has passed unless it gives a reason for failing or for being skipped."""

    group: str
    name: str
    failure: str = ""
    skipped: str = ""


def write_junit(path: Path, suite_name: str, cases: Sequence[Case]) -> None:
    suite = ElementTree.Element(
        "testsuite",
        name=_legal(suite_name),
        tests=str(len(cases)),
        failures=str(sum(bool(case.failure) for case in cases)),
        skipped=str(sum(bool(case.skipped) for case in cases)),
    )
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=_legal(case.group), name=_legal(case.name))
        for tag, reason in (("failure", case.failure), ("skipped", case.skipped)):
            if reason:
                ElementTree.SubElement(element, tag, message=_legal(reason))
    ElementTree.indent(suite)
    with replacing(path) as scratch:
        ElementTree.ElementTree(suite).write(scratch, encoding="utf-8", xml_declaration=True)


def _legal(text: str) -> str:
    """The text without the control characters that XML cannot hold, even escaped."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def literal(text: str) -> str:
    """Escapes a text for matplotlib, which reads a formula between dollar signs."""
    return text.replace("$", r"\$")


def save(figure: "Figure", path: Path) -> None:
    """Writes the figure in the format that the path's suffix names."""
    with replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower(), dpi=130)
