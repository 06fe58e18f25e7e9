"""One training step: the forward pass, the backward pass and the learners' updates in a single executable."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.backends.xla.backend import XlaBackend
from cntk_layers.compiler.backend import CompileOptions
from cntk_layers.compiler.batching.packing import Batch
from cntk_layers.compiler.batching.partitioning import PartitionedBatch
from cntk_layers.compiler.batching.planning import Carries, Carry, Feeds, Memo
from cntk_layers.compiler.ir.graph import list_instructions
from cntk_layers.compiler.lowering.autodiff import compute_training_gradients
from cntk_layers.compiler.lowering.interpreter import Effects, Interpreter
from cntk_layers.compiler.lowering.parts import run_parts
from cntk_layers.graph.variable import Variable
from cntk_layers.learners.compiled import CompiledLearner, LearnerArrays, Objective, run_update
from cntk_layers.learners.learner import Learner, list_update_scales
from cntk_layers.ops.nn.batch_norm import find_unregularized_parameters
from cntk_layers.ragged import Gradient, RowData, Sparse
from cntk_layers.runtime.executable_cache import UnkeyedReference, compile_function
from cntk_layers.runtime.memory import CallHistory, compute_signature
from cntk_layers.runtime.runner import PackedInputs, Runner
from cntk_layers.runtime.stored_arrays import BorrowedArrays
from cntk_layers.train.counting import count_samples, find_counted_variable


class StepDefinition(NamedTuple):
    #: The loss, then the metric if there is one.
    criteria: Sequence[Variable]
    #: Additional outputs that the caller has requested.
    outputs: Sequence[Variable]
    learners: Sequence[Learner]
    carries: Carries


class StepResult(NamedTuple):
    """The outputs of a step, on the device."""

    #: The sum of each criterion over the minibatch.
    totals: jax.Array
    outputs: list[RowData]
    effects: Effects


class _StepExecutables:
    """The jitted methods that steps of equal structure share, by name."""

    def __init__(self) -> None:
        self.jitted: dict[str, jax.stages.Wrapped] = {}


_shared_executables: weakref.WeakValueDictionary[Hashable, _StepExecutables] = weakref.WeakValueDictionary()
# Keeps the executables of a few deleted trainers, since a loop often deletes one before it creates the next.
_recent_executables: collections.deque[_StepExecutables] = collections.deque(maxlen=3)


class TrainingStep:
    """The executables for one `StepDefinition`: a fused step, and one that only computes gradients."""

    def __init__(self, definition: StepDefinition, options: CompileOptions) -> None:
        criteria, outputs, learners, carries = definition
        if any(isinstance(each, CompiledLearner) and each.requires_second_derivatives() for each in learners):
            # Only XLA's own operations have them.
            options = dataclasses.replace(options, backend=XlaBackend())
        # Each step chooses its own capacities. Padding changes rounding, so other trainers must not influence them.
        self.runner = Runner([*criteria, *outputs], True, options, carries=carries, checks_on_host=True)
        self.program = program = self.runner.program
        self._criterion_count = len(criteria)
        self._counted_variables = [find_counted_variable(program, v) for v in program.outputs[: len(criteria)]]
        # Only a fused step uses these, and only compiled learners can be fused.
        self._compiled_learners = cast(Sequence[CompiledLearner], learners)
        self._parameters = [parameter for learner in learners for parameter in learner.parameters]
        offsets = itertools.accumulate((len(learner.parameters) for learner in learners), initial=0)
        #: Each learner's range in `_parameters`.
        self._learner_slices = [slice(*bounds) for bounds in itertools.pairwise(offsets)]
        self._update_scales = list_update_scales(self._parameters)
        self._trainable_variables: set[Variable] = set(self._parameters)
        self._frozen_variables = [v for v in program.stored_variables if v not in self._trainable_variables]
        self._is_double = program.is_double or any(parameter.dtype == np.float64 for parameter in self._parameters)
        unregularized_parameters = find_unregularized_parameters(list_instructions(program.instructions))
        for learner in learners:
            learner.disable_regularization(unregularized_parameters)
        self._executables = self._find_executables(learners)
        self._reference = UnkeyedReference(self)
        self._fused_history, self._backward_history = CallHistory(), CallHistory()

    @property
    def is_stale(self) -> bool:
        """Whether the graph, or a parameter's `trainable` or `learning_rate_scale`, has changed."""
        return self.runner.is_stale or self._update_scales != list_update_scales(self._parameters)

    def _find_executables(self, learners: Sequence[Learner]) -> _StepExecutables:
        if self.program.calls_back or self.program.traces_user_code:
            return _StepExecutables()
        index_of: dict[Variable, int] = {v: index for index, v in enumerate(self.program.stored_variables)}
        learner_keys = tuple(
            (isinstance(each, CompiledLearner) and each.get_structure_key(), *map(index_of.get, each.parameters))
            for each in learners
        )
        update_key = learner_keys, self._update_scales
        key = self.runner.structure_key, self._criterion_count, update_key, *self._get_jit_options().items()
        executables = _shared_executables.setdefault(key, _StepExecutables())
        if executables not in _recent_executables:
            _recent_executables.append(executables)
        return executables

    def _get_jit_options(self) -> dict[str, Hashable]:
        return {}

    def _call_jitted[Result](
        self, method: Callable[..., Result], *arguments: object, memo: Memo, donates: bool = False
    ) -> Result:
        """Call one of this step's pure methods as a compiled function. `donates` applies to its first argument."""
        name, jitted = method.__name__, self._executables.jitted
        if name not in jitted:

            def run_method(reference: UnkeyedReference[TrainingStep], *arguments: object) -> Result:
                return getattr(reference.get_target(), name)(*arguments)

            run_method.__name__ = name
            jit_options = {"static_argnums": 0, "donate_argnums": 1 if donates else (), **self._get_jit_options()}
            jitted[name] = compile_function(run_method, self.program.options, **jit_options)
        with self._enter_precision():
            if not self.program.calls_back:
                return jitted[name](self._reference, *arguments)
            with self.program.enter_scope(memo):
                return jax.block_until_ready(jitted[name](self._reference, *arguments))

    def pack_inputs(self, feeds: Feeds) -> PackedInputs:
        """Validate and pack the feeds. Nothing has changed if this raises."""
        return self.runner.pack_inputs(feeds, may_partition=True)

    def count_samples(self, inputs: PackedInputs) -> list[int]:
        """Return the number of samples in each criterion's total."""
        return [count_samples(self.runner, inputs, variable) for variable in self._counted_variables]

    def _enter_precision(self) -> contextlib.AbstractContextManager[object]:
        return jax.enable_x64(True) if self._is_double else contextlib.nullcontext()

    # Pure functions, which are traced.

    def _create_interpreter(
        self, parameter_values: Sequence[jax.Array], frozen_values: Sequence[jax.Array], batch: Batch
    ) -> Interpreter:
        variables = [*self._parameters, *self._frozen_variables]
        array_of = dict(zip(variables, [*parameter_values, *frozen_values], strict=True))
        return Interpreter(self.program, [array_of[variable] for variable in self.program.stored_variables], batch)

    def _compute_loss(
        self, parameter_values: Sequence[jax.Array], frozen_values: Sequence[jax.Array], batch: Batch
    ) -> jax.Array:
        parts = batch.parts if isinstance(batch, PartitionedBatch) else [batch]
        interpreters = (self._create_interpreter(parameter_values, frozen_values, part) for part in parts)
        totals = (each.run(self.program.instructions).compute_total(self.program.outputs[0]) for each in interpreters)
        return functools.reduce(jnp.add, totals)

    def _compute_gradients(
        self,
        parameter_values: Sequence[jax.Array],
        frozen_values: Sequence[jax.Array],
        batch: Batch,
        allow_factored: bool = False,
    ) -> tuple[list[Gradient], StepResult]:
        def get_results(interpreter: Interpreter) -> tuple[jax.Array, StepResult]:
            totals = list(map(interpreter.compute_total, self.program.outputs[: self._criterion_count]))
            outputs = interpreter.get_outputs()[self._criterion_count :]
            return totals[0], StepResult(jnp.stack(totals), outputs, interpreter.collect_effects())

        def run_part(part: Batch) -> tuple[list[Any], Effects]:
            interpreter = self._create_interpreter(parameter_values, frozen_values, part)
            can_factor = allow_factored and part is batch
            learners = self._compiled_learners if can_factor else ()
            densified = {parameter for learner in learners for parameter in learner.list_densified_parameters()}
            gradients, result = compute_training_gradients(interpreter, updated, get_results, can_factor, densified)
            return [result.totals, *gradients, *result.outputs], result.effects

        updated = list(itertools.compress(self._parameters, self._update_scales))
        variables = [None, *updated, *self.program.outputs[self._criterion_count :]]
        (totals, *results), effects = run_parts(self.program, batch, run_part, variables)
        gradient_of = dict(zip(updated, results, strict=False))
        result = StepResult(totals, results[len(updated) :], effects)
        pairs = zip(map(gradient_of.get, self._parameters), parameter_values, strict=True)
        return [jnp.zeros_like(value) if gradient is None else gradient for gradient, value in pairs], result

    def _compute_step(
        self,
        donated_state: list[LearnerArrays],
        frozen_values: Sequence[jax.Array],
        batch: Batch,
        hyperparameters: Sequence[jax.Array],
    ) -> tuple[list[LearnerArrays], StepResult]:
        """`donated_state` and `hyperparameters` have one element for each learner."""
        values = [value for arrays in donated_state for value in arrays.parameter_values]
        gradients, result = self._compute_gradients(values, frozen_values, batch, allow_factored=True)
        # If the graph assigns to a trainable parameter, the update applies to the assigned value.
        assigned_values = {
            variable: result.effects.updates.pop(index)
            for index, variable in enumerate(self.program.stored_variables)
            if index in result.effects.updates and variable in self._trainable_variables
        }

        def compute_learner_loss(span: slice, learner_values: Sequence[jax.Array]) -> jax.Array:
            all_values = [*values[: span.start], *learner_values, *values[span.stop :]]
            return self._compute_loss(all_values, frozen_values, batch)

        def update_learner(index: int, arrays: LearnerArrays) -> LearnerArrays:
            learner, span = self._compiled_learners[index], self._learner_slices[index]
            learner_values = list(map(assigned_values.get, learner.parameters, arrays.parameter_values))
            objective = Objective(result.totals[0], functools.partial(compute_learner_loss, span))
            arrays = LearnerArrays(learner_values, arrays.state)
            return learner.compute_scaled_update(
                self._update_scales[span], arrays, gradients[span], hyperparameters[index], objective
            )

        def update_learners(state: list[LearnerArrays]) -> list[LearnerArrays]:
            return list(itertools.starmap(update_learner, enumerate(state)))

        if not result.effects.failures:
            return update_learners(donated_state), result
        # A loop of zero or one iteration updates in place, whereas `cond` would copy every table.
        iteration_count = 1 - jnp.stack(result.effects.failures).any().astype(np.int32)
        return jax.lax.fori_loop(0, iteration_count, lambda _, state: update_learners(state), donated_state), result

    # Execution.

    def run_fused(self, inputs: PackedInputs, sample_count: int, is_sweep_end: bool) -> StepResult:
        """Run the whole step, and store the new parameter values and learner states. A failure changes nothing."""
        learners, signature = self._compiled_learners, compute_signature(inputs.batch)
        hyperparameters = [learner.compute_hyperparameters(sample_count) for learner in learners]
        # A callback can raise in any step.
        donates = not self.program.calls_back

        def compute_arrays(state: list[LearnerArrays]) -> tuple[list[LearnerArrays], StepResult]:
            with BorrowedArrays(self._frozen_variables) as frozen_values:
                arguments = state, frozen_values, inputs.batch, hyperparameters
                return self._call_jitted(self._compute_step, *arguments, memo=inputs.memo, donates=donates)

        def commit_result(result: StepResult) -> None:
            self.commit_effects(inputs, result)
            for learner in learners:
                learner.advance_counters(sample_count, is_sweep_end)

        can_fail = not donates or self._fused_history.can_run_out_of_memory(signature)
        try:
            result = run_update(learners, compute_arrays, commit_result, can_fail=can_fail, donates=donates)
        except (jax.errors.JaxRuntimeError, MemoryError):
            self._discard_sizes(inputs, signature in self._fused_history)
            raise
        self._fused_history.record_success(signature)
        return result

    def run_backward(self, inputs: PackedInputs) -> tuple[list[list[Gradient]], StepResult]:
        """Return each learner's gradients. Nothing is stored: pass the result to `commit_effects`."""
        signature = compute_signature(inputs.batch)
        try:
            with BorrowedArrays([*self._parameters, *self._frozen_variables]) as arrays:
                values, frozen_values = arrays[: len(self._parameters)], arrays[len(self._parameters) :]
                gradients, result = self._call_jitted(
                    self._compute_gradients, values, frozen_values, inputs.batch, memo=inputs.memo
                )
            if self._backward_history.can_run_out_of_memory(signature):
                jax.block_until_ready((gradients, result))
        except (jax.errors.JaxRuntimeError, MemoryError):
            self._discard_sizes(inputs, signature in self._backward_history)
            raise
        self._backward_history.record_success(signature)
        return [gradients[span] for span in self._learner_slices], result

    def _discard_sizes(self, inputs: PackedInputs, has_succeeded_before: bool) -> None:
        if not has_succeeded_before:
            self.runner.packer.discard_sizes(inputs.batch.sizes)

    def commit_effects(self, inputs: PackedInputs, result: StepResult) -> None:
        self.runner.raise_failures(result.effects.failures)
        self.runner.commit_effects(inputs, result.effects)

    # Checkpoints.

    def serialize_state(self) -> dict[str, object]:
        """Return what the next step depends on besides the model: capacities, and sequences that may continue."""
        carries = [self.runner.carries.get(delay.outputs[0], Carry()) for delay in self.program.stateful_delays]
        entries = [{"rows": vars(rows) if isinstance(rows, Sparse) else rows, "count": n} for rows, n in carries]
        return {"sizes": self.runner.packer.get_state(), "carries": jax.device_get(entries)}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """The inverse of `serialize_state`. The state of another program is ignored."""
        self.runner.packer.restore_state(state["sizes"])
        if len(state["carries"]) == len(self.program.stateful_delays):
            for delay, entry in zip(self.program.stateful_delays, state["carries"], strict=True):
                rows = entry["rows"]
                if isinstance(rows, Mapping):
                    rows = Sparse(rows["indices"].astype(np.int32), rows["values"], rows["dim"])
                self.runner.carries[delay.outputs[0]] = Carry(rows, entry["count"])
