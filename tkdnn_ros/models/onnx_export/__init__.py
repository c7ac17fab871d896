"""ONNX files from other tools, as networks and detectors."""
