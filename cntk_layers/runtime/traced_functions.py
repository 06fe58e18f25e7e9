"""Compares functions by what they compute, so that closures that differ only in their floats share an executable."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var


@dataclasses.dataclass(frozen=True)
class FunctionStructure:
    """A traced function that takes its float literals as a first argument."""

    key: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    literal_dtypes: list[np.dtype] = dataclasses.field(compare=False)
    #: The result's pytree of `jax.ShapeDtypeStruct`.
    result_specs: Any = dataclasses.field(compare=False)

    def __call__(self, literals: jax.Array, *arguments: object) -> Any:
        scalars = [literals[index].astype(dtype) for index, dtype in enumerate(self.literal_dtypes)]
        results = jax.core.eval_jaxpr(self.jaxpr, self.jaxpr.consts, *jax.tree.leaves(arguments), *scalars)
        return jax.tree.unflatten(jax.tree.structure(self.result_specs), results)


class TracedFunction(NamedTuple):
    """`structure(literals, *arguments)` equals the function's result, for arguments of the traced types."""

    structure: FunctionStructure
    literals: np.ndarray


def trace_function(function: Callable[..., object], *arguments: object) -> TracedFunction:
    """Trace `function` for the shapes and dtypes of `arguments`, which are pytrees."""
    jaxpr, result_specs = jax.make_jaxpr(function, return_shape=True)(*arguments)
    variables: dict[Hashable, Var] = {}
    literals: list[np.ndarray] = []

    def extract_literal(atom: Var | Literal) -> Var | Literal:
        if not isinstance(atom, Literal) or not _is_float_scalar(_get_value(atom)):
            return atom
        if (key := _describe_literal(atom)) not in variables:
            variables[key] = Var(atom.aval)
            literals.append(_get_value(atom))
        return variables[key]

    def extract_literals(equation: JaxprEqn) -> JaxprEqn:
        # XLA replaces a power by cheaper operations if it knows the exponent.
        count = 1 if equation.primitive is jax.lax.pow_p else len(equation.invars)
        return equation.replace(invars=[*map(extract_literal, equation.invars[:count]), *equation.invars[count:]])

    equations = list(map(extract_literals, jaxpr.eqns))
    jaxpr = jaxpr.replace(invars=[*jaxpr.invars, *variables.values()], eqns=equations)
    key = jax.tree.structure((arguments, result_specs)), _describe_jaxpr(jaxpr)
    structure = FunctionStructure(key, jaxpr, [literal.dtype for literal in literals], result_specs)
    return TracedFunction(structure, np.array(literals, np.float64))


def _get_value(literal: Literal) -> np.ndarray:
    return np.asarray(literal.val, cast(jax.core.ShapedArray, literal.aval).dtype)


def _is_float_scalar(value: np.ndarray) -> bool:
    return not value.ndim and jnp.issubdtype(value.dtype, np.floating)


def _describe_literal(literal: Literal) -> Hashable:
    return literal.aval, _get_value(literal).tobytes()


def _describe_jaxpr(jaxpr: Jaxpr) -> Hashable:
    """Return a value that is equal only for jaxprs that compute the same."""
    indices: dict[Var, int] = {}

    def describe_atom(atom: Var | Literal) -> Hashable:
        if isinstance(atom, Literal):
            return _describe_literal(atom)
        return atom.aval, indices.setdefault(atom, len(indices))

    def describe_equation(equation: JaxprEqn) -> Hashable:
        parameters = _describe_value(list(equation.params.items()))
        return equation.primitive, parameters, *map(describe_atom, (*equation.invars, *equation.outvars))

    inputs = tuple(map(describe_atom, (*jaxpr.constvars, *jaxpr.invars)))
    equations = tuple(map(describe_equation, jaxpr.eqns))
    return _describe_value(jaxpr.consts), inputs, equations, tuple(map(describe_atom, jaxpr.outvars))


def _describe_value(value: object) -> Hashable:
    """An array, or another unhashable value, equals nothing."""
    if isinstance(value, Jaxpr):
        return _describe_jaxpr(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(_describe_value, value))
    return value if isinstance(value, Hashable) else object()
