"""`Evaluator`: measures a metric, one minibatch at a time."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import jax

from cntk_layers.compiler.backend import CompileOptions
from cntk_layers.compiler.batching.packing import Batch
from cntk_layers.compiler.batching.planning import Carries
from cntk_layers.compiler.lowering.interpreter import Effects, Interpreter
from cntk_layers.compiler.lowering.parts import run_parts
from cntk_layers.compiler.program import Program
from cntk_layers.graph.device import DeviceDescriptor
from cntk_layers.graph.function import Function, combine
from cntk_layers.graph.type_aliases import Feeds
from cntk_layers.graph.variable import Variable
from cntk_layers.learners.schedules import Schedule
from cntk_layers.logging import ProgressWriter
from cntk_layers.ops.user.lowering import retry_if_lengths_change
from cntk_layers.runtime.compile_options import get_compile_options
from cntk_layers.runtime.devices import use_device
from cntk_layers.runtime.memory import CallHistory, compute_signature
from cntk_layers.runtime.runner import Runner
from cntk_layers.train.counting import count_samples, find_counted_variable
from cntk_layers.train.distributed.workers import CollectiveTag, WorkerGroup, get_job_group, get_local_group
from cntk_layers.train.sources import BoundSource
from cntk_layers.values.feeds import bind_feeds, infer_input_shapes

type ProgressWriters = ProgressWriter | Sequence[ProgressWriter] | None


class _MetricTotal(NamedTuple):
    #: Reading it may wait for the device.
    value: jax.Array | float
    sample_count: int


class _MetricRunner(NamedTuple):
    runner: Runner
    counted_variable: Variable | None
    history: CallHistory


class TestResult(NamedTuple):
    """The result of one pass over test data."""

    average: float
    samples: int
    minibatches: int


def to_list[Element](items: Element | Sequence[Element] | None) -> list[Element]:
    """Convert None, a single element, or a list or tuple to a list."""
    return list(items) if isinstance(items, (list, tuple)) else [] if items is None else [cast(Element, items)]


def as_function(operand: Function | Variable) -> Function:
    return operand if isinstance(operand, Function) else combine(operand)


def _compute_total(program: Program, stored_arrays: Sequence[jax.Array], batch: Batch) -> tuple[jax.Array, Effects]:
    def run_part(part: Batch) -> tuple[list[jax.Array], Effects]:
        interpreter = Interpreter(program, stored_arrays, part).run(program.instructions)
        return [interpreter.compute_total(program.outputs[0])], interpreter.collect_effects()

    (total,), effects = run_parts(program, batch, run_part, [None])
    return total, effects


def is_empty_minibatch(arguments: Feeds) -> bool:
    return isinstance(arguments, Mapping) and not arguments


def has_sweep_end(arguments: Feeds) -> bool:
    """Whether these feeds come from a reader, and hold the end of a sweep."""
    feeds = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    for feed in feeds.values() if isinstance(feeds, Mapping) else (feeds,):
        if getattr(feed, "end_of_sweep", False):
            return True
    return False


class Evaluator:
    """Averages a metric over minibatches, and reports to progress writers.

    Args:
        eval_function: The metric, with one output.
        progress_writers: Writers that receive the metric of each minibatch.

    Example:
        >>> x = C.input_variable(1)
        >>> C.Evaluator(x * x).test_minibatch({x: [[1], [3]]})
        5.0
    """

    def __init__(self, eval_function: Function | Variable | None, progress_writers: ProgressWriters = None) -> None:
        self._metric = None if eval_function is None else as_function(eval_function)
        if self._metric is not None and len(self._metric.outputs) != 1:
            raise ValueError(f"a metric has one output, got {len(self._metric.outputs)}; pick one from .outputs")
        self._runners: dict[CompileOptions, _MetricRunner] = {}
        self._test_carries: Carries = {}
        self._writers: list[ProgressWriter] = []
        self.add_progress_writers(progress_writers)

    @property
    def evaluation_function(self) -> Function | None:
        """The metric."""
        return self._metric

    def progress_writers(self) -> tuple[ProgressWriter, ...]:
        """The writers that it reports to."""
        return tuple(self._writers)

    def add_progress_writers(self, progress_writers: ProgressWriters) -> None:
        """Report to further writers.

        Args:
            progress_writers: One or more writers. Those that it has already are skipped.
        """
        for writer in to_list(progress_writers):
            if not isinstance(writer, ProgressWriter):
                raise TypeError(f"a progress writer is a ProgressWriter, such as a ProgressPrinter, got {writer!r}")
            if writer not in self._writers:
                self._writers.append(writer)

    def test_minibatch(
        self, arguments: Feeds, device: DeviceDescriptor | None = None, distributed: bool = False
    ) -> float:
        """Evaluate the metric on one minibatch, in inference mode.

        Args:
            arguments: The data, in any form that `Function.eval` accepts.
            device: The device to run on. The default is `use_default_device()`.
            distributed: Whether to average over the minibatches of all workers, which must then all call this.

        Returns:
            The metric's mean over the samples.
        """
        total, sample_count = self._test_minibatch(
            arguments, device, get_job_group() if distributed else get_local_group()
        )
        if not sample_count and not distributed:
            raise ValueError("the minibatch is empty, so it has no average")
        return float(total) / max(sample_count, 1)

    def _test_minibatch(self, arguments: Feeds, device: DeviceDescriptor | None, group: WorkerGroup) -> _MetricTotal:
        if self._metric is None:
            raise ValueError("there is no metric to test; give the Trainer the criterion (loss, metric)")
        total, sample_count = _MetricTotal(0.0, 0)
        if not (is_empty_minibatch(arguments) and self._metric.arguments):
            with use_device(device):
                total, sample_count = self._evaluate_metric(self._metric, arguments)
        if group.size > 1:
            total, sample_count = group.rendezvous(CollectiveTag.test, [float(total), sample_count])[:, :2].sum(0)
        for writer in self._writers if sample_count else ():
            writer.update_test(int(sample_count), total)
        return _MetricTotal(total, int(sample_count))

    @retry_if_lengths_change
    def _evaluate_metric(self, metric: Function, arguments: Feeds) -> _MetricTotal:
        options = get_compile_options()
        if options not in self._runners or self._runners[options].runner.is_stale:
            infer_input_shapes(metric, arguments)
            runner = Runner(
                metric.outputs, False, options, carries=self._test_carries, shares_executables=True, checks_on_host=True
            )
            counted_variable = find_counted_variable(runner.program, runner.program.outputs[0])
            self._runners[options] = _MetricRunner(runner, counted_variable, CallHistory())
        runner, counted_variable, history = self._runners[options]
        inputs = runner.pack_inputs(bind_feeds(arguments, runner.program.inputs), may_partition=True)
        signature = compute_signature(inputs.batch)
        should_wait = history.can_run_out_of_memory(signature)
        total = runner.execute(runner.compile(_compute_total), inputs, should_wait=should_wait)
        history.record_success(signature)
        return _MetricTotal(total, count_samples(runner, inputs, counted_variable))

    def summarize_test_progress(self) -> None:
        """Have the writers summarize the minibatches that were tested since the last summary."""
        for writer in self._writers:
            writer.write_test_summary()


def run_test_pass(
    evaluator: Evaluator,
    bound_source: BoundSource,
    size_schedule: Schedule,
    group: WorkerGroup,
    max_samples: int | None = None,
    device: DeviceDescriptor | None = None,
) -> TestResult:
    """Test until the data or `max_samples` ends, or on one sweep of infinite data. Then rewind the source."""
    source, limit = bound_source.source, sys.maxsize if max_samples is None else max_samples
    stops_at_sweep_end = source.is_infinite() and (max_samples is None or bool(bound_source.values))
    initial_state, totals, sample_count = source.get_checkpoint_state(), [], 0
    try:
        while sample_count < limit:
            size = min(int(size_schedule[sample_count]), limit - sample_count)
            minibatch = bound_source.read_minibatch(size, group.size, group.rank, device)
            total = evaluator._test_minibatch(minibatch, device, group)
            if not total.sample_count:
                break
            totals.append(total.value)
            sample_count += total.sample_count
            if stops_at_sweep_end and group.rendezvous(CollectiveTag.test, [has_sweep_end(minibatch)]).any():
                break
    finally:
        source.restore_from_checkpoint(initial_state)
    if not sample_count:
        raise ValueError("the test data gave no samples; if its source has been read to the end, make a new one")
    evaluator.summarize_test_progress()
    return TestResult(sum(map(float, totals)) / sample_count, sample_count, len(totals))
