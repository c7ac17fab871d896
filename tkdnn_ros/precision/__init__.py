"""ONNX to ONNX: the FP32 graph, lowered to the precision that an engine runs in."""
