"""Block momentum: workers train independently for a block of samples, then apply momentum to their summed change."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from cntk_layers.learners.learner import Checkpoint, Counters, Learner, RestoreFunction
from cntk_layers.ragged import Gradient
from cntk_layers.train.distributed.flat_layout import FlatLayout
from cntk_layers.train.distributed.learner import DistributedLearner, Request, StepOutcome
from cntk_layers.train.distributed.totals import CriterionTotals


class _Block(NamedTuple):
    initial_weights: jax.Array
    initial_counters: Counters
    #: This worker's totals for each step of the block.
    step_totals: list[CriterionTotals]


@jax.jit
def _apply_block_momentum(
    weights: jax.Array, change: jax.Array, velocity: jax.Array, momentum: float, gain: float, lookahead: float
) -> tuple[jax.Array, jax.Array]:
    velocity = momentum * velocity + gain * change
    return weights - (1 + lookahead) * velocity, velocity


class BlockMomentumLearner(DistributedLearner):
    """A step's rendezvous payload is (`Request.step`, should_continue)."""

    def __init__(
        self,
        learner: Learner,
        block_size: int,
        time_constant: float | None,
        uses_nesterov: bool,
        resets_local_state: bool,
        block_learning_rate: float,
        distributed_after: int,
    ) -> None:
        super().__init__(learner, distributed_after)
        worker_count = self._group.size
        if not block_size >= worker_count:
            raise ValueError(
                f"block_size is at least one sample for each of the {worker_count} workers, got {block_size}"
            )
        if time_constant is None:
            time_constant = -block_size / math.log(1 - 1 / worker_count) if worker_count > 1 else 0
        if time_constant < 0:
            raise ValueError(f"block_momentum_as_time_constant is a number of samples, got {time_constant}")
        self._local_block_size, self._time_constant = block_size // worker_count, time_constant
        self._uses_nesterov, self._resets_local_state = uses_nesterov, resets_local_state
        self._block_learning_rate = block_learning_rate
        self._velocity: jax.Array | np.ndarray | None = None
        #: None between blocks.
        self._block: _Block | None = None

    def _reset_exchange_state(self) -> None:
        self._block = None

    @functools.cached_property
    def _layout(self) -> FlatLayout:
        return FlatLayout(self.parameters)

    def _get_velocity(self) -> jax.Array | np.ndarray:
        return self._layout.create_zeros() if self._velocity is None else self._velocity

    def get_counters(self) -> Counters:
        """The counters are constant within a block, so that all workers agree on when to stop, test or save."""
        if self._block and self._group.size > 1:
            return self._block.initial_counters
        return self.local_learner.get_counters()

    @property
    def minibatch_scale(self) -> int:
        return self._group.size

    def begin_step(self) -> None:
        super().begin_step()
        if self.is_parallel:
            self._ensure_block()

    def _ensure_block(self) -> _Block:
        if self._block is None:
            with self._layout.enter_precision():
                self._block = _Block(self._layout.read_weights(), self.local_learner.get_counters(), [])
            self._group.unflushed_learners[self._tag] = self
        return self._block

    def end_step(
        self, gradients: Sequence[Gradient] | None, totals: CriterionTotals, is_sweep_end: bool
    ) -> StepOutcome:
        outcome, block = super().end_step(gradients, totals, is_sweep_end), self._block
        if block is None:
            return outcome
        block.step_totals.append(totals)
        local_sample_count = self.local_learner.get_counters().sample_count - block.initial_counters.sample_count
        if outcome.should_continue and local_sample_count < self._local_block_size:
            return outcome
        payloads = self._group.rendezvous(self._tag, [Request.step, outcome.should_continue])
        return self._synchronize_block(totals)._replace(should_continue=bool(payloads[:, 1].any()))

    def _join_step(self, payloads: np.ndarray) -> None:
        self.flush_updates()

    def flush_updates(self) -> None:
        self._synchronize_block(CriterionTotals())

    def _synchronize_block(self, last_totals: CriterionTotals) -> StepOutcome:
        """End the block. The reported totals are `last_totals` plus those of the other workers' whole blocks."""
        block, group, layout, learner = self._ensure_block(), self._group, self._layout, self.local_learner
        step_totals = block.step_totals or [CriterionTotals()]
        local_counts, counters = sum(each.pad_counts() for each in step_totals), learner.get_counters()
        rows = group.gather_numbers([counters.minibatch_count, counters.sweep_count, *np.ravel(local_counts)])
        (minibatch_count, sweep_count), block_counts = rows[:, :2].max(0), rows[:, 2:4].sum(0)
        sample_count = int(block_counts[0])
        with layout.enter_precision():
            local_values = functools.reduce(operator.add, (each.pad_values(layout.dtype) for each in step_totals))
            reported_totals = CriterionTotals.from_padded(
                group.sum_vectors(local_values) - local_values + last_totals.pad_values(layout.dtype),
                block_counts - local_counts + last_totals.pad_counts(),
            )
            if sample_count:
                self._update_weights(block, sample_count)
                # Schedules count the samples of all workers.
                total_sample_count = block.initial_counters.sample_count + sample_count
                learner._counters = Counters(total_sample_count, int(minibatch_count), int(sweep_count))
                if self._resets_local_state:
                    learner.reset_smoothed_gradients()
        self._block = None
        group.unflushed_learners.pop(self._tag, None)
        return StepOutcome(True, last_totals, reported_totals, sample_count)

    def _update_weights(self, block: _Block, sample_count: int) -> None:
        momentum = math.exp(-sample_count / self._time_constant) if self._time_constant else 0.0
        weights, self._velocity = _apply_block_momentum(
            block.initial_weights,
            self._group.sum_vectors(block.initial_weights - self._layout.read_weights()),
            self._get_velocity(),
            momentum,
            gain=(1 - momentum) * self._block_learning_rate,
            lookahead=momentum * self._uses_nesterov,
        )
        self._layout.store_weights(weights)

    def create_checkpoint(self) -> dict[str, Any]:
        with self._layout.enter_precision():
            velocities = self._layout.unpack_vector(self._get_velocity())
        return {
            "base": super().create_checkpoint(),
            "blockLevelSmoothedGradient": jax.device_get(velocities),
            "localTotalNumSamplesSeen": self.local_learner.get_counters().sample_count,
        }

    def prepare_restore(self, checkpoint: Checkpoint) -> RestoreFunction:
        restore_base, saved = super().prepare_restore(checkpoint), checkpoint.get("blockLevelSmoothedGradient")
        if saved is not None and list(map(np.shape, saved)) != [parameter.shape for parameter in self.parameters]:
            raise ValueError("its block momentum does not fit this learner's parameters")
        velocity = np.concatenate(list(map(np.ravel, saved)), dtype=self._layout.dtype) if saved else None

        def restore_learner() -> None:
            restore_base()
            self._velocity = velocity

        return restore_learner


def block_momentum_distributed_learner(
    learner: Learner,
    block_size: int,
    block_momentum_as_time_constant: float | None = None,
    use_nestrov_momentum: bool = True,
    reset_sgd_momentum_after_aggregation: bool = True,
    block_learning_rate: float = 1.0,
    distributed_after: int = 0,
) -> DistributedLearner:
    """Create a learner whose workers exchange their weights once in each block of samples.

    Args:
        learner: The learner that each worker runs within a block.
        block_size: The number of samples in a block, counted over all workers.
        block_momentum_as_time_constant: In samples. By default, K workers get a momentum of 1 - 1/K for each block.
        use_nestrov_momentum: Start each block one step ahead along the velocity.
        reset_sgd_momentum_after_aggregation: Reset the state of `learner` after each block.
        block_learning_rate: Multiplies the block's change.
        distributed_after: Each worker trains independently until it has processed this many samples.
    """
    return BlockMomentumLearner(
        learner,
        block_size,
        block_momentum_as_time_constant,
        use_nestrov_momentum,
        reset_sgd_momentum_after_aggregation,
        block_learning_rate,
        distributed_after,
    )
