"""How long an engine takes to build: at first, after retraining, and for a larger max_batch.

    python benchmarks/rebuild_time.py yolo4tiny --random-weights --larger-batch 4

Retraining is imitated by changing every weight a little. It passes if each later build takes a fifth of the first.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np
import onnx
from gpu_only import parse_on_gpu

from tkdnn_ros.backends.choose import open_runner
from tkdnn_ros.cli.arguments import add_model, add_options, given_options
from tkdnn_ros.models.load import load_model
from tkdnn_ros.tools.random_weights import with_random_weights

TARGET = 0.2


def retrained(network):
    graph, random = network.make_graph(), np.random.default_rng(0)
    weights = {name for node in graph.graph.node if node.op_type == "Conv" for name in node.input[1:]}
    tensors = [tensor for tensor in graph.graph.initializer if tensor.name in weights]
    if not tensors:
        sys.exit("This model has no convolution weights to change.")
    for tensor in tensors:
        values = onnx.numpy_helper.to_array(tensor)
        changed = (values * random.uniform(0.98, 1.02, values.shape)).astype(values.dtype)
        tensor.CopyFrom(onnx.numpy_helper.from_array(changed, tensor.name))
    return replace(network, digest=network.digest[::-1], make_graph=lambda: graph)


def build_seconds(what, network, options):
    start = perf_counter()
    runner = open_runner(network, options)
    seconds = perf_counter() - start
    if not runner.built:
        sys.exit(f"{what}: an engine was cached. Give an empty --engine-dir, and a larger batch than --max-batch.")
    print(f"{what}: {seconds:.1f} s; the engine takes {runner.time_engine(1):.3f} ms on {runner.identity['device']}")
    runner.close()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model(parser)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--larger-batch", type=int)
    add_options(parser)
    args = parse_on_gpu(parser)
    with tempfile.TemporaryDirectory() as scratch:
        given = {"engine_dir": Path(scratch), **given_options(args), "backend": "tensorrt"}
        model, options = load_model(with_random_weights(given) if args.random_weights else given)
        first = build_seconds("first build", model.network, options)
        later = {"other weights": build_seconds("other weights", retrained(model.network), options)}
        if args.larger_batch:
            larger = replace(options, max_batch=args.larger_batch)
            later["larger max_batch"] = build_seconds("larger max_batch", model.network, larger)
    for what, seconds in later.items():
        print(f"{'PASS' if seconds <= TARGET * first else 'FAIL'}  {what}: {seconds / first:.0%} of the first build")
    return int(max(later.values()) > TARGET * first)


if __name__ == "__main__":
    sys.exit(main())
