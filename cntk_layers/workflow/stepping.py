"""`ScoringTrainer`: takes training steps, and accumulates the epoch's scores."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from cntk_layers.graph.function import Function
from cntk_layers.learners import Learner
from cntk_layers.logging import ProgressWriter
from cntk_layers.logging.writer import MAX_UNREAD_COUNT
from cntk_layers.train import Trainer
from cntk_layers.workflow.fields import Examples
from cntk_layers.workflow.metrics import Mean
from cntk_layers.workflow.objective import Objective
from cntk_layers.workflow.scoring import ScoreAccumulator, convert_result, list_metric_outputs


class _TotalsQueue(ProgressWriter):
    """Holds each step's totals, which may still be on the device, and their sample counts."""

    def __init__(self) -> None:
        super().__init__()
        self.totals: list[jax.Array] = []
        self.sample_counts: list[tuple[int, int]] = []

    def update_training(self, samples: int, sums: jax.Array, metric_samples: int | None = None) -> None:
        self.totals.append(sums)
        self.sample_counts.append((samples, metric_samples or 0))


class ScoringTrainer:
    """The loss and a first `Mean` are the trainer's criterion. Only further metrics make a step wait for the device."""

    def __init__(
        self, model: Function, objective: Objective, learners: Sequence[Learner], writers: Sequence[ProgressWriter]
    ) -> None:
        self._objective, self._queue = objective, _TotalsQueue()
        metric_outputs = list_metric_outputs(objective)
        self._metrics = [metric for metric, _ in metric_outputs]
        self._criterion_count = 2 if objective.metrics and isinstance(objective.metrics[0], Mean) else 1
        self._host_metrics = metric_outputs[self._criterion_count :]
        self._outputs = list(dict.fromkeys(v for _, variables in self._host_metrics for v in variables))
        criterion = [variables[0] for _, variables in metric_outputs[: self._criterion_count]]
        self.trainer = Trainer(model, criterion, learners, [self._queue, *writers])
        self._accumulator = ScoreAccumulator(self._metrics)

    @property
    def score_names(self) -> list[str]:
        return [metric.name for metric in self._metrics]

    def train_batch(self, examples: Examples | None, is_epoch_end: bool) -> None:
        """Without examples, this worker only joins the step of the others."""
        feeds = self._objective.create_feeds(examples) if examples else {}
        result = self.trainer.train_minibatch(feeds, self._outputs or None, is_sweep_end=is_epoch_end)
        if isinstance(result, tuple) and examples:
            values = {variable: convert_result(variable, result[1][variable]) for variable in self._outputs}
            self._accumulator.add_batch(self._host_metrics, values, self.trainer.previous_minibatch_sample_count)
        if len(self._queue.totals) >= MAX_UNREAD_COUNT:
            self._read_totals(MAX_UNREAD_COUNT // 2)

    def _read_totals(self, step_count: int) -> None:
        queue = self._queue
        totals = np.array([np.asarray(each) for each in queue.totals[:step_count]]).sum(0, np.float64)
        sample_counts = np.sum(queue.sample_counts[:step_count], 0)
        for metric, total, sample_count in zip(self._metrics, totals, sample_counts, strict=False):
            self._accumulator.add_statistics(metric.name, [np.array([total, sample_count])])
        del queue.totals[:step_count], queue.sample_counts[:step_count]

    def read_accumulator(self) -> ScoreAccumulator:
        """Wait for all steps, and return the statistics of the epoch so far."""
        if self._queue.totals:
            self._read_totals(len(self._queue.totals))
        return self._accumulator
