"""Finds the elementwise rule that an optimiser applies to each parameter, so that a `FactoredGradient` can apply it.

An optax optimiser is one function of all parameters. In its jaxpr, most optimisers compute some scalars, such as a bias
correction or a global norm, and then treat each element of each parameter and its state alike.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from cntk_layers.learners.compiled import LearnerArrays, densify_gradient
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.interpreters.partial_eval import dce_jaxpr

from cntk_layers.ragged import FactoredGradient, Gradient

_ELEMENTWISE_PRIMITIVES = frozenset(
    "abs add and convert_element_type copy div eq exp ge gt integer_pow is_finite le log lt max min mul ne neg not or "
    "pow rsqrt select_n sign sqrt square sub".split()
)


class _Step(NamedTuple):
    """An elementwise primitive of earlier values, or with None the broadcast of a scalar."""

    primitive: Primitive | None
    parameters: tuple[tuple[str, Hashable], ...]
    operands: tuple[Hashable, ...]


@dataclasses.dataclass(eq=False)
class _Node:
    """The result of a step whose operands are `_Expression`s. It is compared by identity, which takes no recursion."""

    step: _Step


class _Constant(NamedTuple):
    value: float
    dtype: jnp.dtype


type _Atom = Var | Literal
#: A variable is a scalar, an argument, or the result of an equation that is not elementwise.
type _Expression = _Node | _Constant | Var


class _Rule(NamedTuple):
    """An integer operand is an index into the gradient, the tensors, and then the results of the steps."""

    steps: tuple[_Step, ...]
    results: tuple[Hashable, ...]

    def list_scalars(self) -> list[Var]:
        operands = (*self.results, *(operand for step in self.steps for operand in step.operands))
        return [operand for operand in operands if isinstance(operand, Var)]

    def apply_to_tensors(self, scalars: Mapping[Var, jax.Array], *tensors: jax.Array) -> list[jax.Array]:
        values = list(tensors)

        def read_operand(operand: Hashable) -> jax.Array:
            if isinstance(operand, _Constant):
                return jnp.asarray(*operand)
            return values[operand] if isinstance(operand, int) else scalars[operand]  # type: ignore[index]

        for primitive, parameters, operands in self.steps:
            arrays = list(map(read_operand, operands))
            result = primitive.bind(*arrays, **dict(parameters)) if primitive else jnp.full(tensors[0].shape, arrays[0])
            values.append(result)
        return list(map(read_operand, self.results))


def _inline_calls(jaxpr: Jaxpr, arguments: Sequence[_Atom], equations: list[JaxprEqn]) -> list[_Atom]:
    """Append the equations of `jaxpr` and of the jitted functions that it calls. Return its results."""
    renamed = dict(zip(jaxpr.invars, arguments, strict=True))

    def rename_atoms(atoms: Sequence[_Atom]) -> list[_Atom]:
        return [renamed.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    for equation in jaxpr.eqns:
        operands = rename_atoms(equation.invars)
        if equation.primitive.name == "jit" and not equation.params["jaxpr"].constvars:
            results = _inline_calls(equation.params["jaxpr"], operands, equations)
        else:
            equations.append(equation.replace(invars=operands, outvars=[Var(each.aval) for each in equation.outvars]))
            results = list(equations[-1].outvars)
        renamed.update(zip(equation.outvars, results, strict=True))
    return rename_atoms(jaxpr.outvars)


def _build_expressions(jaxpr: Jaxpr) -> list[_Expression]:
    """Return an expression for each result."""
    expressions: dict[Var, _Expression] = {}
    scalars: dict[_Step, Var] = {}

    def read_atom(atom: _Atom) -> _Expression:
        if isinstance(atom, Var):
            return expressions.get(atom, atom)
        return (
            Var(atom.aval) if _get_type(atom).shape else _Constant(np.asarray(atom.val).item(), _get_type(atom).dtype)
        )

    for equation in jaxpr.eqns:
        if step := _describe_step(equation, tuple(map(read_atom, equation.invars))):
            (result,) = equation.outvars
            # Optimisers repeat a scalar's computation for each parameter. Equal scalars make their rules equal.
            expressions[result] = _Node(step) if _get_type(result).shape else scalars.setdefault(step, result)
    return list(map(read_atom, jaxpr.outvars))


def _get_type(atom: _Atom) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, atom.aval)


def _describe_step(equation: JaxprEqn, operands: tuple[_Expression, ...]) -> _Step | None:
    shapes = {_get_type(atom).shape for atom in equation.invars} - {()}
    if equation.primitive is jax.lax.broadcast_in_dim_p and not shapes and _get_type(equation.outvars[0]).shape:
        return _Step(None, (), operands)
    if equation.primitive.name in _ELEMENTWISE_PRIMITIVES and len(shapes) <= 1:
        return _Step(equation.primitive, tuple(equation.params.items()), operands)
    return None


def _extract_rule(
    gradient: Var, parameter: Var, new_values: Mapping[Var, _Expression]
) -> tuple[_Rule, list[Var]] | None:
    """Return the rule of `parameter`, and its tensors: itself and the state that it reads. None if it has none."""
    tensors, nodes = [parameter], dict[_Node, None]()

    def visit_expression(expression: Hashable) -> bool:
        if isinstance(expression, _Node) and expression not in nodes:
            if not all(map(visit_expression, expression.step.operands)):
                return False
            nodes[expression] = None
        elif isinstance(expression, Var) and _get_type(expression).shape and expression not in (gradient, *tensors):
            tensors.append(expression)
            return expression in new_values and _get_type(expression).shape == _get_type(parameter).shape
        return True

    # The list grows while it is iterated.
    if not all(visit_expression(new_values[tensor]) for tensor in tensors):
        return None
    index_of: dict[Hashable, int] = {value: index for index, value in enumerate((gradient, *tensors, *nodes))}
    steps = tuple(each.step._replace(operands=tuple(index_of.get(x, x) for x in each.step.operands)) for each in nodes)
    return _Rule(steps, tuple(index_of[new_values[tensor]] for tensor in tensors)), tensors


def apply_optimizer(
    update: Callable[[list[jax.Array], LearnerArrays], LearnerArrays],
    gradients: Sequence[Gradient],
    arrays: LearnerArrays,
) -> LearnerArrays:
    """Return `update(dense gradients, arrays)`, in which each `FactoredGradient` applies its own rule if it has one."""
    values = arrays.parameter_values
    factored = {index: x for index, x in enumerate(gradients) if isinstance(x, FactoredGradient) and values[index].ndim}
    if not factored:
        return update(list(map(densify_gradient, gradients, values)), arrays)
    jaxpr, result_specs = jax.make_jaxpr(update, return_shape=True)(list(values), arrays)
    equations: list[JaxprEqn] = []
    jaxpr = jaxpr.replace(outvars=_inline_calls(jaxpr, jaxpr.invars, equations), eqns=equations)
    gradient_variables, leaf_variables = jaxpr.invars[: len(values)], jaxpr.invars[len(values) :]
    new_values = dict(zip(leaf_variables, _build_expressions(jaxpr), strict=True))

    rules: dict[int, tuple[_Rule, list[Var]]] = {}
    for index in factored:
        parameter = leaf_variables[index]
        if parameter in new_values and (found := _extract_rule(gradient_variables[index], parameter, new_values)):
            rules[index] = found
            for tensor in found[1]:
                del new_values[tensor]

    # What remains are the scalars of the rules, and the arrays that no rule updates.
    scalars = list(dict.fromkeys(scalar for rule, _ in rules.values() for scalar in rule.list_scalars()))
    outputs = [*scalars, *(new for old, new in zip(leaf_variables, jaxpr.outvars, strict=True) if old in new_values)]
    remainder, is_read = dce_jaxpr(jaxpr.replace(outvars=outputs), [True] * len(outputs))
    array_of = dict(zip(leaf_variables, jax.tree.leaves(arrays), strict=True))
    for index, variable in enumerate(gradient_variables):
        if is_read[index] and index in rules:
            factored[index] = factored[index].store()
        if is_read[index]:
            array_of[variable] = densify_gradient(factored.get(index, gradients[index]), values[index])
    operands = [array_of[variable] for variable, flag in zip(jaxpr.invars, is_read, strict=True) if flag]
    computed = jax.core.eval_jaxpr(remainder, jaxpr.consts, *operands)
    scalar_values = dict(zip(scalars, computed, strict=False))
    results = dict(zip(new_values, computed[len(scalars) :], strict=True))
    bind_rule = functools.cache(lambda rule: functools.partial(rule.apply_to_tensors, scalar_values))
    for index, (rule, tensors) in rules.items():
        new_tensors = factored[index].apply_update(bind_rule(rule), [array_of[tensor] for tensor in tensors])
        results.update(zip(tensors, new_tensors, strict=True))
    return jax.tree.unflatten(jax.tree.structure(result_specs), [results[variable] for variable in leaf_variables])
