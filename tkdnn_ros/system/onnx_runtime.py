"""Loads onnxruntime only where that is safe. On an Arm board with cores offline, most releases abort the process."""

import os
import platform
import resource
import shlex
import signal
import sys
from functools import cache
from pathlib import Path
from typing import Any

from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.processes import ChildDiedError, Worker

_TIMEOUT_S = 120


def _offline_cores() -> str:
    """The cores that are switched off, such as `8-11`, or nothing."""
    try:
        return Path("/sys/devices/system/cpu/offline").read_text().strip()
    except OSError:
        return ""


@cache
def onnxruntime_problem() -> str:
    """What goes wrong when a child process uses onnxruntime, or nothing."""
    with Worker(is_quiet=True) as worker:
        worker.submit(_try_onnxruntime)
        if not worker.wait(_TIMEOUT_S):
            return f"gives no answer in {_TIMEOUT_S} s"
        try:
            worker.result()
        except ChildDiedError as death:
            if death.status >= 0:
                return f"does not load ({''.join(death.last_lines[-1:])})"
            cores = f" while the CPU cores {_offline_cores()} are offline" if _offline_cores() else ""
            return f"crashes ({signal.strsignal(-death.status)}){cores}"
    return ""


def _try_onnxruntime() -> None:
    """Some releases abort at import, and others at the first session."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    import onnxruntime
    import onnxruntime.datasets

    onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"), providers=["CPUExecutionProvider"])


def onnxruntime_fix() -> str:
    """A shell command that installs a release which bears offline cores, with the other way out as its comment."""
    # 1.27 has the fix, but no build for Python 3.10. Releases before 1.19 count the offline cores too, and so run.
    is_old_arm = platform.machine() == "aarch64" and sys.version_info < (3, 11)
    wanted = ["onnxruntime==1.18.1"] if is_old_arm else ["onnxruntime", "--upgrade"]
    install = shlex.join([sys.executable, "-m", "pip", "install", *wanted])
    return f"{install}  # or, on a Jetson, switch all cores on: `sudo nvpmodel -m NUMBER` with the mode called MAXN"


def import_onnxruntime() -> Any:
    """The module, for work that cannot do without it. Raises `TkdnnError` where it would crash."""
    # The trial costs a start of Python, which a PC is spared unless it has been made already.
    is_in_doubt = platform.machine() != "x86_64" or onnxruntime_problem.cache_info().currsize
    if is_in_doubt and (problem := onnxruntime_problem()):
        raise TkdnnError(
            f"onnxruntime {problem}. The CPU backend, calibrate, verify and --random-weights need it; "
            f"detection on the GPU does not. Run: {onnxruntime_fix()}"
        )
    import onnxruntime

    return onnxruntime


def session_options() -> Any:
    """What every session of ours starts from."""
    settings = import_onnxruntime().SessionOptions()
    settings.log_severity_level = 3
    # A memory pattern is one more large block for each batch size, which makes a node grow in steps for no gain.
    settings.enable_mem_pattern = False
    # Threads that spin between frames would take the cores from everything else on the robot.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Q/DQ is computed as written. Fused, it rounds the bias too and saturates on CPUs without VNNI.
    settings.add_session_config_entry("session.disable_quant_qdq", "1")
    if platform.machine() != "x86_64" and _offline_cores():  # or it ties a thread to each of those too
        settings.intra_op_num_threads = len(os.sched_getaffinity(0))
    return settings
