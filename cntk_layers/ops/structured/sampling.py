"""Ways to train an output layer without computing the score of every class."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.function import Function, apply, as_variables
from cntk_layers.graph.initializers import glorot_normal
from cntk_layers.graph.op import Check, row_op
from cntk_layers.graph.seeds import SentinelValueForAutoSelectRandomSeed
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import InferredDimension, Shape
from cntk_layers.graph.variable import Parameter, Variable
from cntk_layers.ops import elementary
from cntk_layers.ops.activations import softplus
from cntk_layers.ops.composing import block
from cntk_layers.ops.elementary import floor, log
from cntk_layers.ops.linear import times, times_transpose
from cntk_layers.ops.lookup import one_hot
from cntk_layers.ops.reductions import reduce_sum
from cntk_layers.ops.scores import softmax
from cntk_layers.ops.shaping import reshape
from cntk_layers.ops.stochastic import make_random_attributes
from cntk_layers.ragged import Sparse

_MAX_NEWTON_STEPS = 100


def _infer_weights_shape(weights: Shape, *, num_samples: int, allow_duplicates: bool, **_: Any) -> Shape:
    if not weights or any(size != 1 for size in weights[:-1]):
        raise ValueError(f"the weights must be a vector, got shape {weights}")
    if not allow_duplicates and 0 <= weights[-1] <= num_samples:
        raise ValueError(f"without duplicates, num_samples must be below the {weights[-1]} classes, got {num_samples}")
    return weights


def _are_unusable(weights: jax.Array, *, num_samples: int, allow_duplicates: bool, **_: Any) -> jax.Array:
    return ~(weights >= 0).all(-1) | ((weights > 0).sum(-1) < (1 if allow_duplicates else num_samples))


def _normalize_weights(weights: jax.Array) -> jax.Array:
    wide = weights.astype(jnp.promote_types(weights.dtype, np.float32))
    return wide / wide.sum()


_SAMPLES = {
    "check": Check(
        "the weights must not be negative, and enough of them must be positive to draw from", 0, _are_unusable
    ),
    "differentiable": False,
}


@row_op(
    "RandomSample",
    shape=lambda weights, **options: (options["num_samples"], _infer_weights_shape(weights, **options)[-1]),
    sparse=lambda *_, **__: True,
    random=True,
    **_SAMPLES,
)
def RANDOM_SAMPLE(weights: jax.Array, *, key: jax.Array, num_samples: int, allow_duplicates: bool, **_: Any) -> Sparse:
    drawn = jax.random.choice(
        key, weights.size, (num_samples, 1), allow_duplicates, _normalize_weights(weights).ravel()
    )
    return Sparse(drawn.astype(np.int32), jnp.ones(drawn.shape, weights.dtype), weights.size)


@row_op("RandomSampleInclusionFrequency", shape=_infer_weights_shape, **_SAMPLES)
def RANDOM_SAMPLE_INCLUSION_FREQUENCY(
    weights: jax.Array, *, num_samples: int, allow_duplicates: bool, **_: Any
) -> jax.Array:
    probabilities = _normalize_weights(jax.lax.stop_gradient(weights))
    if allow_duplicates:
        return (num_samples * probabilities).astype(weights.dtype)
    # Find the number of draws that gives `num_samples` distinct classes on average, by Newton's method.
    log_miss = jnp.log1p(-jnp.minimum(probabilities, 1 - np.finfo(probabilities.dtype).eps))

    def compute_residual(draws: jax.Array) -> jax.Array:
        return num_samples + jnp.expm1(draws * log_miss).sum()

    def run_newton_step(state: Any) -> Any:
        steps, draws, missing = state
        draws -= missing / (log_miss * jnp.exp(draws * log_miss)).sum()
        return steps + 1, draws, compute_residual(draws)

    def should_continue(state: Any) -> Any:
        return (state[0] < _MAX_NEWTON_STEPS) & (state[2] > 1e-5 * num_samples)

    start = jnp.asarray(num_samples, log_miss.dtype)
    draws = jax.lax.while_loop(should_continue, run_newton_step, (0, start, compute_residual(start)))[1]
    return -jnp.expm1(draws * log_miss).astype(weights.dtype)


def _make_sampling_attributes(num_samples: int, allow_duplicates: bool, seed: int) -> dict[str, Any]:
    if num_samples < 1:
        raise ValueError(f"num_samples must be at least 1, got {num_samples}")
    return {"num_samples": int(num_samples), "allow_duplicates": bool(allow_duplicates), **make_random_attributes(seed)}


def random_sample(
    weights: OperandLike,
    num_samples: int,
    allow_duplicates: bool,
    seed: int = SentinelValueForAutoSelectRandomSeed,
    name: str = "",
) -> Function:
    """Classes drawn in proportion to their weights, once for each minibatch, as sparse one-hot rows.

    Args:
        weights: Shape `(classes,)`; not negative. They need not sum to 1.
        num_samples: The number of classes to draw; without duplicates, below the class count.
        allow_duplicates: Whether to draw with replacement.
        seed: Seeds the random numbers. By default, each node gets a different seed.
        name: The name of the new node.

    Returns:
        A sparse tensor of shape `(num_samples, classes)`, with the dynamic axes of `weights`.

    Example:
        >>> C.times(C.random_sample([0, 5, 0], 2, True), [[10], [20], [30]]).eval()
        array([[20.],
               [20.]], dtype=float32)
    """
    return apply(RANDOM_SAMPLE, weights, name=name, **_make_sampling_attributes(num_samples, allow_duplicates, seed))


def random_sample_inclusion_frequency(
    weights: OperandLike,
    num_samples: int,
    allow_duplicates: bool,
    seed: int = SentinelValueForAutoSelectRandomSeed,
    name: str = "",
) -> Function:
    """How often `random_sample` draws each class on average. Without duplicates this is a close estimate.

    Args:
        weights: Shape `(classes,)`; not negative. They need not sum to 1.
        num_samples: The number of classes to draw; without duplicates, below the class count.
        allow_duplicates: Whether to draw with replacement.
        seed: Stored with the node; the result does not depend on it.
        name: The name of the new node.

    Returns:
        Expected counts that sum to `num_samples`, with the shape and dynamic axes of `weights`.

    Example:
        >>> C.random_sample_inclusion_frequency([1, 3], 8, True).eval()
        array([2., 6.], dtype=float32)
    """
    options = _make_sampling_attributes(num_samples, allow_duplicates, seed)
    return apply(RANDOM_SAMPLE_INCLUSION_FREQUENCY, weights, name=name, **options)


def _fit_nce_weights(weights: Variable, biases: Variable, inputs: Variable, classes: int) -> None:
    """Check the shapes of the output layer, and fill in its inferred dimensions."""
    size = inputs.shape[0] if len(inputs.shape) == 1 and inputs.shape[0] > 0 else None
    for role, variable, expected in (("weights", weights, (classes, size)), ("biases", biases, (classes, 1))):
        if variable._type.shape is None:
            continue
        pairs = list(zip(variable.shape, expected, strict=False))
        if len(variable.shape) != 2 or any(need and own not in (need, InferredDimension) for own, need in pairs):
            raise ValueError(f"nce_loss needs {role} of shape {expected} for {classes} classes, got {variable.shape}")
        variable._type = variable._type._replace(shape=tuple(need or own for own, need in pairs))


def nce_loss(
    weights: OperandLike,
    biases: OperandLike,
    inputs: OperandLike,
    labels: OperandLike,
    noise_distribution: OperandLike,
    num_samples: int = 32,
    allow_duplicates: bool = True,
    seed: int = SentinelValueForAutoSelectRandomSeed,
    name: str = "",
) -> Function:
    """Noise-contrastive estimation: the loss of telling the label from classes drawn by `noise_distribution`.

    Args:
        weights: The output layer, of shape `(classes, input_size)`. Only the rows of labels and drawn classes are read.
        biases: Shape `(classes, 1)`.
        inputs: The input of the output layer, of shape `(input_size,)`.
        labels: One-hot vectors of shape `(classes,)`, preferably sparse.
        noise_distribution: A sampling weight for each class, of shape `(classes,)`. They need not sum to 1.
        num_samples: The number of noise classes, which the whole minibatch shares.
        allow_duplicates: Whether to draw with replacement.
        seed: Seeds the random numbers. By default, each node gets a different seed.
        name: The name of the new node.

    Returns:
        A scalar in nats for each sample, with the dynamic axes of `inputs` and `labels`.

    Example:
        >>> x, y = C.input_variable(4), C.input_variable(1000, is_sparse=True)
        >>> W, b = C.parameter((1000, 4)), C.parameter((1000, 1))
        >>> C.nce_loss(W, b, x, y, np.ones(1000), num_samples=8).shape
        ()
    """
    weights, biases, inputs, labels, noise = as_variables([weights, biases, inputs, labels, noise_distribution])
    if len(noise.shape) != 1 or noise.shape[0] < 1:
        raise ValueError(f"noise_distribution must be a vector with a weight for each class, got shape {noise.shape}")
    _fit_nce_weights(weights, biases, inputs, noise.shape[0])

    def build_loss(W: Any, b: Any, x: Any, y: Any, prior: Any) -> Function:
        expected = random_sample_inclusion_frequency(prior, num_samples, allow_duplicates, seed)
        drawn = random_sample(prior, num_samples, allow_duplicates, seed)

        def compute_logit_offset(classes: Any) -> Function:
            return times(classes, b) - log(times(classes, reshape(expected, (-1, 1))))

        true_logit = times_transpose(x, times(y, W)) + compute_logit_offset(y)
        noise_logits = times_transpose(x, times(drawn, W)) + reshape(compute_logit_offset(drawn), num_samples)
        return reduce_sum(softplus(-true_logit)) + reduce_sum(softplus(noise_logits))

    return block("NCE", build_loss, weights, biases, inputs, labels, noise, name=name)


def hierarchical_softmax_layer(
    input_var: Variable | Function, label_index: Variable | Function, label_dim: int, label_classes: int | None = None
) -> tuple[Function, Function, list[Function]]:
    """A softmax over groups of labels, times a softmax within the label's group. It makes its own parameters.

    Args:
        input_var: A vector of known size.
        label_index: The index of the label, from 0, of shape `(1,)`; not one-hot.
        label_dim: The number of labels.
        label_classes: The number of groups of consecutive labels. By default, the square root of `label_dim`, rounded
            up.

    Returns:
        The probability of the label, of shape `(1, 1)`; those of the groups, of shape `(label_classes,)`; and a list
        with those of each group's labels. All have the dynamic axes of the inputs.

    Example:
        >>> label, groups, members = C.hierarchical_softmax_layer(C.input_variable(4), C.input_variable(1), 100)
        >>> label.shape, groups.shape, len(members)
        ((1, 1), (10,), 10)
    """
    size, groups = input_var.shape[0], label_classes or math.ceil(math.sqrt(label_dim))
    if len(input_var.shape) != 1 or size < 1:
        raise ValueError(f"hierarchical_softmax_layer needs an input vector of known size, got {input_var.shape}")
    members = math.ceil(label_dim / groups)
    shapes = {"w1": (size, groups), "b1": (groups,), "w2s": (groups, size, members), "b2s": (groups, members)}
    w1, b1, w2s, b2s = (
        Parameter(shape, glorot_normal(), input_var.dtype, name=f"hsoftmax_{role}") for role, shape in shapes.items()
    )
    of_groups = softmax(b1 + times(input_var, w1))

    def compute_member_softmax(weights: Any, biases: Any) -> Function:
        return softmax(reshape(biases, members) + times(input_var, reshape(weights, (size, members))))

    group_index = floor((label_index + 0.5) / members)
    group = one_hot(group_index, groups, sparse_output=True)
    member = one_hot(elementary.round(label_index - group_index * members), members, sparse_output=True)
    of_members = compute_member_softmax(times(group, w2s, output_rank=2), times(group, b2s))
    of_label = times_transpose(member, of_members) * times_transpose(group, of_groups)
    return of_label, of_groups, [compute_member_softmax(w2s[n], b2s[n]) * of_groups[n] for n in range(groups)]
