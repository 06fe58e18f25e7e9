"""`CompiledLearner`: a learner whose update is a pure JAX function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from cntk_layers.learners.learner import Learner, list_update_scales
from numpy.typing import DTypeLike

from cntk_layers.compiler.backend import CompileOptions
from cntk_layers.graph.storage import storage_lock
from cntk_layers.graph.variable import Parameter
from cntk_layers.ragged import FactoredGradient, Gradient, RowGradient
from cntk_layers.runtime.compile_options import get_compile_options
from cntk_layers.runtime.executable_cache import compile_function
from cntk_layers.runtime.garbage_collection import pause_garbage_collection
from cntk_layers.runtime.interrupts import DeferredSignals
from cntk_layers.runtime.memory import CallHistory, compute_signature
from cntk_layers.runtime.stored_arrays import copy_borrowed_arrays, copy_to_device, get_device_array

#: A pytree of device arrays, whose structure each learner defines.
type LearnerState = Any


class LearnerArrays(NamedTuple):
    """The arrays that an update replaces. They are donated to it."""

    parameter_values: list[jax.Array]
    state: LearnerState


class Objective(NamedTuple):
    """The summed loss of a minibatch."""

    value: jax.Array
    #: The loss as a pure function of one learner's parameter values.
    compute_loss: Callable[[Sequence[jax.Array]], jax.Array]


class CompiledLearner(Learner):
    """A learner whose update, `compute_update`, can be fused into a training step."""

    #: None until first use, when the parameters' shapes are known.
    _state: LearnerState = None
    _is_state_on_host = False

    def create_state(self) -> LearnerState:
        """Return the initial state. Its arrays share no buffer with each other or with a parameter."""
        raise NotImplementedError

    def compute_hyperparameters(self, sample_count: int) -> np.ndarray:
        """Return the next update's hyperparameters. They are traced arguments, so a schedule never recompiles."""
        raise NotImplementedError

    def compute_update(
        self,
        arrays: LearnerArrays,
        gradients: Sequence[Gradient],
        hyperparameters: jax.Array,
        objective: Objective | None = None,
    ) -> LearnerArrays:
        """Return the updated arrays, without side effects."""
        raise NotImplementedError

    def get_structure_key(self) -> Hashable:
        """Return everything besides its arguments that `compute_update` depends on."""
        raise NotImplementedError

    def requires_second_derivatives(self) -> bool:
        """Whether `compute_update` differentiates its objective twice."""
        return False

    def list_densified_parameters(self) -> list[Parameter]:
        """Return the parameters whose rule runs on every row, and can use a `FactoredGradient` of the whole table."""
        return []

    def keep_frozen_state(self, old: LearnerState, new: LearnerState, is_frozen: Sequence[bool]) -> LearnerState:
        """Return `new`, with the part of `old` that belongs to frozen parameters, as far as that is known."""
        return new

    def compute_scaled_update(
        self,
        scales: Sequence[float],
        arrays: LearnerArrays,
        gradients: Sequence[Gradient],
        hyperparameters: jax.Array,
        objective: Objective | None = None,
    ) -> LearnerArrays:
        """`compute_update`, with each parameter's change multiplied by its element of `scales`, which is static."""
        new_values, state = self.compute_update(arrays, gradients, hyperparameters, objective)
        values = [
            new if scale == 1 else old + scale * (new - old) if scale else old
            for scale, old, new in zip(scales, arrays.parameter_values, new_values, strict=True)
        ]
        return LearnerArrays(values, self.keep_frozen_state(arrays.state, state, [not scale for scale in scales]))

    @functools.cached_property
    def is_double(self) -> bool:
        """Whether the update needs JAX's 64-bit mode."""
        return any(parameter.dtype == np.float64 for parameter in self._parameters)

    def read_arrays(self) -> LearnerArrays:
        if self._state is None:
            with jax.core.eval_context(), jax.enable_x64(self.is_double):
                self._state = self.create_state()
        elif self._is_state_on_host:
            self._state, self._is_state_on_host = jax.tree.map(copy_to_device, self._state), False
        return LearnerArrays(list(map(get_device_array, self._parameters)), self._state)

    def store_arrays(self, arrays: LearnerArrays, is_on_host: bool = False) -> None:
        for parameter, value in zip(self._parameters, arrays.parameter_values, strict=True):
            parameter._data = value
        self._state, self._is_state_on_host = arrays.state, is_on_host

    def reset_smoothed_gradients(self) -> None:
        self._state = None

    def can_fuse_update(self) -> bool:
        return self.learning_rate() != 0

    @functools.cached_property
    def _compile_update(self) -> Callable[[CompileOptions], jax.stages.Wrapped]:
        return functools.cache(
            functools.partial(compile_function, self.compute_scaled_update, static_argnums=0, donate_argnums=1)
        )

    @functools.cached_property
    def _update_history(self) -> CallHistory:
        return CallHistory()

    def apply_gradients(self, gradients: Sequence[Gradient], sample_count: int, is_sweep_end: bool) -> bool:
        schedule = self._learning_rate_schedule
        should_continue = any(schedule.values[schedule.find_index(self._get_schedule_count(schedule)) :])
        if not self.learning_rate():
            self.advance_counters(sample_count, is_sweep_end)
            return should_continue
        options, hyperparameters = get_compile_options(), self.compute_hyperparameters(sample_count)
        scales = list_update_scales(self._parameters)
        signature = options, scales, compute_signature(gradients)
        can_fail = self._update_history.can_run_out_of_memory(signature)

        def compute_arrays(arrays: list[LearnerArrays]) -> tuple[list[LearnerArrays], None]:
            with jax.enable_x64(self.is_double):
                return [self._compile_update(options)(scales, *arrays, gradients, hyperparameters)], None

        run_update(
            [self], compute_arrays, lambda _: self.advance_counters(sample_count, is_sweep_end), can_fail=can_fail
        )
        self._update_history.record_success(signature)
        return should_continue


def run_update[Result](
    learners: Sequence[CompiledLearner],
    compute_arrays: Callable[[list[LearnerArrays]], tuple[list[LearnerArrays], Result]],
    commit_result: Callable[[Result], None],
    *,
    can_fail: bool,
    donates: bool = True,
) -> Result:
    """Replace the learners' arrays. Other threads and signal handlers see either the old state or the new one.

    Args:
        learners: The learners to update.
        compute_arrays: Returns each learner's new arrays, and a result.
        commit_result: Stores the rest of the new state, such as counters.
        can_fail: Whether to wait for the device, and to keep the old arrays until then. A failure then changes nothing.
        donates: Whether `compute_arrays` donates its argument, so that keeping the old arrays needs host copies.
    """
    if not can_fail:
        with DeferredSignals(), storage_lock:
            new_arrays, result = compute_arrays(copy_borrowed_arrays([learner.read_arrays() for learner in learners]))
            _store_arrays(learners, new_arrays)
            commit_result(result)
        return result
    with DeferredSignals(is_interruptible=True):
        with DeferredSignals(), storage_lock:
            old_arrays = copy_borrowed_arrays([learner.read_arrays() for learner in learners])
            for learner, arrays in zip(learners, old_arrays, strict=True) if donates else ():
                learner.store_arrays(jax.tree.map(_copy_to_host, arrays), is_on_host=True)
        # This may compile. Meanwhile other threads use the host copies, and Ctrl-C loses nothing.
        with pause_garbage_collection():
            new_arrays, result = jax.block_until_ready(compute_arrays(old_arrays))
        with DeferredSignals(), storage_lock:
            _store_arrays(learners, new_arrays)
            commit_result(result)
    return result


def _store_arrays(learners: Sequence[CompiledLearner], arrays: Sequence[LearnerArrays]) -> None:
    for learner, learner_arrays in zip(learners, arrays, strict=True):
        learner.store_arrays(learner_arrays)


def _copy_to_host(array: jax.Array) -> np.ndarray | jax.Array:
    """A PRNG key has no NumPy form, so its copy stays on the device."""
    return copy_to_device(array) if is_prng_key(array) else np.array(array)


def is_prng_key(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def densify_gradient(gradient: Gradient, like: jax.Array) -> jax.Array:
    if isinstance(gradient, RowGradient):
        return gradient._replace(values=gradient.values.astype(like.dtype)).dense(like)
    return gradient.to_dense() if isinstance(gradient, FactoredGradient) else gradient


def get_update_dtype(dtype: DTypeLike) -> np.dtype:
    """Return the dtype in which a parameter is updated. Small updates would underflow in float16."""
    return np.promote_types(dtype, np.float32)


def synchronize_master(value: jax.Array, master: jax.Array) -> jax.Array:
    """Return a float16 parameter's float32 master copy, with any elements that were assigned since the last update."""
    return jnp.where(master.astype(value.dtype) == value, master, value)
