"""Where a model runs: TensorRT, or the CPU."""
