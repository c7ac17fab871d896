"""Writes the manual's reference tables from the code: options, topics, flags, tolerances and Python names.

    python dev/write_reference.py [--check]

Each table lies between `<!-- generated: NAME -->` and `<!-- end -->`. With --check it changes nothing, and exits 1 if
a page is out of date.
"""

import argparse
import ast
import inspect
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from functools import cache
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import tkdnn_ros
from tkdnn_ros.cli.main import make_parser
from tkdnn_ros.options import NodeOptions, Option, Options, PipelineOptions, declared, format_value
from tkdnn_ros.pipeline.outputs import OUTPUTS, PER_FRAME
from tkdnn_ros.tools.compare.tolerances import Tolerances

DOCS = Path(__file__).resolve().parents[1] / "docs"
BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
USAGE = {"?": "[{}]", "*": "[{}...]", "+": "{}..."}

GROUPS = {"The model and its boxes": Options, "Cameras": NodeOptions, "Tracks, objects and obstacles": PipelineOptions}

# What is public beside the names at the package's root.
METHODS = {
    "Detector": ("detect", "submit", "stream", "update", "pinned_buffer", "jpeg_decoder", "labels", "close"),
    "CropModel": ("embed", "classify"),
    "Frame": ("from_buffer",),
    "StreamTracker": ("update",),
    "Tracker": ("update", "embedding_request"),
}
TOOLS = (
    "testing.assert_no_regression",
    "tools.replay.replay",
    "tools.replay.Job",
    "bags.reader.Window",
    "tools.compare.comparison.compare",
    "tools.compare.tolerances.Tolerances",
    "tools.compare.verdict.failures",
    "tools.compare.report.write_report",
    "tools.build.build",
    "tools.bench.run.bench",
    "tools.bench.run.Plan",
    "tools.calibrate.workflow.calibrate",
    "tools.evaluate.scoring.evaluate",
    "tools.verify.matrix.verify",
)


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (heading, *rows)]
    lines.insert(1, "|---" * len(heading) + "|")
    return "\n".join(lines).replace("|  ", "| ") + "\n"


def code(text: str) -> str:
    return f"`{text}`" if text else ""


def summary(thing: Any) -> str:
    """The first sentence of a docstring."""
    paragraph = " ".join(inspect.getdoc(thing).partition("\n\n")[0].split())
    return re.split(r"(?<=\.) ", paragraph)[0]


def meaning(option: Option) -> str:
    """The help, and the form of the value where neither the help nor the default shows it."""
    expects = option.kind.expects
    if option.kind.limits or expects.startswith(("a ", "names", "topics", "true or")):
        return option.help
    if re.fullmatch(r"\w+( or \w+)+", expects):
        *others, last = map(code, expects.split(" or "))
        expects = f"{', '.join(others)} or {last}"
    return f"{option.help} Takes {expects}."


def parameters() -> str:
    tables = []
    for title, group in GROUPS.items():
        rows = []
        for option in declared(group).values():
            marks = "C" * option.per_camera + "R" * option.live
            rows.append((code(option.name), code(format_value(option.default)), marks, meaning(option)))
        tables.append(f"### {title}\n\n{table(('parameter', 'default', '', 'meaning'), rows)}")
    return "\n".join(tables)


def topics() -> str:
    rows = []
    for output in OUTPUTS:
        name = f"~/NAME/{output.name}" if output.when in PER_FRAME else f"~/{output.name}"
        condition = "With `locate`. " if output.needs_locate else ""
        rows.append((code(name), code(output.type.replace("/msg/", "/")), condition + output.help))
    return table(("topic", "type", "content"), rows)


@cache
def verbs() -> dict[str, argparse.ArgumentParser]:
    return dict(sorted(make_parser()._subparsers._group_actions[0].choices.items()))


def argument_rows(actions: Iterable[argparse.Action]) -> list[tuple[str, str]]:
    rows = []
    for action in actions:
        value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
        rows.append((code(" ".join([*action.option_strings[:1], value]).strip()), action.help % vars(action)))
    return rows


def commands() -> str:
    """Each verb's own arguments. The node's options, the tolerances and what all verbs share are listed elsewhere."""
    elsewhere = {"help", "json", *(each.name for each in fields(Tolerances))}
    parts = []
    for name, parser in verbs().items():
        places = [action for action in parser._actions if not action.option_strings]
        usage = [USAGE.get(each.nargs, "{}").format(each.metavar) for each in places]
        own = [each for each in parser._actions if each.dest not in elsewhere and not each.dest.startswith("option_")]
        text = " ".join(line for line in parser.description.splitlines() if line and not line.startswith("example:"))
        parts.append(f"### {code(' '.join(['tkdnn', name, *usage]))}\n\n{text}\n")
        if rows := argument_rows(each for each in own if each.option_strings):
            parts.append(table(("flag", "meaning"), rows))
    return "\n".join(parts)


def tolerances() -> str:
    rows = []
    for each in fields(Tolerances):
        [action] = (action for action in verbs()["compare"]._actions if action.dest == each.name)
        default = "" if each.default is None else f"{each.default:g}"
        rows.append((code(action.option_strings[0]), default, re.sub(r" \(default [\d.]+\)$", "", action.help)))
    return table(("flag", "default", "meaning"), rows)


def call_of(name: str, thing: Any) -> str:
    """A function's name with those of its arguments. A class has too many for a table."""
    if not inspect.isroutine(thing):
        return code(name)
    arguments = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    bare = [str(each.replace(annotation=each.empty, default=each.empty)) for each in arguments]
    return code(f"{name}({', '.join(bare)})")


def python() -> str:
    rows = []
    for name in tkdnn_ros.__all__:
        for dotted in (name, *(f"{name}.{method}" for method in METHODS.get(name, ()))):
            thing = resolve_name(f"tkdnn_ros:{dotted}")
            rows.append((call_of(dotted, thing), summary(thing)))
    rows += [(code(dotted), summary(resolve_name(f"tkdnn_ros.{dotted}"))) for dotted in TOOLS]
    return table(("in `tkdnn_ros`", "what it is"), rows)


def detections() -> str:
    """The fields that the docstring lists, and those that the class shows and describes where it declares them."""
    attributes = inspect.getdoc(tkdnn_ros.Detections).partition("Attributes:")[2].partition("\n\n")[0]
    texts = dict(re.findall(r"^ +(\w+): (.*)", attributes, re.MULTILINE))
    [definition] = ast.parse(inspect.getsource(tkdnn_ros.Detections)).body
    for field, following in pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
            texts[field.target.id] = " ".join(following.value.value.split())
    texts |= {name: summary(getattr(tkdnn_ros.Detections, name)) for name in ("class_name", "to_json")}
    return table(("`Detections`", "content"), ((code(name), text) for name, text in texts.items()))


WRITERS = {each.__name__: each for each in (parameters, topics, commands, tolerances, python, detections)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="Only name the pages that are out of date.")
    is_check = parser.parse_args().check
    outdated = []
    for page in sorted(DOCS.glob("*.md")):
        text = page.read_text()
        current = BLOCK.sub(lambda block: f"{block[1]}{WRITERS[block[2]]()}{block[3]}", text)
        if current == text:
            continue
        outdated.append(page)
        if is_check:
            print(f"{page.name} is out of date. Run: python dev/write_reference.py")
        else:
            page.write_text(current)
    return int(is_check and bool(outdated))


if __name__ == "__main__":
    sys.exit(main())
