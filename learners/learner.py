"""`Learner`: the counters and schedules that the host keeps for an update rule."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from cntk_layers.learners.schedules import IGNORE, Schedule, ScheduleLike, learning_parameter_schedule
from numpy.typing import ArrayLike

from cntk_layers.graph.variable import Parameter, Variable
from cntk_layers.ragged import Gradient
from cntk_layers.values import NDArrayView

type ParametersLike = Parameter | Iterable[Parameter]
type GradientValues = Mapping[Parameter, ArrayLike | NDArrayView]
#: A dictionary of a checkpoint file: numbers, strings, arrays, lists and dictionaries.
type Checkpoint = Mapping[str, Any]
#: Applies a checkpoint that has been validated. It cannot fail.
type RestoreFunction = Callable[[], None]


class Counters(NamedTuple):
    """The amount of data that a learner has processed."""

    sample_count: int = 0
    minibatch_count: int = 0
    sweep_count: int = 0

    def add_minibatch(self, sample_count: int, is_sweep_end: bool) -> Counters:
        return Counters(self.sample_count + sample_count, self.minibatch_count + 1, self.sweep_count + is_sweep_end)


class ScheduledValue(NamedTuple):
    """The current value of a hyperparameter, for progress writers."""

    title: str
    #: The reference minibatch size of `value`, or `IGNORE`.
    minibatch_size: int
    value: float


class CallableInt(int):
    """CNTK exposes the counters as methods on some learners and as properties on others."""

    def __call__(self) -> int:
        return int(self)


class Learner:
    """Updates parameters from their gradients, which are summed over a minibatch.

    Args:
        parameters: The parameters to update.
        lr: The learning rate, or a schedule of it.
        minibatch_size: The reference minibatch size in samples, or None for `IGNORE`.
    """

    _MINIBATCH_SIZE = "MinibatchSize"
    ignored_minibatch_size = IGNORE

    def __init__(self, parameters: ParametersLike, lr: ScheduleLike, minibatch_size: int | None = None) -> None:
        self._parameters = validate_parameters(parameters)
        self._learning_rate_schedule = dataclasses.replace(learning_parameter_schedule(lr))
        self._minibatch_size = minibatch_size
        self._counters = Counters()

    def __disown__(self) -> Learner:
        """Do nothing. CNTK's subclasses call this to transfer their ownership to C++."""
        return self

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The parameters that it updates."""
        return self._parameters

    @property
    def minibatch_size(self) -> int:
        """The learner's reference minibatch size, or `IGNORE`."""
        return self._minibatch_size or IGNORE

    @minibatch_size.setter
    def minibatch_size(self, size: int) -> None:
        self._minibatch_size = size

    def is_compatible_mode(self) -> bool:
        """Whether the rule gets the mean of the samples' gradients, as in other toolkits, rather than their sum."""
        return self._minibatch_size == IGNORE

    @property
    def total_number_of_samples_seen(self) -> CallableInt:
        """The number of samples in all updates so far."""
        return CallableInt(self.get_counters().sample_count)

    @property
    def total_number_of_minibatches_seen(self) -> CallableInt:
        """The number of updates so far."""
        return CallableInt(self.get_counters().minibatch_count)

    @property
    def total_number_of_sweeps_seen(self) -> CallableInt:
        """The number of updates whose minibatch ended a sweep."""
        return CallableInt(self.get_counters().sweep_count)

    def _get_schedule_count(self, schedule: Schedule) -> int:
        return self._counters.sample_count if schedule.epoch_size else self._counters.sweep_count

    def _get_current_value(self, schedule: Schedule) -> float:
        return schedule.values[0] if len(schedule.values) == 1 else schedule[self._get_schedule_count(schedule)]

    def learning_rate(self) -> float:
        """Return the schedule's current value, in the schedule's own unit."""
        return self._get_current_value(self._learning_rate_schedule)

    def reset_learning_rate(self, learning_rate: ScheduleLike) -> None:
        """Start a new learning rate schedule now.

        Args:
            learning_rate: A rate or a schedule. Unless it specifies a minibatch size, it inherits that of the old one.
        """
        schedule = learning_parameter_schedule(learning_rate)
        schedule = schedule.shift_start(self._get_schedule_count(schedule))
        if not schedule.is_minibatch_size_explicitly_specified:
            schedule.minibatch_size = self._learning_rate_schedule.minibatch_size
        self._learning_rate_schedule = schedule

    def reset_smoothed_gradients(self) -> None:
        """Reset the rule's state, such as momentum. The counters and schedules are unchanged."""

    def update(self, gradient_values: GradientValues, training_sample_count: int, is_sweep_end: bool = False) -> bool:
        """Apply one update.

        Args:
            gradient_values: The gradient of each parameter, summed over the samples.
            training_sample_count: The number of those samples.
            is_sweep_end: Whether the minibatch ends a sweep.

        Returns:
            False once the learning rate is permanently 0.
        """
        if training_sample_count <= 0:
            raise ValueError(f"an update needs at least one sample, got training_sample_count={training_sample_count}")
        gradients = [_parse_gradient(parameter, gradient_values) for parameter in self._parameters]
        return self.apply_gradients(gradients, training_sample_count, is_sweep_end)

    def create_checkpoint(self) -> dict[str, Any]:
        """Return the counters, the rate schedule and the rule's state, as a checkpoint stores them."""
        return {
            "type": "Learner",
            "version": 3,
            "sample_count": self._counters.sample_count,
            "minibatchCount": self._counters.minibatch_count,
            "sweepCount": self._counters.sweep_count,
            "learnig_rate_schedule": self._learning_rate_schedule.serialize(),  # The misspelling is the file format's.
        }

    def restore_from_checkpoint(self, arg0: Checkpoint) -> None:
        """Restore the counters, the learning rate schedule and the rule's state.

        Args:
            arg0: A result of `create_checkpoint`.
        """
        self.prepare_restore(arg0)()

    # The interface for trainers.

    def get_counters(self) -> Counters:
        """Return the numbers of samples, minibatches and sweeps that it has learned from."""
        return self._counters

    def serialize_state(self) -> dict[str, Any]:
        """Return this learner's entry in a trainer's checkpoint."""
        return self.create_checkpoint()

    def prepare_restore(self, checkpoint: Checkpoint) -> RestoreFunction:
        """Validate `checkpoint` without changing anything, and return the function that applies it."""
        return self._make_restore_function(checkpoint)

    def _make_restore_function(self, checkpoint: Checkpoint, **attributes: object) -> RestoreFunction:
        counts = checkpoint["sample_count"], checkpoint["minibatchCount"], checkpoint.get("sweepCount", 0)
        return functools.partial(
            vars(self).update,
            _counters=Counters(*map(int, counts)),
            _learning_rate_schedule=Schedule.deserialize(checkpoint["learnig_rate_schedule"]),
            **attributes,
        )

    def list_scheduled_values(self) -> list[ScheduledValue]:
        """Return the current value of each schedule that progress writers report."""
        schedule = self._learning_rate_schedule
        return [ScheduledValue("Learning rate", schedule.minibatch_size, self._get_current_value(schedule))]

    def disable_regularization(self, parameters: Collection[Variable]) -> None:
        """Exclude `parameters` from L1 and L2 regularization."""

    def can_fuse_update(self) -> bool:
        """Whether the next update can be part of the compiled training step."""
        return False

    def apply_gradients(self, gradients: Sequence[Gradient], sample_count: int, is_sweep_end: bool) -> bool:
        """Apply one update outside a compiled training step. Return whether training should continue."""
        raise NotImplementedError(f"{type(self).__name__} has no update rule; subclass UserLearner and define update")

    def advance_counters(self, sample_count: int, is_sweep_end: bool) -> None:
        """Count one minibatch of `sample_count` samples, which advances the schedules."""
        self._counters = self._counters.add_minibatch(sample_count, bool(is_sweep_end))


def validate_parameters(parameters: ParametersLike) -> tuple[Parameter, ...]:
    """Return `parameters` as a non-empty tuple without duplicates."""
    if hasattr(parameters, "root_function"):
        raise TypeError("a learner takes a list of parameters, got a Function; pass its .parameters")
    parameters = (parameters,) if isinstance(parameters, Parameter) else tuple(parameters)
    for parameter in parameters:
        if not isinstance(parameter, Parameter):
            raise TypeError(f"a learner updates only parameters, got {parameter!r}")
    if not parameters:
        raise ValueError("a learner needs at least one parameter, but its list is empty")
    if len(set(parameters)) < len(parameters):
        duplicate = next(parameter for index, parameter in enumerate(parameters) if parameter in parameters[:index])
        raise ValueError(f"{duplicate} is in a learner's list twice; take the .parameters of one combined function")
    return parameters


def list_update_scales(parameters: Iterable[Parameter]) -> tuple[float, ...]:
    """Return the factor on each parameter's updates, which is 0 if it is frozen."""
    return tuple([parameter.learning_rate_scale if parameter.trainable else 0.0 for parameter in parameters])


def check_state_shapes(saved: Sequence[np.ndarray], expected_shapes: Sequence[tuple[int, ...]]) -> None:
    if list(map(np.shape, saved)) != list(expected_shapes):
        raise ValueError(
            f"its {len(saved)} tensors of learner state do not fit the {len(expected_shapes)} of this learner"
        )


def _parse_gradient(parameter: Parameter, gradient_values: GradientValues) -> jax.Array:
    if parameter not in gradient_values:
        raise ValueError(f"gradient_values has no gradient for {parameter}")
    value = gradient_values[parameter]
    gradient = np.array(value.asarray() if hasattr(value, "asarray") else value, parameter.dtype)
    if np.squeeze(gradient).shape != tuple(size for size in parameter.shape if size != 1):
        raise ValueError(f"{parameter} cannot take a gradient of shape {gradient.shape}")
    with jax.enable_x64(parameter.dtype == np.float64):
        return jax.device_put(gradient.reshape(parameter.shape))
