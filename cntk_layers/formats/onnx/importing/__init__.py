"""Converts ONNX graphs node by node. docs/contributing.md describes the design."""
