"""The search loop. Greedy and sampled decoding have one beam for each item.

Each step gathers the active beams into its first rows, so that the back end can skip the finished ones.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.decoding.cache import reorder_prefixes, round_column_count
from cntk_layers.decoding.selection import Selector, find_largest
from cntk_layers.decoding.stepping import State, Stepper
from cntk_layers.ragged import take


class SearchLimits(NamedTuple):
    """The static arguments of a search."""

    width: int
    max_length: int
    #: The token that finishes a beam, or -1.
    end: int


class SearchRequest(NamedTuple):
    """The arguments of a search that need no new compilation."""

    #: The last token of each item's prompt.
    first_tokens: jax.Array | np.ndarray
    #: The index of item 0 in the user's minibatch.
    first_item: jax.Array | np.int32
    selector: Selector
    length_penalty: float


class Beams(NamedTuple):
    """The hypotheses so far. Beam b of item i is element `i * width + b`. An unused one has a score of -inf."""

    #: The number of generated tokens. The end token counts.
    lengths: jax.Array
    #: The log-probability of the tokens.
    scores: jax.Array
    last_tokens: jax.Array
    is_done: jax.Array
    #: The row of the model's state that precedes the last token.
    state_rows: jax.Array

    @property
    def is_active(self) -> jax.Array:
        return ~self.is_done & (self.scores > -jnp.inf)


class SearchResult(NamedTuple):
    beams: Beams
    #: [beam, step]: the generated tokens, padded.
    tokens: jax.Array
    #: For each of `Program.device_checks`, whether it failed.
    failures: jax.Array


type _Carry = tuple[jax.Array, SearchResult, State]


def run_search(stepper: Stepper, limits: SearchLimits, request: SearchRequest) -> SearchResult:
    """Extend each item's prompt until no beam is active."""
    width, max_length, end = limits
    first_tokens, first_item, selector, length_penalty = request
    beam_indices = jnp.arange(stepper.items.capacity * width, dtype=np.int32)
    item_of_beam = beam_indices // width

    def extend_beams(carry: _Carry) -> _Carry:
        time, (beams, tokens, failures), state = carry
        is_active = beams.is_active
        beam_of_row, row_of_beam, row_count = _compact_indices(is_active)
        parent_rows, fed_tokens, items = take((beams.state_rows, beams.last_tokens, item_of_beam), beam_of_row)
        logits, state, new_failures = stepper.advance(state, parent_rows, fed_tokens, items, row_count, time)
        logits = logits.astype(beams.scores.dtype)
        candidates = selector.select_tokens(logits, first_item + items, time)
        gains = jnp.take_along_axis(logits, candidates, 1, mode="clip") - jax.nn.logsumexp(logits, 1, keepdims=True)
        candidates, gains = take((candidates, gains), row_of_beam)
        # An inactive beam has one candidate: itself.
        gains = jnp.where(is_active[:, None], gains, jnp.where(jnp.arange(gains.shape[1]) == 0, 0, -jnp.inf))
        scores, lengths, is_done = beams.scores[:, None] + gains, beams.lengths + is_active, beams.is_done
        chosen = beam_indices
        if width > 1:
            chosen = _choose_candidates(scores, lengths, width, length_penalty)
            parents = chosen // scores.shape[1]
            lengths, is_done, row_of_beam = take((lengths, is_done, row_of_beam), parents)
            tokens = reorder_prefixes(tokens, parents, time)
        scores, last_tokens = take((scores.ravel(), candidates.ravel()), chosen)
        is_done |= (last_tokens == end) | (lengths == max_length)
        beams = Beams(lengths, scores, last_tokens, is_done, row_of_beam)
        tokens = jax.lax.dynamic_update_index_in_dim(tokens, last_tokens, time, 1)
        return time + 1, SearchResult(beams, tokens, failures | new_failures), state

    scores = jnp.where(beam_indices % width == 0, 0, -jnp.inf).astype(stepper.score_dtype)
    is_padding = item_of_beam >= stepper.items.count
    beams = Beams(jnp.zeros_like(beam_indices), scores, take(first_tokens, item_of_beam), is_padding, beam_indices)
    tokens = jnp.zeros((len(beam_indices), round_column_count(max_length)), np.int32)
    state, failures = stepper.process_prompts(item_of_beam, max_length)
    start: _Carry = jnp.zeros((), np.int32), SearchResult(beams, tokens, failures), state
    return jax.lax.while_loop(lambda carry: carry[1].beams.is_active.any(), extend_beams, start)[1]


def _compact_indices(is_active: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the active indices, padded with the first; each one's position among them; and their number."""
    counts = is_active.cumsum(dtype=np.int32)
    indices = jnp.arange(len(is_active), dtype=np.int32)
    padded = jnp.full_like(indices, jax.lax.argmax(is_active, 0, np.int32))
    active_indices = padded.at[jnp.where(is_active, counts - 1, len(indices))].set(indices, mode="drop")
    return active_indices, jnp.maximum(counts - 1, 0), counts[-1]


def _choose_candidates(scores: jax.Array, lengths: jax.Array, width: int, length_penalty: float) -> jax.Array:
    """Return the flat indices in `scores`, [beam, candidate], of the `width` best candidates of each item."""
    merits = (scores / jnp.maximum(lengths, 1)[:, None] ** length_penalty).reshape(-1, width * scores.shape[1])
    # A NaN must reach the result, where it raises an error.
    best = find_largest(jnp.where(jnp.isnan(merits), jnp.inf, merits), width)
    return (best + merits.shape[1] * jnp.arange(len(merits), dtype=np.int32)[:, None]).ravel()
