"""Scalings and rearrangements of images. Each is a block of simpler ops, as in CNTK's files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cntk_layers.graph import Function
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import UNKNOWN_SHAPE, InferredDimension
from cntk_layers.graph.variable import Variable, as_variable
from cntk_layers.ops.composing import block
from cntk_layers.ops.elementary import exp, log, sqrt
from cntk_layers.ops.nn.pools import AVG_POOLING, pooling
from cntk_layers.ops.reductions import reduce_mean
from cntk_layers.ops.shaping import reshape, transpose
from cntk_layers.ops.slicing import pad


def _check_image(op_name: str, operand: Any) -> tuple[Variable, tuple[int, ...]]:
    """The operand, and its three sizes: negative where they are not known yet."""
    x = as_variable(operand)
    if x.shape != UNKNOWN_SHAPE and len(x.shape) != 3:
        raise RuntimeError(f"{op_name} needs an image (channels, height, width), got shape {x.shape}")
    return x, x.shape * (3 // len(x.shape))


def local_response_normalization(
    operand: OperandLike, depth_radius: int, bias: float, alpha: float, beta: float, name: str = ""
) -> Function:
    """x / (bias + alpha * m) ** beta, where m is the mean square over the 2 * depth_radius + 1 nearest channels.

    Args:
        operand: An image of shape `(channels, height, width)`.
        depth_radius: The number of neighbouring channels on each side. Those past the edge count as zeros.
        bias: Added to the scaled mean square; a positive value prevents division by 0.
        alpha: Multiplies the mean square, not the sum of squares.
        beta: The exponent of the denominator.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `operand`.

    Example:
        >>> C.local_response_normalization([[[3]], [[4]]], 1, 0, 3, 0.5).eval().ravel().round(3)
        array([0.6, 0.8], dtype=float32)
    """

    def normalize(x: Any) -> Any:
        squares = pad(x * x, [(depth_radius, depth_radius), (0, 0), (0, 0)])
        return x * exp(-beta * log(bias + alpha * pooling(squares, AVG_POOLING, (2 * depth_radius + 1, 1, 1))))

    return block(
        "LocalResponseNormalization", normalize, _check_image("local_response_normalization", operand)[0], name=name
    )


def mean_variance_normalization(
    operand: OperandLike,
    epsilon: float = 0.00001,
    use_stats_across_channels: bool = False,
    do_variance_scaling: bool = True,
    name: str = "",
) -> Function:
    """(x - mean) / (deviation + epsilon), with the statistics of each channel of one sample, or of all together.

    Args:
        operand: Shape `(channels, *sizes)`. A vector is normalised as a whole.
        epsilon: Added to the standard deviation, not the variance; at least 0.
        use_stats_across_channels: Whether all channels of a sample share one mean and one deviation.
        do_variance_scaling: False only subtracts the mean.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `operand`.

    Example:
        >>> C.mean_variance_normalization([[1, 3], [0, 10]], epsilon=0).eval()
        array([[-1.,  1.],
               [-1.,  1.]], dtype=float32)
    """
    if epsilon < 0:
        raise ValueError(f"epsilon cannot be negative, got {epsilon}")
    operand = as_variable(operand)
    together = use_stats_across_channels or (len(operand.shape) < 2 and operand.shape != UNKNOWN_SHAPE)

    def compute_mean(x: Any) -> Any:
        return reduce_mean(x) if together else pooling(x, AVG_POOLING, UNKNOWN_SHAPE)

    def normalize(x: Any) -> Any:
        centred = x - compute_mean(x)
        return (
            centred / (compute_deviation(compute_mean(centred * centred), operand.dtype) + epsilon)
            if do_variance_scaling
            else centred
        )

    return block("MeanVarianceNormalization", normalize, operand, name=name)


def compute_deviation(variance: Any, dtype: Any) -> Function:
    """The square root, with a finite gradient at 0. What it adds for that is too small to change a result."""
    return sqrt(variance + max(1e-30, float(np.finfo(dtype or np.float32).smallest_subnormal)))


def image_scaler(x: OperandLike, scalar: float, biases: Sequence[float], name: str = "") -> Function:
    """x * scalar, plus a bias for each channel.

    Args:
        x: An image of shape `(channels, height, width)`.
        scalar: Multiplies every pixel, before the bias is added.
        biases: One number for each channel.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.image_scaler([[[1]], [[2]]], 10, [1, 2]).eval().ravel()
        array([11., 22.], dtype=float32)
    """
    image, (channels, _, _) = _check_image("image_scaler", x)
    if channels > 0 and len(biases) != channels:
        raise RuntimeError(f"image_scaler needs a bias for each of the {channels} channels, got {len(biases)}")
    offsets = np.reshape(biases, (-1, 1, 1)).astype(image.dtype or np.float32)
    return block("ImageScaler", lambda x: x * scalar + offsets, image, name=name)


def depth_to_space(operand: OperandLike, block_size: int, name: str = "") -> Function:
    """(b * b * C, H, W) becomes (C, b * H, b * W): the channels of a pixel fill a b by b block, row by row.

    Args:
        operand: An image whose channel count is a multiple of b * b.
        block_size: The side b of a block, in pixels.
        name: The name of the new node.

    Returns:
        An image of shape `(channels / b**2, b * height, b * width)`, with the dynamic axes of `operand`.

    Example:
        >>> C.depth_to_space(np.arange(4).reshape(4, 1, 1), 2).eval()
        array([[[0., 1.],
                [2., 3.]]], dtype=float32)
    """
    image, (channels, _, _) = _check_image("depth_to_space", operand)
    if block_size < 1 or (channels > 0 and channels % block_size**2):
        raise RuntimeError(f"depth_to_space: the square of block_size {block_size} must divide the {channels} channels")

    def unstack_blocks(x: Any) -> Any:
        blocks = transpose(reshape(x, (block_size, block_size, InferredDimension), 0, 1), (2, 3, 0, 4, 1))
        return reshape(reshape(blocks, InferredDimension, 3, 5), InferredDimension, 1, 3)

    return block("DepthToSpace", unstack_blocks, image, name=name)


def space_to_depth(operand: OperandLike, block_size: int, name: str = "") -> Function:
    """The inverse of `depth_to_space`: (C, b * H, b * W) becomes (b * b * C, H, W).

    Args:
        operand: An image whose height and width are multiples of b.
        block_size: The side b of a block, in pixels.
        name: The name of the new node.

    Returns:
        An image of shape `(channels * b**2, height / b, width / b)`, with the dynamic axes of `operand`.

    Example:
        >>> C.space_to_depth([[[0, 1], [2, 3]]], 2).eval().ravel()
        array([0., 1., 2., 3.], dtype=float32)
    """
    image, (_, *sizes) = _check_image("space_to_depth", operand)
    if block_size < 1 or any(size > 0 and size % block_size for size in sizes):
        raise RuntimeError(f"space_to_depth: block_size {block_size} must divide the height and width {tuple(sizes)}")

    def stack_blocks(x: Any) -> Any:
        blocks = reshape(reshape(x, (InferredDimension, block_size), 2, 3), (InferredDimension, block_size), 1, 2)
        return reshape(transpose(blocks, (2, 4, 0, 1, 3)), InferredDimension, 0, 3)

    return block("SpaceToDepth", stack_blocks, image, name=name)
