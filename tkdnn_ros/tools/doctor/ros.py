"""ROS 2, and the node that `ros2 launch` would start."""

import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from tkdnn_ros.tools.doctor.check import Check, Status, run_check

_DDS_PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")


def check_ros() -> Iterator[Check]:
    distro = os.environ.get("ROS_DISTRO") or ("humble" if sys.version_info < (3, 11) else "jazzy")
    # Loading the middleware starts no participant, so nothing reaches the network.
    middleware = (
        "import os, sys, rclpy; os.environ.setdefault('AMENT_PREFIX_PATH', sys.prefix); "
        "print(os.environ.get('ROS_DISTRO', 'rclpy') + ',', rclpy.get_rmw_implementation_identifier())"
    )
    # Only the node needs ROS, so it is a problem only where someone has sourced it.
    if_broken: Status = "problem" if "ROS_DISTRO" in os.environ else "warning"
    yield (ros := run_check("ROS 2", middleware, f"source /opt/ros/{distro}/setup.bash", if_broken))
    if ros.status != "ok":
        yield Check("vision_msgs", "skipped", "It needs ROS 2.")
        return
    messages = "from vision_msgs import msg; msg.LabelInfo, msg.Point2D; print(msg.__path__[0])"
    yield run_check("vision_msgs", messages, f"sudo apt install ros-{distro}-vision-msgs")
    for module in ("std_srvs.srv", "tf2_msgs.msg", "visualization_msgs.msg"):
        package = module.partition(".")[0]
        fix = f"sudo apt install ros-{distro}-{package.replace('_', '-')}"
        yield run_check(package, f"import {module} as types; print(types.__path__[0])", fix, if_broken="warning")
    yield _check_fast_path()
    yield from _check_launched_python()
    for variable in _DDS_PROFILE_VARIABLES:
        if path := os.environ.get(variable):
            yield _check_dds_profile(variable, path)


def _check_fast_path() -> Check:
    """Sends a message through the node's calls into rcl, on loopback and in a domain of its own."""
    statement = (
        "from tkdnn_ros.system.loopback import keep_to_loopback; keep_to_loopback(); import rclpy; "
        "from tkdnn_ros.node.rclpy_internals import fast_path_problem; "
        "rclpy.init(args=['doctor', '--ros-args', '--disable-external-lib-logs']); "
        "problem = fast_path_problem(rclpy.create_node('doctor')); rclpy.shutdown(); "
        "sys.exit(f'the node takes the slower way: {problem}') if problem else print('the fast take and publish work')"
    )
    return run_check("rclpy", statement, "export TKDNN_PLAIN_RCLPY=1  # if it crashes", if_broken="warning")


def _check_launched_python() -> Iterator[Check]:
    """colcon writes its own interpreter into the node's script, and the system's has none of the venv's packages."""
    prefixes = filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep))
    scripts = (Path(prefix, "lib/tkdnn_ros/detector") for prefix in prefixes)
    if script := next(filter(Path.is_file, scripts), None):
        python = script.read_text(errors="replace").partition("\n")[0].removeprefix("#!")
        if Path(python).parent == Path(sys.executable).parent:
            yield Check("launched node", "ok", f"{script} runs under {python}")
        else:
            fix = f"{shlex.quote(sys.executable)} -m colcon build --packages-select tkdnn_ros  # in the workspace"
            yield Check("launched node", "problem", f"{script} runs under {python}, not under this Python.", fix)


def _check_dds_profile(variable: str, path: str) -> Check:
    if Path(path).is_file():
        return Check("DDS profile", "ok", path)
    shipped = "$(ros2 pkg prefix --share tkdnn_ros)/config/fastdds_large_images.xml"
    return Check(
        "DDS profile", "problem", f"{variable} names {path}, which is no file.", f"export {variable}={shipped}"
    )
