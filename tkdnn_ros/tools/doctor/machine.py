"""Every check, in the order in which to mend what they find."""

import platform
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tkdnn_ros.models.package_path import resolve_path
from tkdnn_ros.options import Options
from tkdnn_ros.system.jetson import is_jetson, read_board
from tkdnn_ros.system.onnx_runtime import onnxruntime_fix, onnxruntime_problem
from tkdnn_ros.system.resources import package_version
from tkdnn_ros.tools.doctor.check import Check, pip_install, run_check
from tkdnn_ros.tools.doctor.gpu import check_board, check_gpu
from tkdnn_ros.tools.doctor.ros import check_ros

_LIBRARIES = ("numpy", "onnx")
_HELPERS = "av filelock huggingface_hub matplotlib mcap PIL pooch pycocotools rich rosbags simplejpeg yaml zstandard"
_LEAST_FREE_BYTES = 1 << 30


def examine(options: Options, root: Path = Path("/")) -> Iterator[Check]:
    board = read_board(root)
    yield Check("tkdnn_ros", "ok", f"{package_version()} ({Path(__file__).parents[2]})")
    yield Check("Python", "ok", f"{platform.python_version()} ({sys.executable}) on {platform.platform()}")
    yield from _check_libraries(is_jetson(root))
    if board:
        yield from check_board(board)
    yield from check_gpu(options.device, is_jetson(root))
    yield from check_ros()
    yield _check_folder("engine folder", resolve_path(options.engine_dir))
    yield _check_folder("model folder", resolve_path(options.model_dir))


def _check_libraries(is_jetson: bool) -> Iterator[Check]:
    def check(module: str, fix: str) -> Check:
        return run_check(module, f"import {module} as module; print(module.__version__)", fix)

    keep_numpy = " numpy<2" * is_jetson
    numpy, *others = (check(name, pip_install(name + keep_numpy)) for name in _LIBRARIES)
    if is_jetson and numpy.status == "ok" and not numpy.detail.startswith("1."):
        detail = f"{numpy.detail}, but JetPack's OpenCV and cv_bridge are built for numpy 1."
        numpy = Check("numpy", "warning", detail, pip_install("numpy<2"))
    yield from (numpy, *others, _check_onnxruntime())

    opencv = check("cv2", "sudo apt install python3-opencv" if is_jetson else pip_install("opencv-python-headless"))
    if opencv.status != "ok" and "numpy" in opencv.detail and numpy.detail.startswith("2."):
        opencv = Check("cv2", "problem", f"It is built for numpy 1: {opencv.detail}", pip_install("numpy<2"))
    yield opencv

    packages = _HELPERS.replace("yaml", "PyYAML").replace("PIL", "pillow")
    statement = f"import {_HELPERS.replace(' ', ', ')}; print('all import')"
    yield run_check("other libraries", statement, pip_install(packages + keep_numpy))


def _check_onnxruntime() -> Check:
    if problem := onnxruntime_problem():
        return Check(
            "onnxruntime", "problem", f"It {problem}. Detection on the GPU does without it.", onnxruntime_fix()
        )
    return run_check("onnxruntime", "import onnxruntime; print(onnxruntime.__version__)", onnxruntime_fix())


def _check_folder(name: str, folder: Path) -> Check:
    """The folder is made at first use, so its nearest parent stands in for one that is not there yet."""
    try:
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        fix = f'sudo install -d -o "$USER" {shlex.quote(str(folder))}'
        return Check(name, "problem", f"{folder} cannot be written: {error.strerror}.", fix)
    free = shutil.disk_usage(nearest).free
    detail = f"{folder}, {free / 2**30:.1f} GiB free"
    if engines := len(list(folder.glob("*.engine"))):
        detail += f", {engines} cached"
    if free < _LEAST_FREE_BYTES:
        return Check(name, "warning", detail, f"du -ah {shlex.quote(str(nearest))} | sort -h | tail")
    return Check(name, "ok", detail)
