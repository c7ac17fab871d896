import importlib.util
import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from support import data as test_data
from support import toy
from tkdnn_ros.system.cuda_driver import has_nvidia_gpu

# No test may reach, or hear, a robot on the same network.
os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
# The workers of pytest-xdist count on from their parent's domain, so that no two share one.
_worker = os.environ.get("PYTEST_XDIST_WORKER")
os.environ["ROS_DOMAIN_ID"] = str(30 + (os.getppid() + 1 + int(_worker[2:]) if _worker else os.getpid()) % 70)
if os.environ.get("ROS_DISTRO") == "humble":
    os.environ["ROS_LOCALHOST_ONLY"] = "1"
os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)
# Humble always checks the type and range of what a message's field is given. Later releases must be asked to.
os.environ["ROS_PYTHON_CHECK_FIELDS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_nvidia_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("ros") and not all(map(importlib.util.find_spec, ("rclpy", "vision_msgs"))):
        pytest.skip("needs rclpy and vision_msgs: run `make setup`, or source ROS 2")


@pytest.fixture
def caplog(caplog):
    """Once ROS's `launch` is imported, as its pytest plugins do, each new logger keeps its records to itself."""
    logging.setLoggerClass(logging.Logger)
    for name, logger in logging.root.manager.loggerDict.items():
        if name.startswith("tkdnn_ros"):
            logger.propagate = True
    return caplog


@pytest.fixture(scope="session")
def data():
    """The folder of trained models, labelled images and bags, which is not part of the repository."""
    if not test_data.ROOT.is_dir():
        pytest.skip("needs the test data: set TKDNN_TEST_DATA")
    return test_data.ROOT


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """The cfg of a detector of coloured squares; see support/toy.py."""
    return toy.write_model(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def drive(tmp_path_factory):
    """The folder of the generated drive, with its lidar. The workers of pytest-xdist share it, so only read it."""
    from filelock import FileLock

    from tkdnn_ros.tools.drive import write_drive

    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if _worker else root) / "generated_drive"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "bag").exists():
            write_drive(folder, lidar=True)
    return folder


@pytest.fixture(scope="session")
def gpu_options(tmp_path_factory):
    """Options for TensorRT. Set TKDNN_TEST_ENGINES to keep the engines from one run to the next."""
    engines = os.environ.get("TKDNN_TEST_ENGINES") or tmp_path_factory.mktemp("engines")
    return {"backend": "tensorrt", "optimization_level": 0, "engine_dir": Path(engines)}
