"""Child processes, the detector among them, and waiting for what they do."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

PATIENCE_S = 60.0


def wait_for(condition, what="the condition", timeout=PATIENCE_S):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout:g} s for {what}"
        time.sleep(0.005)
    return value


class Process:
    """A child process whose output is gathered in `log`, and printed when the block ends."""

    def __init__(self, command, environment=None):
        self.log = ""
        self.popen = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})},
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.popen.stdout as lines:
            for line in lines:
                self.log += line

    def wait_for_log(self, text, timeout=PATIENCE_S):
        wait_for(lambda: text in self.log or not self._reader.is_alive(), f"{text!r} in the log", timeout)
        assert text in self.log, f"the process ended without logging {text!r}"

    def resident_mb(self):
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.popen.pid}/status").read_text())[1]) / 1024

    def wait(self, timeout=PATIENCE_S):
        """The exit status."""
        status = self.popen.wait(timeout)
        self._reader.join(5)
        return status

    def stop(self, number=signal.SIGINT):
        """The exit status, and the seconds from the signal to the exit."""
        start = time.monotonic()
        self.popen.send_signal(number)
        wait_for(lambda: self.popen.poll() is not None, "the process to end")
        seconds = time.monotonic() - start
        return self.wait(), seconds

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            if self.popen.poll() is None:
                self.stop()  # a killed process leaves its shared memory behind, and stays in the graph
        finally:
            if self.popen.poll() is None:
                os.killpg(self.popen.pid, signal.SIGKILL)
            print(self.log)


class NodeProcess(Process):
    """The detector. Keyword arguments are its parameters, written as after `-p NAME:=`."""

    def __init__(self, *ros_arguments, name="detector", environment=None, entry=("-m", "tkdnn_ros.node"), **parameters):
        self.name = f"/{name}"
        parameters = {"diagnostics_period_s": 0.4, **parameters}
        flags = [part for key, value in parameters.items() for part in ("-p", f"{key}:={value}")]
        command = [sys.executable, *entry, "--ros-args", "-r", f"__node:={name}", *flags, *ros_arguments]
        super().__init__(command, environment)
