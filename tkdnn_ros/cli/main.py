"""Finds the verb, runs it, and turns errors into exit statuses."""

import argparse
import inspect
import logging
import os
import sys
from collections.abc import Sequence

from tkdnn_ros.cli import check, demo, detect, machine, measure, models
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import package_version
from tkdnn_ros.system.processes import limit_blas_threads
from tkdnn_ros.system.terminal import guarded_output

BAD_INPUT = 2
INTERRUPTED = 130
PIPE_CLOSED = 141

VERBS = {
    "bench": (measure.add_bench_arguments, measure.run_bench),
    "build": (models.add_build_arguments, models.run_build),
    "calibrate": (models.add_calibrate_arguments, models.run_calibrate),
    "compare": (check.add_compare_arguments, check.run_compare),
    "demo": (demo.add_demo_arguments, demo.run_demo),
    "detect": (detect.add_detect_arguments, detect.run_detect),
    "doctor": (machine.add_doctor_arguments, machine.run_doctor),
    "drive": (demo.add_drive_arguments, demo.run_drive),
    "eval": (measure.add_eval_arguments, measure.run_eval),
    "models": (models.add_models_arguments, models.run_models),
    "replay": (detect.add_replay_arguments, detect.run_replay),
    "selftest": (machine.add_selftest_arguments, machine.run_selftest),
    "verify": (check.add_verify_arguments, check.run_verify),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tkdnn",
        description="Object detection with TensorRT, or on the CPU.",
        epilog="Exit status: 0 fine, 1 a check failed, 2 bad input or environment.",
    )
    parser.add_argument("--version", action="version", version=f"tkdnn {package_version()}")
    subparsers = parser.add_subparsers(title="verbs", metavar="VERB", required=True)
    for name, (add_arguments, run) in VERBS.items():
        text = inspect.getdoc(run) or ""
        subparser = subparsers.add_parser(
            name,
            help=text.partition("\n")[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # a new flag must never break a script that abbreviated an old one
        )
        add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="Print JSON, and nothing else, on stdout.")
        subparser.set_defaults(run=run)
    return parser


@guarded_output()
def main(argv: Sequence[str] | None = None) -> int:
    limit_blas_threads()
    args = make_parser().parse_args(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tkdnn_ros").setLevel(logging.INFO)
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return PIPE_CLOSED
    except TkdnnError as error:
        print(f"tkdnn: {error}", file=sys.stderr)
        return BAD_INPUT
    except OSError as error:
        print(f"tkdnn: {error}. Check the path, its permissions and the free space.", file=sys.stderr)
        return BAD_INPUT
    except MemoryError:
        print("tkdnn: out of memory. Free some, add swap, or lower max_batch.", file=sys.stderr)
        return BAD_INPUT
    except ImportError as error:
        print(f"tkdnn: {error}. Run `tkdnn doctor` for the command that fixes it.", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
