"""Reading ONNX models into the graph."""
