"""Runs the real `tkdnn` command."""

import subprocess
import sys


def tkdnn(*arguments, **run_options):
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
