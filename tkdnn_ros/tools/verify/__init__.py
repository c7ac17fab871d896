"""Whether an engine can be trusted: each model, precision and batch against the FP32 graph on the CPU."""
