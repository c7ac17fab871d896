"""Try the kernels, an engine in each precision and the node on this machine, and write a report.

It needs no download and no camera, and takes some minutes. Attach the report to a bug.
The exit status is 1 if there is a problem, as there is with no GPU unless backend is cpu.

example: tkdnn selftest
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from tkdnn_ros.cli.arguments import add_options, given_options
from tkdnn_ros.cli.output import print_json
from tkdnn_ros.options import Options, declared, parse_options

_OPTIONS = {"backend", "device", "optimization_level", "engine_dir", "model_dir"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", type=Path, default="tkdnn-selftest.txt", help="Default %(default)s.")
    add_options(parser, without=declared(Options).keys() - _OPTIONS)


def run(args: argparse.Namespace) -> int:
    from tkdnn_ros.playback.selftest import self_test

    options = parse_options(Options, given_options(args))
    checks = []
    with args.output.expanduser().open("w", encoding="utf-8") as report:

        def say(text: str) -> None:
            print(text, file=report, flush=True)  # a board that freezes still leaves the lines so far
            if not args.json:
                print(text, flush=True)

        for check in self_test(options):
            checks.append(check)
            say(str(check))
        problems = [check.name for check in checks if check.status == "problem"]
        skipped = [check.name for check in checks if check.status == "skipped"]
        say(f"Problems: {'; '.join(problems) or 'none'}. Not tried: {'; '.join(skipped) or 'nothing'}.")
    if args.json:
        print_json({"ok": not problems, "report": args.output, "checks": [asdict(check) for check in checks]})
    else:
        print(f"The report is in {args.output}.")
    return 1 if problems else 0
