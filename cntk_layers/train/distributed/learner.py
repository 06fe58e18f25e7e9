"""`DistributedLearner`: the base class of data-parallel and block-momentum training."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from cntk_layers.graph.variable import Parameter, Variable
from cntk_layers.learners.learner import Checkpoint, Learner, RestoreFunction, ScheduledValue
from cntk_layers.learners.schedules import ScheduleLike
from cntk_layers.ragged import Gradient
from cntk_layers.train.distributed.communicator import Communicator
from cntk_layers.train.distributed.flat_layout import FlatLayout
from cntk_layers.train.distributed.totals import CriterionTotals
from cntk_layers.train.distributed.workers import get_job_group


class Request(enum.IntEnum):
    """The first element of a learner's rendezvous payload. It is 0 for a worker that requests nothing."""

    broadcast = 1
    step = 2


class StepOutcome(NamedTuple):
    should_continue: bool
    #: For the `previous_minibatch_...` properties.
    minibatch_totals: CriterionTotals
    #: For the progress writers.
    reported_totals: CriterionTotals
    #: The sample count of the block that this step has synchronized, or 0.
    synchronized_sample_count: int = 0


class DistributedLearner(Learner):
    """Wraps a learner, so that the workers of a job train one model together. Counters cover all workers."""

    def __init__(self, learner: Learner, distributed_after: int) -> None:
        if not isinstance(learner, Learner) or isinstance(learner, DistributedLearner):
            raise TypeError(f"a distributed learner wraps a plain one, such as sgd(parameters, 0.1), got {learner!r}")
        self.local_learner, self._distributed_after = learner, distributed_after
        self._communicator, self._group = Communicator(), get_job_group()
        self._tag = self._group.register_learner(self)
        #: The parameters that start with worker 0's values. A Trainer extends this to its whole model.
        self.broadcast_parameters: Sequence[Parameter] = learner.parameters
        self.aggregates_metrics = False
        #: The value of `is_parallel` at the last broadcast.
        self._was_parallel: bool | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "local_learner":
            raise AttributeError(name)
        return getattr(self.local_learner, name)

    def communicator(self) -> Communicator:
        """Return the communicator of all workers."""
        return self._communicator

    def set_as_metric_aggregator(self) -> None:
        """Of a trainer's several distributed learners, have this one sum the loss and the metric, not the first."""
        self.aggregates_metrics = True

    def learning_rate(self) -> float:
        return self.local_learner.learning_rate()

    def reset_learning_rate(self, learning_rate: ScheduleLike) -> None:
        self.local_learner.reset_learning_rate(learning_rate)

    def reset_smoothed_gradients(self) -> None:
        self.local_learner.reset_smoothed_gradients()

    @Learner.minibatch_size.setter  # type: ignore[attr-defined]
    def minibatch_size(self, size: int) -> None:
        self.local_learner.minibatch_size = size

    def create_checkpoint(self) -> dict[str, Any]:
        return {
            "localLearners": self.local_learner.serialize_state(),
            "totalNumberOfSamplesSeen": self.local_learner.get_counters().sample_count,
        }

    def prepare_restore(self, checkpoint: Checkpoint) -> RestoreFunction:
        restore_local_learner = self.local_learner.prepare_restore(get_local_checkpoint(checkpoint))

        def restore_learner() -> None:
            restore_local_learner()
            self._reset_exchange_state()

        return restore_learner

    def list_scheduled_values(self) -> list[ScheduledValue]:
        return self.local_learner.list_scheduled_values()

    def disable_regularization(self, parameters: Collection[Variable]) -> None:
        self.local_learner.disable_regularization(parameters)

    def can_fuse_update(self) -> bool:
        return self.local_learner.can_fuse_update()

    def apply_gradients(self, gradients: Sequence[Gradient], sample_count: int, is_sweep_end: bool) -> bool:
        self.begin_step()
        return self.end_step(gradients, CriterionTotals(sample_counts=[sample_count]), is_sweep_end).should_continue

    # The interface for trainers and sessions.

    @property
    def is_parallel(self) -> bool:
        """Whether the local learner has processed `distributed_after` samples."""
        return self.local_learner.get_counters().sample_count >= self._distributed_after

    @property
    def minibatch_scale(self) -> int:
        """The factor that a session applies to its minibatch size."""
        return 1

    def begin_step(self) -> None:
        """Broadcast worker 0's weights before the first step, and again after `distributed_after` samples."""
        if self._group.size > 1 and self._was_parallel != self.is_parallel:
            self.join_collective(self._group.rendezvous(self._tag, [Request.broadcast, self.is_parallel]))

    def end_step(
        self, gradients: Sequence[Gradient] | None, totals: CriterionTotals, is_sweep_end: bool
    ) -> StepOutcome:
        """`gradients` is None if a fused step has applied them, or if the minibatch was empty."""
        if gradients is None:
            return StepOutcome(totals.sample_count > 0, totals, totals)
        should_continue = self.local_learner.apply_gradients(gradients, totals.sample_count, is_sweep_end)
        return StepOutcome(should_continue, totals, totals)

    # The interface for the rendezvous.

    def join_collective(self, payloads: np.ndarray) -> None:
        """Join a broadcast or a step that at least one worker has requested."""
        if payloads[:, 0].max() == Request.broadcast:
            self._broadcast_state(is_parallel=bool(payloads[:, 1].any()))
        else:
            self._join_step(payloads)

    def flush_updates(self) -> None:
        """Apply all outstanding updates."""

    def _broadcast_state(self, is_parallel: bool) -> None:
        group, layout = self._group, FlatLayout(self.broadcast_parameters)
        with layout.enter_precision():
            layout.store_weights(group.sum_vectors(layout.create_zeros() if group.rank else layout.read_weights()))
        if self._distributed_after and is_parallel:
            states = group.gather_dictionaries({} if group.rank else self.local_learner.serialize_state())
            self.local_learner.prepare_restore(states[0])()
        self._was_parallel = is_parallel

    def _join_step(self, payloads: np.ndarray) -> None:
        raise NotImplementedError

    def _reset_exchange_state(self) -> None:
        """Discard the state that belongs to earlier steps."""


def get_local_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return the wrapped learner's entry if `checkpoint` is a distributed learner's, else `checkpoint`."""
    checkpoint = checkpoint.get("base", checkpoint)
    return checkpoint.get("localLearners", checkpoint)
