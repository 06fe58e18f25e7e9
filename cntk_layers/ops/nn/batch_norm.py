"""Batch normalisation."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import InferredDimension, Shape, Type
from cntk_layers.graph.variable import Constant, StoredVariable, Variable, as_variable
from cntk_layers.ragged import Context, Rows


def _count_statistics(x: Shape, spatial: bool) -> int:
    sizes = x[:1] if spatial else x
    return math.prod(sizes) if min(sizes, default=1) > 0 else InferredDimension


def _resolve_shapes(x: Shape, *others: Shape, spatial: bool, **_: Any) -> list[Shape]:
    return [x, *((_count_statistics(x, spatial),) if shape == (InferredDimension,) else shape for shape in others)]


def _infer_shape(x: Shape, *others: Shape, spatial: bool, **_: Any) -> Shape:
    size = _count_statistics(x, spatial)
    for role, shape in zip(("scale", "bias", "running mean", "running variance"), others, strict=False):
        if size > 0 and min(shape, default=1) > 0 and math.prod(shape) != size:
            each = "channel" if spatial else "element"
            raise ValueError(
                f"the {role} has shape {shape}, but an input of shape {x} needs {size}: one for each {each}"
            )
    return x


def _infer_axes(x: Type, *others: Type, **_: Any) -> Any:
    if any(other.axes for other in others):
        raise ValueError("the scale, the bias and the running statistics cannot have dynamic axes")
    return x.axes


def is_frozen(operands: list[Variable], *, constant_scale: bool = False, **_: Any) -> bool:
    """Whether `clone('freeze')` has turned the scale and the bias into constants."""
    return operands[1].is_constant and operands[2].is_constant and not constant_scale


def find_unregularized_parameters(steps: Iterable[Any]) -> set[Variable]:
    """The parameters that `disable_regularization` exempts, among the operands of a flat graph's steps."""
    exempt = (step for step in steps if step.attributes.get("disable_regularization"))
    return {variable for step in exempt for variable in step.inputs[1:3] if variable.is_parameter}


def _compute_batch_weight(samples: jax.Array, count: jax.Array, time_constant: float) -> jax.Array:
    """The weight of this minibatch in the new running statistics."""
    if time_constant < 0:
        return samples / jnp.maximum(samples + count, 1)
    return jnp.where(count == 0, 1, -jnp.expm1(-samples / time_constant) if time_constant else 1)


def track_statistics(
    context: Context, batch: tuple[Any, Any], running: list[Any], samples: Any, values: Any, **options: Any
) -> tuple[jax.Array, jax.Array]:
    """Update the running statistics with a minibatch's mean and variance. Returns those to normalise with."""
    (mean, variance), statistics_variables = batch, context.operands[3:6]
    # A layer that is applied twice in one graph continues from its first update.
    earlier = [
        context.latest(variable) if isinstance(variable, StoredVariable) else None for variable in statistics_variables
    ]
    old_mean, old_variance, count = (
        stored if newer is None else newer.reshape(stored.shape) for stored, newer in zip(running, earlier, strict=True)
    )
    samples, values = jnp.asarray(samples, mean.dtype), jnp.asarray(values, mean.dtype)
    weight = _compute_batch_weight(samples, count, options["normalization_time_constant"])
    unbiased = variance * values / jnp.maximum(values - 1, 1)
    new_mean = jnp.where(values > 0, old_mean + weight * (mean - old_mean), old_mean)
    new_variance = jnp.where(values > 1, old_variance + weight * (unbiased - old_variance), old_variance)
    for variable, value in zip(statistics_variables, (new_mean, new_variance, count + samples), strict=True):
        if isinstance(variable, StoredVariable):
            context.update(variable, value)
    blend = options["blend_time_constant"]
    if not blend:
        return mean, variance
    running_weight = jnp.where(count == 0, 0, 1 if math.isinf(blend) else blend / (blend + samples))
    return mean + running_weight * (old_mean - mean), variance + running_weight * (old_variance - variance)


@cross_op(
    "BatchNormalization",
    shape=_infer_shape,
    couples_items=True,
    resolve=_resolve_shapes,
    axes=_infer_axes,
    dtype=lambda x, *_, **__: x.dtype,
)
def BATCH_NORMALIZATION(context: Context, x: Rows, *others: Rows, spatial: bool, **options: Any) -> Rows:
    layout, dtype = x.layout, jnp.promote_types(x.data.dtype, np.float32)
    rows = (x.data if layout else x.data[None]).astype(dtype)
    data = rows.reshape(len(rows), _count_statistics(x.shape, spatial), -1)
    scale, bias, mean, variance, count = (other.data.astype(dtype).reshape(-1, 1) for other in others)
    if context.training and not is_frozen(context.operands, **options):
        samples = layout.count if layout else 1
        values = samples * jnp.asarray(data.shape[2], dtype)

        def average(terms: jax.Array) -> jax.Array:
            return (layout.mask_padding(terms) if layout else terms).sum((0, 2))[:, None] / jnp.maximum(values, 1)

        batch_mean = average(data)
        batch = batch_mean, average(jnp.square(data - batch_mean))
        mean, variance = track_statistics(context, batch, [mean, variance, count], samples, values, **options)
    result = (data - mean) * (scale * jax.lax.rsqrt(variance + options["epsilon"])) + bias
    return Rows(result.reshape(x.data.shape).astype(x.data.dtype), layout)


def batch_normalization(
    operand: OperandLike,
    scale: OperandLike,
    bias: OperandLike,
    running_mean: OperandLike,
    running_inv_std: OperandLike,
    spatial: bool,
    normalization_time_constant: float = 5000,
    blend_time_constant: float = 0,
    epsilon: float = 0.00001,
    use_cudnn_engine: bool = False,
    disable_regularization: bool = False,
    name: str = "",
    running_count: OperandLike | None = None,
) -> Function:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, for each channel if `spatial`, else for each element.

    Training uses the minibatch's statistics, and moves the running ones towards them. Inference uses the running
    statistics alone.

    Args:
        operand: A tensor of any shape; with `spatial`, its first axis holds the channels.
        scale: One factor for each channel or element, without dynamic axes.
        bias: One offset for each channel or element, without dynamic axes.
        running_mean: A constant or parameter of the size of `scale`, which training overwrites.
        running_inv_std: As `running_mean`, for the variance, despite its name.
        spatial: Whether all positions of a channel share their statistics, as after a convolution.
        normalization_time_constant: The time constant of the running statistics, in samples. 0 keeps only the latest
            minibatch, and a negative one the mean of all.
        blend_time_constant: Training mixes the running statistics in, as if they were this many samples.
        epsilon: Added to the variance before the square root; at least 0.
        use_cudnn_engine: Stored in model files for CNTK; it has no effect here.
        disable_regularization: Whether learners exempt `scale` and `bias` from L1 and L2 penalties.
        name: The name of the new node.
        running_count: A scalar constant that counts the samples seen in training. By default, a new one that starts at
            0.

    Returns:
        A tensor with the shape and dynamic axes of `operand`.

    Example:
        >>> x = C.input_variable(2)
        >>> C.batch_normalization(x, [1, 1], [0, 10], [1, 1], [4, 4], spatial=False, epsilon=0).eval([[3, 5]])
        array([[ 1., 12.]], dtype=float32)
    """
    if epsilon < 0 or blend_time_constant < 0:
        raise ValueError(f"epsilon and blend_time_constant cannot be negative, got {epsilon} and {blend_time_constant}")
    scale, bias = as_variable(scale), as_variable(bias)
    statistics = (running_mean, running_inv_std, 0 if running_count is None else running_count)
    return apply(
        BATCH_NORMALIZATION,
        operand,
        scale,
        bias,
        *(Constant(cast(float, statistic)) if np.isscalar(statistic) else statistic for statistic in statistics),
        name=name,
        spatial=bool(spatial),
        normalization_time_constant=float(normalization_time_constant),
        blend_time_constant=float(blend_time_constant),
        epsilon=float(epsilon),
        use_cudnn_engine=bool(use_cudnn_engine),
        disable_regularization=bool(disable_regularization),
        # Constants that were given as such are no sign of freezing.
        **({"constant_scale": True} if scale.is_constant and bias.is_constant else {}),
    )
