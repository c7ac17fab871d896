"""Plays a bag into the real detector, under the bag's clock, and ends when the bag does.

ros2 launch tkdnn_ros replay.launch.py bag:=drive model:=yolox_s precision:=fp16 record:=live
"""

import json
import subprocess
from pathlib import Path

from launch import Action, LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, ExecuteProcess, OpaqueFunction, Shutdown
from launch.events.process import ProcessExited
from launch_ros.substitutions import ExecutableInPackage

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.node.launch_actions import (
    declare_arguments,
    detector_node,
    full_name,
    given_arguments,
    given_parameters,
    scoped,
)

PLAYER_ARGUMENTS = {
    "rate": ("1", "1 is real time. At 0, each frame waits for the last one's result, so that none is dropped."),
    "record": ("", "A new bag for the results, which `tkdnn compare` takes."),
    "player": ("auto", "builtin, or ros2 for `ros2 bag play`. auto is builtin."),
}


def generate_launch_description() -> LaunchDescription:
    return scoped(
        DeclareLaunchArgument("bag", description="A ROS 2 bag's folder, or a .mcap, .db3 or ROS 1 .bag file."),
        *(
            DeclareLaunchArgument(name, default_value=default, description=text)
            for name, (default, text) in PLAYER_ARGUMENTS.items()
        ),
        *declare_arguments(without=("respawn", "use_sim_time")),
        OpaqueFunction(function=_start),
    )


def _start(context: LaunchContext) -> list[Action]:
    player = _player_command(context)
    # Launch may run under a Python that cannot read bags, so the player finds the cameras.
    plan = subprocess.run([*player, "--plan"], capture_output=True, text=True)
    if plan.returncode:
        raise TkdnnError(plan.stderr.strip())
    cameras = json.loads(plan.stdout)
    overrides = {"cameras": list(cameras.values()), "camera_names": list(cameras), "use_sim_time": True}
    # The bag takes the place of any camera that the robot's parameter file opens.
    for name in cameras:
        overrides |= {f"camera.{name.replace('/', '.')}.{option}": "none" for option in ("source", "camera_info_url")}
    return [
        detector_node(context, overrides, other_arguments=PLAYER_ARGUMENTS, on_exit=_detector_ended),
        ExecuteProcess(cmd=player, output="screen", on_exit=_player_ended),
    ]


def _player_command(context: LaunchContext) -> list[str]:
    given = given_arguments(context)
    flags = {name: given[name] for name in (*PLAYER_ARGUMENTS, "cameras", "camera_names", "params_file")}
    flags |= {"detector": full_name(context), "options": json.dumps(given_parameters(context))}
    flags |= {name: str(Path(flags[name]).expanduser()) for name in ("record", "params_file") if flags[name]}
    return [
        ExecutableInPackage("player", "tkdnn_ros").perform(context),
        str(Path(given["bag"]).expanduser().absolute()),
        *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value),
    ]


# An exception is the only way to make `ros2 launch` exit with a status other than 0.
def _detector_ended(_: ProcessExited, context: LaunchContext) -> None:
    if not context.is_shutdown:
        raise TkdnnError("the detector ended before the bag did. Its messages above say why.")


def _player_ended(event: ProcessExited, context: LaunchContext) -> list[Action]:
    if context.is_shutdown:
        return []
    if event.returncode:
        raise TkdnnError("the player failed. Its messages above say why.")
    return [Shutdown(reason="the bag has ended")]
