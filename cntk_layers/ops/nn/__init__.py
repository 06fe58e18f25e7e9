"""Convolution, pooling and normalisation."""

from cntk_layers.ops.nn import binary
from cntk_layers.ops.nn.batch_norm import batch_normalization
from cntk_layers.ops.nn.convolving import convolution, convolution_transpose
from cntk_layers.ops.nn.crops import crop_automatic, crop_automatic_with_ancestors, crop_manual
from cntk_layers.ops.nn.images import (
    depth_to_space,
    image_scaler,
    local_response_normalization,
    mean_variance_normalization,
    space_to_depth,
)
from cntk_layers.ops.nn.pools import AVG_POOLING, MAX_POOLING, MAX_UNPOOLING, pooling, unpooling
from cntk_layers.ops.nn.regions import roipooling
from cntk_layers.ops.nn.rnnstack import optimized_rnnstack

__all__ = [
    "AVG_POOLING",
    "MAX_POOLING",
    "MAX_UNPOOLING",
    "batch_normalization",
    "convolution",
    "convolution_transpose",
    "crop_automatic",
    "crop_automatic_with_ancestors",
    "crop_manual",
    "depth_to_space",
    "image_scaler",
    "local_response_normalization",
    "mean_variance_normalization",
    "optimized_rnnstack",
    "pooling",
    "roipooling",
    "space_to_depth",
    "unpooling",
]
