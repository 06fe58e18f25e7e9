"""The sum over all CTC alignments of labels to frames (Graves and others, 2006), and its gradient.

An alignment walks through states blank, label 0, blank, label 1, ..., blank. At each frame it stays, moves on
by one, or skips a blank between two labels that differ.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.ops.structured.tables import iterate_steps
from cntk_layers.ragged import Context, Rows, SequenceLayout, where_rows

#: Stands for the logarithm of 0. Unlike -inf, it can be subtracted from itself.
IMPOSSIBLE = -1e30


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lattice:
    """The labels and the frames of each sequence. A padding sequence has neither."""

    #: [sequences, width] class ids, padded with `blank`.
    labels: jax.Array
    label_counts: jax.Array
    frame_starts: jax.Array
    frame_counts: jax.Array
    #: As in the frames' `SequenceLayout`.
    segment_ids: jax.Array
    blank: int = dataclasses.field(metadata={"static": True})
    step_capacity: int = dataclasses.field(metadata={"static": True})
    #: [rows, states]: whether an alignment may be in each state at each frame. None allows all.
    is_allowed: jax.Array | None = None

    @property
    def may_skip(self) -> jax.Array:
        """[sequences, width]: whether each label may follow the previous one without a blank between them."""
        return (self.labels != self.blank) & (self.labels != _shift_states(self.labels, 1, -1))

    def repeat_for_frames(self, values: jax.Array) -> jax.Array:
        return values.at[self.segment_ids].get(mode="clip")


def build_lattice(
    context: Context, frames: SequenceLayout, labels: jax.Array, counts: jax.Array, blank: int
) -> Lattice:
    """`labels` and `counts` are as `build_step_table` returns them."""
    frame_counts, step_capacity = frames.batch.mask_padding(frames.lengths), context.get_step_capacity(frames)
    return Lattice(labels, counts, frames.starts, frame_counts, frames.segment_ids, blank, step_capacity)


class Alignment(NamedTuple):
    #: For each sequence. At most `IMPOSSIBLE` if its labels have no alignment.
    log_likelihoods: jax.Array
    #: [rows, classes]: the posterior probability of each class at each frame of a sequence that has an alignment.
    posteriors: jax.Array | None


class Aligner(Protocol):
    """`align_labels`, or a back end's replacement for it, which must be hashable."""

    def __call__(self, log_probabilities: jax.Array, lattice: Lattice, *, needs_posteriors: bool) -> Alignment: ...


def _shift_states(scores: jax.Array, by: int, fill: float) -> jax.Array:
    """Each state gets the value of the state `by` before it."""
    return jax.lax.pad(scores, jnp.asarray(fill, scores.dtype), [(0, 0, 0), (by, -by, 0)])


def _interleave_blanks(label_values: jax.Array, blank_value: int) -> jax.Array:
    """[sequences, states] from [sequences, width]."""
    return jax.lax.pad(label_values, jnp.asarray(blank_value, label_values.dtype), [(0, 0, 0), (1, 1, 1)])


def advance_scores(scores: jax.Array, may_skip: jax.Array, direction: int) -> jax.Array:
    """[sequences, states]: the log-probability of entering each state in the next frame in `direction`, 1 or -1."""
    stepped, skipped = (_shift_states(scores, direction * by, IMPOSSIBLE) for by in (1, 2))
    ways = jnp.stack([scores, stepped, jnp.where(may_skip, skipped, IMPOSSIBLE)])
    return jnp.maximum(jax.nn.logsumexp(ways, 0), IMPOSSIBLE)


def _compute_alignment_scores(
    emissions: jax.Array, may_skip: jax.Array, is_initial: jax.Array, lattice: Lattice, direction: int
) -> jax.Array:
    """[rows, states]: the log-probability of all partial alignments that reach each state at each frame."""
    starts, lengths = lattice.frame_starts, lattice.frame_counts
    first_rows = starts if direction > 0 else starts + lengths - 1

    def run_iteration(time: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        reached, table = state
        rows = jnp.where(time < lengths, first_rows + direction * time, len(emissions))
        scores = reached + emissions.at[rows].get(mode="clip")
        return advance_scores(scores, may_skip, direction), table.at[rows].set(scores, mode="drop")

    start = jnp.where(is_initial, 0, IMPOSSIBLE).astype(emissions.dtype), jnp.full_like(emissions, IMPOSSIBLE)
    return iterate_steps(lengths.max(), lattice.step_capacity, run_iteration, start)[1]


def align_labels(
    log_probabilities: jax.Array,
    lattice: Lattice,
    *,
    needs_posteriors: bool,
    compute_scores: Callable[[jax.Array, jax.Array, jax.Array, Lattice, int], jax.Array] = _compute_alignment_scores,
) -> Alignment:
    """The forward-backward algorithm on [rows, classes] log-probabilities, which are at least `IMPOSSIBLE`."""
    classes = lattice.repeat_for_frames(_interleave_blanks(lattice.labels, lattice.blank))
    emissions = jnp.take_along_axis(log_probabilities, classes, 1)
    if lattice.is_allowed is not None:
        emissions = jnp.where(lattice.is_allowed, emissions, IMPOSSIBLE)
    may_skip, states = _interleave_blanks(lattice.may_skip, False), jnp.arange(classes.shape[1])
    remaining = 2 * lattice.label_counts[:, None] - states
    is_initial, is_final = jnp.broadcast_to(states < 2, remaining.shape), (remaining == 0) | (remaining == 1)

    arriving = compute_scores(emissions, may_skip, is_initial, lattice, 1)
    last_scores = arriving[lattice.frame_starts + lattice.frame_counts - 1]
    last_scores = where_rows(lattice.frame_counts > 0, last_scores, jnp.where(states == 0, 0, IMPOSSIBLE))
    log_likelihoods = jax.nn.logsumexp(jnp.where(is_final, last_scores, IMPOSSIBLE), 1)
    if not needs_posteriors:
        return Alignment(log_likelihoods, None)
    leaving = compute_scores(emissions, _shift_states(may_skip, -2, False), is_final, lattice, -1)
    # Normalizing each frame, instead of dividing by the likelihood, cancels the rounding error that its states share.
    occupancy = jax.nn.softmax(arriving + leaving - emissions)
    rows = jnp.arange(len(classes))[:, None]
    return Alignment(log_likelihoods, jnp.zeros_like(log_probabilities).at[rows, classes].add(occupancy))


def _restore_infinity(log_likelihoods: jax.Array) -> jax.Array:
    return jnp.where(log_likelihoods < IMPOSSIBLE / 2, -jnp.inf, log_likelihoods)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_alignments(align: Aligner, log_probabilities: jax.Array, lattice: Lattice) -> jax.Array:
    return _restore_infinity(align(log_probabilities, lattice, needs_posteriors=False).log_likelihoods)


@_sum_alignments.defjvp
def _sum_alignments_jvp(
    align: Aligner, primals: tuple[jax.Array, Lattice], tangents: tuple[jax.Array, Lattice]
) -> tuple[jax.Array, jax.Array]:
    log_probabilities, lattice = primals
    totals, posteriors = align(log_probabilities, lattice, needs_posteriors=True)
    assert posteriors is not None
    totals = _restore_infinity(totals)
    has_gradient = lattice.repeat_for_frames(totals != -jnp.inf) & (lattice.segment_ids < len(totals))
    frame_tangents = (where_rows(has_gradient, posteriors, 0) * tangents[0]).sum(1)
    return totals, jax.ops.segment_sum(frame_tangents, lattice.segment_ids, len(totals), True)


def compute_log_likelihoods(align: Aligner, logits: Rows, lattice: Lattice) -> jax.Array:
    """For each sequence, in at least float32. Labels without an alignment give -inf, and no gradient."""
    log_probabilities = jax.nn.log_softmax(logits.data.astype(jnp.promote_types(logits.data.dtype, np.float32)))
    return _sum_alignments(align, jnp.maximum(log_probabilities, IMPOSSIBLE), lattice)
