"""Packs weights for the CPU kernels once, rather than in every call of `eval`.

The packing kernels that depend only on stored variables are moved from a traced program to an executable of their own.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from cntk_layers.backends.cpu.backend import is_packing

type ArrayFunction = Callable[..., list[jax.Array]]

# Separate packing slows a call that gets new weights. After this many in a row, that has cost as much as a compilation.
MAX_CONSECUTIVE_CHANGES = 500


class Packing(NamedTuple):
    #: (*stored arrays) -> packed arrays
    compute: ArrayFunction
    #: A digest of the computation of each packed array. Capacities share the arrays of equal keys.
    keys: list[str]


class SplitProgram(NamedTuple):
    packing: Packing
    #: (*packed arrays, *stored arrays, *leaves of the batch) -> leaves of the result
    compute: ArrayFunction
    result_tree: jax.tree_util.PyTreeDef


def split_program(
    traced: jax.stages.Traced, stored_count: int, compile_function: Callable[[ArrayFunction], ArrayFunction]
) -> SplitProgram | None:
    """Split a function whose first `stored_count` arguments are stored arrays. Return None if it packs none of them."""
    jaxpr, constants = traced.jaxpr.jaxpr, traced.jaxpr.consts
    stored = jaxpr.invars[:stored_count]
    keys: dict[Var, str] = {variable: f"stored {index}" for index, variable in enumerate(stored)}
    invariant_equations: list[JaxprEqn] = []
    other_equations: list[JaxprEqn] = []
    packed: list[Var] = []
    for equation in jaxpr.eqns:
        is_invariant = not equation.effects and all(isinstance(x, Literal) or x in keys for x in equation.invars)
        if is_invariant:
            operands = [repr(x.val) if isinstance(x, Literal) else keys[x] for x in equation.invars]
            digest = hashlib.sha256(repr((equation.primitive, equation.params, operands)).encode()).hexdigest()
            keys.update((variable, f"{digest} {index}") for index, variable in enumerate(equation.outvars))
            invariant_equations.append(equation)
        if is_invariant and is_packing(equation):
            packed.append(equation.outvars[0])
        else:
            other_equations.append(equation)
    if not packed:
        return None

    # JAX removes the equations that neither part needs.
    def compile_part(name: str, inputs: Sequence[Var], equations: list[JaxprEqn], outputs: Sequence) -> ArrayFunction:
        part = Jaxpr((), inputs, outputs, equations, jaxpr.effects, jaxpr.debug_info.with_unknown_names())
        leading = constants if equations is other_equations else ()

        def evaluate(*arrays: jax.Array) -> list[jax.Array]:
            return jax.core.eval_jaxpr(part, (), *leading, *arrays)

        evaluate.__name__ = name
        return compile_function(evaluate)

    packing = Packing(compile_part("pack_weights", stored, invariant_equations, packed), [keys[x] for x in packed])
    inputs = [*jaxpr.constvars, *packed, *jaxpr.invars]
    return SplitProgram(packing, compile_part(traced.fun_name, inputs, other_equations, jaxpr.outvars), traced.out_tree)


def compute_signature(tree: object) -> tuple[list[jax.Array], Hashable]:
    """Return the leaves of a pytree of arrays, and what a trace with them depends on."""
    leaves, structure = jax.tree_util.tree_flatten(tree)
    return leaves, (structure, jax.default_matmul_precision.value, *[(leaf.shape, leaf.dtype) for leaf in leaves])


class PackedWeights:
    """The packed arrays of one model's current weights.

    Arrays are immutable, so every change of a variable replaces its array, which invalidates this cache.
    """

    def __init__(self) -> None:
        self._change_count = 0
        self.clear()

    def clear(self) -> None:
        # Both are replaced at once, so that no thread pairs packed arrays with other weights than their sources.
        self._state: tuple[list[weakref.ref[jax.Array]], dict[str, jax.Array]] = [], {}

    def get_arrays(self, packing: Packing, stored_arrays: Sequence[jax.Array]) -> list[jax.Array] | None:
        """Return None while the weights change before every call, as when training and `eval` alternate."""
        sources, arrays = self._state
        if sources and all(source() is array for source, array in zip(sources, stored_arrays, strict=True)):
            self._change_count = 0
        else:
            _, arrays = self._state = list(map(weakref.ref, stored_arrays)), {}
            self._change_count += 1
            if self._change_count > MAX_CONSECUTIVE_CHANGES:
                return None
        try:
            return [arrays[key] for key in packing.keys]
        except KeyError:
            return list(map(arrays.setdefault, packing.keys, packing.compute(*stored_arrays)))
