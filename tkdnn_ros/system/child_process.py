"""Runs one of our modules as a child process."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def child_process(module: str, argument: str, **popen_options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs a module with one argument in a new Python process, which is killed at the end of the block."""
    with subprocess.Popen(
        [sys.executable, "-m", module, argument],
        cwd=Path(__file__).parents[2],  # the child imports this very package
        start_new_session=True,  # Ctrl-C is the parent's to handle
        **popen_options,
    ) as child:
        try:
            yield child
        finally:
            child.kill()
