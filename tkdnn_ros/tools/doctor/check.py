"""One check's result, and checks that run in a child process."""

import os
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Status = Literal["ok", "warning", "problem", "skipped"]

_TIMEOUT_S = 120
_CHILD = """
import sys
sys.path.append({package_parent!r})
try:
    {statement}
except Exception as error:
    sys.exit(" ".join(str({shown}).split()))
"""


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    fix: str = ""
    """A shell command."""

    def __str__(self) -> str:
        return f"{self.status:<8} {self.name}: {self.detail}" + (f"\n{'':<8} run: {self.fix}" if self.fix else "")


def run_check(
    name: str, statement: str, fix: str, if_broken: Status = "problem", patience_s: int = _TIMEOUT_S
) -> Check:
    """Runs one line of Python, which prints the detail. A crash or a hang there costs only this check."""
    shown = "error.__cause__ or error" if fix else "error"  # our own errors end in a fix, which `fix` replaces
    code = _CHILD.format(package_parent=str(Path(__file__).parents[3]), statement=statement, shown=shown)
    try:
        child = subprocess.run(
            [sys.executable, "-c", code],
            cwd=os.sep,  # `-c` imports from the working folder first
            capture_output=True,
            text=True,
            errors="replace",
            timeout=patience_s,
        )
    except subprocess.TimeoutExpired:
        return Check(name, if_broken, f"no answer in {patience_s} s", fix)
    if child.returncode < 0:
        return Check(name, if_broken, f"it crashes ({signal.strsignal(-child.returncode)})", fix)
    output = child.stderr if child.returncode else child.stdout
    detail = output.strip().rpartition("\n")[2]
    return Check(name, if_broken, detail, fix) if child.returncode else Check(name, "ok", detail)


def pip_install(requirement: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *requirement.split()])
