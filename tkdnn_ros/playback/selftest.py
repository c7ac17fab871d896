"""Tries the whole path from frames to published boxes on this machine, with no download and no test data.

The doctor's checks come first. Then each step runs in a child process, so that a crash or a hang is reported too.
The steps are not imported here, since a library that they need may be what is broken.
"""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from tkdnn_ros.options import Options
from tkdnn_ros.tools.doctor import Check, examine, run_check

_TIMEOUT_S = 900


def self_test(options: Options) -> Iterator[Check]:
    """Each result as it comes. Only `backend` cpu spares the GPU, and the user's caches are left alone."""
    found = {}
    for check in examine(options):
        found[check.name] = check.status
        yield check
    on_gpu = options.backend != "cpu"
    with TemporaryDirectory(prefix="tkdnn-selftest-") as folder:
        given = {
            "model": str(Path(folder, "squares.cfg")),
            "backend": "tensorrt" if on_gpu else "cpu",
            "device": options.device,
            "max_batch": 2,
            "engine_dir": folder,
            "model_dir": folder,
        }
        if options.optimization_level is not None:
            given["optimization_level"] = options.optimization_level

        def step(name: str, function: str, argument: str) -> Check:
            statement = (
                f"import pathlib; from {__package__} import selftest_steps as steps; "
                f"steps.write_model(pathlib.Path({folder!r})); print(steps.{function}({given!r}, {argument!r}))"
            )
            return run_check(name, statement, "", timeout_s=_TIMEOUT_S)

        first = step("fp32 engine", "check_engine", "fp32")
        yield first
        if first.status != "ok":
            yield Check("other precisions, kernels, node", "skipped", "They need a working engine.")
            return
        for precision in ("fp16", "int8") if on_gpu else ("int8",):
            yield step(f"{precision} engine", "check_engine", precision)
        if on_gpu:
            for memory in ("device", "mapped"):
                yield step(f"kernels, frames in {memory} memory", "check_kernels", memory)
        else:
            yield Check("fp16 engine, kernels", "skipped", "They need the GPU, and backend is cpu.")
        if found.get("vision_msgs") == "ok":
            yield step("node", "check_node", "fp16" if on_gpu else "fp32")
        else:
            yield Check("node", "skipped", "It needs ROS 2 and vision_msgs.")
