"""A cache that cannot be written costs only time."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import resource, signal, sys
from tkdnn_ros.perception.compiled import compiled

@compiled
def twice(value):
    return 2 * value

if sys.argv[1] == "full":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
print(twice(21))
"""


@pytest.mark.parametrize("disk", ["read-only", "full", "fine"])
def test_a_loop_runs_whether_or_not_it_can_be_cached(disk, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    home = tmp_path / "home"
    if disk == "read-only":  # a file in a folder's place stops root too
        home.touch()
        (tmp_path / "__pycache__").touch()
    names = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "NUMBA_CACHE_DIR": "", "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        [sys.executable, program, disk], env=os.environ | names, capture_output=True, text=True, check=False
    )
    assert done.stdout == "42\n", done.stderr
    assert any(tmp_path.rglob("*.nbc")) == (disk == "fine")
