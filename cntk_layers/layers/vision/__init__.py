"""Convolution, pooling and normalisation layers."""

from cntk_layers.layers.vision.convolutions import (
    Convolution,
    Convolution1D,
    Convolution2D,
    Convolution3D,
    SequentialConvolution,
)
from cntk_layers.layers.vision.normalization import (
    BatchNormalization,
    GroupNormalization,
    LayerNormalization,
    RMSNormalization,
)
from cntk_layers.layers.vision.pools import (
    AveragePooling,
    GlobalAveragePooling,
    GlobalMaxPooling,
    MaxPooling,
    MaxUnpooling,
)
from cntk_layers.layers.vision.transposed import (
    ConvolutionTranspose,
    ConvolutionTranspose1D,
    ConvolutionTranspose2D,
    ConvolutionTranspose3D,
)

__all__ = [
    "AveragePooling",
    "BatchNormalization",
    "Convolution",
    "Convolution1D",
    "Convolution2D",
    "Convolution3D",
    "ConvolutionTranspose",
    "ConvolutionTranspose1D",
    "ConvolutionTranspose2D",
    "ConvolutionTranspose3D",
    "GlobalAveragePooling",
    "GlobalMaxPooling",
    "GroupNormalization",
    "LayerNormalization",
    "MaxPooling",
    "MaxUnpooling",
    "RMSNormalization",
    "SequentialConvolution",
]
