"""Ops that users write: in Python, in JAX, or in a compiled library."""

from cntk_layers.ops.user.function import UserFunction, user_function
from cntk_layers.ops.user.jax_ops import jax_op
from cntk_layers.ops.user.native import native_user_function, register_native_user_function

__all__ = ["UserFunction", "jax_op", "native_user_function", "register_native_user_function", "user_function"]
