"""Our INT8 engine beside TensorRT's own implicit INT8 of the same graph, for one fixed batch size.

    python benchmarks/int8_engine.py yolo4tiny --random-weights --max-batch 8 --plans plans/

Ours has every layer in INT8 that can be. The implicit engine gets made-up ranges, as from `trtexec --int8 --fp16`, so
it shows speed only. It passes if ours takes at most 5% longer. TensorRT 11 has no implicit INT8.
The plans that are missing are built side by side, each in a process of its own, which takes minutes.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gpu_only import parse_on_gpu

from tkdnn_ros.backends.tensorrt import compat
from tkdnn_ros.backends.tensorrt.builder import BuildSettings, build_engine
from tkdnn_ros.cli.arguments import add_model, add_options, given_options
from tkdnn_ros.models.load import load_model
from tkdnn_ros.precision.lower import lower, write_calibration
from tkdnn_ros.sources import read_frames
from tkdnn_ros.system.files import photographs_dir, replacing
from tkdnn_ros.tools.calibrate.workflow import scales_only
from tkdnn_ros.tools.random_weights import with_random_weights

TARGET = 1.05
ROUNDS = 3
PROFILED_RUNS = 200


def with_batch(graph, batch):
    for tensor in graph.graph.input:
        tensor.type.tensor_type.shape.dim[0].dim_value = batch
    return graph.SerializeToString()


def our_graph(model, options, folder):
    photographs = read_frames(sorted(photographs_dir().glob("*.jpg")))
    write_calibration(folder / "scales.json", scales_only(model, (each.frame for each in photographs)))
    return lower(model.network, replace(options, precision="int8", calibration=folder / "scales.json"))


def our_plan(trt, onnx_bytes, level):
    return build_engine(trt, onnx_bytes, BuildSettings("int8", 1, level)).plan


def implicit_plan(trt, onnx_bytes, level):
    builder = trt.Builder(compat.logger(trt))
    network = compat.create_network(trt, builder)
    config = compat.create_config(trt, builder)
    parser = trt.OnnxParser(network, compat.logger(trt))  # it owns the weights until the build is done
    parser.parse(onnx_bytes)
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.INT8)
    if level is not None:
        config.builder_optimization_level = level
    inputs = list(map(network.get_input, range(network.num_inputs)))
    for tensor in (*inputs, *map(network.get_output, range(network.num_outputs))):
        tensor.dtype = trt.float16
    for tensor in (*inputs, *(layer.get_output(at) for layer in network for at in range(layer.num_outputs))):
        tensor.dynamic_range = (-4, 4)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        sys.exit(f"TensorRT cannot build the implicit engine: {compat.logger(trt).take_errors()}")
    return bytes(plan)


def write_plan(make_plan, onnx_bytes, level, device, path):
    """Runs in a process of its own."""
    from tkdnn_ros.backends.tensorrt.gpu import Gpu

    started = time.monotonic()
    with Gpu(device).current():
        plan = make_plan(compat.import_tensorrt(), onnx_bytes, level)
    with replacing(path) as scratch:
        scratch.write_bytes(plan)
    print(f"Built {path} in {time.monotonic() - started:.0f} s.", flush=True)


def build_missing(args, ours, implicit):
    given = given_options(args)
    model, options = load_model(with_random_weights(given) if args.random_weights else given)
    recipes = {
        ours: (our_plan, partial(our_graph, model, options, args.plans)),
        implicit: (implicit_plan, model.network.make_graph),
    }
    children = []
    for path, (make_plan, make_graph) in recipes.items():
        if not path.exists():
            onnx_bytes = with_batch(make_graph(), options.max_batch)
            arguments = (make_plan, onnx_bytes, options.optimization_level, options.device, path)
            children.append(multiprocessing.get_context("spawn").Process(target=write_plan, args=arguments))
            children[-1].start()
    for child in children:
        child.join()


def measure(trt, plan):
    """The median ms of the engine as a CUDA graph, and the mean ms of each of its layers when it runs plainly."""
    from tkdnn_ros.backends.tensorrt.gpu import CudaGraph, Memory, cuda

    runtime = trt.Runtime(compat.logger(trt))
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        sys.exit(f"A plan does not load ({compat.logger(trt).take_errors()}). Give --plans a new folder.")
    context = engine.create_execution_context()
    memory = Memory()
    stream = cuda.Stream()
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        values = np.random.default_rng(0).random(tuple(engine.get_tensor_shape(name))).astype(np.float16)
        context.set_tensor_address(name, memory.device_copy(values))
    graph = CudaGraph(stream, partial(context.execute_async_v3, stream.handle))
    whole_ms = graph.median_ms(seconds=0.3)
    graph.close()
    layers = Counter()

    class Profiler(trt.IProfiler):
        def report_layer_time(self, name, ms):
            layers[name] += ms / PROFILED_RUNS

    context.profiler = profiler = Profiler()
    for _ in range(PROFILED_RUNS):
        context.execute_async_v3(stream.handle)
        stream.synchronize()
    del context, profiler
    memory.free()
    return whole_ms, layers


def time_plans(paths, device, shows_layers):
    """Each plan's ms. They take turns, so that a change of the GPU's clock falls on all."""
    from tkdnn_ros.backends.tensorrt.gpu import Gpu

    trt = compat.import_tensorrt()
    with Gpu(device).current():
        rounds = [[measure(trt, path.read_bytes()) for path in paths] for _ in range(ROUNDS)]
    medians = []
    for path, runs in zip(paths, zip(*rounds, strict=True), strict=True):
        medians.append(statistics.median(ms for ms, _ in runs))
        layers = runs[-1][1]
        copies = sum(ms for layer, ms in layers.items() if "Reformat" in layer or layer.endswith("copy"))
        print(f"{path.stem}: {medians[-1]:.4f} ms in {len(layers)} layers; copies take {copies / layers.total():.0%}")
        for layer, ms in layers.items() if shows_layers else ():
            print(f"  {ms * 1e3:6.1f} us  {layer if len(layer) < 100 else f'{layer[:45]} ... {layer[-50:]}'}")
    return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model(parser)
    add = parser.add_argument
    add("--random-weights", action="store_true")
    add("--plans", type=Path, required=True, help="Where the engines are kept. Use one for each model and settings.")
    add("--only", choices=("build", "time"), help="Build the missing plans, or time those that are there.")
    add("--layers", action="store_true", help="Print each layer's time.")
    add_options(parser)
    args = parse_on_gpu(parser)
    args.plans.mkdir(parents=True, exist_ok=True)
    paths = [args.plans / "ours.plan", args.plans / "implicit.plan"]
    if args.only != "time":
        build_missing(args, *paths)
    built = [path for path in paths if path.exists()]
    times = [] if args.only == "build" else time_plans(built, int(given_options(args).get("device", 0)), args.layers)
    if built != paths:
        sys.exit(f"Not built: {', '.join(str(path) for path in paths if path not in built)}.")
    if not times:
        return 0
    ratio = times[0] / times[1]
    print(f"{'PASS' if ratio <= TARGET else 'FAIL'}  ours takes {ratio:.3f} times as long")
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
