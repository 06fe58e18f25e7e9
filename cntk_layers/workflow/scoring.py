"""Accumulates a loss and its metrics over batches and workers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cntk_layers.graph.function import combine
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.user.lowering import retry_if_lengths_change
from cntk_layers.runtime.function_methods import get_runner
from cntk_layers.train.counting import count_samples, find_counted_variable
from cntk_layers.train.distributed.workers import CollectiveTag, WorkerGroup
from cntk_layers.values import Value
from cntk_layers.values.feeds import bind_feeds
from cntk_layers.workflow.batching import select_shard
from cntk_layers.workflow.datasets import Dataset
from cntk_layers.workflow.metrics import Mean, Metric, Statistics
from cntk_layers.workflow.objective import Objective
from cntk_layers.workflow.progress import Verbosity, report_progress

#: The loss and each metric, by name.
type Scores = dict[str, float]
#: Metrics, each with the variables that it reads.
type MetricOutputs = Sequence[tuple[Metric, Sequence[Variable]]]


def list_metric_outputs(objective: Objective) -> MetricOutputs:
    """Return the loss, if there is one, as a first metric, and then the other metrics."""
    loss = [(Mean(combine(objective.loss), "loss"), [objective.loss])] if objective.loss else []
    return [*loss, *zip(objective.metrics, objective.metric_outputs, strict=True)]


class ScoreAccumulator:
    """The statistics of some metrics over the batches so far."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = {metric.name: metric for metric in metrics}
        self.statistics: dict[str, Statistics] = {}

    def add_statistics(self, name: str, statistics: Statistics) -> None:
        total = self.statistics.get(name)
        self.statistics[name] = self._metrics[name].merge_statistics(total, statistics) if total else list(statistics)

    def add_batch(self, metric_outputs: MetricOutputs, values: Mapping[Variable, Value], sample_count: int) -> None:
        """`sample_count` is the loss's. It applies to metrics whose graph has already summed over the batch."""
        for metric, variables in metric_outputs:
            count = len(values[variables[0]].rows) if variables[0].dynamic_axes else sample_count
            self.add_statistics(metric.name, metric.compute_statistics([values[each] for each in variables], count))

    def compute_scores(self, group: WorkerGroup) -> Scores:
        """Return the scores over all workers' batches. All workers of `group` must call this."""
        total = self
        if group.size > 1:
            group.rendezvous(CollectiveTag.test)
            total = ScoreAccumulator(self._metrics.values())
            for worker_statistics in group.gather_dictionaries(self.statistics):
                for name, statistics in worker_statistics.items():
                    total.add_statistics(name, statistics)
        return {
            name: metric.compute_result(total.statistics[name]) if name in total.statistics else math.nan
            for name, metric in self._metrics.items()
        }


class Scorer:
    """Scores a model on a data set, in inference mode."""

    def __init__(self, objective: Objective, dataset: Dataset, step_count: int | None) -> None:
        self._objective, self._dataset, self._step_count = objective, dataset, step_count
        self._metric_outputs = list_metric_outputs(objective)
        self._outputs = list(dict.fromkeys(v for _, variables in self._metric_outputs for v in variables))
        self._function = combine(self._outputs)

    @property
    def score_names(self) -> list[str]:
        return [metric.name for metric, _ in self._metric_outputs]

    def compute_scores(self, group: WorkerGroup, verbose: Verbosity = 0) -> Scores:
        accumulator = ScoreAccumulator(metric for metric, _ in self._metric_outputs)
        with self._dataset.rewind_on_exit():
            batches = itertools.islice(self._dataset.iterate_sweep(), self._step_count)
            for batch in report_progress(batches, self._dataset.example_count, verbose):
                if shard := select_shard(batch, group):
                    accumulator.add_batch(self._metric_outputs, *self._evaluate(self._objective.create_feeds(shard)))
        return accumulator.compute_scores(group)

    @retry_if_lengths_change
    def _evaluate(self, feeds: Mapping[Variable, Any]) -> tuple[dict[Variable, Value], int]:
        """Return the outputs, and the sample count of the first."""
        runner = get_runner(self._function, self._outputs, False, feeds)
        program = runner.program
        inputs = runner.pack_inputs(bind_feeds(feeds, program.inputs), may_partition=True)
        arrays = runner.execute(runner.compute_outputs, inputs)
        values = [runner.unpack_value(inputs, v, data) for v, data in zip(program.outputs, arrays, strict=True)]
        sample_count = count_samples(runner, inputs, find_counted_variable(program, program.outputs[0]))
        return dict(zip(self._outputs, values, strict=True)), sample_count


def convert_result(variable: Variable, result: Any) -> Value:
    """Return an output of `Trainer.train_minibatch` as a `Value`."""
    if isinstance(result, list):
        return Value(result)
    return Value(result) if variable.dynamic_axes else Value.from_rows(np.asarray(result)[None])
