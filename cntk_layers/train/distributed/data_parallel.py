"""Data-parallel training: the workers sum their gradients at every step, and each makes the same update."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cntk_layers.learners.learner import Counters, Learner
from cntk_layers.ragged import Gradient, RowGradient
from cntk_layers.train.distributed.flat_layout import FlatLayout
from cntk_layers.train.distributed.learner import DistributedLearner, Request, StepOutcome
from cntk_layers.train.distributed.quantization import BIT_COUNTS, QuantizedAllReduce
from cntk_layers.train.distributed.totals import CriterionTotals


class _PendingUpdate(NamedTuple):
    gradients: concurrent.futures.Future[list[Gradient]]
    sample_count: int
    is_sweep_end: bool


class DataParallelLearner(DistributedLearner):
    """A step's rendezvous payload is (`Request.step`, is_sweep_end, the loss's sample count, the metric's)."""

    def __init__(self, learner: Learner, distributed_after: int, bit_count: int, is_async: bool) -> None:
        if bit_count not in (*BIT_COUNTS, 32):
            raise ValueError(f"num_quantization_bits is 1, 2, 4 or 8, or 32 for exact gradients, got {bit_count}")
        super().__init__(learner, distributed_after)
        self._bit_count, self._is_async = bit_count, is_async
        self._layout: FlatLayout | None = None
        self._quantized_all_reduce: QuantizedAllReduce | None = None
        self._pending_update: _PendingUpdate | None = None

    def get_counters(self) -> Counters:
        """The counters include a pending update."""
        counters, pending = self.local_learner.get_counters(), self._pending_update
        return counters.add_minibatch(pending.sample_count, pending.is_sweep_end) if pending else counters

    @property
    def _exchanges_gradients(self) -> bool:
        return self._group.size > 1 and self.is_parallel

    def can_fuse_update(self) -> bool:
        return not self._exchanges_gradients and self.local_learner.can_fuse_update()

    def end_step(
        self, gradients: Sequence[Gradient] | None, totals: CriterionTotals, is_sweep_end: bool
    ) -> StepOutcome:
        # A fused step may itself have reached `distributed_after`.
        if not self._exchanges_gradients or (gradients is None and totals.sample_count):
            return super().end_step(gradients, totals, is_sweep_end)
        payloads = self._group.rendezvous(self._tag, [Request.step, is_sweep_end, *totals.pad_counts()])
        return self._exchange_gradients(payloads, gradients, totals)

    def _join_step(self, payloads: np.ndarray) -> None:
        self._exchange_gradients(payloads, None, CriterionTotals())

    def _exchange_gradients(
        self, payloads: np.ndarray, gradients: Sequence[Gradient] | None, local_totals: CriterionTotals
    ) -> StepOutcome:
        group, sweep_end_flags, sample_counts = self._group, payloads[:, 1], payloads[:, 2:4]
        if not sample_counts[:, 0].any():
            self.flush_updates()
            return StepOutcome(False, CriterionTotals(), CriterionTotals())
        group.unflushed_learners[self._tag] = self
        # The first worker with data decides, so that a sweep never ends twice.
        is_sweep_end = bool(sweep_end_flags[np.argmax(sample_counts[:, 0] > 0)])
        layout = self._layout = self._layout or self._negotiate_layout(gradients)
        with layout.enter_precision():
            total_values = group.sum_vectors(local_totals.pad_values(layout.dtype))
            totals = CriterionTotals.from_padded(total_values, sample_counts.sum(0))
            vector = layout.create_zeros() if gradients is None else layout.pack_tensors(gradients)

        def sum_gradients() -> list[Gradient]:
            with layout.enter_precision():
                return layout.unpack_vector((self._quantized_all_reduce or group.sum_vectors)(vector))

        if self._is_async:
            should_continue = self._apply_pending_update()
            future = group.start_async_exchange(sum_gradients)
            self._pending_update = _PendingUpdate(future, totals.sample_count, is_sweep_end)
        else:
            should_continue = self.local_learner.apply_gradients(sum_gradients(), totals.sample_count, is_sweep_end)
        return StepOutcome(should_continue, totals, totals)

    def _negotiate_layout(self, gradients: Sequence[Gradient] | None) -> FlatLayout:
        if self._bit_count < 32:
            layout = FlatLayout(self.parameters)
            self._quantized_all_reduce = QuantizedAllReduce(self._group, layout, self._bit_count)
            return layout
        # Tables keep the sparse rules that a single worker would use. A worker without data cannot identify them.
        local_indices = [index for index, gradient in enumerate(gradients or ()) if isinstance(gradient, RowGradient)]
        by_rank = self._group.gather_dictionaries({"tables": local_indices})
        return FlatLayout(self.parameters, sorted({index for each in by_rank for index in each["tables"]}))

    def _apply_pending_update(self) -> bool:
        pending, self._pending_update = self._pending_update, None
        if not pending:
            return True
        return self.local_learner.apply_gradients(
            pending.gradients.result(), pending.sample_count, pending.is_sweep_end
        )

    def flush_updates(self) -> None:
        self._apply_pending_update()

    def create_checkpoint(self) -> dict[str, Any]:
        # Quantization residuals are not saved. They are reset here too, so that a resumed run equals this one.
        self.flush_updates()
        self._reset_exchange_state()
        return super().create_checkpoint()

    def _reset_exchange_state(self) -> None:
        if self._pending_update:
            concurrent.futures.wait([self._pending_update.gradients])
        self._pending_update = None
        if self._quantized_all_reduce:
            self._quantized_all_reduce.reset_residuals()


def data_parallel_distributed_learner(
    learner: Learner,
    distributed_after: int = 0,
    num_quantization_bits: int = 32,
    use_async_buffered_parameter_update: bool = False,
) -> DistributedLearner:
    """Create a learner that sums all workers' gradients, which equals one worker training on their joint minibatch.

    Args:
        learner: The learner that applies the summed gradients.
        distributed_after: Each worker trains independently until it has processed this many samples.
        num_quantization_bits: 1, 2, 4 or 8 quantizes each value, and adds the quantization error to the next step.
        use_async_buffered_parameter_update: Exchange the gradients during the next step, and apply them after it.
    """
    return DataParallelLearner(learner, distributed_after, num_quantization_bits, use_async_buffered_parameter_update)
