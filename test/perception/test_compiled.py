"""No frame waits for the compiler."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

from numba.core.dispatcher import Dispatcher

import tkdnn_ros
from tkdnn_ros.perception.compiled import _fingerprint

PACKAGE = Path(tkdnn_ros.__file__).parent
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in sorted(PACKAGE.rglob("*.py"))
    if "\n@compiled\n" in path.read_text()
]


def test_after_the_warm_up_a_varied_run_compiles_nothing():
    # In a process of its own, since any other test would warm it up.
    command = [sys.executable, "-m", "support.varied_run", *MODULES]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_every_process_looks_for_the_same_cache_files():
    program = (
        "import importlib, sys; from tkdnn_ros.perception.compiled import Dispatcher, _fingerprint;"
        "values = [value for name in sys.argv[1:] for value in vars(importlib.import_module(name)).values()];"
        "print(*[_fingerprint(value) for value in values if isinstance(value, Dispatcher)])"
    )
    values = [value for name in MODULES for value in vars(import_module(name)).values()]
    here = [_fingerprint(value) for value in values if isinstance(value, Dispatcher)]
    assert here and subprocess.check_output([sys.executable, "-c", program, *MODULES], text=True).split() == here
