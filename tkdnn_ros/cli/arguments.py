"""The declared options as command-line flags."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.messages.topics import DEFAULT_NODE
from tkdnn_ros.options import PARAMETERS, Option, Options, PipelineOptions, declared, format_value
from tkdnn_ros.options.kinds import FLAG, NAMES

_PREFIX = "option_"


def add_model(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    parser.add_argument(
        _PREFIX + "model", metavar="MODEL", nargs="?" if optional else None, help=declared(Options)["model"].help
    )


def add_cameras(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cameras", metavar="TOPICS", type=NAMES.parse, default=(), help="Only these topics of a bag.")


def add_options(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """A flag for each option, but for those that the verb leaves out or declares in its own way."""
    group = parser.add_argument_group("detector options")
    for name, option in declared(Options).items():
        if name != "model" and name not in without:
            _add_flag(group.add_argument, option)


def add_pipeline_options(parser: argparse.ArgumentParser, only: Collection[str] = ()) -> None:
    """A flag for each of `PipelineOptions`, or for some. One that is true or false takes no value."""
    group = parser.add_argument_group("views, tracks and objects")
    for name, option in declared(PipelineOptions).items():
        if only and name not in only:
            continue
        if option.kind is FLAG:
            flag = "--" + name.replace("_", "-")
            group.add_argument(flag, dest=_PREFIX + name, action=argparse.BooleanOptionalAction, help=option.help)
        else:
            _add_flag(group.add_argument, option)


def add_source_options(parser: argparse.ArgumentParser) -> None:
    """The flags for what to ask a camera for."""
    group = parser.add_argument_group("a camera")
    for name in ("source_size", "source_rate_hz"):
        _add_flag(group.add_argument, PARAMETERS[name])


def _add_flag(add: Callable[..., object], option: Option) -> None:
    default = format_value(option.default)
    add(
        "--" + option.name.replace("_", "-"),
        dest=_PREFIX + option.name,
        metavar=option.name.upper(),
        help=f"{option.help} Takes {option.kind.expects}" + (f" (default {default})." if default else "."),
    )


def add_params_file(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--params-file", metavar="FILE", type=Path, help=purpose)
    parser.add_argument(
        "--node", default=DEFAULT_NODE, help="That node's full name, if the file has several (default %(default)s)."
    )


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """Only what the user typed, so that a model file's defaults hold for the rest."""
    return {
        name.removeprefix(_PREFIX): value
        for name, value in vars(args).items()
        if name.startswith(_PREFIX) and value is not None
    }


def given_parameters(args: argparse.Namespace) -> dict[str, Any]:
    """The parameters in `--params-file`, and over them what the user typed."""
    from tkdnn_ros.system.yaml_files import read_known_parameters

    return (read_known_parameters(args.params_file, args.node) if args.params_file else {}) | given_options(args)


def listed(text: str, option: str, flag: str) -> list[Any]:
    """The values of a flag that takes several of an option's, with commas between."""
    declaration = declared(Options)[option]
    try:
        return list(dict.fromkeys(declaration.parse(value) for value in NAMES.parse(text) or [text]))
    except TkdnnError as error:
        raise TkdnnError(
            f"--{flag} cannot be {text!r}: give {declaration.kind.expects}, or several with commas between."
        ) from error
