"""Tries one layer of the GPU's software, for `tkdnn doctor`, and describes it. Each raises when its layer is broken.

A broken driver can crash or hang whoever loads it, so call these in a child process.
"""

import ctypes
import subprocess

from tkdnn_ros.errors import TkdnnError


def driver() -> str:
    library = ctypes.CDLL("libcuda.so.1")
    if status := library.cuInit(0):
        name = ctypes.c_char_p()
        library.cuGetErrorName(status, ctypes.byref(name))
        raise TkdnnError(f"cuInit gives {(name.value or b'error').decode()} ({status})")
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def nvcc() -> str:
    from tkdnn_ros.backends.tensorrt.kernels import find_nvcc

    path = find_nvcc()
    if path is None:
        raise TkdnnError("not on PATH, in CUDA_HOME or in /usr/local/cuda/bin")
    banner = subprocess.run([path, "--version"], capture_output=True, text=True, check=True).stdout
    return f"{banner.partition('release ')[2].partition(',')[0]} ({path})"


def pycuda() -> str:
    import pycuda
    import pycuda.driver

    return "{}, built for CUDA {}.{}".format(pycuda.VERSION_TEXT, *pycuda.driver.get_version())


def device(number: int) -> str:
    from tkdnn_ros.backends.tensorrt.gpu import Gpu, cuda

    gpu = Gpu(number)
    with gpu.current():
        free, total = cuda.mem_get_info()
    return f"{gpu.kind}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free"


def kernels(number: int) -> str:
    """Whether the driver takes what this nvcc makes."""
    from tkdnn_ros.backends.tensorrt.gpu import Gpu, cuda
    from tkdnn_ros.backends.tensorrt.kernels import KERNELS, compile_kernel

    gpu = Gpu(number)
    code = compile_kernel(KERNELS / "preprocess.cu", gpu.architecture)
    with gpu.current():
        cuda.module_from_buffer(code)
    return f"a kernel compiles for {gpu.architecture}, and loads"


def tensorrt() -> str:
    from tkdnn_ros.backends.tensorrt import compat

    trt = compat.import_tensorrt()
    builder = trt.Builder(compat.logger(trt))
    return f"{trt.__version__}, {compat.dla_cores(builder)} DLA cores"
