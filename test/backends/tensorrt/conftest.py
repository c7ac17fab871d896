from contextlib import contextmanager

import numpy as np
import pytest

from tkdnn_ros.backends.interface import BatchItem


@pytest.fixture(scope="module")
def kernels(gpu_options):
    """A function that runs a model's kernels, with given outputs in the engine's place."""
    from tkdnn_ros.backends.tensorrt.buffers import BatchBuffers
    from tkdnn_ros.backends.tensorrt.gpu import DeviceTensor, Gpu, Memory, cuda
    from tkdnn_ros.backends.tensorrt.launcher import KernelLauncher, compile_kernels
    from tkdnn_ros.backends.tensorrt.upload import RowCopier

    gpu, copier = Gpu(0), RowCopier()

    @contextmanager
    def prepared(model, outputs, dtype=np.float32, mapped=False):
        batch, memory = len(outputs), Memory()
        arrays = {name: np.stack([frame[name] for frame in outputs]) for name in outputs[0]}
        arrays["images"] = np.full((batch, *model.preprocess.shape), np.nan, dtype)
        with gpu.current():
            tensors = {name: DeviceTensor(memory.device_copy(a), a.shape[1:], a.dtype) for name, a in arrays.items()}
            launcher = KernelLauncher(
                gpu, model, tensors, batch, compile_kernels(gpu, model, [gpu_options["engine_dir"]])
            )
            buffers, stream = BatchBuffers(model, batch, mapped, copier), cuda.Stream()

            def run(frames, nms_config=None, pinned=False):
                buffers.upload(
                    [BatchItem(frame, nms_config) for frame in frames] if nms_config else frames, stream, pinned
                )
                launcher.preprocess(buffers, len(frames), stream)
                launcher.postprocess(buffers, len(frames), stream)
                stream.synchronize()
                if missing := buffers.missing_room(len(frames)):
                    buffers.task_results.make_room(missing, stream)
                    launcher.postprocess(buffers, len(frames), stream)
                    stream.synchronize()
                cuda.memcpy_dtoh(arrays["images"], tensors["images"].address)
                return arrays["images"][: len(frames)], buffers.detections(len(frames))

            yield run
            stream = None
            buffers.close()
            launcher.close()
            memory.free()

    yield prepared
    copier.close()
