"""`optax_learner`: runs an optax optimiser as a learner."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
import optax
from cntk_layers.learners.compiled import (
    CompiledLearner,
    LearnerArrays,
    LearnerState,
    Objective,
    densify_gradient,
    get_update_dtype,
    is_prng_key,
    synchronize_master,
)
from cntk_layers.learners.elementwise import apply_optimizer
from cntk_layers.learners.learner import (
    Checkpoint,
    Learner,
    ParametersLike,
    RestoreFunction,
    ScheduledValue,
    check_state_shapes,
)
from cntk_layers.learners.schedules import IGNORE, ScheduleLike
from jax.typing import ArrayLike

from cntk_layers.graph.variable import Parameter
from cntk_layers.ragged import Gradient
from cntk_layers.runtime.stored_arrays import copy_to_device
from cntk_layers.runtime.traced_functions import FunctionStructure, TracedFunction, trace_function

type ParameterTree = ParametersLike | Mapping[str, Parameter]
type Optimizer = optax.GradientTransformation | optax.MultiSteps


class _OptaxState(NamedTuple):
    """Checkpoints store the leaves in this order."""

    optimizer_state: optax.OptState
    #: A float32 copy of each float16 parameter, and None for the others.
    masters: list[jax.Array | None]
    #: For `optax.lookahead`, whose fast weights are the parameters.
    slow_weights: optax.Params | None


def is_optimizer(candidate: object) -> bool:
    return isinstance(candidate, (optax.GradientTransformation, optax.MultiSteps))


class OptaxLearner(CompiledLearner):
    def __init__(self, parameters: ParameterTree, optimizer: Optimizer, lr: ScheduleLike) -> None:
        super().__init__(parameters.values() if isinstance(parameters, Mapping) else parameters, lr, IGNORE)
        self._paths = tuple(parameters) if isinstance(parameters, Mapping) else ()
        if not is_optimizer(optimizer):
            raise TypeError(f"expected an optax optimiser, such as optax.adamw(1e-3), got {optimizer!r}")
        self._original_optimizer = optimizer
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        self._optimizer = optax.with_extra_args_support(optimizer)

    def get_structure_key(self) -> Hashable:
        traced = self._traced_update
        return traced.structure if traced else self._original_optimizer, self._paths

    @functools.cached_property
    def _traced_update(self) -> TracedFunction | None:
        """The optimiser's update as a function of (gradients, state, params, loss), if it is no more than that."""

        def refuse_call(*_: object) -> NoReturn:
            raise NotImplementedError

        def compute_updates(
            gradients: optax.Updates, state: optax.OptState, params: optax.Params, loss: jax.Array
        ) -> tuple[optax.Updates, optax.OptState]:
            return self._call_optimizer(gradients, state, params, _make_loss_arguments(loss, refuse_call))

        state, _, slow_weights = self.read_arrays().state
        weights = self._to_tree([jax.ShapeDtypeStruct(p.shape, get_update_dtype(p.dtype)) for p in self._parameters])
        arguments = weights, state, _wrap_weights(weights, slow_weights), jax.ShapeDtypeStruct((), self._loss_dtype)
        # This fails if the optimiser evaluates the loss itself, or if an update would raise the same error.
        with contextlib.suppress(Exception), jax.enable_x64(self.is_double):
            traced = trace_function(compute_updates, *arguments)
            if _describe_types(traced.structure.result_specs[1]) == _describe_types(state):
                return traced
        return None

    @property
    def _loss_dtype(self) -> type[np.floating]:
        return np.float64 if self.is_double else np.float32

    def requires_second_derivatives(self) -> bool:
        return _contains_instance(self.read_arrays().state, optax.contrib.SophiaState)

    def _to_tree(self, leaves: Sequence[ArrayLike | jax.ShapeDtypeStruct]) -> optax.Params:
        return dict(zip(self._paths, leaves, strict=True)) if self._paths else leaves

    def _from_tree(self, tree: Any) -> list[jax.Array]:
        return [tree[path] for path in self._paths] if self._paths else tree

    def keep_frozen_state(self, old: LearnerState, new: LearnerState, is_frozen: Sequence[bool]) -> LearnerState:
        frozen_keys = set(map(jax.tree_util.DictKey, itertools.compress(self._paths, is_frozen)))
        if not frozen_keys:
            return new
        return jax.tree.map_with_path(
            lambda keys, before, after: before if frozen_keys & set(keys) else after, old, new
        )

    def create_state(self) -> _OptaxState:
        weights = [parameter.value.astype(get_update_dtype(parameter.dtype)) for parameter in self._parameters]
        masters = [w if p.dtype == np.float16 else None for p, w in zip(self._parameters, weights, strict=True)]
        tree = self._to_tree(weights)
        slow_weights = tree if self._is_lookahead(tree) else None
        params = _wrap_weights(tree, slow_weights)
        optimizer_state = _call_structure(*trace_function(self._optimizer.init, params), params)
        return _OptaxState(*jax.tree.map(copy_to_device, (optimizer_state, masters, slow_weights)))

    def _is_lookahead(self, weights: optax.Params) -> bool:
        try:
            state = jax.eval_shape(self._optimizer.init, optax.LookaheadParams.init_synced(weights))
        except Exception:
            # Masks and labels, which are the user's code, expect the plain weights.
            return False
        return _contains_instance(state, optax.LookaheadState)

    def list_scheduled_values(self) -> list[ScheduledValue]:
        return []

    def compute_hyperparameters(self, sample_count: int) -> np.ndarray:
        reference_size = self._learning_rate_schedule.minibatch_size
        update_scale = self.learning_rate() * (sample_count / reference_size if reference_size else 1)
        literals = self._traced_update.literals if self._traced_update else ()
        return np.concatenate([(update_scale, 1 / sample_count), literals])

    def compute_update(
        self,
        arrays: LearnerArrays,
        gradients: Sequence[Gradient],
        hyperparameters: jax.Array,
        objective: Objective | None = None,
    ) -> LearnerArrays:
        update = functools.partial(self._update_from_dense, hyperparameters, objective)
        if objective and self._traced_update:
            return apply_optimizer(update, gradients, arrays)
        return update(list(map(densify_gradient, gradients, arrays.parameter_values)), arrays)

    def list_densified_parameters(self) -> list[Parameter]:
        return list(self._parameters)

    def _update_from_dense(
        self, hyperparameters: jax.Array, objective: Objective | None, gradients: list[jax.Array], arrays: LearnerArrays
    ) -> LearnerArrays:
        (update_scale, mean_scale), literals = hyperparameters[:2], hyperparameters[2:]
        values, (optimizer_state, masters, slow_weights) = arrays

        def cast_weights(weights: Sequence[jax.Array]) -> list[jax.Array]:
            return [weight.astype(value.dtype) for weight, value in zip(weights, values, strict=True)]

        def compute_mean_loss(objective: Objective, tree: optax.Params) -> jax.Array:
            return _scale_array(
                objective.compute_loss(cast_weights(self._from_tree(tree))), mean_scale, objective.value
            )

        def add_update(weight: jax.Array, update: jax.Array) -> jax.Array:
            if update.shape != weight.shape:
                raise ValueError(
                    f"the optimiser returned an update of shape {update.shape} for a parameter of shape "
                    f"{weight.shape}; it gets the minibatch's mean gradient, not one gradient for each sample"
                )
            return weight + _scale_array(update, update_scale, weight)

        weights = [v if m is None else synchronize_master(v, m) for v, m in zip(values, masters, strict=True)]
        means = [_scale_array(g, mean_scale, w) for g, w in zip(gradients, weights, strict=True)]
        params = _wrap_weights(self._to_tree(weights), slow_weights)
        arguments = self._to_tree(means), optimizer_state, params
        if not objective:
            updates, optimizer_state = self._call_optimizer(*arguments, {})
        else:
            loss = _scale_array(objective.value, mean_scale, objective.value)
            if traced := self._traced_update:
                updates, optimizer_state = traced.structure(literals, *arguments, loss.astype(self._loss_dtype))
            else:
                loss_arguments = _make_loss_arguments(loss, functools.partial(compute_mean_loss, objective))
                updates, optimizer_state = self._call_optimizer(*arguments, loss_arguments)
        params = jax.tree.map(add_update, params, updates)
        tree, slow_weights = (params, None) if slow_weights is None else params
        weights = self._from_tree(tree)
        masters = [None if master is None else weight for master, weight in zip(masters, weights, strict=True)]
        return LearnerArrays(cast_weights(weights), _OptaxState(optimizer_state, masters, slow_weights))

    def _call_optimizer(
        self, gradients: optax.Updates, state: optax.OptState, params: optax.Params, extra_args: dict[str, object]
    ) -> tuple[optax.Updates, optax.OptState]:
        """SAM and line searches reject unknown arguments. Within a chain, only their error reveals which."""
        extra_args = {"grad": gradients, **extra_args}
        while True:
            try:
                return self._optimizer.update(gradients, state, params, **extra_args)
            except TypeError as error:
                rejected_names = [name for name in extra_args if repr(name) in str(error)]
                if not rejected_names or "unexpected keyword argument" not in str(error).lower():
                    raise
                extra_args = {name: value for name, value in extra_args.items() if name not in rejected_names}

    def create_checkpoint(self) -> dict[str, Any]:
        leaves = (np.asarray(_unwrap_key(leaf)) for leaf in jax.tree.leaves(self.read_arrays().state))
        tensors = [leaf if leaf.dtype == np.float32 else leaf.astype(np.float64) for leaf in leaves]
        return super().create_checkpoint() | {"optax_state": tensors}

    def prepare_restore(self, checkpoint: Checkpoint) -> RestoreFunction:
        state = self.read_arrays().state
        leaves = jax.tree.leaves(state)
        check_state_shapes(checkpoint["optax_state"], [_unwrap_key(leaf).shape for leaf in leaves])
        state = jax.tree.unflatten(jax.tree.structure(state), map(_restore_leaf, checkpoint["optax_state"], leaves))
        return self._make_restore_function(checkpoint, _state=state)


@functools.partial(jax.jit, static_argnums=0)
def _call_structure(structure: FunctionStructure, literals: jax.Array, params: optax.Params) -> optax.OptState:
    return structure(literals, params)


def _make_loss_arguments(loss: jax.Array, compute_loss: Callable[[optax.Params], jax.Array]) -> dict[str, object]:
    """Return the extra arguments through which optimisers read the loss."""
    return {
        "value": loss,
        "value_fn": compute_loss,
        "obj_fn": compute_loss,
        "grad_fn": lambda weights, iteration: jax.grad(compute_loss)(weights),
    }


def _describe_types(tree: object) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)


def _wrap_weights(weights: optax.Params, slow_weights: optax.Params | None) -> optax.Params:
    return weights if slow_weights is None else optax.LookaheadParams(fast=weights, slow=slow_weights)


def _contains_instance(tree: object, node_type: type) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, node_type))
    return any(isinstance(node, node_type) for node in nodes)


def _scale_array(array: jax.Array, scale: jax.Array, like: jax.Array) -> jax.Array:
    return array.astype(like.dtype) * scale.astype(like.dtype)


def _unwrap_key(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if is_prng_key(leaf) else leaf


def _restore_leaf(saved: np.ndarray, like: jax.Array) -> jax.Array:
    array = copy_to_device(np.asarray(saved).astype(_unwrap_key(like).dtype))
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like)) if is_prng_key(like) else array


def optax_learner(parameters: ParameterTree, optimizer: Optimizer, lr: ScheduleLike = 1.0) -> Learner:
    """Create a learner that runs an optax optimiser on the mean of the samples' gradients.

    Args:
        parameters: The parameters to update. The optimiser gets their values as a list or, if these are
            `model.named_parameters()`, as a dict by path.
        optimizer: Any optax optimiser.
        lr: A number or a schedule that multiplies the optimiser's updates.

    Returns:
        A learner for `Trainer` or `Function.train`.

    Example:
        >>> import optax
        >>> w = C.parameter(2, init=1)
        >>> C.optax_learner([w], optax.sgd(0.5)).update({w: [4, 8]}, training_sample_count=4), w.value
        (True, array([0.5, 0. ], dtype=float32))
    """
    return OptaxLearner(parameters, optimizer, lr)
