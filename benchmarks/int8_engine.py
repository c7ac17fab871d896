"""Our INT8 engine beside TensorRT's own implicit INT8 of the same graph, for one fixed batch size.

    python benchmarks/int8_engine.py yolo4tiny --random-weights --max-batch 8 --plans plans/

Every layer but the heads is in INT8. The implicit engine gets made-up ranges, as from `trtexec --int8 --fp16`, so it
shows speed only. It passes if ours takes at most 5% longer. TensorRT 11 has no implicit INT8.
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tkdnn_ros.backends.tensorrt import compat
from tkdnn_ros.backends.tensorrt.builder import BuildSettings, build_engine
from tkdnn_ros.backends.tensorrt.gpu import CudaGraph, Gpu, Memory, cuda
from tkdnn_ros.cli.arguments import add_model, add_options, given_options
from tkdnn_ros.models.load import load_model
from tkdnn_ros.precision.int8 import quantisable_layers
from tkdnn_ros.precision.lower import lower, write_calibration
from tkdnn_ros.sources import read_frames
from tkdnn_ros.system.files import photographs_dir
from tkdnn_ros.tools.calibrate.workflow import scales_only
from tkdnn_ros.tools.random_weights import with_random_weights

TARGET = 1.05
RUNS = 200


def with_batch(graph, batch):
    for tensor in graph.graph.input:
        tensor.type.tensor_type.shape.dim[0].dim_value = batch
    return graph.SerializeToString()


def our_plan(trt, model, options, folder, float_layers):
    calibration = scales_only(model, (source.frame for source in read_frames(sorted(photographs_dir().glob("*.jpg")))))
    kept = tuple(quantisable_layers(model.network.make_graph().graph)[:float_layers])
    write_calibration(folder / "scales.json", replace(calibration, float_layers=kept))
    graph = lower(model.network, replace(options, precision="int8", calibration=folder / "scales.json"))
    settings = BuildSettings("int8", 1, options.optimization_level, timing_caches=[str(folder / "ours.timings")])
    return build_engine(trt, with_batch(graph, options.max_batch), settings).plan


def implicit_plan(trt, model, options):
    builder = trt.Builder(compat.logger(trt))
    network, config = compat.create_network(trt, builder), compat.create_config(trt, builder)
    parser = trt.OnnxParser(network, compat.logger(trt))  # it owns the weights until the build is done
    parser.parse(with_batch(model.network.make_graph(), options.max_batch))
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.INT8)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    inputs = list(map(network.get_input, range(network.num_inputs)))
    for tensor in (*inputs, *map(network.get_output, range(network.num_outputs))):
        tensor.dtype = trt.float16
    for tensor in (*inputs, *(layer.get_output(at) for layer in network for at in range(layer.num_outputs))):
        tensor.dynamic_range = (-4, 4)
    return bytes(builder.build_serialized_network(network, config))


def measure(trt, plan):
    """The median ms of the engine as a CUDA graph, and the mean ms of each of its layers when it runs plainly."""
    runtime, memory, stream, layers = trt.Runtime(compat.logger(trt)), Memory(), cuda.Stream(), Counter()
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        values = np.random.default_rng(0).random(tuple(engine.get_tensor_shape(name))).astype(np.float16)
        context.set_tensor_address(name, memory.device_copy(values))
    graph = CudaGraph(stream, partial(context.execute_async_v3, stream.handle))
    whole_ms = graph.median_ms(seconds=0.5)
    graph.close()

    class Profiler(trt.IProfiler):
        def report_layer_time(self, name, ms):
            layers[name] += ms / RUNS

    context.profiler = profiler = Profiler()
    for _ in range(RUNS):
        context.execute_async_v3(stream.handle)
        stream.synchronize()
    del context, profiler
    memory.free()
    return whole_ms, layers


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model(parser)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--plans", type=Path, required=True, help="Where the engines are kept. Use one for each model.")
    parser.add_argument("--float-layers", type=int, default=0, help="Keep so many of our first layers in float.")
    parser.add_argument("--layers", action="store_true", help="Print each layer's time.")
    add_options(parser)
    args = parser.parse_args()
    given = given_options(args)
    model, options = load_model(with_random_weights(given) if args.random_weights else given)
    trt, times = compat.import_tensorrt(), []
    args.plans.mkdir(parents=True, exist_ok=True)
    builds = {
        f"ours-{args.float_layers}-float": partial(our_plan, trt, model, options, args.plans, args.float_layers),
        "implicit": partial(implicit_plan, trt, model, options),
    }
    with Gpu(options.device).current():
        for name, build in builds.items():
            if not (path := args.plans / f"{name}.plan").exists():
                path.write_bytes(build())
            ms, layers = measure(trt, path.read_bytes())
            copies = sum(time for layer, time in layers.items() if "Reformat" in layer or layer.endswith("copy"))
            print(f"{name}: {ms:.3f} ms in {len(layers)} layers, of which copies take {copies / layers.total():.0%}")
            for layer, time in layers.items() if args.layers else ():
                print(f"  {time * 1e3:6.1f} us  {layer[:150]}")
            times.append(ms)
    ratio = times[0] / times[1]
    print(f"{'PASS' if ratio <= TARGET else 'FAIL'}  ours takes {ratio:.2f} times as long")
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
