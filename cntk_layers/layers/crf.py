"""A linear-chain conditional random field (Lafferty and others, 2001), as recurrences over scores."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import NamedTuple

import numpy as np

from cntk_layers import ops
from cntk_layers.graph import BlockFunction, Constant, Function, Parameter, Variable
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.type_aliases import InitializerLike
from cntk_layers.graph.variable import as_variable
from cntk_layers.layers.recurrences import Recurrence
from cntk_layers.layers.tag_schemes import Transition
from cntk_layers.ops import sequence
from cntk_layers.ops.sequence.dot_attention import EXCLUDED

_OP_NAME = "CRF"
#: `reduce_log_sum_exp` sums over paths, and `reduce_max` selects the best.
type _Reduction = Callable[..., Function]


def _get_impossible_score(dtype: type[np.floating]) -> float:
    """A finite stand-in for -inf, which would give NaN gradients. A few of them can be added without overflow."""
    return max(EXCLUDED, float(np.finfo(dtype).min) / 8)


class _Chain(NamedTuple):
    """The scores whose sum along a path of tags is the score of that path."""

    #: A sequence of shape `(tags,)`. It includes the transitions from the start and to the end.
    emissions: Function
    #: [previous tag, next tag].
    transitions: Operand
    tag_count: int
    impossible_score: float

    def propagate_scores(self, scores: Operand, reduce: _Reduction, go_backwards: bool) -> Function:
        """From a score for each tag of one step to a score for each tag of the next step in that direction."""
        transitions = ops.swapaxes(self.transitions) if go_backwards else self.transitions
        paths = ops.reshape(scores, (self.tag_count, 1)) + transitions
        return ops.reshape(reduce(paths, axis=0), (self.tag_count,))

    def compute_messages(self, reduce: _Reduction, go_backwards: bool = False) -> Function:
        """For each step and tag, the score of the paths that lead to it, less a normalizer of each step passed.

        The CPU back end matches the ops of this recurrence, and runs its sum over paths as a matmul.
        """

        def send_message(message: Variable, emission: Variable) -> Function:
            scores = message + emission
            # Unnormalized scores would grow with the length, and lose precision.
            return self.propagate_scores(scores - reduce(scores), reduce, go_backwards)

        outgoing = Recurrence(send_message, go_backwards, initial_state=0)(self.emissions)
        return (sequence.future_value if go_backwards else sequence.past_value)(outgoing, 0)


def _build_chain(emissions: Operand, weights: Mapping[str, Variable]) -> _Chain:
    """`weights` are the parameters and constants of a `CRF`, by name."""
    tag_count, impossible = weights["transitions"].shape[0], _get_impossible_score(weights["transitions"].dtype)

    def get_scores(name: str) -> Function:
        scores, is_forbidden = ops.element_max(weights[name], impossible), weights.get(f"forbidden_{name}")
        return scores if is_forbidden is None else ops.element_select(is_forbidden, impossible, scores)

    scores = ops.element_max(ops.reshape(emissions, (tag_count,)), impossible)
    scores += sequence.is_first(scores) * get_scores("start") + sequence.is_last(scores) * get_scores("end")
    return _Chain(scores, get_scores("transitions"), tag_count, impossible)


def _find_chain(path: Operand) -> _Chain:
    """The chain that a `CRF` decoded to give `path`. It is read from the graph, so that clones and files have it."""
    source = as_variable(path).owner
    while source is not None and source.op_name == "NoOp":
        source = source.inputs[0].owner
    if source is None or not source.is_block or source.op_name != _OP_NAME:
        raise ValueError(
            f"expected the output of a CRF layer, got {as_variable(path)}; end the model with CRF(tag_count)"
        )
    ((_, emissions),) = source.block_arguments_mapping
    return _build_chain(emissions, {weight.name: weight for weight in source.inputs if weight is not emissions})


def _decode_best_path(chain: _Chain) -> Function:
    """The Viterbi algorithm. Of equally good tags, the last step takes the lowest id, then the step before it."""
    tag_ids = np.arange(chain.tag_count)

    def choose_tag(next_choice: Variable, prefix_scores: Variable) -> Function:
        """A choice is one-hot. After the last step it is all zeros, which selects no transition."""
        scores = prefix_scores + ops.times(next_choice, ops.swapaxes(chain.transitions))
        # `hardmax` computes with integers, which would keep this loop from running as a CPU kernel.
        best_id = ops.reduce_min(
            ops.element_select(ops.equal(scores, ops.reduce_max(scores)), tag_ids, chain.tag_count)
        )
        return ops.equal(best_id, tag_ids)

    prefix_scores = chain.emissions + chain.compute_messages(ops.reduce_max)
    return ops.stop_gradient(Recurrence(choose_tag, go_backwards=True, initial_state=0)(prefix_scores))


def _build_masks(forbidden: Iterable[Transition], tag_count: int) -> dict[str, np.ndarray]:
    """For each parameter's name, which of its elements are forbidden."""

    def is_tag(tag: object) -> bool:
        is_integer = isinstance(tag, numbers.Integral) and not isinstance(tag, bool)
        return tag is None or (is_integer and tag in range(tag_count))

    mask = np.zeros((tag_count + 1, tag_count + 1), bool)
    for pair in forbidden:
        if not isinstance(pair, Sized) or len(pair) != 2 or not all(map(is_tag, pair)):
            raise ValueError(
                f"CRF: forbidden holds pairs of tag ids from 0 to {tag_count - 1} or None, as "
                f"list_forbidden_transitions(tags) returns them; got {pair!r}"
            )
        mask[tuple(-1 if tag is None else tag for tag in pair)] = True
    return {"transitions": mask[:-1, :-1], "start": mask[-1, :-1], "end": mask[:-1, -1]}


def CRF(tag_count: int, forbidden: Iterable[Transition] = (), init: InitializerLike = 0, name: str = "") -> Function:
    """A linear-chain conditional random field, which chooses the tags of a sequence jointly.

    The score of a path is the sum of its tags' input scores and of learned scores for its transitions. Train the layer
    with `crf_loss`; its own output has no gradient.

    Args:
        tag_count: The number of tags.
        forbidden: Pairs of the ids of a tag and of a tag that must not follow it, where None is the start or the end of
            the sequence. `list_forbidden_transitions` gives those of BIO tags.
        init: The initial `transitions`: a number, an array or an initializer.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from a sequence of scores of shape `(tag_count,)` to the best path (Viterbi), as one-hot vectors on
        the same dynamic axes. The parameter `transitions` has shape `(tag_count, tag_count)`, with a row for each
        previous tag, and `start` and `end` have shape `(tag_count,)`.

    Example:
        >>> path = C.layers.CRF(2, forbidden=[(0, 1)])(C.sequence.input_variable(2))
        >>> path.eval([[[1, 0], [0, 3]]])[0].argmax(-1)
        array([1, 1])
    """
    if not isinstance(tag_count, numbers.Integral) or tag_count < 1:
        raise ValueError(f"CRF takes the number of tags, such as len(tags), got {tag_count!r}")
    weights: dict[str, Variable] = {}
    for key, mask in _build_masks(forbidden, tag_count).items():
        weights[key] = parameter = Parameter(mask.shape, init if key == "transitions" else 0, name=key)
        if parameter.shape != mask.shape:
            raise ValueError(f"CRF has transitions of shape {mask.shape}, but its init has shape {parameter.shape}")
        if mask.any():
            weights[f"forbidden_{key}"] = Constant(mask, dtype=parameter.dtype, name=f"forbidden_{key}")

    @BlockFunction(_OP_NAME, name)
    def crf(x: Variable) -> Function:
        return _decode_best_path(_build_chain(x, weights))

    return crf


def crf_log_likelihood(path: Operand, labels: Operand, name: str = "") -> Function:
    """The log-probability that a `CRF` gives to each sequence of labels.

    Args:
        path: The output of a `CRF`, such as a model that ends with one.
        labels: A sequence on the same axes: one-hot vectors, which a sparse input takes as ids, or ids of shape `()`.
        name: The name of the new node.

    Returns:
        A scalar for each sequence, with the batch axis. Labels with a forbidden transition give -inf, and no gradient.

    Example:
        >>> scores, labels = C.sequence.input_variable(2), C.sequence.input_variable(2, is_sparse=True)
        >>> log_likelihood = C.layers.crf_log_likelihood(C.layers.CRF(2)(scores), labels)
        >>> np.exp(log_likelihood.eval({scores: np.zeros((1, 2, 2)), labels: [[0, 1]]})).round(4)
        array([0.25], dtype=float32)
    """
    chain = _find_chain(path)
    tags = _encode_labels(labels, chain.tag_count)
    # The normalizers of all steps add up to the logarithm of the partition function.
    normalizers = ops.reduce_log_sum_exp(chain.emissions + chain.compute_messages(ops.reduce_log_sum_exp))
    scores = chain.emissions + ops.times(sequence.past_value(tags, 0), chain.transitions)
    label_scores = ops.reduce_sum(tags * scores)
    is_forbidden = sequence.reduce_sum(ops.less(label_scores, chain.impossible_score / 2))
    return ops.element_select(is_forbidden, -math.inf, sequence.reduce_sum(label_scores - normalizers), name=name)


def _encode_labels(labels: Operand, tag_count: int) -> Operand:
    shape = as_variable(labels)._type.shape
    if shape in (None, (tag_count,)):
        return labels
    if shape not in ((), (1,)):
        raise ValueError(f"a CRF of {tag_count} tags takes labels of shape ({tag_count},) or ids, got shape {shape}")
    ids = ops.reshape(labels, ())
    # Unlike `one_hot`, `gather` raises for an id past the end, to which negative ids are moved.
    return ops.gather(np.eye(tag_count), ops.element_select(ops.less(ids, 0), tag_count, ids))


def crf_loss(path: Operand, labels: Operand, name: str = "") -> Function:
    """Minus `crf_log_likelihood`: the loss that trains a `CRF` and the layers before it.

    Args:
        path: The output of a `CRF`, such as a model that ends with one.
        labels: A sequence on the same axes: one-hot vectors, which a sparse input takes as ids, or ids of shape `()`.
        name: The name of the new node.

    Returns:
        A scalar in nats for each sequence, with the batch axis. It is not divided by the length.

    Example:
        >>> path = C.layers.CRF(3)(C.sequence.input_variable(3))
        >>> C.layers.crf_loss(path, C.sequence.input_variable(3, is_sparse=True)).dynamic_axes
        (Axis('defaultBatchAxis'),)
    """
    return ops.negate(crf_log_likelihood(path, labels), name=name)


def crf_marginals(path: Operand, name: str = "") -> Function:
    """The probability of each tag at each step, summed over all paths of a `CRF`.

    Args:
        path: The output of a `CRF`, such as a model that ends with one.
        name: The name of the new node.

    Returns:
        A sequence with the shape and dynamic axes of `path`. Each step sums to 1.

    Example:
        >>> path = C.layers.CRF(2, forbidden=[(0, 1)])(C.sequence.input_variable(2))
        >>> C.layers.crf_marginals(path).eval(np.zeros((1, 2, 2)))[0].round(2)
        array([[0.33, 0.67],
               [0.67, 0.33]], dtype=float32)
    """
    chain = _find_chain(path)
    forward, backward = (chain.compute_messages(ops.reduce_log_sum_exp, go_backwards) for go_backwards in (False, True))
    return ops.softmax(forward + chain.emissions + backward, name=name)
