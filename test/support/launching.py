"""Runs the package's launch files for real, on the working tree's code."""

import importlib.util
import os
import shutil
import sys

import pytest

from support.data import REPOSITORY
from support.ros import Process

needs_launch = pytest.mark.skipif(not importlib.util.find_spec("launch_ros"), reason="needs launch_ros: source ROS 2")

# A shell's background job inherits an ignored SIGINT, and launch would then never hear it.
_HEAR_SIGINT = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
ROS2 = (sys.executable, "-c", f"{_HEAR_SIGINT}; import sys, ros2cli.cli; sys.exit(ros2cli.cli.main())")
_WITHOUT_ROS2_COMMAND = f"""{_HEAR_SIGINT}
import sys, launch
path, *arguments = sys.argv[1:]
source = launch.launch_description_sources.AnyLaunchDescriptionSource(path)
action = launch.actions.IncludeLaunchDescription(source, launch_arguments=[a.split(":=", 1) for a in arguments])
service = launch.LaunchService(argv=arguments, noninteractive=True)
service.include_launch_description(launch.LaunchDescription([action]))
sys.exit(service.run())
"""


def install(prefix, **executables):
    """Lays the package out as colcon does, and returns the environment that finds it.

    Each keyword names one more executable, and the module that holds its `main`.
    """
    (prefix / "share/ament_index/resource_index/packages").mkdir(parents=True)
    (prefix / "share/ament_index/resource_index/packages/tkdnn_ros").touch()
    for name in ("launch", "config"):
        shutil.copytree(REPOSITORY / name, prefix / "share/tkdnn_ros" / name)
    (prefix / "lib/tkdnn_ros").mkdir(parents=True)
    for name, module in {"detector": "tkdnn_ros.node.main", **executables}.items():
        script = prefix / "lib/tkdnn_ros" / name
        script.write_text(f"#!{sys.executable}\nfrom {module} import main\nraise SystemExit(main())\n")
        script.chmod(0o755)
    first = {"AMENT_PREFIX_PATH": prefix, "PYTHONPATH": REPOSITORY}
    paths = {name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in first.items()}
    return {**paths, "ROS_LOG_DIR": str(prefix / "log")}


class Launch(Process):
    """`file` is the name of one of the package's launch files, or a path. `environment` comes from `install`."""

    def __init__(self, environment, file="detect.launch.py", **arguments):
        has_command = importlib.util.find_spec("ros2launch")
        start = (*ROS2, "launch", "--noninteractive") if has_command else (sys.executable, "-c", _WITHOUT_ROS2_COMMAND)
        typed = (f"{name}:={value}" for name, value in arguments.items())
        super().__init__([*start, REPOSITORY / "launch" / file, *typed], environment)
