"""Nonlinearities."""

from __future__ import annotations

import math
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.ops.arithmetic import element_divide, element_select, element_times, log_add_exp, plus
from cntk_layers.ops.comparisons import element_max, element_min, less
from cntk_layers.ops.composing import block
from cntk_layers.ops.elementary import abs, compute_erf
from cntk_layers.ops.rules import elementwise


@jax.custom_jvp
def _straight_through(x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, 1, -1).astype(x.dtype)


_straight_through.defjvps(lambda tangent, _, x: jnp.where(jnp.abs(x) <= 1, tangent, 0))


def _compute_gelu(x: jax.Array, *, approximate: bool) -> jax.Array:
    # JAX's exact form calls erfc, which costs more than erf.
    return jax.nn.gelu(x, approximate=True) if approximate else 0.5 * x * (1 + compute_erf(x * math.sqrt(0.5)))


SIGMOID = elementwise("StableSigmoid", jax.lax.logistic)
TANH = elementwise("Tanh", jnp.tanh)
RELU = elementwise("ReLU", jax.nn.relu)
ELU = elementwise("ELU", jax.nn.elu)
GELU = elementwise("Gelu", _compute_gelu)
STRAIGHT_THROUGH = elementwise("StraightThrough", _straight_through)


def sigmoid(x: OperandLike, name: str = "") -> Function:
    """The logistic function, 1 / (1 + exp(-x)).

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.sigmoid([0]).eval()
        array([0.5], dtype=float32)
    """
    return apply(SIGMOID, x, name=name)


def tanh(x: OperandLike, name: str = "") -> Function:
    """The hyperbolic tangent.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.tanh([0, 100]).eval()
        array([0., 1.], dtype=float32)
    """
    return apply(TANH, x, name=name)


def relu(x: OperandLike, name: str = "") -> Function:
    """Negative elements become zero.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.relu([-1, 2]).eval()
        array([0., 2.], dtype=float32)
    """
    return apply(RELU, x, name=name)


def _scale_negative_elements(alpha: Any, x: Any, below_zero: Any) -> Function:
    return element_select(less(x, 0), element_times(alpha, below_zero), x)


def leaky_relu(x: OperandLike, alpha: float = 0.01, name: str = "") -> Function:
    """Negative elements are multiplied by `alpha`.

    Args:
        x: A tensor of any shape.
        alpha: The slope for negative elements.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.leaky_relu([-1, 2], 0.5).eval()
        array([-0.5,  2. ], dtype=float32)
    """
    return block("LeakyReLU", lambda a: _scale_negative_elements(float(alpha), a, a), x, name=name, alpha=float(alpha))


def param_relu(alpha: OperandLike, x: OperandLike, name: str = "") -> Function:
    """Negative elements are multiplied by `alpha`, which may be a parameter.

    Args:
        alpha: The slopes for negative elements; broadcast against `x`.
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the broadcast shape and dynamic axes of `x` and `alpha`.

    Example:
        >>> C.param_relu([0.5, 0.25], [-1, -1]).eval()
        array([-0.5 , -0.25], dtype=float32)
    """
    return block("PReLU", lambda a, slope: _scale_negative_elements(slope, a, a), x, alpha, name=name)


def elu(x: OperandLike, alpha: float = 1.0, name: str = "") -> Function:
    """Negative elements become alpha * (exp(x) - 1).

    Args:
        x: A tensor of any shape.
        alpha: The result tends to `-alpha` for large negative elements.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.elu([-1, 2]).eval().round(3)
        array([-0.632,  2.   ], dtype=float32)
    """

    def build_formula(a: Any) -> Function:
        return apply(ELU, a) if alpha == 1 else _scale_negative_elements(float(alpha), a, apply(ELU, a))

    return block("ELU", build_formula, x, name=name, alpha=float(alpha))


def selu(
    x: OperandLike, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772, name: str = ""
) -> Function:
    """`scale` times `elu`. The defaults keep a layer's mean at 0 and its variance at 1.

    Args:
        x: A tensor of any shape.
        scale: Multiplies every element of the result.
        alpha: The result tends to `-scale * alpha` for large negative elements.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.selu([-1, 2]).eval().round(3)
        array([-1.111,  2.101], dtype=float32)
    """

    def build_formula(a: Any) -> Function:
        return element_times(float(scale), _scale_negative_elements(float(alpha), a, apply(ELU, a)))

    return block("SELU", build_formula, x, name=name, gamma=float(scale), alpha=float(alpha))


def gelu(x: OperandLike, approximate: bool | Literal["none", "tanh"] = False, name: str = "") -> Function:
    """The Gaussian error linear unit: x times the standard normal distribution function of x.

    Args:
        x: A tensor of any shape.
        approximate: Whether to use the tanh approximation, as GPT-2 does. It differs by less than 0.0005.
            PyTorch's "tanh" means True, and its "none" False.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.gelu([-1, 2]).eval().round(3)
        array([-0.159,  1.954], dtype=float32)
    """
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(f"gelu: approximate must be True, False, 'tanh' or 'none', got {approximate!r}")
    return apply(GELU, x, approximate=approximate in (True, "tanh"), name=name)


def silu(x: OperandLike, name: str = "") -> Function:
    """The sigmoid linear unit, x * sigmoid(x), also known as swish.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.silu([-1, 2]).eval().round(3)
        array([-0.269,  1.762], dtype=float32)
    """
    return block("SiLU", lambda a: element_times(a, sigmoid(a)), x, name=name)


def softplus(x: OperandLike, steepness: float = 1, name: str = "") -> Function:
    """log(1 + exp(steepness * x)) / steepness, which nears `relu` as it gets steeper.

    Args:
        x: A tensor of any shape.
        steepness: The result exceeds `relu(x)` by at most log(2) / steepness, if this is positive.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.softplus([0, 100]).eval().round(3)
        array([  0.693, 100.   ], dtype=float32)
    """
    if steepness == 1:
        return block("Softplus", lambda a: log_add_exp(a, 0), x, name=name)
    return block("softplus", lambda a: element_divide(softplus(element_times(steepness, a)), steepness), x, name=name)


def softsign(x: OperandLike, steepness: float = 1, name: str = "") -> Function:
    """x / (1 + |x|), which lies between -1 and 1.

    Args:
        x: A tensor of any shape.
        steepness: Has no effect, as in CNTK, so any value but 1 gets a warning.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.softsign([-1, 3]).eval()
        array([-0.5 ,  0.75], dtype=float32)
    """
    if steepness != 1:
        warnings.warn("steepness has no effect on softsign, as in CNTK 2.7; scale the operand instead", stacklevel=2)
    return block("Softsign", lambda a: element_divide(a, plus(abs(a), 1)), x, name=name)


def hard_sigmoid(x: OperandLike, alpha: float, beta: float, name: str = "") -> Function:
    """alpha * x + beta, clipped to the range from 0 to 1.

    Args:
        x: A tensor of any shape.
        alpha: The slope of the linear segment.
        beta: The value at 0, before clipping.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.hard_sigmoid([-9, 0, 9], 0.2, 0.5).eval()
        array([0. , 0.5, 1. ], dtype=float32)
    """

    def build_formula(a: Any) -> Function:
        return element_max(element_min(plus(element_times(float(alpha), a), float(beta)), 1), 0)

    return block("HardSigmoid", build_formula, x, name=name, alpha=float(alpha), beta=float(beta))


def straight_through_impl(x: OperandLike, name: str = "") -> Function:
    """1 where `x` is positive, else -1. The gradient passes unchanged where |x| is at most 1.

    Args:
        x: A tensor of any shape.
        name: The name of the new node.

    Returns:
        A tensor with the shape and dynamic axes of `x`.

    Example:
        >>> C.straight_through_impl([-3, 0.5]).eval()
        array([-1.,  1.], dtype=float32)
    """
    return apply(STRAIGHT_THROUGH, x, name=name)
