"""Compare the results in two bags, from boxes and masks to objects and obstacles, and exit 1 on a regression.

example: tkdnn compare baseline/ candidate/ --html report.html --images drive/
"""

import argparse
from dataclasses import fields
from pathlib import Path

from tkdnn_ros.cli.output import print_json, print_table, progress
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.options.kinds import NAMES
from tkdnn_ros.tools.compare.tolerances import Tolerances


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", metavar="BAG_A", type=Path, help="The reference: from `tkdnn replay`, or recorded from the node.")
    add("candidate", metavar="BAG_B", type=Path, help="The candidate, likewise.")
    add("--junit", metavar="FILE", type=Path, help="Write the checks as JUnit XML.")
    add("--html", metavar="FILE", type=Path, help="Write a report with a timeline and the worst frames.")
    add("--images", metavar="BAG", type=Path, help="The recording, for the pictures in the report.")
    add("--threshold", metavar="SCORE", type=float, help="The detector's threshold, for a bag that does not record it.")
    add("--classes", metavar="NAMES", type=NAMES.parse, default=(), help="Compare only these, and no obstacles.")
    add("--reference-node", metavar="NAME", help="Which detector, where BAG_A holds several.")
    add("--candidate-node", metavar="NAME", help="Which detector, where BAG_B holds several.")
    add("--allow-partial", action="store_true", help="Take a bag that is damaged, or made from a damaged recording.")
    group = parser.add_argument_group("tolerances, for each camera or topic")
    for each in fields(Tolerances):
        text = each.metadata["help"] + ("" if each.default is None else f" (default {each.default:g})")
        group.add_argument("--" + each.name.replace("_", "-"), metavar="X", type=float, default=each.default, help=text)


def run(args: argparse.Namespace) -> int:
    from tkdnn_ros.tools.compare.comparison import compare
    from tkdnn_ros.tools.compare.report import write_report
    from tkdnn_ros.tools.compare.tables import headline, tables, to_json
    from tkdnn_ros.tools.compare.verdict import checks, failures
    from tkdnn_ros.tools.shared.reports import write_junit

    _check_paths(args)
    tolerances = Tolerances(**{each.name: getattr(args, each.name) for each in fields(Tolerances)})
    with progress() as report:
        result = compare(
            args.reference,
            args.candidate,
            tolerances,
            classes=args.classes,
            threshold=args.threshold,
            reference_node=args.reference_node,
            candidate_node=args.candidate_node,
            progress=report,
            allow_partial=args.allow_partial,
        )
    if args.junit:
        write_junit(args.junit, "tkdnn compare", checks(result))
    if args.html:
        write_report(args.html, result, args.images)
    failed = failures(result)
    if args.json:
        print_json(to_json(result))
    else:
        for table in tables(result):
            print_table(*table)
        verdict = "REGRESSION" if failed else "PASSED"
        print(*result.notes, *failed, f"{verdict}: {headline(result)}", sep="\n")
    return 1 if failed else 0


def _check_paths(args: argparse.Namespace) -> None:
    from tkdnn_ros.bags.storage import METADATA, is_storage

    for path in filter(None, (args.junit, args.html)):
        if path.is_dir() or is_storage(path) or path.name == METADATA:
            raise TkdnnError(f"{path} is a folder or a bag's file, which a report must not replace. Name another file.")
    if args.images and not args.html:
        raise TkdnnError("--images gives the pictures for the report. Add --html FILE.")
    if args.images and not args.images.exists():
        raise TkdnnError(f"{args.images}: no such bag. Check the path.")
