"""Build a TensorRT engine ahead of time.

example: tkdnn build yolox_s --precision fp16 --max-batch 2
example: tkdnn build --params-file robot.yaml
"""

import argparse

from tkdnn_ros.cli.arguments import add_model, add_options, add_params_file, given_options
from tkdnn_ros.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, optional=True)
    add_params_file(parser, "Build the engine that a node with these parameters asks for.")
    add_options(parser, without=("allow_build",))


def run(args: argparse.Namespace) -> int:
    from tkdnn_ros.tools.build import build, compile_loops, resolve

    report = build(*resolve(given_options(args), args.params_file, args.node))
    if args.params_file:
        compile_loops(args.params_file, args.node)
    if args.json:
        print_json(report)
    else:
        print(f"{'Built' if report['built'] else 'Already built'}: {report['engine']}")
    return 0
