"""Turns the `optimizer` argument of `fit` into learners."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from cntk_layers.graph.function import Function
from cntk_layers.graph.variable import Variable
from cntk_layers.learners import Learner, optax_learner
from cntk_layers.learners.compiled import densify_gradient, get_update_dtype
from cntk_layers.learners.learner import Checkpoint, Counters, RestoreFunction, ScheduledValue, check_state_shapes
from cntk_layers.learners.optax_adapter import is_optimizer
from cntk_layers.learners.schedules import ScheduleLike
from cntk_layers.ragged import Gradient
from cntk_layers.runtime.stored_arrays import copy_to_device
from cntk_layers.train.distributed import DistributedLearner, data_parallel_distributed_learner
from cntk_layers.train.distributed.workers import get_job_group
from cntk_layers.train.evaluator import to_list
from cntk_layers.train.trainer import LearnersLike


def create_learners(optimizer: LearnersLike, graph: Function, accumulation_steps: int) -> list[Learner]:
    """`graph` has the parameters that an optax optimizer updates."""
    if is_optimizer(optimizer):
        optimizer = optax_learner(graph.named_parameters(), optimizer)
    learners: list[Learner] = to_list(optimizer)
    if not learners or not all(isinstance(learner, Learner) for learner in learners):
        raise TypeError(
            f"expected an optimizer such as optax.adam(1e-3) or C.sgd(model.parameters, 0.1), got {optimizer!r}"
        )
    if any(isinstance(learner, DistributedLearner) for learner in learners):
        if accumulation_steps > 1:
            raise ValueError("gradient_accumulation_steps needs a plain learner; fit distributes that by itself")
        return learners
    if accumulation_steps > 1:
        learners = [AccumulatingLearner(learner, accumulation_steps) for learner in learners]
    return list(map(data_parallel_distributed_learner, learners)) if get_job_group().size > 1 else learners


@jax.jit
def _add_gradients(sums: Sequence[jax.Array], gradients: Sequence[Gradient]) -> list[jax.Array]:
    return [total + densify_gradient(gradient, total) for total, gradient in zip(sums, gradients, strict=True)]


class AccumulatingLearner(Learner):
    """Sums the gradients of `step_count` minibatches, or of the rest of a sweep, for one update of `learner`."""

    def __init__(self, learner: Learner, step_count: int) -> None:
        super().__init__(learner.parameters, 1.0)
        self._learner, self._step_count = learner, step_count
        self._sums: list[jax.Array] = []
        self._pending = Counters()

    def learning_rate(self) -> float:
        return self._learner.learning_rate()

    def reset_learning_rate(self, learning_rate: ScheduleLike) -> None:
        self._learner.reset_learning_rate(learning_rate)

    def get_counters(self) -> Counters:
        return self._learner.get_counters()

    def list_scheduled_values(self) -> list[ScheduledValue]:
        return self._learner.list_scheduled_values()

    def disable_regularization(self, parameters: Collection[Variable]) -> None:
        self._learner.disable_regularization(parameters)

    def apply_gradients(self, gradients: Sequence[Gradient], sample_count: int, is_sweep_end: bool) -> bool:
        with jax.enable_x64(any(parameter.dtype == jnp.float64 for parameter in self._parameters)):
            sums = self._sums or [jnp.zeros(p.shape, get_update_dtype(p.dtype)) for p in self._parameters]
            self._sums = _add_gradients(sums, gradients)
        self._pending = self._pending.add_minibatch(sample_count, False)
        if self._pending.minibatch_count < self._step_count and not is_sweep_end:
            return True
        sums, total_count, self._sums, self._pending = self._sums, self._pending.sample_count, [], Counters()
        return self._learner.apply_gradients(sums, total_count, is_sweep_end)

    def create_checkpoint(self) -> dict[str, Any]:
        accumulated = {"gradients": jax.device_get(self._sums), "counters": list(self._pending)}
        return self._learner.serialize_state() | {"accumulated": accumulated}

    def prepare_restore(self, checkpoint: Checkpoint) -> RestoreFunction:
        restore_learner, accumulated = self._learner.prepare_restore(checkpoint), checkpoint["accumulated"]
        if gradients := accumulated["gradients"]:
            check_state_shapes(gradients, [parameter.shape for parameter in self._parameters])

        def restore_state() -> None:
            restore_learner()
            self._sums, self._pending = list(map(copy_to_device, gradients)), Counters(*accumulated["counters"])

        return restore_state
