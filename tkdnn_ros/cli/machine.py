"""The verbs that examine this machine: `doctor` and `selftest`. They run where a library is broken."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from tkdnn_ros.cli.arguments import add_options, given_options
from tkdnn_ros.options import Options, declared, parse_options
from tkdnn_ros.system.terminal import print_json

if TYPE_CHECKING:
    from tkdnn_ros.tools.doctor import Check

_SELFTEST_OPTIONS = {"backend", "device", "optimization_level", "engine_dir", "model_dir"}

_STEP_TIMEOUT_S = 900


def add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, without=declared(Options).keys() - {"device", "engine_dir", "model_dir"})


def run_doctor(args: argparse.Namespace) -> int:
    """Check this machine, and print the command that fixes each problem.

    Put its output into a bug report. The exit status is 1 if there is a problem; a warning is none.

    example: tkdnn doctor
    """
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


def add_selftest_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        default="tkdnn-selftest.txt",
        help="The report (default %(default)s).",
    )
    add_options(parser, without=declared(Options).keys() - _SELFTEST_OPTIONS)


def run_selftest(args: argparse.Namespace) -> int:
    """Try the kernels, an engine in each precision and the node on this machine, and write a report.

    It needs no download and no camera, and takes some minutes. Attach the report to a bug.
    The exit status is 1 if there is a problem, as there is with no GPU unless backend is cpu.

    example: tkdnn selftest
    """
    options = parse_options(Options, given_options(args))
    checks = []
    with args.output.expanduser().open("w", encoding="utf-8") as report:

        def say(text: str) -> None:
            print(text, file=report, flush=True)  # a board that freezes still leaves the lines so far
            if not args.json:
                print(text, flush=True)

        for check in _self_test(options):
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


def _self_test(options: Options) -> "Iterator[Check]":
    """The doctor's checks and then the self-test's, each as it comes. The user's caches are left alone.

    Each step runs in a child process, so that a crash or a hang is reported too. The steps are not imported here,
    since a library that they need may be what is broken. Only `backend` cpu spares the GPU.
    """
    from tkdnn_ros.tools.doctor import Check, examine, run_check

    found = {}
    for check in examine(options):
        found[check.name] = check.status
        yield check
    on_gpu = options.backend != "cpu"
    with TemporaryDirectory(prefix="tkdnn-selftest-") as folder:
        given = {
            "model": str(Path(folder, "squares.cfg")),
            "backend": "tensorrt" if on_gpu else "cpu",
            "device": options.device,
            "max_batch": 2,
            "engine_dir": folder,
            "model_dir": folder,
        }
        if options.optimization_level is not None:
            given["optimization_level"] = options.optimization_level

        def step(name: str, function: str, argument: str) -> Check:
            statement = (
                f"import pathlib; from tkdnn_ros.playback import selftest as steps; "
                f"steps.write_model(pathlib.Path({folder!r})); print(steps.{function}({given!r}, {argument!r}))"
            )
            return run_check(name, statement, "", timeout_s=_STEP_TIMEOUT_S)

        first = step("fp32 engine", "check_engine", "fp32")
        yield first
        if first.status != "ok":
            yield Check("other precisions, kernels, node", "skipped", "They need a working engine.")
            return
        for precision in ("fp16", "int8") if on_gpu else ("int8",):
            yield step(f"{precision} engine", "check_engine", precision)
        if on_gpu:
            for memory in ("device", "mapped"):
                yield step(f"kernels, frames in {memory} memory", "check_kernels", memory)
        else:
            yield Check("fp16 engine, kernels", "skipped", "They need the GPU, and backend is cpu.")
        if found.get("vision_msgs") == "ok":
            yield step("node", "check_node", "fp16" if on_gpu else "fp32")
        else:
            yield Check("node", "skipped", "It needs ROS 2 and vision_msgs.")
