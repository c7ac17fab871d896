"""Check this machine, and print the command that fixes each problem.

Put its output into a bug report. The exit status is 1 if there is a problem; a warning is none.

example: tkdnn doctor
"""

import argparse

from tkdnn_ros.cli.arguments import add_options, given_options
from tkdnn_ros.cli.output import print_json
from tkdnn_ros.options import Options, declared, parse_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, without=declared(Options).keys() - {"device", "engine_dir", "model_dir"})


def run(args: argparse.Namespace) -> int:
    from dataclasses import asdict

    from tkdnn_ros.tools.doctor import examine

    checks = []
    for check in examine(parse_options(Options, given_options(args))):
        checks.append(check)
        if not args.json:  # plain lines: they can be pasted, and need no library that may be the missing one
            print(check, flush=True)
    is_fine = all(check.status != "problem" for check in checks)
    if args.json:
        print_json({"ok": is_fine, "checks": [asdict(check) for check in checks]})
    return 0 if is_fine else 1
