"""The detector as launch actions, for the package's launch files.

`ros2 launch` imports this with the system's Python, which may have none of the detector's own requirements.
"""

import atexit
import json
import traceback
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from launch import Action, LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, GroupAction, OpaqueFunction
from launch.logging import get_logger
from launch.utilities import perform_substitutions
from launch_ros.actions import Node
from launch_ros.utilities import make_namespace_absolute, prefix_namespace

from tkdnn_ros.errors import TkdnnError, suggest
from tkdnn_ros.options import PARAMETERS, Option, format_value
from tkdnn_ros.options.kinds import FLAG, without_passwords
from tkdnn_ros.system.files import share_dir
from tkdnn_ros.system.yaml_files import NodeLoader, as_parameter, read_yaml

_PREFIX = "tkdnn."
_RESPAWN_DELAY_S = 2.0
_LOG_LEVELS = ("debug", "info", "warn", "error", "fatal")

_PARAMETERS = {
    **PARAMETERS,
    "use_sim_time": Option("use_sim_time", False, FLAG, "Whether the clock is the one on /clock.", live=False),
}
_RESPAWN = Option("respawn", False, FLAG, "Whether to start the node again when it ends.", live=False)


def declare_arguments(without: Collection[str] = ()) -> list[DeclareLaunchArgument]:
    """The detector's launch arguments. An option's is empty unless it is given, so that it masks no file's value.

    Args:
        without: The names of arguments to leave out.

    Returns:
        An action for each option, and for `name`, `namespace`, `params_file`, `respawn` and `log_level`.

    Example:
        description = LaunchDescription([*declare_arguments(), OpaqueFunction(function=start)])
    """
    arguments = [
        DeclareLaunchArgument(name, default_value="", description=_describe(option))
        for name, option in _PARAMETERS.items()
    ]
    arguments += [
        DeclareLaunchArgument("name", default_value="detector", description="The node's name."),
        DeclareLaunchArgument("namespace", default_value="", description="The node's namespace."),
        DeclareLaunchArgument(
            "params_file",
            default_value=str(share_dir() / "config" / "detector.yaml"),
            description="A ROS 2 parameter file. An argument that is given beats it.",
        ),
        DeclareLaunchArgument("respawn", default_value="false", description=_RESPAWN.help),
        DeclareLaunchArgument("log_level", default_value="info", description=f"One of {', '.join(_LOG_LEVELS)}."),
    ]
    return [argument for argument in arguments if argument.name not in without]


def scoped(*actions: Action) -> LaunchDescription:
    """For `generate_launch_description`: a file that leaves no argument behind, whether given or declared."""
    before = _configurations_before_include()

    def restore(context: LaunchContext) -> None:
        if before is not None:
            context.launch_configurations.clear()
            context.launch_configurations.update(before)

    return LaunchDescription([GroupAction(actions), OpaqueFunction(function=restore)])


def given_arguments(context: LaunchContext) -> dict[str, Any]:
    """The launch configurations, as the detector reads them.

    Launch cannot tell an include's `model` from its parent's. So once there is an argument such as `tkdnn.model`,
    the detector's plain names count no more, but for `use_sim_time`.
    """
    given = context.launch_configurations
    own = {name.removeprefix(_PREFIX): value for name, value in given.items() if name.startswith(_PREFIX)}
    if not own:
        return dict(given)
    defaults = _defaults(context)
    for name in sorted(own.keys() - defaults):
        raise TkdnnError(f"{_PREFIX}{name}: the detector has no such argument. {suggest(name, list(defaults))}")
    return {**given, **defaults, "use_sim_time": given.get("use_sim_time", ""), **own}


def full_name(context: LaunchContext) -> str:
    """The node's name with its namespace, including any that a parent launch file has pushed.

    Args:
        context: That of an `OpaqueFunction` that follows `declare_arguments`.

    Returns:
        A name such as `/robot/detector`.

    Example:
        obstacles = f"{full_name(context)}/obstacles"
    """
    given = given_arguments(context)
    namespace = make_namespace_absolute(prefix_namespace(given.get("ros_namespace"), given["namespace"] or None))
    return prefix_namespace(namespace or "/", given["name"])


def given_parameters(context: LaunchContext) -> dict[str, Any]:
    """The checked value of each argument that was given, in a type that a ROS parameter can hold.

    Args:
        context: That of an `OpaqueFunction` that follows `declare_arguments`.

    Returns:
        The values by name. A password in `source` is starred out, and only `detector_node` passes it on.

    Raises:
        TkdnnError: If a value is bad.

    Example:
        is_tracking = given_parameters(context).get("track", False)
    """
    given = given_arguments(context)
    return {name: as_parameter(option.parse(given[name])) for name, option in _PARAMETERS.items() if given.get(name)}


def detector_node(
    context: LaunchContext,
    overrides: Mapping[str, Any] | None = None,
    *,
    other_arguments: Collection[str] = (),
    **node_arguments: Any,
) -> Node:
    """The action that starts the detector with the given arguments.

    Args:
        context: That of an `OpaqueFunction` that follows `declare_arguments`.
        overrides: Parameters that beat the arguments.
        other_arguments: The launch file's own, which are then not taken for misspelt ones.
        **node_arguments: Are passed on to `launch_ros.actions.Node`.

    Returns:
        The `Node`.

    Raises:
        TkdnnError: If an argument or the parameter file is bad.

    Example:
        start = OpaqueFunction(function=lambda context: [detector_node(context, {"track": True})])
    """
    given = given_arguments(context)
    name = full_name(context)
    _warn_of_misspelt_arguments(context, other_arguments)
    level = given["log_level"].strip().lower().removesuffix("ing")
    if level not in _LOG_LEVELS:
        raise TkdnnError(f"log_level cannot be {given['log_level']!r}: give {' or '.join(_LOG_LEVELS)}.")
    parameters = given_parameters(context)
    _log_arguments(context)
    if "source" in parameters:
        parameters["source"] = given["source"]  # only the node gets its password
    files = [_checked_params_file(Path(given["params_file"]).expanduser())] if given["params_file"] else []
    if parameters := {**parameters, **(overrides or {})}:
        files.append(_write_arguments(parameters))
    return Node(
        package="tkdnn_ros",
        executable="detector",
        name=given["name"],
        namespace=given["namespace"] or None,
        parameters=files,
        # For this node's logger alone: at debug, rcl's own would drown it.
        ros_arguments=["--log-level", f"{name.strip('/').replace('/', '.')}:={level}"],
        respawn=_RESPAWN.parse(given.get("respawn", False)),
        respawn_delay=_RESPAWN_DELAY_S,
        output="screen",
        **node_arguments,
    )


def _defaults(context: LaunchContext) -> dict[str, str]:
    return {each.name: perform_substitutions(context, each.default_value) for each in declare_arguments()}


def _configurations_before_include() -> dict[str, Any] | None:
    """The parent's launch configurations, or None if the file is only being looked at, as for `--show-args`.

    An include loads its file, and then sets its arguments in its parent, for good. Only the loader has the context
    before that, and it does not pass it on.
    """
    for frame, _ in traceback.walk_stack(None):
        if isinstance(context := frame.f_locals.get("context"), LaunchContext):
            return dict(context.launch_configurations) if frame.f_code.co_name == "get_launch_description" else None
    return None


def _log_arguments(context: LaunchContext) -> None:
    """A parent's argument of the same name reaches the detector too, and nothing else would show that."""
    given = given_arguments(context)
    names = [name for name, default in _defaults(context).items() if given.get(name, default) != default]
    if names:
        values = " ".join(f"{name}:={without_passwords(given[name])}" for name in names)
        get_logger(__name__).info(f"{full_name(context)} takes these launch arguments: {values}")


def _describe(option: Option) -> str:
    default = "" if option.name == "max_batch" else format_value(option.default)
    return f"{option.help} Takes {option.kind.expects}." + (f" Where nothing sets it: {default}." if default else "")


def _checked_params_file(path: Path) -> Path:
    read_yaml(path, "parameter file", NodeLoader)  # launch_ros would start the node without a file that is missing
    return path


def _write_arguments(parameters: Mapping[str, Any]) -> Path:
    # rcl merges sections that share a key, and applies them in the order in which each key first appeared. So only
    # a key that no parameter file uses is sure to come last. JSON, because rcl would read a bare `y` as true.
    with NamedTemporaryFile("w", encoding="utf-8", prefix="tkdnn_ros_", suffix=".yaml", delete=False) as file:
        json.dump({"/**/**": {"ros__parameters": parameters}}, file, ensure_ascii=False)
    path = Path(file.name)
    atexit.register(path.unlink, missing_ok=True)
    return path


def _warn_of_misspelt_arguments(context: LaunchContext, others: Collection[str]) -> None:
    """Launch itself takes any name in silence."""
    known = [*others, *(argument.name for argument in declare_arguments())]
    for typed in (argument.partition(":=")[0] for argument in context.argv):
        if typed not in known and (close := get_close_matches(typed, known, n=1, cutoff=0.8)):
            get_logger(__name__).warning(f"The detector has no argument {typed!r}. Did you mean {close[0]!r}?")
