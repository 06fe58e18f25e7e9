"""Ops that imported ONNX models need and CNTK lacks. They have no public functions, and do not need `onnx`."""

from cntk_layers.ops.onnx import dynamic_sizes, elementwise, tensors
