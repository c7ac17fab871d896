"""A signal ends a block with KeyboardInterrupt, wherever it meets it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.processes import wait_for
from tkdnn_ros.errors import LimitError
from tkdnn_ros.system.files import read_text
from tkdnn_ros.system.processes import ChildDiedError, Worker, child_process

SIGNALLED_IN_A_TAKE = """
import signal, sys
import rclpy
from std_msgs.msg import String
from tkdnn_ros.system.processes import interruptible

rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
node, message = rclpy.create_node("interrupted"), String()
node.create_subscription(String, "~/words", lambda _: None, 1)
publisher = node.create_publisher(String, "~/words", 1)
String.__init__ = lambda self: signal.raise_signal(signal.SIGINT)  # rclpy calls it from C
try:
    with interruptible(signal.SIGINT):
        while True:
            publisher.publish(message)
            rclpy.spin_once(node, timeout_sec=0.1)
except KeyboardInterrupt:
    signal.raise_signal(signal.SIGINT)
    sys.exit(130)
"""
FAILING = """
import signal
from tkdnn_ros.system.processes import interruptible

with interruptible(signal.SIGINT):
    raise RuntimeError("a real fault")
"""


def run(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)


@pytest.mark.ros
def test_a_signal_while_rclpy_takes_a_message_is_an_interrupt_and_a_second_is_ignored():
    result = run(SIGNALLED_IN_A_TAKE)
    assert result.returncode == 130 and "Traceback" not in result.stderr, result.stderr


def test_an_error_without_a_signal_stays_an_error():
    result = run(FAILING)
    assert result.returncode == 1 and result.stderr.endswith("RuntimeError: a real fault\n")


def test_a_worker_gives_results_and_our_errors_in_the_callers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "signal.py").write_text("raise SystemExit('imported from the working folder')")
    with Worker() as worker:
        worker.submit(read_text, tmp_path / "signal.py", "file", 3)
        with pytest.raises(LimitError, match="longer than 3"):
            worker.result()
        worker.submit(os.getcwd)
        assert worker.result() == str(tmp_path)
        worker.submit(bytes, 1 << 24)
        assert len(worker.result()) == 1 << 24


@pytest.mark.parametrize(
    ("call", "status", "last_line"),
    [((signal.raise_signal, signal.SIGKILL), -signal.SIGKILL, ""), ((divmod, 1, 0), 1, "ZeroDivisionError")],
)
def test_a_worker_that_dies_says_how(call, status, last_line):
    with Worker(is_quiet=True) as worker:
        worker.submit(*call)
        with pytest.raises(ChildDiedError) as death:
            worker.result()
    assert death.value.status == status
    assert "".join(death.value.last_lines[-1:]).partition(":")[0] == last_line


def test_a_worker_that_hangs_ends_with_its_block():
    before = psutil.Process().children()
    with Worker() as worker:
        worker.submit(time.sleep, 600)
        assert not worker.wait(0.1)
    assert psutil.Process().children() == before


def test_a_busy_worker_ends_when_its_parent_is_killed():
    program = f"""
import os, time
from {Worker.__module__} import Worker
worker = Worker()
worker.submit(os.getpid)
number = worker.result()
worker.submit(time.sleep, 600)
print(number, flush=True)
worker.result()
"""
    with child_process(program, stdout=subprocess.PIPE) as parent:
        orphan = psutil.Process(int(parent.stdout.readline()))

    def has_ended():
        try:
            return orphan.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended, "the worker to end")
