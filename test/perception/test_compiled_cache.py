"""The cache never goes stale, and one that cannot be written costs only time."""

import os
import subprocess
import sys
from importlib import import_module, invalidate_caches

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


HELPERS = """
from typing import NamedTuple
import numpy as np
from tkdnn_ros.perception.compiled import compiled_helper

OFFSET = 100
TABLE = np.zeros(2000, np.int64)
TABLE[1000] = 0
UNUSED = 0

class Pair(NamedTuple):
    first: int
    second: int

@compiled_helper
def scaled(value):
    return 10 * value + TABLE[1000]
"""
CALLER = """
from edited_helpers import OFFSET, Pair, scaled
from tkdnn_ros.perception.compiled import compiled

@compiled
def total(pair: Pair):
    return scaled(pair.first) + DERIVED

DERIVED = 2 * OFFSET
"""


def test_an_edit_in_another_file_renews_only_what_uses_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "edited_caller.py").write_text(CALLER)
    source = HELPERS
    for old, new, expected, cached in [
        ("", "", 210, False),
        ("UNUSED = 0", "\n\nUNUSED = 1", 210, True),
        ("OFFSET = 100", "OFFSET = 200", 410, False),
        ("10 * value", "20 * value", 420, False),
        ("[1000] = 0", "[1000] = 3", 423, False),
        ("first: int\n    second: int", "second: int\n    first: int", 443, False),
    ]:
        source = source.replace(old, new)
        (tmp_path / "edited_helpers.py").write_text(source)
        invalidate_caches()
        caller = import_module("edited_caller")
        result = caller.total(caller.Pair(1, 2))
        del sys.modules["edited_caller"], sys.modules["edited_helpers"]
        assert (result, bool(caller.total.stats.cache_hits)) == (expected, cached), new
        assert len(list(tmp_path.rglob("*.nbc"))) == 1


def test_a_helper_that_moves_leaves_no_cache_that_needs_its_old_file(tmp_path):
    program = tmp_path / "program.py"
    for name in ("old_home", "new_home"):
        home = tmp_path / f"{name}.py"
        home.write_text(HELPERS)
        caller = CALLER.replace("edited_helpers", name).replace("pair: Pair", "value").replace("pair.first", "value")
        program.write_text(caller + "print(total(1))")
        assert subprocess.check_output([sys.executable, program], text=True) == "210\n"
        home.unlink()
