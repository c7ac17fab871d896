"""Compiles the kernels, once for each GPU architecture. A cached cubin loads with no nvcc."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tkdnn_ros.backends.tensorrt.structs import CONSTANTS
from tkdnn_ros.errors import TkdnnError
from tkdnn_ros.system.files import replacing

KERNELS = Path(__file__).parent / "kernels"
# No fused multiply-add: it rounds once where numpy rounds twice, and the backends must agree.
_FLAGS = ("-cubin", "-std=c++17", "--fmad=false", *(f"-D{name}={value}" for name, value in CONSTANTS.items()))
_CHECKSUM_BYTES = 32


def find_nvcc() -> str | None:
    """JetPack does not put nvcc on PATH."""
    toolkits = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH"), *(f"{toolkit}/bin" for toolkit in toolkits if toolkit)]
    return shutil.which("nvcc", path=os.pathsep.join(filter(None, folders)))


def compile_kernel(source: Path, architecture: str, extra_flags: Sequence[str] = ()) -> bytes:
    nvcc = find_nvcc()
    if nvcc is None:
        raise TkdnnError(
            "nvcc is not on PATH, nor in /usr/local/cuda/bin. Install it (`sudo apt install nvidia-jetpack`), "
            "set CUDA_HOME, or copy the .cubin files that `tkdnn build` made into the engine folder."
        )
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "kernel.cubin"
        command = [nvcc, *_FLAGS, *extra_flags, f"-arch={architecture}", "-o", str(target), str(source)]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            raise TkdnnError(
                f"{nvcc} cannot compile {source.name} for {architecture}. "
                f"Install the CUDA toolkit that matches the driver.\n{run.stdout}{run.stderr}"
            )
        return target.read_bytes()


def cubin(name: str, architecture: str, cuda_major: int, folders: Sequence[Path]) -> bytes:
    """The kernel from any of the folders, or else compiled and kept in the first.

    `cuda_major` is the driver's. An Orin is sm_87 under CUDA 12 and 13, and a driver cannot load newer code.
    """
    source = KERNELS / f"{name}.cu"
    recipe = b"".join(path.read_bytes() for path in (source, *sorted(KERNELS.glob("*.cuh")))) + repr(_FLAGS).encode()
    file_name = f"{name}-{architecture}-cuda{cuda_major}-{hashlib.sha256(recipe).hexdigest()[:12]}.cubin"
    for path in (folder / file_name for folder in folders):
        stored = path.read_bytes() if path.is_file() else b""
        code = stored[:-_CHECKSUM_BYTES]
        checksum = stored[-_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:  # the driver crashes on a cut-off cubin
            return code
    code = compile_kernel(source, architecture)
    with replacing(folders[0] / file_name) as scratch:
        scratch.write_bytes(code + hashlib.sha256(code).digest())
    return code
