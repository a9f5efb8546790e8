"""Models in and out of the graph: ONNX files and language-model checkpoints."""
