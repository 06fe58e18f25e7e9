"""`ProgressWriter`: the base of everything that reports on training and testing."""

from __future__ import annotations

import sys
import time
from typing import Any, NamedTuple

import numpy as np

#: The frequency that never writes.
NEVER = sys.maxsize
#: With this many results unread, the older half is read. The device finished those long ago, so nothing waits.
MAX_UNREAD_COUNT = 256


def mean(total: float, count: float) -> float:
    """`total / count`, or 0 where there was nothing to count."""
    return total / count if count else 0.0


def mean_between(totals: Any, counts: Any) -> float:
    """The mean over an update, from its (before, now) pairs."""
    return mean(totals[1] - totals[0], counts[1] - counts[0])


def is_due(updates: int, frequency: int, first: int) -> bool:
    """Whether to write after this many minibatches of an epoch."""
    if frequency == 0:
        return updates & (updates + 1) == 0
    return updates <= first or updates % frequency == 0


class Totals(NamedTuple):
    """Sums over some minibatches."""

    samples: int = 0
    updates: int = 0
    loss: float = 0.0
    metric: float = 0.0
    metric_samples: int = 0

    def since(self, earlier: Totals) -> Totals:
        """The sums over the minibatches that came after `earlier`."""
        return Totals(*(now - then for now, then in zip(self, earlier, strict=True)))  # type: ignore[arg-type]

    @property
    def scaled_metric(self) -> float:
        """The metric's sum, scaled so that dividing by `samples` gives its mean over its own samples."""
        if self.metric_samples in (0, self.samples):
            return self.metric
        return self.metric * self.samples / self.metric_samples


class EpochAccumulator:
    """The running sums of one epoch, read from the device only when asked for, and when to write them."""

    def __init__(self, frequency: int | None, first: int) -> None:
        if first < 0 or (frequency is not None and frequency < 0):
            raise ValueError(f"a frequency and its `first` count minibatches, got {frequency} and {first}")
        self.frequency, self.first = NEVER if frequency is None else frequency, first
        self.total_updates = self.total_samples = self.summaries = 0
        self.has_metric = False
        self.restart()

    def restart(self) -> None:
        """Begin the next epoch."""
        self.samples = self.updates = self._metric_samples = 0
        self._loss = self._metric = self._written_metric = 0.0
        self._written = Totals()
        self._unread: list[Any] = []
        self._started = time.perf_counter()

    def add(self, samples: int, sums: Any, metric_samples: int | None = None) -> bool:
        """Count a minibatch. Returns whether an update is due."""
        self.samples += samples
        self._metric_samples += samples if metric_samples is None else metric_samples
        self.updates += 1
        self.total_updates += 1
        self.total_samples += samples
        self.has_metric = len(sums) > 1
        self._unread.append(sums)
        if len(self._unread) >= MAX_UNREAD_COUNT:
            self._read(MAX_UNREAD_COUNT // 2)
        return is_due(self.updates, self.frequency, self.first)

    def _read(self, count: int) -> None:
        for sums in self._unread[:count]:
            self._accumulate(*np.asarray(sums).tolist())
        del self._unread[:count]

    def _accumulate(self, loss: float, metric: float = 0.0) -> None:
        self._loss += loss
        self._metric += metric

    def totals(self) -> Totals:
        """The sums so far. Waits for the device."""
        self._read(len(self._unread))
        return Totals(self.samples, self.updates, self._loss, self._metric, self._metric_samples)

    def take_update(self) -> tuple[Any, Any, Any, Any]:
        """Samples, updates, loss and metric, each as a pair: at the last update, and now."""
        old, new, old_metric = self._written, self.totals(), self._written_metric
        self._written, self._written_metric = new, old_metric + new.since(old).scaled_metric
        return (
            (old.samples, new.samples),
            (old.updates, new.updates),
            (old.loss, new.loss),
            (old_metric, self._written_metric),
        )

    def take_summary(self) -> tuple[Totals, int]:
        """End the epoch. Returns its sums and its milliseconds."""
        totals = self.totals()
        elapsed = round(1000 * (time.perf_counter() - self._started))
        self.summaries += 1
        self.restart()
        return totals, elapsed


class ProgressWriter:
    """Receives the progress of training and testing. Subclass it and override the `on_...` methods and `write`.

    The arguments are a frequency and a `first` for each of training, testing and distributed synchronisation. An
    update is written for each of an epoch's `first` minibatches, and every `frequency` minibatches. Frequency 0 writes
    after 1, 3, 7, 15... minibatches, and None never does.

    The `on_write_..._update` methods get pairs of sums since the epoch began: at the last update, and now.
    """

    def __init__(
        self,
        training_update_write_frequency: int | None = None,
        training_first_updates_to_write: int = 0,
        test_update_write_frequency: int | None = None,
        test_first_updates_to_write: int = 0,
        distributed_sync_update_write_frequency: int | None = None,
        distributed_sync_first_updates_to_write: int = 0,
    ) -> None:
        self._training_accumulator = EpochAccumulator(training_update_write_frequency, training_first_updates_to_write)
        self._test_accumulator = EpochAccumulator(test_update_write_frequency, test_first_updates_to_write)
        self._sync_accumulator = EpochAccumulator(
            distributed_sync_update_write_frequency, distributed_sync_first_updates_to_write
        )

    def __disown__(self) -> ProgressWriter:
        """CNTK's subclasses call this to hand themselves to C++. There is nothing to hand over here."""
        return self

    def total_training_updates(self) -> int:
        """How many minibatches were trained on, over all epochs."""
        return self._training_accumulator.total_updates

    def total_test_updates(self) -> int:
        """How many minibatches were tested, over all summaries."""
        return self._test_accumulator.total_updates

    # What trainers and evaluators call.

    def update_training(self, samples: int, sums: Any, metric_samples: int | None = None) -> None:
        """Count a training minibatch. `sums` is [loss] or [loss, metric], and may still be on the device."""
        if self._training_accumulator.add(samples, sums, metric_samples):
            self.on_write_training_update(*self._training_accumulator.take_update())
        self.on_training_update_end()

    def update_test(self, samples: int, metric_sum: Any) -> None:
        """Count a test minibatch. `metric_sum` is a scalar, and may still be on the device."""
        if self._test_accumulator.add(samples, (0.0, metric_sum)):
            sample_range, updates, _, metric = self._test_accumulator.take_update()
            self.on_write_test_update(sample_range, updates, metric)

    def update_distributed_sync(self, samples: int, metric_sum: Any = 0.0) -> None:
        """Count one synchronisation of the workers."""
        if self._sync_accumulator.add(samples, (0.0, metric_sum)):
            sample_range, updates, _, metric = self._sync_accumulator.take_update()
            self.on_write_distributed_sync_update(sample_range, updates, metric)

    def write_training_summary(self) -> None:
        """End an epoch of training."""
        totals, elapsed = self._training_accumulator.take_summary()
        self.on_write_training_summary(
            totals.samples,
            totals.updates,
            self._training_accumulator.summaries,
            totals.loss,
            totals.scaled_metric,
            elapsed,
        )

    def write_test_summary(self) -> None:
        """End a pass over test data."""
        totals, elapsed = self._test_accumulator.take_summary()
        self.on_write_test_summary(
            totals.samples, totals.updates, self._test_accumulator.summaries, totals.metric, elapsed
        )

    # What subclasses override.

    def write(self, key: str, value: float) -> None:
        """Called with a named number, such as the learning rate when it changes."""

    def on_session_start(self, total_samples: int | None, total_epochs: int | None) -> None:
        """Called when a training session starts, with the samples and epochs that lie ahead, where it knows them."""

    def on_session_end(self) -> None:
        """Called when a training session ends, also by an error."""

    def on_training_update_end(self) -> None:
        """Called after every training minibatch."""

    def on_write_training_update(self, samples: Any, updates: Any, aggregate_loss: Any, aggregate_metric: Any) -> None:
        """Called when a training update is due."""

    def on_write_test_update(self, samples: Any, updates: Any, aggregate_metric: Any) -> None:
        """Called when a test update is due."""

    def on_write_distributed_sync_update(self, samples: Any, updates: Any, aggregate_metric: Any) -> None:
        """Called when an update on the workers' synchronisation is due."""

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: float,
        elapsed_milliseconds: int,
    ) -> None:
        """Called at the end of an epoch, with its sums. `summaries` counts epochs from 1."""

    def on_write_test_summary(
        self, samples: int, updates: int, summaries: int, aggregate_metric: float, elapsed_milliseconds: int
    ) -> None:
        """Called at the end of a pass over test data, with its sums."""
