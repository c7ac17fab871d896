"""Checks the machine. It imports none of what it checks, so it works where that is broken."""

import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import PIPE
from typing import Literal

from tkdnn_ros.options import Options
from tkdnn_ros.system.files import package_version, resolve_path
from tkdnn_ros.system.gstreamer import INSTALL_GSTREAMER, device_link
from tkdnn_ros.system.jetson import BoardState, board_warnings, is_jetson, read_board
from tkdnn_ros.system.onnx_runtime import onnxruntime_fix, onnxruntime_problem
from tkdnn_ros.system.processes import child_process

Status = Literal["ok", "warning", "problem", "skipped"]

_TIMEOUT_S = 120
_CHILD = """
import sys
try:
    {statement}
except Exception as error:
    sys.exit(" ".join(str({shown}).split()))
"""

_HELPERS = (
    "av filelock huggingface_hub jinja2 matplotlib mcap PIL pooch pycocotools rich rosbags simplejpeg yaml zstandard"
)
_LEAST_FREE_BYTES = 1 << 30

_JETPACK = "sudo apt install nvidia-jetpack"
_NVCC_ON_PATH = "PATH=/usr/local/cuda/bin:$PATH"

_ELEMENTS = {
    "appsink": ("any source", "gstreamer1.0-plugins-base"),
    "decodebin": ("RTSP and files", "gstreamer1.0-plugins-base"),
    "v4l2src": ("USB cameras", "gstreamer1.0-plugins-good"),
    "rtspsrc": ("RTSP", "gstreamer1.0-plugins-good"),
    "avdec_h264": ("H.264 and H.265", "gstreamer1.0-libav"),
}
"""What each is needed for, and its package."""
_JETSON_ELEMENTS = {
    "nvarguscamerasrc": ("CSI cameras", "nvidia-l4t-gstreamer"),
    "nvv4l2decoder": ("the hardware's decoder", "nvidia-l4t-gstreamer"),
    "nvvidconv": ("CSI cameras and the hardware's decoder", "nvidia-l4t-gstreamer"),
    "h264parse": ("the hardware's decoder", "gstreamer1.0-plugins-bad"),
}

_DDS_PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    fix: str = ""
    """A shell command."""

    def __str__(self) -> str:
        return f"{self.status:<8} {self.name}: {self.detail}" + (f"\n{'':<8} run: {self.fix}" if self.fix else "")


def run_check(name: str, statement: str, fix: str, if_broken: Status = "problem", timeout_s: int = _TIMEOUT_S) -> Check:
    """Runs one line of Python, which prints the detail. A crash or a hang there costs only this check."""
    shown = "error.__cause__ or error" if fix else "error"  # our own errors end in a fix, which `fix` replaces
    code = _CHILD.format(statement=statement, shown=shown)
    try:
        with child_process(code, stdout=PIPE, stderr=PIPE, text=True, errors="replace") as child:
            printed, complaints = child.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        return Check(name, if_broken, f"no answer in {timeout_s} s", fix)
    if child.returncode < 0:
        return Check(name, if_broken, f"it crashes ({signal.strsignal(-child.returncode)})", fix)
    output = complaints if child.returncode else printed
    detail = output.strip().rpartition("\n")[2]
    return Check(name, if_broken, detail, fix) if child.returncode else Check(name, "ok", detail)


def _pip_install(requirement: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *requirement.split()])


def examine(options: Options, root: Path = Path("/")) -> Iterator[Check]:
    """Every check, in the order in which to fix what they find."""
    board = read_board(root)
    yield Check("tkdnn_ros", "ok", f"{package_version()} ({Path(__file__).parents[1]})")
    yield Check("Python", "ok", f"{platform.python_version()} ({sys.executable}) on {platform.platform()}")
    yield from _check_libraries(is_jetson(root))
    if board:
        yield from check_board(board)
    yield from check_gpu(options.device, is_jetson(root))
    yield from check_ros()
    yield from check_cameras(root)
    yield _check_folder("engine folder", resolve_path(options.engine_dir))
    yield _check_folder("model folder", resolve_path(options.model_dir))


def _check_libraries(is_jetson: bool) -> Iterator[Check]:
    def check(module: str, fix: str) -> Check:
        return run_check(module, f"import {module} as module; print(module.__version__)", fix)

    keep_numpy = " numpy<2" * is_jetson
    numpy = check("numpy", _pip_install("numpy" + keep_numpy))
    if is_jetson and numpy.status == "ok" and not numpy.detail.startswith("1."):
        detail = f"{numpy.detail}, but JetPack's OpenCV and cv_bridge are built for numpy 1."
        numpy = Check("numpy", "warning", detail, _pip_install("numpy<2"))
    yield numpy
    yield check("onnx", _pip_install("onnx" + keep_numpy))
    yield _check_onnxruntime()

    opencv = check("cv2", "sudo apt install python3-opencv" if is_jetson else _pip_install("opencv-python-headless"))
    if opencv.status != "ok" and "numpy" in opencv.detail and numpy.detail.startswith("2."):
        opencv = Check("cv2", "problem", f"It is built for numpy 1: {opencv.detail}", _pip_install("numpy<2"))
    yield opencv

    packages = _HELPERS.replace("yaml", "PyYAML").replace("PIL", "pillow")
    statement = f"import {_HELPERS.replace(' ', ', ')}; print('all import')"
    yield run_check("other libraries", statement, _pip_install(packages + keep_numpy))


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


def check_gpu(device: int, is_jetson: bool) -> Iterator[Check]:
    """The GPU's software, from the driver up."""

    def probe(name: str, call: str, fix: str, if_broken: Status = "problem") -> Check:
        return run_check(name, f"from tkdnn_ros.backends.tensorrt import probe; print(probe.{call})", fix, if_broken)

    found = run_check("GPU", "from tkdnn_ros.system.cuda_driver import has_nvidia_gpu; print(has_nvidia_gpu())", "")
    if not is_jetson and found.detail == "False":
        yield Check("GPU", "warning", "There is no NVIDIA GPU, so detection runs on the CPU.")
        yield Check("driver, CUDA, nvcc, pycuda, TensorRT", "skipped", "They need a GPU.")
        return

    toolkit = _JETPACK if is_jetson else "sudo apt install cuda-toolkit  # no newer than the driver's CUDA"
    access = 'sudo usermod -aG video,render "$USER" && sudo reboot  # a container needs --runtime nvidia'
    driver = probe("driver", "driver()", access if is_jetson else "sudo ubuntu-drivers install && sudo reboot")
    yield driver
    # Prebuilt kernels need no nvcc.
    nvcc = probe("nvcc", "nvcc()", toolkit, if_broken="warning")
    yield nvcc
    rebuild = _pip_install("--no-cache-dir --force-reinstall pycuda>=2025.1.2" + " numpy<2" * is_jetson)
    pycuda = probe("pycuda", "pycuda()", f"{_NVCC_ON_PATH} {rebuild}")
    yield pycuda
    if driver.status != "ok":
        yield Check("GPU, CUDA, TensorRT", "skipped", "They need the driver.")
        return

    visible = f"{_JETPACK}  # and make the venv with --system-site-packages"
    yield probe("TensorRT", "tensorrt()", visible if is_jetson else _pip_install("tensorrt"))
    if pycuda.status != "ok":
        yield Check("GPU, CUDA", "skipped", "They need pycuda.")
        return
    gpu = probe("GPU", f"device({device})", "sudo dmesg | grep -iE 'nvrm|nvgpu'")
    yield gpu
    if gpu.status == nvcc.status == "ok":
        yield probe("CUDA", f"kernels({device})", toolkit)
    else:
        yield Check("CUDA", "skipped", "It needs the GPU and nvcc.")


def check_cameras(root: Path) -> Iterator[Check]:
    """GStreamer, and each camera that `source` could open. Only those who use that need them, so none is a problem."""
    preamble = "from tkdnn_ros.system.gstreamer import has_element, version; "
    loaded = run_check("GStreamer", preamble + "print(version())", INSTALL_GSTREAMER, if_broken="warning")
    if loaded.status != "ok":
        yield replace(loaded, detail=f"Only `source` needs it: {loaded.detail}")
        return
    wanted = _ELEMENTS | (_JETSON_ELEMENTS if is_jetson(root) else {})
    lacking = f"print(*(name for name in {list(wanted)} if not has_element(name)))"
    elements = run_check("GStreamer", preamble + lacking, INSTALL_GSTREAMER, if_broken="warning")
    if elements.status != "ok":
        yield elements
        return
    missing = elements.detail.split()
    if missing:
        uses = ", ".join(f"{name} (for {wanted[name][0]})" for name in missing)
        packages = " ".join(dict.fromkeys(wanted[name][1] for name in missing))
        yield Check("GStreamer", "warning", f"{loaded.detail} lacks {uses}.", f"sudo apt install {packages}")
    else:
        yield loaded
    if "v4l2src" not in missing:
        cameras = list(filter(None, map(_check_camera, sorted(root.glob("dev/video*")))))
        yield from cameras or [Check("cameras", "ok", "There is none under /dev/video*.")]


def _check_camera(device: Path) -> Check | None:
    """None for a device that is no camera, such as the one for a webcam's metadata."""
    name = f"camera v4l2://{device_link(device, 'by-id') or device_link(device, 'by-path') or device}"
    if not os.access(device, os.R_OK | os.W_OK):
        return Check(
            name, "warning", "This user may not open it.", 'sudo usermod -aG video "$USER"  # and log in again'
        )
    statement = f"from tkdnn_ros.capture import describe_camera; print(describe_camera({str(device)!r}))"
    check = run_check(name, statement, "", if_broken="warning")
    return check if check.detail else None


def check_board(board: BoardState) -> Iterator[Check]:
    """A Jetson's power mode, clocks and throttling."""
    yield Check("board", "ok", f"{board.model or 'a Jetson'}, Jetson Linux {board.release or 'of unknown release'}")
    warnings = {warning.kind: warning for warning in board_warnings(board)}
    if board.power_mode is None:
        yield Check("power mode", "warning", "It cannot be read here.", "sudo nvpmodel -q")
    elif "mode" not in warnings:
        yield Check("power mode", "ok", str(board.power_mode))
    if board.gpu_mhz and "clocks" not in warnings:
        yield Check("clocks", "ok", f"GPU at {board.gpu_mhz:.0f} MHz")
    for kind, warning in warnings.items():
        name = {"mode": "power mode", "clocks": "clocks"}.get(kind, "throttling")
        yield Check(name, "warning", warning.problem, warning.fix)


def check_ros() -> Iterator[Check]:
    """ROS 2, and the node that `ros2 launch` would start."""
    distro = os.environ.get("ROS_DISTRO") or ("humble" if sys.version_info < (3, 11) else "jazzy")
    # Loading the middleware starts no participant, so nothing reaches the network.
    middleware = (
        "import os, sys, rclpy; os.environ.setdefault('AMENT_PREFIX_PATH', sys.prefix); "
        "print(os.environ.get('ROS_DISTRO', 'rclpy') + ',', rclpy.get_rmw_implementation_identifier())"
    )
    # Only the node needs ROS, so it is a problem only where someone has sourced it.
    if_broken: Status = "problem" if "ROS_DISTRO" in os.environ else "warning"
    ros = run_check("ROS 2", middleware, f"source /opt/ros/{distro}/setup.bash", if_broken)
    yield ros
    if ros.status != "ok":
        yield Check("vision_msgs", "skipped", "It needs ROS 2.")
        return
    messages = "from vision_msgs import msg; msg.LabelInfo, msg.Point2D; print(msg.__path__[0])"
    yield run_check("vision_msgs", messages, f"sudo apt install ros-{distro}-vision-msgs")
    for module in ("std_srvs.srv", "tf2_msgs.msg", "visualization_msgs.msg"):
        package = module.partition(".")[0]
        fix = f"sudo apt install ros-{distro}-{package.replace('_', '-')}"
        yield run_check(package, f"import {module} as types; print(types.__path__[0])", fix, if_broken="warning")
    yield _check_fast_path()
    yield from _check_launched_python()
    for variable in _DDS_PROFILE_VARIABLES:
        if path := os.environ.get(variable):
            yield _check_dds_profile(variable, path)


def _check_fast_path() -> Check:
    """Sends a message through the node's calls into rcl, on loopback and in a domain of its own."""
    statement = (
        "from tkdnn_ros.system.processes import keep_to_loopback; keep_to_loopback(); import rclpy; "
        "from tkdnn_ros.node.rclpy_internals import fast_path_problem; "
        "rclpy.init(args=['doctor', '--ros-args', '--disable-external-lib-logs']); "
        "problem = fast_path_problem(rclpy.create_node('doctor')); rclpy.shutdown(); "
        "sys.exit(f'the node takes the slower way: {problem}') if problem else print('the fast take and publish work')"
    )
    return run_check("rclpy", statement, "export TKDNN_PLAIN_RCLPY=1  # if it crashes", if_broken="warning")


def _check_launched_python() -> Iterator[Check]:
    """colcon writes its own interpreter into the node's script, and the system's has none of the venv's packages."""
    prefixes = filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep))
    scripts = (Path(prefix, "lib/tkdnn_ros/detector") for prefix in prefixes)
    if script := next(filter(Path.is_file, scripts), None):
        python = script.read_text(errors="replace").partition("\n")[0].removeprefix("#!")
        if Path(python).parent == Path(sys.executable).parent:
            yield Check("launched node", "ok", f"{script} runs under {python}")
        else:
            fix = f"{shlex.quote(sys.executable)} -m colcon build --packages-select tkdnn_ros  # in the workspace"
            yield Check("launched node", "problem", f"{script} runs under {python}, not under this Python.", fix)


def _check_dds_profile(variable: str, path: str) -> Check:
    if Path(path).is_file():
        return Check("DDS profile", "ok", path)
    shipped = "$(ros2 pkg prefix --share tkdnn_ros)/config/fastdds_large_images.xml"
    return Check(
        "DDS profile", "problem", f"{variable} names {path}, which is no file.", f"export {variable}={shipped}"
    )
