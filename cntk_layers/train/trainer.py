"""`Trainer`: trains a model one minibatch at a time."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from cntk_layers.compiler.batching.planning import Carries
from cntk_layers.formats.models import attribute_errors_to_file
from cntk_layers.graph.axis import Axis
from cntk_layers.graph.device import DeviceDescriptor
from cntk_layers.graph.function import Function, combine, flatten_outputs
from cntk_layers.graph.storage import storage_lock
from cntk_layers.graph.type_aliases import Feeds
from cntk_layers.graph.variable import Parameter, Variable
from cntk_layers.learners import Learner, optax_learner
from cntk_layers.learners.optax_adapter import Optimizer, is_optimizer
from cntk_layers.ops import reduce_sum
from cntk_layers.ops.user.lowering import retry_if_lengths_change
from cntk_layers.ragged import Gradient
from cntk_layers.runtime.devices import use_device
from cntk_layers.runtime.function_methods import as_list
from cntk_layers.runtime.interrupts import DeferredSignals
from cntk_layers.runtime.runner import PackedInputs
from cntk_layers.train.checkpoints import get_state_path, read_checkpoint, write_checkpoint
from cntk_layers.train.configs import DataUnit
from cntk_layers.train.distributed.devices import Placement, get_placement
from cntk_layers.train.distributed.learner import DistributedLearner, StepOutcome, get_local_checkpoint
from cntk_layers.train.distributed.totals import CriterionTotals
from cntk_layers.train.distributed.workers import CollectiveTag, get_job_group, get_local_group
from cntk_layers.train.evaluator import (
    Evaluator,
    ProgressWriters,
    as_function,
    has_sweep_end,
    is_empty_minibatch,
    to_list,
)
from cntk_layers.train.sharded_step import create_training_step
from cntk_layers.train.step import StepDefinition, StepResult, TrainingStep
from cntk_layers.values.feeds import bind_feeds, infer_input_shapes
from cntk_layers.values.results import present

type Output = Function | Variable
#: A loss, a pair (loss, metric), or a function with those two outputs.
type CriterionLike = Output | Sequence[Output | None]
type LearnersLike = Learner | Sequence[Learner] | Optimizer

_STEP_STATE_KEY = "StepState"


class _PreparedRestore(NamedTuple):
    """A checkpoint that has been read and validated."""

    path: Path
    restore_trainer: Callable[[], None]
    external_state: dict[str, Any]
    sample_count: int


class Trainer(Evaluator):
    """Minimizes a loss, one minibatch at a time.

    Args:
        model: The function that checkpoints store besides the criterion, or None.
        criterion: The loss, a pair (loss, metric), or a function with those two outputs. Each is summed over the
            samples.
        parameter_learners: One or more learners, of which each updates its own parameters; or an optax optimizer, which
            updates all.
        progress_writers: Writers that receive the loss and the metric of each minibatch.

    Example:
        >>> x, w = C.input_variable(1), C.parameter(1, init=3)
        >>> trainer = C.Trainer(None, C.square(w - x), C.sgd([w], 0.25))
        >>> trainer.train_minibatch({x: [[1]]})
        True
        >>> trainer.previous_minibatch_loss_average, w.value
        (4.0, array([2.], dtype=float32))
    """

    def __init__(
        self,
        model: Output | None,
        criterion: CriterionLike,
        parameter_learners: LearnersLike,
        progress_writers: ProgressWriters = None,
    ) -> None:
        if isinstance(parameter_learners, (Function, Variable)):
            raise TypeError(
                "a Trainer takes its loss and metric as one tuple: Trainer(model, (loss, metric), learners)"
            )
        self._loss, metric = self._get_loss_metric(criterion)
        super().__init__(metric, progress_writers)
        self._model = None if model is None else as_function(model)
        self._criteria = flatten_outputs([self._loss, *to_list(metric)])
        self._arguments = (criterion if isinstance(criterion, Function) else combine(self._criteria)).arguments
        parameters = combine([*to_list(self._model), *self._criteria]).parameters
        self._learners = _parse_learners(parameter_learners, parameters)
        self._distributed_learners = [learner for learner in self._learners if isinstance(learner, DistributedLearner)]
        self._group = get_job_group() if self._distributed_learners else get_local_group()
        if self._distributed_learners:
            self._distributed_learners[0].broadcast_parameters = parameters
        self._steps: dict[tuple[tuple[Variable, ...], Placement], TrainingStep] = {}
        self._carries: Carries = {}
        self._last_step: TrainingStep | None = None
        #: Restored from a checkpoint, and applied to the next step.
        self._restored_step_state: Mapping[str, Any] = {}
        self._previous_totals = CriterionTotals()
        #: The last reported value of each hyperparameter, by learner index and title.
        self._reported_values: dict[tuple[int, str], float] = {}

    @staticmethod
    def _get_loss_metric(criterion: CriterionLike) -> tuple[Function, Function | None]:
        """CNTK's name for splitting a criterion, which subclasses of `Trainer` call."""
        return _parse_criterion(criterion)

    @property
    def model(self) -> Function | None:
        """The `model` argument."""
        return self._model

    @property
    def loss_function(self) -> Function:
        """The loss."""
        return self._loss

    @property
    def parameter_learners(self) -> tuple[Learner, ...]:
        """The learners."""
        return self._learners

    @property
    def total_number_of_samples_seen(self) -> int:
        """The number of samples that the first learner has processed."""
        return self._learners[0].get_counters().sample_count

    def total_number_of_units_seen(self, unit: DataUnit) -> int:
        """Count what the first learner has processed.

        Args:
            unit: Whether to count samples, minibatches or sweeps.

        Returns:
            The count, including that of a restored checkpoint.
        """
        counters = self._learners[0].get_counters()
        if unit == DataUnit.sample:
            return counters.sample_count
        return counters.minibatch_count if unit == DataUnit.minibatch else counters.sweep_count

    @property
    def previous_minibatch_sample_count(self) -> int:
        """The sample count of the last minibatch's loss."""
        return self._previous_totals.sample_count

    @property
    def previous_minibatch_loss_average(self) -> float:
        """The last minibatch's loss for each sample, from before its update."""
        return self._read_average(0)

    @property
    def previous_minibatch_evaluation_average(self) -> float:
        """The last minibatch's metric for each of the metric's own samples, from before its update."""
        if self._metric is None:
            raise ValueError("there is no metric to report; give the Trainer the criterion (loss, metric)")
        return self._read_average(1)

    def _read_average(self, index: int) -> float:
        totals, counts = self._previous_totals
        if not counts[0]:
            raise RuntimeError("there is no average: no minibatch was trained on yet, or the last one was empty")
        return float(np.asarray(totals)[index]) / counts[index] if any(counts[index:]) else 0.0

    @overload
    def train_minibatch(
        self,
        arguments: Feeds,
        outputs: None = None,
        device: DeviceDescriptor | None = None,
        is_sweep_end: bool | None = None,
    ) -> bool: ...

    @overload
    def train_minibatch(
        self,
        arguments: Feeds,
        outputs: Output | Iterable[Output],
        device: DeviceDescriptor | None = None,
        is_sweep_end: bool | None = None,
    ) -> tuple[bool, dict[Output, Any]]: ...

    def train_minibatch(
        self,
        arguments: Feeds,
        outputs: Output | Iterable[Output] | None = None,
        device: DeviceDescriptor | None = None,
        is_sweep_end: bool | None = None,
    ) -> bool | tuple[bool, dict[Output, Any]]:
        """Compute the loss and its gradients on one minibatch, and update the parameters.

        Args:
            arguments: The data, in any form that `Function.eval` accepts. An empty dict signals the end of the data.
            outputs: Variables or functions whose values to return.
            device: The device to run on. The default is `use_default_device()`.
            is_sweep_end: Whether this minibatch ends a sweep. A minibatch from a source records that itself.

        Returns:
            Whether training should continue. With `outputs`, a pair of that and a dict of their values from before the
            update.
        """
        requested = [] if outputs is None else as_list(outputs)
        if self._distributed_learners:
            with DeferredSignals(is_interruptible=True), storage_lock:
                for learner in self._distributed_learners:
                    learner.begin_step()
        if is_empty_minibatch(arguments) and self._arguments:
            with DeferredSignals(is_interruptible=True), storage_lock:
                outcome = self._end_step(None, CriterionTotals(), False)
            self._report_progress(outcome)
            return (outcome.should_continue, {}) if requested else outcome.should_continue
        return self._train_on_arguments(arguments, requested, device, bool(is_sweep_end) or has_sweep_end(arguments))

    @retry_if_lengths_change
    def _train_on_arguments(
        self, arguments: Feeds, requested: Sequence[Output], device: DeviceDescriptor | None, is_sweep_end: bool
    ) -> bool | tuple[bool, dict[Output, Any]]:
        with use_device(device):
            step = self._get_step(tuple(flatten_outputs(requested)) if requested else (), arguments)
            inputs = step.pack_inputs(bind_feeds(arguments, step.program.inputs))
            if self._writers:
                self._report_scheduled_values()
            result, outcome = self._run_step(step, inputs, is_sweep_end)
            self._report_progress(outcome)
        should_continue = outcome.should_continue
        if not requested:
            return should_continue
        keys = [
            key for each in requested for key in ([each] if len(flatten_outputs(each)) == 1 else flatten_outputs(each))
        ]
        triples = zip(keys, step.program.outputs[len(self._criteria) :], result.outputs, strict=True)
        return should_continue, {key: present(step.runner.unpack_value(inputs, v, data), v) for key, v, data in triples}

    def _get_step(self, outputs: tuple[Variable, ...], arguments: Feeds) -> TrainingStep:
        placement = get_placement()
        step = self._steps.get((outputs, placement))
        if step is None or step.is_stale:
            infer_input_shapes(combine([*self._criteria, *outputs]), arguments)
            learners = [each.local_learner if isinstance(each, DistributedLearner) else each for each in self._learners]
            definition = StepDefinition(self._criteria, outputs, learners, self._carries)
            step = self._steps[outputs, placement] = create_training_step(definition, placement)
        if self._restored_step_state:
            state, self._restored_step_state = self._restored_step_state, {}
            step.restore_state(state)
        self._last_step = step
        return step

    def _run_step(self, step: TrainingStep, inputs: PackedInputs, is_sweep_end: bool) -> tuple[StepResult, StepOutcome]:
        sample_counts = step.count_samples(inputs)
        is_fused = sample_counts[0] > 0 and all([learner.can_fuse_update() for learner in self._learners])
        if is_fused:
            gradients, result = None, step.run_fused(inputs, sample_counts[0], is_sweep_end)
        else:
            gradients, result = step.run_backward(inputs)
        totals = CriterionTotals(result.totals, sample_counts)
        if is_fused and not self._distributed_learners:
            return result, StepOutcome(True, totals, totals)
        with DeferredSignals(is_interruptible=True), storage_lock:
            if not is_fused:
                step.commit_effects(inputs, result)
            outcome = self._end_step(gradients if totals.sample_count else None, totals, is_sweep_end)
        # A minibatch of empty sequences updates nothing, but it is not the end of the data.
        return result, outcome if totals.sample_count else outcome._replace(should_continue=True)

    def _end_step(
        self, gradients: Sequence[Sequence[Gradient]] | None, totals: CriterionTotals, is_sweep_end: bool
    ) -> StepOutcome:
        """Apply each learner's `gradients`, if any. Training continues if any learner does."""
        should_continue, aggregated = gradients is None and totals.sample_count > 0, None
        for index, learner in enumerate(self._learners):
            if isinstance(learner, DistributedLearner):
                outcome = learner.end_step(gradients[index] if gradients else None, totals, is_sweep_end)
                should_continue |= outcome.should_continue
                aggregated = outcome if learner.aggregates_metrics else aggregated or outcome
            elif gradients:
                should_continue |= learner.apply_gradients(gradients[index], totals.sample_count, is_sweep_end)
        return (aggregated or StepOutcome(should_continue, totals, totals))._replace(should_continue=should_continue)

    def _report_progress(self, outcome: StepOutcome) -> None:
        self._previous_totals, totals = outcome.minibatch_totals, outcome.reported_totals
        for writer in self._writers if totals.sample_count else ():
            writer.update_training(totals.sample_count, totals.values, *totals.sample_counts[1:])
            if outcome.synchronized_sample_count:
                writer.update_distributed_sync(outcome.synchronized_sample_count)

    def _report_scheduled_values(self) -> None:
        for index, learner in enumerate(self._learners):
            for title, size, value in learner.list_scheduled_values():
                if self._reported_values.get((index, title)) != value:
                    self._reported_values[index, title] = value
                    for writer in self._writers:
                        writer.write(f"{title} per {size} samples" if size else f"{title} per minibatch", value)

    def summarize_training_progress(self) -> None:
        """Have the writers summarize the minibatches since the last summary, as one epoch."""
        for writer in self._writers:
            writer.write_training_summary()

    @functools.cached_property
    def _checkpoint_function(self) -> Function:
        """The function in a checkpoint's model file. It has CNTK's outputs, so that each restores the other's."""
        outputs = flatten_outputs(to_list(self._model))
        for criterion, name in zip(self._criteria, ("aggregateLoss", "aggregateEvalMetric"), strict=False):
            outputs.append(criterion)
            if criterion.dynamic_axes:
                outputs.append(reduce_sum(criterion, axis=Axis.all_axes(), name=name).output)
        return combine(outputs)

    def save_checkpoint(
        self, filename: str | os.PathLike[str], external_state: Mapping[str, Any] | None = None
    ) -> None:
        """Save the model and the learners' state. In a job, all workers must call this.

        Args:
            filename: The path of the model file. The rest is written to `filename.ckp`.
            external_state: A dict of numbers, strings, arrays, lists and dicts to store too, such as a source's
                position.
        """
        with DeferredSignals(is_interruptible=True), storage_lock:
            self._write_checkpoint(Path(filename), external_state or {})

    def _write_checkpoint(self, path: Path, external_state: Mapping[str, Any]) -> None:
        group = self._group
        group.rendezvous(CollectiveTag.checkpoint)
        step_state = self._restored_step_state or (self._last_step.serialize_state() if self._last_step else {})
        worker_state = {
            "external_worker_state": external_state,
            "internal_worker_state": {_STEP_STATE_KEY: step_state},
        }
        worker_states = group.gather_dictionaries(worker_state) if group.size > 1 else []
        state = {
            "Version": 1,
            "ExternalState": external_state,
            "DistributedState": {str(rank): each for rank, each in enumerate(worker_states)},
            "Learners": [learner.serialize_state() for learner in self._learners],
            _STEP_STATE_KEY: step_state,
        }
        is_written = False
        try:
            if group.rank == 0:
                write_checkpoint(path, self._checkpoint_function, state)
                is_written = True
        finally:
            is_written = bool(group.rendezvous(CollectiveTag.checkpoint, [is_written]).any())
        if not is_written:
            raise RuntimeError(f"worker 0 could not write the checkpoint '{path}'; see its error")

    def restore_from_checkpoint(self, filename: str | os.PathLike[str]) -> dict[str, Any]:
        """Restore the model and the learners' state. If the checkpoint does not match them, nothing changes.

        Args:
            filename: The path that was given to `save_checkpoint`.

        Returns:
            The checkpoint's `external_state`.
        """
        prepared = self._prepare_restore(Path(filename))
        prepared.restore_trainer()
        return prepared.external_state

    def _prepare_restore(self, path: Path) -> _PreparedRestore:
        restore_model, state = read_checkpoint(path, self._checkpoint_function)
        with attribute_errors_to_file(get_state_path(path)):
            learner_states = state.get("Learners", ())
            if len(learner_states) != len(self._learners):
                raise ValueError(
                    f"it has the state of {len(learner_states)} learners, but this trainer has {len(self._learners)}"
                )
            restore_functions = [
                learner.prepare_restore(each if isinstance(learner, DistributedLearner) else get_local_checkpoint(each))
                for learner, each in zip(self._learners, learner_states, strict=True)
            ]
            external_state, step_state = state.get("ExternalState", {}), state.get(_STEP_STATE_KEY, {})
            # With another number of workers, all resume from worker 0's state.
            if len(worker_states := state.get("DistributedState", ())) == self._group.size:
                worker_state = worker_states[str(self._group.rank)]
                external_state = worker_state["external_worker_state"]
                step_state = worker_state["internal_worker_state"].get(_STEP_STATE_KEY)
            sample_count = int(get_local_checkpoint(learner_states[0])["sample_count"])

        def restore_trainer() -> None:
            with DeferredSignals(), storage_lock:
                for restore_function in (restore_model, *restore_functions):
                    restore_function()
                self._carries.clear()
                self._last_step, self._restored_step_state = None, step_state or {}

        return _PreparedRestore(path, restore_trainer, external_state, sample_count)


def _parse_criterion(criterion: CriterionLike) -> tuple[Function, Function | None]:
    """Return the loss and the metric."""
    elements: Sequence[Output | None] = to_list(criterion)
    if len(elements) == 1 and len(flatten_outputs(elements)) > 1:
        elements = flatten_outputs(elements)
    outputs = [element for element in elements if element is not None]
    if not 1 <= len(elements) <= 2 or elements[0] is None or len(flatten_outputs(outputs)) != len(outputs):
        raise ValueError(f"a criterion is a loss or a pair (loss, metric), each with one output, got {criterion!r}")
    return as_function(outputs[0]), as_function(outputs[1]) if len(outputs) > 1 else None


def _parse_learners(argument: LearnersLike, parameters: Sequence[Parameter]) -> tuple[Learner, ...]:
    learners: list[Any] = [argument] if is_optimizer(argument) else to_list(argument)
    if len(learners) == 1 and is_optimizer(learners[0]):
        learners = [optax_learner(parameters, learners[0])]
    if not learners:
        raise ValueError("a Trainer needs at least one learner, such as sgd(model.parameters, 0.1)")
    for learner in learners:
        if not isinstance(learner, Learner):
            raise TypeError(f"parameter_learners holds learners, such as sgd(model.parameters, 0.1), got {learner!r}")
    model_parameters = set(parameters)
    for parameter, count in collections.Counter(p for learner in learners for p in learner.parameters).items():
        if count > 1:
            raise ValueError(f"{parameter} is given to {count} learners; a Trainer updates each parameter once")
        if parameter not in model_parameters:
            raise ValueError(f"a learner has {parameter}, which neither the model nor the criterion uses")
    return tuple(learners)
