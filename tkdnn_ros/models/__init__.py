"""Any model, turned into an ONNX graph, a preprocessing, a head and labels."""
