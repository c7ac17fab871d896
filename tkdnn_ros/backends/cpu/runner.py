"""The network, run by onnxruntime."""

import logging
import platform
import statistics
from time import perf_counter

from tkdnn_ros.backends.interface import Tensors
from tkdnn_ros.errors import ClosedError, TkdnnError
from tkdnn_ros.models.model import Network
from tkdnn_ros.options import Options
from tkdnn_ros.precision.lower import lower
from tkdnn_ros.system.onnx_runtime import import_onnxruntime, session_options

log = logging.getLogger(__name__)


class CpuRunner:
    """Runs the network alone in an onnxruntime session: tensors in, tensors out."""

    def __init__(self, network: Network, options: Options) -> None:
        if options.precision == "fp16":
            log.info("The CPU runs fp16 as FP32.")
        onnxruntime = import_onnxruntime()
        settings = session_options()
        graph = lower(network, options).SerializeToString()
        try:
            self._session = onnxruntime.InferenceSession(graph, settings, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base class
            raise TkdnnError(f"{network.name}: onnxruntime cannot load it. Export it again. {error}") from error
        self._output_names = [output.name for output in self._session.get_outputs()]
        self.max_batch = options.max_batch if network.batchable else 1
        self.identity = {
            "backend": "cpu",
            "device": f"CPU ({platform.machine()})",
            "precision": "int8" if options.precision == "int8" else "fp32",
            "runtime": f"onnxruntime {onnxruntime.__version__}",
        }

    def run(self, inputs: Tensors) -> Tensors:
        if (session := self._session) is None:
            raise ClosedError
        return dict(zip(self._output_names, session.run(None, dict(inputs)), strict=True))

    def time_engine(self, batch_size: int, inputs: Tensors, seconds: float = 0.3) -> float:
        """The median time of the network alone, in ms."""
        batch = {name: values[:batch_size] for name, values in inputs.items()}
        times: list[float] = []
        while sum(times) < seconds:
            start = perf_counter()
            self.run(batch)
            times.append(perf_counter() - start)
        return statistics.median(times) * 1e3

    def close(self) -> None:
        self._session = None
