"""A converter for each supported ONNX op, by family. Importing this package registers them."""

from cntk_layers.formats.onnx.importing.converters import (
    activations,
    control_flow,
    elementwise,
    indexing,
    linear,
    normalization,
    recurrent,
    reductions,
    resizing,
    shapes,
    slicing,
    windows,
)
