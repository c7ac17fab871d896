"""Starts Humble's Nav2 so that the robot stops for the detector's obstacles, and for its silence.

ros2 launch tkdnn_ros nav2_humble.launch.py params_file:=my_nav2.yaml

Humble's own launch files start no collision monitor, and its monitor drives on when a source falls silent. Here:

    controller, behaviours -> velocity smoother -> collision monitor -> velocity gate -> cmd_vel

Nav2's own arguments, such as `params_file` and `map`, pass through.
"""

import sys
from pathlib import Path

from ament_index_python.packages import get_package_share_directory
from launch import Action, LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, GroupAction, IncludeLaunchDescription, OpaqueFunction
from launch.launch_description_sources import AnyLaunchDescriptionSource
from launch_ros.actions import Node, SetRemap

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.node.launch_actions import scoped
from tkdnn_ros.options.kinds import FLAG
from tkdnn_ros.system.files import share_dir
from tkdnn_ros.system.yaml_files import read_yaml

MONITORED = "cmd_vel_monitored"


def nav2(file: str, smoothed_topic: str) -> Action:
    """Nav2, with nothing left that publishes straight to the robot."""
    path = Path(file).expanduser()
    if not path.is_file():
        path = Path(get_package_share_directory("nav2_bringup"), "launch", file)
    return GroupAction(
        [
            # These come before a node's own rules, and the first rule that fits wins.
            SetRemap("velocity_smoother:cmd_vel_smoothed", smoothed_topic),
            SetRemap("behavior_server:cmd_vel", "cmd_vel_nav"),
            IncludeLaunchDescription(AnyLaunchDescriptionSource(str(path))),
        ]
    )


def actions(context: LaunchContext) -> list[Action]:
    given = context.launch_configurations
    path = Path(given["monitor_file"]).expanduser()
    try:
        monitor = read_yaml(path, "parameter file")["collision_monitor"]["ros__parameters"]
        smoothed_topic = monitor["cmd_vel_in_topic"]
        gate_topics = {"obstacles": monitor["objects"]["topic"], "cmd_vel_out": monitor["cmd_vel_out_topic"]}
        timeout_s = float(monitor["source_timeout"])
    except (KeyError, TypeError) as error:
        raise TkdnnError(f"{path} lacks a setting ({error}). Start from config/nav2/collision_monitor.yaml.") from None
    clock = {"use_sim_time": FLAG.parse(given["use_sim_time"])}
    return [
        nav2(given["nav2_launch"], smoothed_topic),
        Node(
            package="nav2_collision_monitor",
            executable="collision_monitor",
            name="collision_monitor",
            # The monitor must not drop a cloud that the gate still takes for fresh.
            parameters=[{**monitor, **clock, "cmd_vel_out_topic": MONITORED, "source_timeout": 2 * timeout_s}],
            output="screen",
        ),
        Node(
            package="nav2_lifecycle_manager",
            executable="lifecycle_manager",
            name="lifecycle_manager_collision_monitor",
            parameters=[{**clock, "autostart": True, "node_names": ["collision_monitor"]}],
            output="screen",
        ),
        Node(
            executable=sys.executable,
            arguments=["-m", "tkdnn_ros.node.velocity_gate"],
            exec_name="velocity_gate",
            parameters=[{**clock, "timeout_s": timeout_s}],
            remappings=[("cmd_vel_in", MONITORED), *gate_topics.items()],
            output="screen",
        ),
    ]


def generate_launch_description() -> LaunchDescription:
    return scoped(
        DeclareLaunchArgument(
            "nav2_launch",
            default_value="navigation_launch.py",
            description="A launch file of nav2_bringup, such as bringup_launch.py, or the path of your own.",
        ),
        DeclareLaunchArgument(
            "monitor_file",
            default_value=str(share_dir() / "config" / "nav2" / "collision_monitor.yaml"),
            description="The collision monitor's parameter file.",
        ),
        DeclareLaunchArgument("use_sim_time", default_value="false", description="Whether the clock is /clock."),
        OpaqueFunction(function=actions),
    )
