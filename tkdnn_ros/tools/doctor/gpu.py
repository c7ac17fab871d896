"""The GPU's software, from the driver up, and a Jetson's state."""

from collections.abc import Iterator

from tkdnn_ros.system.jetson import BoardState, board_warnings
from tkdnn_ros.tools.doctor.check import Check, Status, pip_install, run_check

_JETPACK = "sudo apt install nvidia-jetpack"
_NVCC_ON_PATH = "PATH=/usr/local/cuda/bin:$PATH"


def check_gpu(device: int, is_jetson: bool) -> Iterator[Check]:
    def probe(name: str, call: str, fix: str, if_broken: Status = "problem") -> Check:
        return run_check(name, f"from tkdnn_ros.backends.tensorrt import probe; print(probe.{call})", fix, if_broken)

    found = run_check("GPU", "from tkdnn_ros.backends.choose import has_nvidia_gpu; print(has_nvidia_gpu())", "")
    if not is_jetson and found.detail == "False":
        yield Check("GPU", "warning", "There is no NVIDIA GPU, so detection runs on the CPU.")
        yield Check("driver, CUDA, nvcc, pycuda, TensorRT", "skipped", "They need a GPU.")
        return

    toolkit = _JETPACK if is_jetson else "sudo apt install cuda-toolkit  # no newer than the driver's CUDA"
    access = 'sudo usermod -aG video,render "$USER" && sudo reboot  # a container needs --runtime nvidia'
    yield (driver := probe("driver", "driver()", access if is_jetson else "sudo ubuntu-drivers install && sudo reboot"))
    # Prebuilt kernels need no nvcc.
    yield (nvcc := probe("nvcc", "nvcc()", toolkit, if_broken="warning"))
    rebuild = pip_install("--no-cache-dir --force-reinstall pycuda>=2025.1.2" + " numpy<2" * is_jetson)
    yield (pycuda := probe("pycuda", "pycuda()", f"{_NVCC_ON_PATH} {rebuild}"))
    if driver.status != "ok":
        yield Check("GPU, CUDA, TensorRT", "skipped", "They need the driver.")
        return

    visible = f"{_JETPACK}  # and make the venv with --system-site-packages"
    yield probe("TensorRT", "tensorrt()", visible if is_jetson else pip_install("tensorrt"))
    if pycuda.status != "ok":
        yield Check("GPU, CUDA", "skipped", "They need pycuda.")
        return
    yield (gpu := probe("GPU", f"device({device})", "sudo dmesg | grep -iE 'nvrm|nvgpu'"))
    if gpu.status == nvcc.status == "ok":
        yield probe("CUDA", f"kernels({device})", toolkit)
    else:
        yield Check("CUDA", "skipped", "It needs the GPU and nvcc.")


def check_board(board: BoardState) -> Iterator[Check]:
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
