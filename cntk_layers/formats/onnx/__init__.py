"""ONNX files, both ways. This package is imported only when one is saved or loaded."""

from cntk_layers.extras import require

require("onnx", "onnx")

from cntk_layers.formats.onnx.files import load_onnx, save_onnx  # noqa: E402
