"""Builds in a child process, which can be cancelled, cannot crash its parent, and gives its memory back."""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from threading import Event, Thread

from tkdnn_ros.backends.tensorrt.builder import BuildSettings, BuiltEngine, build_engine
from tkdnn_ros.backends.tensorrt.compat import import_tensorrt
from tkdnn_ros.errors import CancelledError, TkdnnError
from tkdnn_ros.system.child_process import child_process

log = logging.getLogger(__name__)

_HEARTBEAT_S = 15
_POLL_S = 0.05


def build_in_child(
    name: str, make_onnx: Callable[[], bytes], settings: BuildSettings, device: int, cancel: Event
) -> BuiltEngine:
    with tempfile.TemporaryDirectory(prefix="tkdnn-build-") as scratch:
        folder = Path(scratch)
        (folder / "graph").write_bytes(make_onnx())
        request = json.dumps({"folder": scratch, "device": device, "settings": asdict(settings)})
        with (
            (folder / "log").open("wb") as output,
            child_process(__name__, request, stdin=subprocess.PIPE, stdout=output, stderr=output) as child,
        ):
            _wait(child, name, cancel)
        if child.returncode:
            raise TkdnnError(f"{name}: {_failure(child.returncode, folder)}")
        return BuiltEngine((folder / "plan").read_bytes(), tuple(json.loads((folder / "fallback").read_text())))


def _wait(child: "subprocess.Popen[bytes]", name: str, cancel: Event) -> None:
    start = reported = time.monotonic()
    while child.poll() is None:
        if cancel.wait(_POLL_S):
            raise CancelledError(f"the engine build for {name} was cancelled.")
        if time.monotonic() - reported >= _HEARTBEAT_S:
            reported = time.monotonic()
            log.info("Still building the engine for %s: %.0f s so far.", name, reported - start)


def _failure(status: int, folder: Path) -> str:
    if (folder / "error").exists():
        return (folder / "error").read_text()
    if status == -signal.SIGKILL:
        return "the engine build was killed, most likely for lack of memory. Add swap, or lower max_batch."
    last_words = (folder / "log").read_text(errors="replace").strip().splitlines()[-3:]
    return (
        f"TensorRT crashed in the engine build, with status {status} ({' '.join(last_words)}). "
        "Try another optimization_level or precision."
    )


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the pipe closes however the parent ends
    os._exit(1)


def _child_main() -> None:
    Thread(target=_exit_with_parent, daemon=True).start()
    request = json.loads(sys.argv[1])
    folder = Path(request["folder"])
    status = 0
    try:
        from tkdnn_ros.backends.tensorrt.gpu import Gpu

        with Gpu(request["device"]).current():
            graph = (folder / "graph").read_bytes()
            built = build_engine(import_tensorrt(), graph, BuildSettings(**request["settings"]))
        (folder / "plan").write_bytes(built.plan)
        (folder / "fallback").write_text(json.dumps(built.gpu_fallback))
    except TkdnnError as error:
        (folder / "error").write_text(str(error))
        status = 1
    os._exit(status)  # tearing TensorRT down takes time, and can only go wrong


if __name__ == "__main__":
    _child_main()
