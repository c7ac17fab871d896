"""The demo's detector: a child process, where no robot can hear it."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tkdnn_ros.node.main import main
from tkdnn_ros.system.params_file import as_parameter
from tkdnn_ros.system.resources import share_dir

NO_LOG_FILES = "--disable-external-lib-logs"

_WAYS_OUT = (
    "ROS_STATIC_PEERS",
    "ROS_DISCOVERY_SERVER",
    "RMW_IMPLEMENTATION",
    "FASTRTPS_DEFAULT_PROFILES_FILE",
    "FASTDDS_DEFAULT_PROFILES_FILE",
    "CYCLONEDDS_URI",
)
_DOMAINS = range(215, 233)  # clear of Linux's ephemeral ports, and of the low numbers that robots use
_PROFILE_BYTES = 256 << 20
_TIME_TO_END_S = 10


def keep_to_loopback() -> None:
    """Gives this process and its children a ROS domain of their own, on this machine. Call it before ROS starts."""
    for name in _WAYS_OUT:
        os.environ.pop(name, None)
    free = [str(domain) for domain in _DOMAINS if str(domain) != os.environ.get("ROS_DOMAIN_ID")]
    os.environ["ROS_DOMAIN_ID"] = free[os.getpid() % len(free)]
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)  # where the wheels of ROS are
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"  # which does not bind the profile's UDP transport
    else:
        os.environ.pop("ROS_LOCALHOST_ONLY", None)
        if shutil.disk_usage("/dev/shm").free > _PROFILE_BYTES:
            os.environ["FASTRTPS_DEFAULT_PROFILES_FILE"] = str(share_dir() / "config" / "fastdds_large_images.xml")


@contextmanager
def detector_process(namespace: str, parameters: Mapping[str, Any]) -> Iterator[subprocess.Popen[bytes]]:
    """`parameters` are checked values. The node logs to stderr, and ends with the block."""
    command = [sys.executable, "-m", __name__, "--ros-args", NO_LOG_FILES, "-r", f"__ns:={namespace}"]
    for name, value in parameters.items():
        command += ["-p", f"{name}:={json.dumps(as_parameter(value), ensure_ascii=False)}"]
    environment = {**os.environ, "RCUTILS_CONSOLE_OUTPUT_FORMAT": "[detector] {message}"}
    environment.pop("FASTRTPS_DEFAULT_PROFILES_FILE", None)  # only the sender of images needs it
    # The child inherits the mask: a Ctrl-C while its Python starts would print a traceback.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield process
    finally:
        process.terminate()
        try:
            process.wait(_TIME_TO_END_S)
        finally:
            process.kill()


if __name__ == "__main__":
    # The demo's cameras wait for their results, which a slow model would make look like a broken driver.
    logging.getLogger("tkdnn_ros.node.diagnostics").disabled = True
    sys.exit(main())
