"""Orders the updates of a training step after its whole backward pass, so that weights are updated in place.

Otherwise XLA's CPU compiler copies every donated weight first. It removes an `optimization_barrier` before it inserts
copies, and its own remedy, region analysis, has been seen to miscompile loops.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.matmul.dense import MatmulFactors
from cntk_layers.kernels.cpu.updates import StoredGradient
from cntk_layers.ragged import FactoredGradient


def add_update_barrier(
    gradients: Mapping[int, jax.Array | MatmulFactors], target: CpuTarget | None
) -> Mapping[int, jax.Array | FactoredGradient]:
    """Make each gradient depend on all. With a `target`, kernels apply the updates of float32 gradients."""
    if len(gradients) < 2:
        return gradients
    always_false = _compute_dependency(g.rhs if isinstance(g, MatmulFactors) else g for g in gradients.values())

    def add_dependency(gradient: jax.Array | MatmulFactors) -> jax.Array | FactoredGradient:
        if isinstance(gradient, MatmulFactors):
            return dataclasses.replace(gradient, valid_count=jnp.where(always_false, 0, gradient.valid_count))
        if target and gradient.dtype == np.float32:
            return StoredGradient(target, gradient, always_false)
        return jnp.where(always_false, 0, gradient)

    return {index: add_dependency(gradient) for index, gradient in gradients.items()}


@functools.partial(jax.jit, inline=True)
def _take_first_element(array: jax.Array) -> jax.Array:
    return array.ravel()[:1].astype(np.float32)


def _compute_dependency(arrays: Iterable[jax.Array]) -> jax.Array:
    """Return a false scalar that XLA can only compute after all `arrays`."""
    first_elements = jnp.concatenate(list(map(_take_first_element, arrays)))
    # Without this barrier XLA fuses the reduction into every update, which makes compile time quadratic.
    return jax.lax.optimization_barrier(first_elements.min() > first_elements.max())
