"""The demo's detector: a child process, where no robot can hear it."""

import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tkdnn_ros.node.main import main
from tkdnn_ros.system.params_file import as_parameter

_TIME_TO_END_S = 10


def ros_arguments(namespace: str) -> list[str]:
    """Puts a node into a namespace with its transforms and its clock, since two demos may share a domain."""
    rules = [f"__ns:={namespace}", *(f"{topic}:={namespace}{topic}" for topic in ("/tf", "/tf_static", "/clock"))]
    return ["--ros-args", "--disable-external-lib-logs", *(word for rule in rules for word in ("-r", rule))]


@contextmanager
def detector_process(namespace: str, parameters: Mapping[str, Any]) -> Iterator[subprocess.Popen[bytes]]:
    """Starts the node with these checked parameters. It logs to stderr, and ends with the block."""
    command = [sys.executable, "-m", __name__, *ros_arguments(namespace)]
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
