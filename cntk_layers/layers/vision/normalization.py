"""Normalisation layers."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from cntk_layers import ops
from cntk_layers.graph import BlockFunction, Constant, Function, InferredDimension, Parameter, get_default_override
from cntk_layers.graph.type_aliases import InitializerLike
from cntk_layers.layers.factory import Default, layer
from cntk_layers.ops.nn.images import compute_deviation


@layer
def BatchNormalization(
    map_rank: int | None = Default(None),
    init_scale: InitializerLike = 1,
    normalization_time_constant: float = Default(5000),
    blend_time_constant: float = 0,
    epsilon: float = Default(0.00001),
    use_cntk_engine: bool = Default(False),
    disable_regularization: bool = Default(False),
    name: str = "",
) -> Function:
    """Normalizes with the minibatch's statistics in training, and with running statistics otherwise.

    Args:
        map_rank: 1 for statistics of each channel, as after a convolution; None for statistics of each element.
        init_scale: The initial `scale`.
        normalization_time_constant: The time constant of the running statistics, in samples. 0 keeps only the latest
            minibatch, and a negative value the mean of all.
        blend_time_constant: The weight of the running statistics in training, as a number of samples.
        epsilon: Added to the variance before the square root.
        use_cntk_engine: Selects an implementation in CNTK. It is stored in model files and has no effect here.
        disable_regularization: Whether learners exempt `scale` and `bias` from L1 and L2 regularization.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function whose output has the shape and dynamic axes of its input. It has the parameters `scale` and `bias`.

    Example:
        >>> C.layers.BatchNormalization(map_rank=1)(C.input_variable((3, 8, 8))).scale.shape
        (3,)
    """
    if map_rank not in (None, 1):
        raise NotImplementedError(f"map_rank is 1, for statistics by channel, or None, by element; got {map_rank}")
    # Half precision cannot hold the count, nor the small steps of the running statistics.
    dtype = np.promote_types(get_default_override(None, dtype=Default(np.float32)), np.float32)
    scale = Parameter(InferredDimension, init_scale, dtype, name="scale")
    bias = Parameter(InferredDimension, 0, dtype, name="bias")
    mean = Constant(0, InferredDimension, dtype, name="aggregate_mean")
    variance = Constant(0, InferredDimension, dtype, name="aggregate_variance")
    count = Constant(0, (), dtype, name="aggregate_count")

    @BlockFunction("BatchNormalization", name)
    def normalize(x: Any) -> Any:
        return ops.batch_normalization(
            x,
            scale,
            bias,
            mean,
            variance,
            spatial=map_rank == 1,
            normalization_time_constant=normalization_time_constant,
            blend_time_constant=blend_time_constant,
            epsilon=epsilon,
            use_cudnn_engine=not use_cntk_engine,
            disable_regularization=disable_regularization,
            running_count=count,
        )

    return normalize


@layer
def LayerNormalization(
    initial_scale: InitializerLike = 1,
    initial_bias: InitializerLike = 0,
    epsilon: float = Default(0.00001),
    name: str = "",
    *,
    epsilon_in_variance: bool = Default(False),
) -> Function:
    """(x - mean) / (deviation + epsilon) * scale + bias, with the statistics of all elements of one sample.

    Args:
        initial_scale: The initial `scale`.
        initial_bias: The initial `bias`.
        epsilon: Added to the standard deviation.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.
        epsilon_in_variance: Whether to divide by `sqrt(variance + epsilon)` instead, as PyTorch, Keras and ONNX do.

    Returns:
        A function whose output has the shape and dynamic axes of its input. It has the parameters `scale` and `bias`.

    Example:
        >>> C.layers.LayerNormalization(epsilon=0)(C.input_variable(2)).eval([[1, 5]])
        array([[-1.,  1.]], dtype=float32)
    """
    scale = Parameter(InferredDimension, initial_scale, name="scale")
    bias = Parameter(InferredDimension, initial_bias, name="bias")

    @BlockFunction("LayerNormalization", name)
    def normalize(x: Any) -> Any:
        centred = x - ops.reduce_mean(x)
        variance = ops.reduce_mean(centred * centred)
        if epsilon_in_variance:
            return centred / compute_deviation(variance + epsilon, scale.dtype) * scale + bias
        return centred / (compute_deviation(variance, scale.dtype) + epsilon) * scale + bias

    return normalize


@layer
def RMSNormalization(epsilon: float = Default(1e-6), name: str = "") -> Function:
    """Divides each vector along the last axis by its root mean square, then multiplies by a learned scale.

    Args:
        epsilon: Added to the mean square before the square root.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[..., size]` to `[..., size]` with the same dynamic axes. It has a parameter `scale` of shape
        `(size,)`, which starts at 1.

    Example:
        >>> C.layers.RMSNormalization(epsilon=0)(C.input_variable(2)).eval([[1, 7]])
        array([[0.2, 1.4]], dtype=float32)
    """
    scale = Parameter(InferredDimension, 1, name="scale")

    @BlockFunction("RMSNormalization", name)
    def normalize(x: Any) -> Any:
        return x / compute_deviation(ops.reduce_mean(x * x, axis=-1) + epsilon, scale.dtype) * scale

    return normalize


@layer
def GroupNormalization(num_groups: int, epsilon: float = Default(0.00001), name: str = "") -> Function:
    """Normalizes each group of channels of one sample, then scales and shifts each channel.

    Args:
        num_groups: The number of groups. It must divide the number of channels; if equal, each channel is a group.
        epsilon: Added to the variance before the square root.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[channels, *sizes]` to the same shape and dynamic axes; each step of a sequence is a sample. It
        has the parameters `scale` and `bias`, of shape `(channels,)`, which start at 1 and 0.

    Example:
        >>> C.layers.GroupNormalization(2, epsilon=0)(C.input_variable(4)).eval([[1, 5, 30, 10]])
        array([[-1.,  1.,  1., -1.]], dtype=float32)
    """
    if not isinstance(num_groups, numbers.Integral) or num_groups < 1:
        raise ValueError(f"GroupNormalization: num_groups must be a positive integer, got {num_groups!r}")
    scale = Parameter(InferredDimension, 1, name="scale")
    bias = Parameter(InferredDimension, 0, name="bias")

    @BlockFunction("GroupNormalization", name)
    def normalize(x: Any) -> Any:
        groups = ops.reshape(x, (num_groups, -1))
        mean = ops.reduce_mean(groups, axis=1)
        deviation = compute_deviation(ops.reduce_mean(ops.square(groups - mean), axis=1) + epsilon, scale.dtype)
        # The rank of `x` is not known yet. With the channels last, broadcasting suits any rank.
        channels = ops.reshape(ops.swapaxes(x, 0, -1), (num_groups, -1), begin_axis=-1)
        normalized = ops.reshape((channels - mean) / deviation, -1, begin_axis=-2)
        return ops.swapaxes(normalized * scale + bias, 0, -1)

    return normalize
