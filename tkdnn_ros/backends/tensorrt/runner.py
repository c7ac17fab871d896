"""An engine, from the cache or newly built, with its memory and an execution context for each batch size."""

import hashlib
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from threading import Event
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from tkdnn_ros.backends.interface import Tensors
from tkdnn_ros.backends.tensorrt import compat
from tkdnn_ros.backends.tensorrt.cache import (
    BUILDER_VERSION,
    BuiltEngine,
    EngineCache,
    EngineKey,
    UnusableEngineError,
    batch_ranges,
    cache_folders,
    timing_cache_paths,
)
from tkdnn_ros.backends.tensorrt.gpu import CudaGraph, DeviceTensor, Gpu, Memory, cuda
from tkdnn_ros.errors import GpuError, TkdnnError
from tkdnn_ros.frame import Pixels
from tkdnn_ros.models.model import CONVERTER_VERSION, Network
from tkdnn_ros.options import Options
from tkdnn_ros.precision.lower import fp32_share, fp32_until, lower, lowering_digest

log = logging.getLogger(__name__)

NON_BLOCKING_STREAM = 1

_REPEATS = 100

_runtimes: WeakValueDictionary[tuple[int, int | None], Any] = WeakValueDictionary()
"""Those in use, by GPU and DLA core. Each must outlive its engines, so whoever shares an engine shares that too."""
_engines: WeakValueDictionary[tuple[int, bytes], Any] = WeakValueDictionary()
"""Those in use, by runtime and plan. So a reload keeps an unchanged one, of which TensorRT would not free all."""


class TensorRtRunner:
    """Runs the network alone, on tensors that stay on the GPU."""

    def __init__(self, network: Network, options: Options, cancel: Event | None = None, gpu: Gpu | None = None) -> None:
        self._trt = trt = compat.import_tensorrt()
        self.gpu = gpu or Gpu(options.device)
        self.max_batch = _engine_batch(network, options)
        self._network = network
        self._options = options
        self._memory = Memory()
        self._contexts: dict[int, Any] = {}
        self._graphs: dict[int, CudaGraph] = {}
        self._host: dict[str, NDArray[Any]] = {}
        self.tensors: dict[str, DeviceTensor] = {}
        self.stream: Any = None
        self._engine: Any = None
        try:
            with self.gpu.current():
                self._runtime = _shared_runtime(trt, options)
                self.stream = cuda.Stream(NON_BLOCKING_STREAM)
                self._obtain_engine(cancel or Event())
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

    @property
    def can_capture(self) -> bool:
        """Whether the engine may run in a CUDA graph, which TensorRT does not support for a DLA."""
        return self._options.dla_core is None

    def enqueue(self, batch: int) -> None:
        """Puts the engine on `stream`. Call it inside `gpu.current()`."""
        if batch not in self._contexts:
            self._contexts[batch] = self._bound(self._new_context(batch))
        self._require(self._contexts[batch].execute_async_v3(self.stream.handle), "run the engine")

    def graph(self, batch: int) -> CudaGraph:
        """The engine alone, captured at its first use. Call it inside `gpu.current()`."""
        if not 1 <= batch <= self.max_batch:
            raise TkdnnError(f"a batch of {batch} does not fit max_batch, which is {self.max_batch}. Raise it.")
        if batch not in self._graphs:
            self._graphs[batch] = CudaGraph(self.stream, lambda: self.enqueue(batch), self.can_capture)
        return self._graphs[batch]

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
            graph = self.graph(batch)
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
            return self.graph(batch_size).median_ms(seconds)

    def close(self) -> None:
        with suppress(GpuError), self.gpu.current():  # a failed GPU has nothing left to give back
            self._detach()
            self._runtime = self.stream = None

    def _obtain_engine(self, cancel: Event) -> None:
        """Attaches the engine from the cache, or builds, checks and stores one first."""
        options = self._options
        name = self._network.name
        runtime = self._runtime  # in a local, so that it outlives an engine that an error's traceback keeps
        if options.dla_core is not None:
            _check_dla(runtime, self.gpu, options.dla_core, options.precision)
            runtime.DLA_core = options.dla_core
        key = _engine_key(self._network, options, self._trt.__version__, self.gpu)
        cache = EngineCache(cache_folders(options), name, key, self._deserialize, self._check_new_engine)
        obtained = cache.obtain(partial(self._build, key, cancel), options.allow_build, cancel)
        self.entry = obtained.entry
        self.built = obtained.built
        if reason := self.entry.unchecked:
            say = log.warning if self.built else log.info
            say("The engine for %s is unchecked, since %s. Run `tkdnn verify` on your own images.", name, reason)
        if options.dla_core is not None:
            on_gpu = ", ".join(self.entry.gpu_fallback) or "none"
            log.info(
                "On DLA core %d, frames run in turn. Layers that fall back to the GPU: %s.", options.dla_core, on_gpu
            )
        self._attach(obtained.engine, self.entry.key.max_batch)

    def _deserialize(self, plan: bytes) -> Any:
        compat.load_plugins(self._trt)
        key = (id(self._runtime), hashlib.sha256(plan).digest())
        engine = _engines.get(key)
        if engine is None:
            engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise UnusableEngineError(f"is refused by TensorRT ({compat.logger(self._trt).take_errors()})")
        _engines[key] = engine
        return engine

    def _build(self, key: EngineKey, cancel: Event) -> BuiltEngine:
        from tkdnn_ros.backends.tensorrt.builder import BuildSettings, build_in_child, check_operators
        from tkdnn_ros.precision.half import sums_of_squares

        options = self._options
        graph = lower(self._network, options, typed=compat.is_strongly_typed(self._trt))
        check_operators(graph, self._network.name)
        settings = BuildSettings(
            precision=options.precision,
            max_batch=self.max_batch,
            optimization_level=options.optimization_level,
            dla_core=options.dla_core,
            decoded_outputs=self._network.decoded_outputs,
            fp32_until=fp32_until(self._network, options),
            fp32_tensors=sums_of_squares(graph.graph),
            timing_caches=[str(path) for path in timing_cache_paths(cache_folders(options), key)],
        )
        onnx_bytes = [graph.SerializeToString()]
        del graph  # with the pop, no copy of the weights stays here while the build needs the memory
        return build_in_child(self._network.name, onnx_bytes.pop, settings, options.device, cancel)

    def _check_new_engine(self, engine: Any) -> str:
        """Runs it as it will run later, and then gives back the memory that the check took."""
        from tkdnn_ros.backends.engine_check import check_engine

        builder = f"TensorRT {self._trt.__version__} on {self.gpu.kind}"
        self._attach(engine, self.max_batch)
        unchecked = check_engine(self.run, self.max_batch, self._network, self._options, builder)
        self._detach()
        return unchecked

    def _attach(self, engine: Any, built_batch: int) -> None:
        """Takes the memory to run an engine, whose profiles were made for `built_batch`."""
        self._engine = engine
        self._profiles = batch_ranges(built_batch)
        # Batches run one after the other, so all contexts can work in the same memory.
        self._scratch = self._memory.device(compat.scratch_size(engine))
        self._allocate_tensors()

    def _detach(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()
        for graph in self._graphs.values():
            graph.close()
        self._graphs.clear()
        self._host.clear()
        while self._contexts:  # one at a time, since each holds the GIL, and a reload's new model is at work
            self._contexts.popitem()
        self.tensors.clear()
        self._engine = None
        self._memory.free()

    def _allocate_tensors(self) -> None:
        engine = self._engine
        dtypes = {self._trt.float32: np.float32, self._trt.float16: np.float16}
        self._contexts[1] = self._new_context(1)  # in no local, or a traceback would keep it until CUDA is gone
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape = tuple(self._contexts[1].get_tensor_shape(name))
            dtype = dtypes.get(engine.get_tensor_dtype(name))
            if dtype is None or min(shape, default=0) < 1 or shape[0] != 1:
                raise TkdnnError(
                    f"{self._network.name}: {name} is {engine.get_tensor_dtype(name)} of shape {shape}, but inputs "
                    "and outputs must be floats of a fixed shape, with the batch first. Export it without NMS."
                )
            address = self._memory.device_copy(np.zeros((self.max_batch, *shape[1:]), dtype))
            self.tensors[name] = DeviceTensor(address, shape[1:], np.dtype(dtype))
        self._bound(self._contexts[1])

    def _new_context(self, batch: int) -> Any:
        context = compat.create_context(self._trt, self._engine, self._scratch)
        self._require(context is not None, "make an execution context")
        if profile := next(index for index, (_, high) in enumerate(self._profiles) if batch <= high):
            with suppress(RuntimeError):  # this call alone raises, where the others return False
                context.set_optimization_profile_async(profile, self.stream.handle)
            self._require(context.active_optimization_profile == profile, "choose a profile")
        for name, shape in self._network.inputs.items():
            self._require(context.set_input_shape(name, (batch, *shape)), f"take a batch of {batch}")
        return context

    def _bound(self, context: Any) -> Any:
        for name, tensor in self.tensors.items():
            self._require(context.set_tensor_address(name, tensor.address), f"bind {name}")
        return context

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            cause = compat.logger(self._trt).take_errors()
            raise GpuError(f"TensorRT cannot {action} ({cause}). Free some GPU memory, and restart the process.")


def _shared_runtime(trt: Any, options: Options) -> Any:
    key = (options.device, options.dla_core)
    return _runtimes.setdefault(key, _runtimes.get(key) or trt.Runtime(compat.logger(trt)))


def _engine_batch(network: Network, options: Options) -> int:
    """The largest batch that the engine for these options takes."""
    return options.max_batch if network.batchable and options.dla_core is None else 1


def _engine_key(network: Network, options: Options, tensorrt_version: str, gpu: Gpu) -> EngineKey:
    converter = f"{CONVERTER_VERSION}.{BUILDER_VERSION}"
    if share := fp32_share(network, options):
        converter += f" with {share:.0%} in FP32"
    return EngineKey(
        model_content=network.digest,
        input_shape=" ".join("x".join(map(str, shape)) for shape in network.inputs.values()),
        calibration=lowering_digest(network, options),
        converter=converter,
        precision=options.precision,
        max_batch=_engine_batch(network, options),
        optimization_level=options.optimization_level,
        dla_core=options.dla_core,
        tensorrt=tensorrt_version,
        gpu=gpu.kind,
    )


def _check_dla(runtime: Any, gpu: Gpu, core: int, precision: str) -> None:
    cores = compat.dla_cores(runtime)
    if core >= cores:
        raise TkdnnError(
            f"dla_core is {core}, but TensorRT finds {cores} DLA cores on {gpu.name}. Leave dla_core out. "
            "AGX Orin and Orin NX have a DLA, which TensorRT 10.8 to 11.3 cannot use."
        )
    if precision != "fp16":
        raise TkdnnError(f"dla_core runs fp16 only, but precision is {precision}. Set it to fp16.")


def copy_floor_ms(runner: TensorRtRunner, images: Sequence[Pixels]) -> float:
    """The better median of a copy through pinned memory and a pageable copy. The images have one size."""
    memory = Memory()
    stream = runner.stream

    def median_ms(staged: Callable[[Pixels], Pixels]) -> float:
        times = []
        for image in islice(cycle(images), _REPEATS):
            start = perf_counter()
            cuda.memcpy_htod_async(target, staged(image), stream)
            stream.synchronize()
            times.append(perf_counter() - start)
        return statistics.median(times) * 1e3

    def through_pinned(image: Pixels) -> Pixels:
        np.copyto(pinned, image)
        return pinned

    with runner.gpu.current():
        try:
            target = memory.device(images[0].size)
            pinned = memory.pinned(images[0].size).reshape(images[0].shape)
            return min(median_ms(through_pinned), median_ms(lambda image: image))
        finally:
            memory.free()
