"""Learners whose rule the user writes, in Python or as a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from cntk_layers.learners.learner import (
    Checkpoint,
    GradientValues,
    Learner,
    ParametersLike,
    RestoreFunction,
    check_state_shapes,
    list_update_scales,
    validate_parameters,
)
from cntk_layers.learners.schedules import ScheduleLike

from cntk_layers.graph.function import Function, combine
from cntk_layers.graph.storage import storage_lock
from cntk_layers.graph.variable import Constant, Parameter, StoredVariable
from cntk_layers.ragged import Gradient, RowGradient
from cntk_layers.runtime.function_methods import get_runner
from cntk_layers.runtime.interrupts import DeferredSignals
from cntk_layers.values import NDArrayView

type UpdateGraph = Function | Sequence[Function]


class _CallableTuple(tuple[Parameter, ...]):
    def __call__(self) -> tuple[Parameter, ...]:
        return tuple(self)


@contextlib.contextmanager
def _scale_updates(parameters: Sequence[Parameter]) -> Iterator[None]:
    """Apply `trainable` and `learning_rate_scale` to the changes that the block makes."""
    scaled = [
        (p, p.value, scale) for p, scale in zip(parameters, list_update_scales(parameters), strict=True) if scale != 1
    ]
    yield
    for parameter, old, scale in scaled:
        parameter.value = old + scale * (parameter.value - old) if scale else old


class UserLearner(Learner):
    """A learner written in Python. Subclass it, and have `update` assign to each parameter's `value`.

    Args:
        parameters: The parameters to update.
        lr_schedule: The learning rate, or a schedule of it.
        as_numpy: Whether `update` gets gradients as NumPy arrays, rather than `NDArrayView`s.
    """

    def __init__(self, parameters: ParametersLike, lr_schedule: ScheduleLike, as_numpy: bool = True) -> None:
        super().__init__(parameters, lr_schedule)
        self.as_numpy = as_numpy

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The parameters that it updates. In CNTK this is a method here, so it may also be called."""
        return _CallableTuple(self._parameters)

    @parameters.setter
    def parameters(self, parameters: ParametersLike) -> None:
        self._parameters = validate_parameters(parameters)

    def update(self, gradient_values: GradientValues, training_sample_count: int, sweep_end: bool = False) -> bool:
        """Override this to apply one update from each parameter's summed gradient. Return False to stop training."""
        raise NotImplementedError(f"{type(self).__name__} must define update(gradient_values, sample_count, sweep_end)")

    def reset_learning_rate(self, learningRateSchedule: ScheduleLike) -> None:
        super().reset_learning_rate(learningRateSchedule)

    def restore_from_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Override this and `create_checkpoint` to save additional state: a dict of numbers, strings and arrays."""
        self._make_restore_function(checkpoint)()

    def serialize_state(self) -> dict[str, Any]:
        return Learner.create_checkpoint(self) | self.create_checkpoint()

    def prepare_restore(self, checkpoint: Checkpoint) -> RestoreFunction:
        restore_counters = self._make_restore_function(checkpoint)

        def restore() -> None:
            restore_counters()
            self.restore_from_checkpoint(checkpoint)

        return restore

    def apply_gradients(self, gradients: Sequence[Gradient], sample_count: int, is_sweep_end: bool) -> bool:
        gradient_values: dict[Parameter, np.ndarray | NDArrayView] = {}
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            array = _copy_gradient_to_host(parameter, gradient)
            gradient_values[parameter] = array if self.as_numpy else NDArrayView.from_dense(array)
        with _scale_updates(self._parameters):
            should_continue = self.update(gradient_values, sample_count, bool(is_sweep_end))
        self.advance_counters(sample_count, is_sweep_end)
        return should_continue is None or bool(should_continue)


def _copy_gradient_to_host(parameter: StoredVariable, gradient: Gradient) -> np.ndarray:
    """Return a dense, writable copy."""
    if not isinstance(gradient, RowGradient):
        return np.array(gradient)
    table = np.zeros((parameter.shape[0] + 1, *parameter.shape[1:]), parameter.dtype)
    table[np.asarray(gradient.indices)] = gradient.values
    return table[:-1]


class UniversalLearner(Learner):
    """Runs a graph that reads the gradients from constants and assigns to the parameters."""

    def __init__(self, parameters: ParametersLike, gradients: Sequence[Constant], update: UpdateGraph) -> None:
        super().__init__(parameters, 1.0)
        if len(gradients) != len(self._parameters):
            raise ValueError(f"there are {len(self._parameters)} parameters, but {len(gradients)} gradients")
        self._gradients, self._update = gradients, update if isinstance(update, Function) else combine(update)
        if self._update.arguments:
            raise ValueError(f"a universal learner cannot feed {self._update.arguments[0]}; use a constant instead")
        operands = {*self._parameters, *gradients}
        #: The variables that persist between updates, such as accumulators.
        self._state_variables: list[StoredVariable] = [
            v for v in self._update.inputs if isinstance(v, StoredVariable) and v not in operands
        ]

    def apply_gradients(self, gradients: Sequence[Gradient], sample_count: int, is_sweep_end: bool) -> bool:
        for constant, gradient in zip(self._gradients, gradients, strict=True):
            constant._data = (
                _copy_gradient_to_host(constant, gradient) if isinstance(gradient, RowGradient) else gradient
            )
        runner = get_runner(self._update, self._update.outputs, training=False, arguments={})
        inputs = runner.pack_inputs({})
        with runner.program.enter_scope(), runner.borrow_stored_arrays() as stored_arrays:
            _, effects = runner.wait_for_result(runner.compute_outputs(stored_arrays, inputs.batch), inputs)
        runner.raise_failures(effects.failures)
        with _scale_updates(self._parameters), DeferredSignals(), storage_lock:
            runner.commit_effects(inputs, effects)
            self.advance_counters(sample_count, is_sweep_end)
        return True

    def create_checkpoint(self) -> dict[str, Any]:
        return super().create_checkpoint() | {"constants": [variable.value for variable in self._state_variables]}

    def prepare_restore(self, checkpoint: Checkpoint) -> RestoreFunction:
        restore_counters = super().prepare_restore(checkpoint)
        # CNTK's own checkpoints do not hold them.
        saved = checkpoint.get("constants") or [variable.value for variable in self._state_variables]
        check_state_shapes(saved, [variable.shape for variable in self._state_variables])

        def restore() -> None:
            restore_counters()
            for variable, value in zip(self._state_variables, saved, strict=True):
                if not np.array_equal(variable.value, value):
                    variable.value = value

        return restore


def universal(
    update_func: Callable[[Sequence[Parameter], Sequence[Constant]], UpdateGraph], parameters: ParametersLike
) -> Learner:
    """Create a learner whose rule is a graph.

    Args:
        update_func: A function (parameters, gradients) that returns the `assign`s of one update. Each gradient has the
            shape of its parameter.
        parameters: The parameters to update.

    Returns:
        A learner that evaluates the graph for each minibatch.

    Example:
        >>> w = C.parameter(2, init=1)
        >>> learner = C.universal(lambda ws, gs: C.assign(ws[0], ws[0] - 0.5 * gs[0]), [w])
        >>> learner.update({w: [2, 4]}, 1), w.value
        (True, array([ 0., -1.], dtype=float32))
    """
    parameters = validate_parameters(parameters)
    for parameter in parameters:
        if min(parameter.shape, default=0) < 0:
            raise ValueError(f"the shape of {parameter} is not known yet; apply its layer to an input first")
    gradients = [Constant(0, parameter.shape, parameter.dtype, name="grad") for parameter in parameters]
    return UniversalLearner(parameters, gradients, update_func(parameters, gradients))
