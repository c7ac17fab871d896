"""An engine with its input and output memory, and an execution context for each batch size."""

import math
from contextlib import suppress
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.interface import Tensors
from tkdnn_ros.backends.tensorrt import compat
from tkdnn_ros.backends.tensorrt.builder import batch_ranges
from tkdnn_ros.backends.tensorrt.cuda_graph import CudaGraph
from tkdnn_ros.backends.tensorrt.engine import engine_batch, obtain_engine
from tkdnn_ros.backends.tensorrt.gpu import DeviceTensor, Gpu, Memory, cuda
from tkdnn_ros.errors import GpuError, TkdnnError
from tkdnn_ros.models.model import Network
from tkdnn_ros.options import Options

NON_BLOCKING_STREAM = 1


class TensorRtRunner:
    """Runs the network alone, on tensors that stay on the GPU."""

    def __init__(self, network: Network, options: Options, cancel: Event | None = None, gpu: Gpu | None = None) -> None:
        self._trt = trt = compat.import_tensorrt()
        self.gpu = gpu or Gpu(options.device)
        self.max_batch = engine_batch(network, options)
        self._network = network
        self._memory = Memory()
        self._contexts: dict[int, Any] = {}
        self._graphs: dict[int, CudaGraph] = {}
        self._host: dict[str, NDArray[Any]] = {}
        self.tensors: dict[str, DeviceTensor] = {}
        self.stream: Any = None
        self._engine: Any = None
        try:
            with self.gpu.current():
                self._runtime = trt.Runtime(compat.logger(trt))
                self._load(options, cancel or Event())
        except BaseException:
            self.close()
            raise
        level = options.optimization_level
        self.identity = {
            "backend": "tensorrt",
            "device": self.gpu.name + ("" if options.dla_core is None else f", DLA core {options.dla_core}"),
            "precision": options.precision,
            "runtime": f"TensorRT {trt.__version__}",
            "engine": str(self.entry.path),
            "optimization_level": "default" if level is None else str(level),
        }

    def enqueue(self, batch: int) -> None:
        """Puts the engine on `stream`. Call it inside `gpu.current()`."""
        if batch not in self._contexts:
            self._contexts[batch] = self._bound(self._new_context(batch))
        self._check(self._contexts[batch].execute_async_v3(self.stream.handle), "run the engine")

    def run(self, inputs: Tensors) -> Tensors:
        batch = len(next(iter(inputs.values())))
        for name, values in inputs.items():
            self.host_tensor(name)[:batch] = values
        return {name: values.astype(np.float32) for name, values in self.run_host_tensors(batch).items()}

    def host_tensor(self, name: str) -> NDArray[Any]:
        """Pinned memory for an input or output, in the engine's own type."""
        if name not in self._host:
            tensor = self.tensors[name]
            with self.gpu.current():
                flat = self._memory.pinned(self.max_batch * math.prod(tensor.shape), tensor.dtype)
            self._host[name] = flat.reshape(self.max_batch, *tensor.shape)
        return self._host[name]

    def run_host_tensors(self, batch: int) -> dict[str, NDArray[Any]]:
        """Runs what the inputs' `host_tensor`s hold. The outputs stay valid until the next run."""
        outputs = {name: self.host_tensor(name)[:batch] for name in self.tensors if name not in self._network.inputs}
        with self.gpu.current():
            graph = self._graph(batch)
            for name in self._network.inputs:
                cuda.memcpy_htod_async(self.tensors[name].address, self.host_tensor(name)[:batch], self.stream)
            graph.launch()
            for name, values in outputs.items():
                cuda.memcpy_dtoh_async(values, self.tensors[name].address, self.stream)
            self.stream.synchronize()
        return outputs

    def time_engine(self, batch_size: int, inputs: Tensors | None = None, seconds: float = 0.3) -> float:
        """Median ms of the engine alone, replayed back to back as a CUDA graph, on `inputs` or the last ones."""
        if inputs is not None:
            self.run(inputs)
        with self.gpu.current():
            return self._graph(batch_size).median_ms(seconds)

    def close(self) -> None:
        with suppress(GpuError), self.gpu.current():  # a failed GPU has nothing left to give back
            if self.stream is not None:
                self.stream.synchronize()
            for graph in self._graphs.values():
                graph.close()
            self._graphs.clear()
            self._host.clear()
            self._contexts.clear()
            self._engine = None
            self._runtime = self.stream = None
            self._memory.free()

    def _load(self, options: Options, cancel: Event) -> None:
        self._engine, self.entry, self.built = obtain_engine(
            self._trt, self._runtime, self.gpu, self._network, options, cancel
        )
        self.stream = cuda.Stream(NON_BLOCKING_STREAM)
        # Batches run one after the other, so all contexts can work in the same memory.
        self._scratch = self._memory.device(compat.scratch_size(self._engine))
        self._allocate_tensors()

    def _graph(self, batch: int) -> CudaGraph:
        if not 1 <= batch <= self.max_batch:
            raise TkdnnError(f"a batch of {batch} does not fit max_batch, which is {self.max_batch}. Raise it.")
        if batch not in self._graphs:
            self._graphs[batch] = CudaGraph(self.stream, lambda: self.enqueue(batch))
        return self._graphs[batch]

    def _allocate_tensors(self) -> None:
        engine, context = self._engine, self._new_context(1)
        dtypes = {self._trt.float32: np.float32, self._trt.float16: np.float16}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape, dtype = tuple(context.get_tensor_shape(name)), dtypes.get(engine.get_tensor_dtype(name))
            if dtype is None or min(shape, default=0) < 1 or shape[0] != 1:
                raise TkdnnError(
                    f"{self._network.name}: {name} is {engine.get_tensor_dtype(name)} of shape {shape}, but inputs "
                    "and outputs must be floats of a fixed shape, with the batch first. Export it without NMS."
                )
            address = self._memory.device_copy(np.zeros((self.max_batch, *shape[1:]), dtype))
            self.tensors[name] = DeviceTensor(address, shape[1:], np.dtype(dtype))
        self._contexts[1] = self._bound(context)

    def _new_context(self, batch: int) -> Any:
        context = compat.create_context(self._trt, self._engine, self._scratch)
        self._check(context is not None, "make an execution context")
        ranges = batch_ranges(self.entry.key.max_batch)
        if profile := next(index for index, (_, high) in enumerate(ranges) if batch <= high):
            with suppress(RuntimeError):  # this call alone raises, where the others return False
                context.set_optimization_profile_async(profile, self.stream.handle)
            self._check(context.active_optimization_profile == profile, "choose a profile")
        for name, shape in self._network.inputs.items():
            self._check(context.set_input_shape(name, (batch, *shape)), f"take a batch of {batch}")
        return context

    def _bound(self, context: Any) -> Any:
        for name, tensor in self.tensors.items():
            self._check(context.set_tensor_address(name, tensor.address), f"bind {name}")
        return context

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            cause = compat.logger(self._trt).take_errors()
            raise GpuError(f"TensorRT cannot {action} ({cause}). Free some GPU memory, and restart the process.")
