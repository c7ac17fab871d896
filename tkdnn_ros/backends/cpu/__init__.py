"""onnxruntime, numpy and OpenCV: for machines with no GPU, and the reference for every kernel."""
