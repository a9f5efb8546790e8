"""Saving any graph as ONNX, which is the graph's file format."""
