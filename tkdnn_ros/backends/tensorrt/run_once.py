"""Runs an engine the plain way, with memory of its own, so that it can be checked before anything relies on it."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.interface import Tensors
from tkdnn_ros.backends.tensorrt import compat
from tkdnn_ros.backends.tensorrt.gpu import DeviceTensor, Memory, cuda
from tkdnn_ros.errors import GpuError, TkdnnError


def run_once(trt: Any, engine: Any, inputs: Tensors) -> Tensors:
    """One batch's outputs. Call it inside `Gpu.current`."""
    batch, memory, stream = len(next(iter(inputs.values()))), Memory(), cuda.Stream()
    dtypes = {trt.float32: np.float32, trt.float16: np.float16}

    def require(succeeded: bool) -> None:
        if not succeeded:
            cause = compat.logger(trt).take_errors()
            raise GpuError(f"TensorRT cannot run the new engine ({cause}). Free some GPU memory, and start again.")

    try:
        context = compat.create_context(trt, engine, memory.device(compat.scratch_size(engine)))
        require(context is not None)
        if batch > 1:
            with suppress(RuntimeError):  # this call alone raises, where the others return False
                context.set_optimization_profile_async(1, stream.handle)
            require(context.active_optimization_profile == 1)
        for name, values in inputs.items():
            require(context.set_input_shape(name, values.shape))
        outputs = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape, dtype = tuple(context.get_tensor_shape(name)), dtypes.get(engine.get_tensor_dtype(name))
            if dtype is None or min(shape, default=0) < 1 or shape[0] != batch:
                raise TkdnnError(
                    f"{name} is {engine.get_tensor_dtype(name)} of shape {shape}, but inputs and outputs must be "
                    "floats of a fixed shape, with the batch first. Export the model without NMS."
                )
            address = memory.device_copy(inputs[name].astype(dtype) if name in inputs else np.zeros(shape, dtype))
            require(context.set_tensor_address(name, address))
            if name not in inputs:
                outputs[name] = DeviceTensor(address, shape[1:], np.dtype(dtype))
        require(context.execute_async_v3(stream.handle))
        stream.synchronize()
        return {name: download(tensor, batch) for name, tensor in outputs.items()}
    finally:
        context = stream = None  # an error's traceback must not keep them until CUDA is gone
        memory.free()


def download(tensor: DeviceTensor, batch: int) -> NDArray[np.float32]:
    """A copy of what a tensor holds. Call it inside `Gpu.current`."""
    values = np.empty(batch * math.prod(tensor.shape), tensor.dtype)
    cuda.memcpy_dtoh(values, tensor.address)
    return values.reshape(batch, *tensor.shape).astype(np.float32)
