"""List the zoo: the models that are known by name.

example: tkdnn models --model-dir /opt/robot/models
"""

import argparse
from dataclasses import asdict

from tkdnn_ros.cli.arguments import add_options, given_options
from tkdnn_ros.cli.output import print_json, print_table
from tkdnn_ros.options import Options, declared, parse_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, without=set(declared(Options)) - {"model_dir"})


def run(args: argparse.Namespace) -> int:
    from tkdnn_ros.models.model_file import list_zoo
    from tkdnn_ros.models.package_path import resolve_path

    model_dir = resolve_path(parse_options(Options, given_options(args)).model_dir)
    entries = list_zoo(model_dir)
    if args.json:
        print_json({"model_dir": model_dir, "models": [asdict(entry) for entry in entries]})
        return 0
    rows = []
    for entry in entries:
        cached = "yes" if entry.cached else "no"
        if entry.needs_weights:
            cached = "needs --weights"
        rows.append((entry.name, entry.description, entry.input_size, entry.classes, entry.license, cached))
    print_table(("name", "network", "input", "classes", "licence", "cached"), rows)
    print(f"Files are kept in {model_dir}.")
    return 0
