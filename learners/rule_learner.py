"""The logic that CNTK's built-in learners share: rate units, clipping, L2, noise, L1, and sparse rows."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from cntk_layers.learners.compiled import (
    CompiledLearner,
    LearnerArrays,
    LearnerState,
    Objective,
    densify_gradient,
    get_update_dtype,
    synchronize_master,
)
from cntk_layers.learners.learner import Checkpoint, ParametersLike, RestoreFunction, ScheduledValue
from cntk_layers.learners.rules import RuleState, Scalar
from cntk_layers.learners.schedules import IGNORE, Schedule, ScheduleLike, learning_parameter_schedule

from cntk_layers.graph.seeds import choose_seed
from cntk_layers.graph.variable import Parameter, Variable
from cntk_layers.ragged import FactoredGradient, Gradient, RowGradient
from cntk_layers.runtime.stored_arrays import copy_to_device

# Hyperparameters are passed as floats, and float32 represents the integers below this exactly.
_FLOAT32_INTEGER_LIMIT = 2**24


class Hyperparameters(NamedTuple):
    """The scalars of one update, computed on the host in double precision."""

    rate: Scalar = 0.0
    l1_threshold: Scalar = 0.0
    #: 1 / sample_count in compatible mode, else 1.
    gradient_scale: Scalar = 0.0
    #: Multiplies the per-sample clipping threshold and penalties: 1 in compatible mode, else the sample count.
    penalty_scale: Scalar = 0.0
    momentum: Scalar = 0.0
    variance_momentum: Scalar = 0.0
    #: Includes this update.
    smoothed_count: Scalar = 0.0
    noise_std_dev: Scalar = 0.0
    noise_seed: Scalar = 0.0
    noise_offset: Scalar = 0.0


type TransformationFactory = Callable[[Hyperparameters], optax.GradientTransformation]
#: (gradient, weights, *slots) -> the new weights, then the new slots.
type _BoundRule = Callable[..., Sequence[jax.Array]]


@dataclasses.dataclass
class Rule:
    """The parts that differ between the built-in learners."""

    name: str
    make_dense_transformation: TransformationFactory
    #: Updates only the rows of a `RowGradient`. If None, that gradient is densified.
    make_row_transformation: TransformationFactory | None = None
    momentum: Schedule = dataclasses.field(default_factory=lambda: Schedule((0.0,)))
    variance_momentum: Schedule = dataclasses.field(default_factory=lambda: Schedule((0.0,)))
    #: (smoothed_count, sample_count, variance_momentum) -> the next smoothed count.
    advance_count: Callable[[float, int, float], float] = lambda count, sample_count, decay: count + 1
    #: (momentum, variance_momentum, smoothed_count) -> a factor on the rate, which L1 regularization omits.
    compute_correction: Callable[[float, float, float], float] = lambda momentum, decay, count: 1
    reports_momentum: bool = False
    #: The arguments of the learner that the transformations have captured, such as `epsilon`.
    constants: tuple[Hashable, ...] = ()


@dataclasses.dataclass
class AdditionalLearningOptions:
    """The options that all built-in learners share."""

    l1_regularization_weight: float = 0.0
    l2_regularization_weight: float = 0.0
    gaussian_noise_injection_std_dev: ScheduleLike = 0.0
    gradient_clipping_threshold_per_sample: float = math.inf
    gradient_clipping_with_truncation: bool = True
    dict_options: dict[str, object] = dataclasses.field(default_factory=dict)


class _ParameterArrays(NamedTuple):
    value: jax.Array
    #: The rule's slots, then the float32 master copy of a float16 parameter.
    state: list[jax.Array]


class RuleLearner(CompiledLearner):
    """A built-in learner. Its state is a list of each parameter's `_ParameterArrays.state`."""

    def __init__(
        self,
        parameters: ParametersLike,
        lr: Schedule,
        minibatch_size: int | None,
        rule: Rule,
        options: AdditionalLearningOptions,
    ) -> None:
        super().__init__(parameters, lr, minibatch_size)
        if not (threshold := options.gradient_clipping_threshold_per_sample) >= 0:
            raise ValueError(f"a clipping threshold is at least 0, got {threshold}")
        self._rule, self._options = rule, dataclasses.replace(options)
        self._noise_schedule = learning_parameter_schedule(options.gaussian_noise_injection_std_dev)
        self._noise_seed = choose_seed(None) if any(self._noise_schedule.values) else 0
        abstract_state = jax.eval_shape(rule.make_dense_transformation(Hyperparameters()).init, 0.0)
        self._slot_count = len(cast(RuleState, abstract_state).slots)
        self._smoothed_count = 0.0
        self._unregularized: set[Variable] = set()

    def __repr__(self) -> str:
        return f"{self._rule.name}({len(self._parameters)} parameters, lr={self.learning_rate()})"

    def disable_regularization(self, parameters: Collection[Variable]) -> None:
        self._unregularized.update(parameters)

    def list_scheduled_values(self) -> list[ScheduledValue]:
        values, momentum = super().list_scheduled_values(), self._rule.momentum
        if self._rule.reports_momentum:
            values.append(ScheduledValue("Momentum", momentum.minibatch_size, self._get_current_value(momentum)))
        return values

    def get_structure_key(self) -> Hashable:
        options = self._options
        return (
            self._rule.name,
            self._rule.constants,
            bool(options.l1_regularization_weight),
            options.l2_regularization_weight,
            options.gradient_clipping_threshold_per_sample,
            options.gradient_clipping_with_truncation,
            any(self._noise_schedule.values),
            tuple(parameter in self._unregularized for parameter in self._parameters),
        )

    def _count_state_arrays(self, parameter: Parameter) -> int:
        return self._slot_count + (parameter.dtype == np.float16)

    def create_state(self) -> list[list[jax.Array]]:
        return [
            [copy_to_device(np.zeros(p.shape, get_update_dtype(p.dtype))) for _ in range(self._count_state_arrays(p))]
            for p in self._parameters
        ]

    def reset_smoothed_gradients(self) -> None:
        self._state, self._smoothed_count = None, 0.0

    def _compute_decay(self, schedule: Schedule, sample_count: int) -> float:
        value, reference_size = self._get_current_value(schedule), schedule.minibatch_size
        return value ** (sample_count / reference_size) if reference_size else value

    def _compute_next_count(self, sample_count: int) -> float:
        decay = self._compute_decay(self._rule.variance_momentum, sample_count)
        return self._rule.advance_count(self._smoothed_count, sample_count, decay)

    def compute_hyperparameters(self, sample_count: int) -> np.ndarray:
        gradient_scale, penalty_scale = (1 / sample_count, 1) if self._minibatch_size == IGNORE else (1, sample_count)
        rate = self.learning_rate() / (self._learning_rate_schedule.minibatch_size or sample_count) / gradient_scale
        momentum = self._compute_decay(self._rule.momentum, sample_count)
        variance_momentum = self._compute_decay(self._rule.variance_momentum, sample_count)
        smoothed_count = self._compute_next_count(sample_count)
        hyperparameters = Hyperparameters(
            rate=rate * self._rule.compute_correction(momentum, variance_momentum, smoothed_count),
            l1_threshold=rate * self._options.l1_regularization_weight * penalty_scale,
            gradient_scale=gradient_scale,
            penalty_scale=penalty_scale,
            momentum=momentum,
            variance_momentum=variance_momentum,
            smoothed_count=smoothed_count,
            noise_std_dev=self._get_current_value(self._noise_schedule),
            noise_seed=self._noise_seed % _FLOAT32_INTEGER_LIMIT,
            noise_offset=self._counters.minibatch_count % _FLOAT32_INTEGER_LIMIT,
        )
        return np.array(hyperparameters)

    def advance_counters(self, sample_count: int, is_sweep_end: bool) -> None:
        if self.learning_rate():
            self._smoothed_count = self._compute_next_count(sample_count)
        super().advance_counters(sample_count, is_sweep_end)

    def compute_update(
        self,
        arrays: LearnerArrays,
        gradients: Sequence[Gradient],
        hyperparameters: jax.Array,
        objective: Objective | None = None,
    ) -> LearnerArrays:
        @functools.cache
        def cast_hyperparameters(dtype: np.dtype) -> Hyperparameters:
            return Hyperparameters(*hyperparameters.astype(dtype))

        # Parameters share these functions, so that each is traced once for each shape at most.
        @functools.cache
        def bind_rule(make_transformation: TransformationFactory, dtype: np.dtype, l2_weight: float) -> _BoundRule:
            rule = functools.partial(self._apply_rule, make_transformation, cast_hyperparameters(dtype), l2_weight)
            return jax.jit(rule, inline=True)

        def update_parameter(index: int, arrays: _ParameterArrays, gradient: Gradient) -> _ParameterArrays:
            dtype, l2_weight = get_update_dtype(arrays.value.dtype), self._get_l2_weight(index)
            slots, masters = arrays.state[: self._slot_count], arrays.state[self._slot_count :]
            weights = synchronize_master(arrays.value, *masters) if masters else arrays.value
            if isinstance(gradient, RowGradient) and (make_transformation := self._get_row_transformation(index)):
                row_rule = bind_rule(make_transformation, dtype, l2_weight)
                weights, *slots = _update_rows(row_rule, gradient, [weights, *slots])
            else:
                dense_rule = bind_rule(self._rule.make_dense_transformation, dtype, l2_weight)
                weights, *slots = _update_tensors(dense_rule, gradient, [weights, *slots])
            weights = self._apply_noise_and_l1(index, weights, cast_hyperparameters(dtype))
            return _ParameterArrays(weights.astype(arrays.value.dtype), [*slots, weights] if masters else slots)

        updated = [
            update_parameter(index, _ParameterArrays(value, state), gradient)
            for index, (value, state, gradient) in enumerate(zip(*arrays, gradients, strict=True))
        ]
        return LearnerArrays([each.value for each in updated], [each.state for each in updated])

    def keep_frozen_state(self, old: LearnerState, new: LearnerState, is_frozen: Sequence[bool]) -> LearnerState:
        return [(old if frozen else new)[index] for index, frozen in enumerate(is_frozen)]

    def list_densified_parameters(self) -> list[Parameter]:
        return [p for index, p in enumerate(self._parameters) if not self._get_row_transformation(index)]

    def _get_row_transformation(self, index: int) -> TransformationFactory | None:
        """An L2 penalty changes every row."""
        return None if self._get_l2_weight(index) else self._rule.make_row_transformation

    def _get_l2_weight(self, index: int) -> float:
        return self._options.l2_regularization_weight * self._is_regularized(index)

    def _is_regularized(self, index: int) -> bool:
        return self._parameters[index] not in self._unregularized

    def _apply_noise_and_l1(self, index: int, weights: jax.Array, hyperparameters: Hyperparameters) -> jax.Array:
        if any(self._noise_schedule.values):
            key_data = jnp.uint32([hyperparameters.noise_seed, hyperparameters.noise_offset])
            key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), index)
            weights += hyperparameters.noise_std_dev * jax.random.normal(key, weights.shape, weights.dtype)
        if self._options.l1_regularization_weight and self._is_regularized(index):
            weights = jnp.sign(weights) * jnp.maximum(jnp.abs(weights) - hyperparameters.l1_threshold, 0)
        return weights

    def _apply_rule(
        self,
        make_transformation: TransformationFactory,
        hyperparameters: Hyperparameters,
        l2_weight: float,
        gradient: jax.Array,
        weights: jax.Array,
        *slots: jax.Array,
    ) -> list[jax.Array]:
        """Clip `gradient`, add the L2 penalty, and return the new weights followed by the new slots."""
        gradient = gradient.astype(weights.dtype) * hyperparameters.gradient_scale
        if self._options.gradient_clipping_threshold_per_sample < math.inf:
            threshold = self._options.gradient_clipping_threshold_per_sample * hyperparameters.penalty_scale
            if self._options.gradient_clipping_with_truncation:
                gradient = jnp.clip(gradient, -threshold, threshold)
            else:
                norm = jnp.sqrt(jnp.sum(gradient**2))
                gradient *= jnp.where(norm > threshold, threshold / norm, 1)
        if l2_weight:
            gradient += l2_weight * hyperparameters.penalty_scale * weights
        state = RuleState(hyperparameters.smoothed_count - 1, slots)
        update, new_state = make_transformation(hyperparameters).update(gradient, state)
        return [weights + update, *cast(RuleState, new_state).slots]

    def create_checkpoint(self) -> dict[str, Any]:
        state = jax.device_get(self.read_arrays().state)
        return super().create_checkpoint() | {
            "noise_injection_seed": self._noise_seed,
            "master_parameter_updated": False,
            "smoothed_count": float(self._smoothed_count),
            "smoothed_gradients": list(map(_concatenate_state, self._parameters, state)),
        }

    def prepare_restore(self, checkpoint: Checkpoint) -> RestoreFunction:
        saved = checkpoint["smoothed_gradients"]
        if len(saved) != len(self._parameters):
            raise ValueError(f"it has learner state for {len(saved)} parameters, which does not fit {self!r}")
        return self._make_restore_function(
            checkpoint,
            _noise_seed=int(checkpoint.get("noise_injection_seed", self._noise_seed)),
            _smoothed_count=float(checkpoint.get("smoothed_count", 0)),
            _state=list(map(self._split_state, self._parameters, map(np.asarray, saved))),
        )

    def _split_state(self, parameter: Parameter, saved: np.ndarray) -> list[jax.Array]:
        count = self._count_state_arrays(parameter)
        if saved.size != (count * math.prod(parameter.shape) if count else 1):
            raise ValueError(f"its state for {parameter} has shape {saved.shape}, which does not fit {self!r}")
        blocks = saved.astype(get_update_dtype(parameter.dtype)).reshape((count, *parameter.shape)) if count else ()
        return [copy_to_device(np.asarray(block)) for block in blocks]


def _update_rows(rule: _BoundRule, gradient: RowGradient, tables: Sequence[jax.Array]) -> Sequence[jax.Array]:
    indices = gradient.indices
    rows = rule(gradient.values, *(table.at[indices].get(mode="fill", fill_value=0) for table in tables))
    return [table.at[indices].set(new, mode="drop") for table, new in zip(tables, rows, strict=True)]


def _update_tensors(rule: _BoundRule, gradient: Gradient, tensors: Sequence[jax.Array]) -> Sequence[jax.Array]:
    if isinstance(gradient, FactoredGradient):
        return gradient.apply_update(rule, tensors)
    return rule(densify_gradient(gradient, tensors[0]), *tensors)


def _concatenate_state(parameter: Parameter, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return a parameter's state as the single tensor, and in the shape, that CNTK's checkpoints have."""
    if len(arrays) <= 1:
        return arrays[0] if arrays else np.zeros((), parameter.dtype)
    return np.stack(arrays).reshape((-1, parameter.shape[-1] if parameter.shape else 1))
