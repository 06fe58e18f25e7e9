"""Random values, drawn afresh at every evaluation. Programs know this module as `cntk.random`."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import Rule
from cntk_layers.graph.options import default_override_or, get_default_override
from cntk_layers.graph.seeds import SentinelValueForAutoSelectRandomSeed as auto_select
from cntk_layers.graph.type_aliases import DTypeLike, OperandLike, ShapeLike
from cntk_layers.graph.types import Shape, as_dtype, as_shape
from cntk_layers.ops.fills import define_fill_op
from cntk_layers.ops.stochastic import make_random_attributes

__all__ = [
    "auto_select",
    "bernoulli",
    "bernoulli_like",
    "gumbel",
    "gumbel_like",
    "normal",
    "normal_like",
    "uniform",
    "uniform_like",
]

_FLOAT32 = default_override_or(np.float32)

_SAMPLERS: dict[str, Rule] = {
    "uniform": lambda key, shape, dtype, low, high: jax.random.uniform(key, shape, dtype, low, high),
    "normal": lambda key, shape, dtype, mean, scale: mean + scale * jax.random.normal(key, shape, dtype),
    "gumbel": lambda key, shape, dtype, loc, scale: loc + scale * jax.random.gumbel(key, shape, dtype),
    "bernoulli": lambda key, shape, dtype, mean: jax.random.bernoulli(key, mean, shape).astype(dtype),
}


def _draw_samples(
    shape: Shape, dtype: Any, *, key: jax.Array, random_distribution_type: str, random_distribution_args: Any, **_: Any
) -> jax.Array:
    return _SAMPLERS[random_distribution_type](key, shape, dtype, *random_distribution_args)


RANDOM_DISTRIBUTION = define_fill_op("RandomDistribution", _draw_samples, random=True)


def _define_distribution(kind: str, args: tuple[float, ...], seed: int) -> dict[str, Any]:
    if kind == "uniform" and not args[0] < args[1]:
        raise RuntimeError(f"uniform needs low below high, got {args[0]} and {args[1]}")
    if kind == "bernoulli" and not 0 <= args[0] <= 1:
        raise RuntimeError(f"the mean of bernoulli is a probability, got {args[0]}")
    if kind in ("normal", "gumbel") and not args[1] >= 0:
        raise RuntimeError(f"the scale of {kind} cannot be negative, got {args[1]}")
    return {
        "random_distribution_type": kind,
        "random_distribution_args": tuple(map(float, args)),
        **make_random_attributes(seed),
    }


def _sample_with_shape(kind: str, args: tuple[float, ...], shape: Any, dtype: Any, seed: int, name: str) -> Function:
    new_shape, new_data_type = as_shape(shape), as_dtype(get_default_override(None, dtype=dtype))
    if min(new_shape, default=0) < 0:
        raise ValueError(f"{kind} needs a known shape, got {new_shape}; use {kind}_like to follow a variable")
    attributes = _define_distribution(kind, args, seed)
    return apply(RANDOM_DISTRIBUTION, name=name, new_shape=new_shape, new_data_type=new_data_type, **attributes)


def _sample_like(kind: str, args: tuple[float, ...], x: Any, seed: int, name: str) -> Function:
    return apply(RANDOM_DISTRIBUTION, x, name=name, **_define_distribution(kind, args, seed))


def uniform(
    shape: ShapeLike,
    dtype: DTypeLike | default_override_or = _FLOAT32,
    low: float = 0.0,
    high: float = 1.0,
    seed: int = auto_select,
    name: str = "",
) -> Function:
    """Numbers spread evenly from `low` up to `high`. The whole minibatch shares one draw.

    Args:
        shape: The shape of the result, with no free or inferred dimension.
        dtype: The element type; float32 unless `default_options` sets another.
        low: The inclusive lower bound.
        high: The exclusive upper bound; above `low`.
        seed: Seeds the random numbers. By default, each node gets a different seed.
        name: The name of the new node.

    Returns:
        A tensor of shape `shape`, without dynamic axes.

    Example:
        >>> print(C.random.uniform(10000, low=2, high=4, seed=1).eval().mean().round(1))
        3.0
    """
    return _sample_with_shape("uniform", (low, high), shape, dtype, seed, name)


def uniform_like(
    x: OperandLike, low: float = 0.0, high: float = 1.0, seed: int = auto_select, name: str = ""
) -> Function:
    """As `uniform`, with a draw of its own for every element, item and step of `x`.

    Args:
        x: Supplies the shape, element type and dynamic axes. Its values are not used.
        low: The inclusive lower bound.
        high: The exclusive upper bound; above `low`.
        seed: Seeds the random numbers. By default, each node gets a different seed.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.random.uniform_like(C.input_variable(3)).eval(np.zeros((2, 3), np.float32)).shape
        (2, 3)
    """
    return _sample_like("uniform", (low, high), x, seed, name)


def normal(
    shape: ShapeLike,
    dtype: DTypeLike | default_override_or = _FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: int = auto_select,
    name: str = "",
) -> Function:
    """Normally distributed numbers, with standard deviation `scale`. The whole minibatch shares one draw.

    Args:
        shape: The shape of the result, with no free or inferred dimension.
        dtype: The element type; float32 unless `default_options` sets another.
        mean: The expected value of each element.
        scale: The standard deviation; at least 0.
        seed: Seeds the random numbers. By default, each node gets a different seed.
        name: The name of the new node.

    Returns:
        A tensor of shape `shape`, without dynamic axes.

    Example:
        >>> print(C.random.normal(10000, mean=5, seed=1).eval().mean().round(1))
        5.0
    """
    return _sample_with_shape("normal", (mean, scale), shape, dtype, seed, name)


def normal_like(
    x: OperandLike, mean: float = 0.0, scale: float = 1.0, seed: int = auto_select, name: str = ""
) -> Function:
    """As `normal`, with a draw of its own for every element, item and step of `x`.

    Args:
        x: Supplies the shape, element type and dynamic axes. Its values are not used.
        mean: The expected value of each element.
        scale: The standard deviation; at least 0.
        seed: Seeds the random numbers. By default, each node gets a different seed.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.random.normal_like(C.input_variable(3)).eval(np.zeros((2, 3), np.float32)).shape
        (2, 3)
    """
    return _sample_like("normal", (mean, scale), x, seed, name)


def gumbel(
    shape: ShapeLike,
    dtype: DTypeLike | default_override_or = _FLOAT32,
    loc: float = 0.0,
    scale: float = 1.0,
    seed: int = auto_select,
    name: str = "",
) -> Function:
    """Numbers from the Gumbel distribution. The whole minibatch shares one draw.

    Args:
        shape: The shape of the result, with no free or inferred dimension.
        dtype: The element type; float32 unless `default_options` sets another.
        loc: The mode of the distribution.
        scale: Multiplies a standard Gumbel variate; at least 0.
        seed: Seeds the random numbers. By default, each node gets a different seed.
        name: The name of the new node.

    Returns:
        A tensor of shape `shape`, without dynamic axes.

    Example:
        >>> print(C.random.gumbel(10000, loc=0.4, seed=1).eval().mean().round(1))
        1.0
    """
    return _sample_with_shape("gumbel", (loc, scale), shape, dtype, seed, name)


def gumbel_like(
    x: OperandLike, loc: float = 0.0, scale: float = 1.0, seed: int = auto_select, name: str = ""
) -> Function:
    """As `gumbel`, with a draw of its own for every element, item and step of `x`.

    Args:
        x: Supplies the shape, element type and dynamic axes. Its values are not used.
        loc: The mode of the distribution.
        scale: Multiplies a standard Gumbel variate; at least 0.
        seed: Seeds the random numbers. By default, each node gets a different seed.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.random.gumbel_like(C.input_variable(3)).eval(np.zeros((2, 3), np.float32)).shape
        (2, 3)
    """
    return _sample_like("gumbel", (loc, scale), x, seed, name)


def bernoulli(
    shape: ShapeLike,
    dtype: DTypeLike | default_override_or = _FLOAT32,
    mean: float = 0.5,
    seed: int = auto_select,
    name: str = "",
) -> Function:
    """1 with probability `mean`, else 0. The whole minibatch shares one draw.

    Args:
        shape: The shape of the result, with no free or inferred dimension.
        dtype: The element type; float32 unless `default_options` sets another.
        mean: The probability of a 1, from 0 to 1.
        seed: Seeds the random numbers. By default, each node gets a different seed.
        name: The name of the new node.

    Returns:
        A tensor of shape `shape`, without dynamic axes.

    Example:
        >>> print(C.random.bernoulli(10000, mean=0.2, seed=1).eval().mean().round(1))
        0.2
    """
    return _sample_with_shape("bernoulli", (mean,), shape, dtype, seed, name)


def bernoulli_like(x: OperandLike, mean: float = 0.5, seed: int = auto_select, name: str = "") -> Function:
    """As `bernoulli`, with a draw of its own for every element, item and step of `x`.

    Args:
        x: Supplies the shape, element type and dynamic axes. Its values are not used.
        mean: The probability of a 1, from 0 to 1.
        seed: Seeds the random numbers. By default, each node gets a different seed.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.random.bernoulli_like(C.input_variable(3)).eval(np.zeros((2, 3), np.float32)).shape
        (2, 3)
    """
    return _sample_like("bernoulli", (mean,), x, seed, name)
