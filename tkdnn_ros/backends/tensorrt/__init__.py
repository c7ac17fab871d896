"""TensorRT, between our own CUDA kernels."""
