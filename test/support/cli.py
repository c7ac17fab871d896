"""Runs the `tkdnn` command: in this process, which saves its start-up, or as the real thing."""

import io
import logging
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

from tkdnn_ros.cli.main import main


def tkdnn(*arguments):
    """Calls the command's `main`. The result looks like that of `subprocess.run`."""
    out, err, root, package = io.StringIO(), io.StringIO(), logging.getLogger(), logging.getLogger("tkdnn_ros")
    handlers, root.handlers, level = root.handlers, [], package.level
    on_signals = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        with redirect_stdout(out), redirect_stderr(err):
            status = main(list(map(str, arguments)))
    except SystemExit as ending:
        status = ending.code
    finally:
        root.handlers = handlers
        package.setLevel(level)
        for number, handler in on_signals.items():
            signal.signal(number, handler)
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def tkdnn_process(*arguments, **run_options):
    command = [sys.executable, "-m", "tkdnn_ros.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **run_options)


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def assert_refused(result, *phrases):
    """Exit status 2, no traceback, and a message that holds each phrase."""
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    for phrase in phrases:
        assert str(phrase) in result.stderr
