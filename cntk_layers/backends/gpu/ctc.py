"""Runs the two recursions of the CTC losses in the loop kernel."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from cntk_layers.backends.fallback import fall_back
from cntk_layers.backends.row_functions import Arrays
from cntk_layers.kernels.gpu.grouping import SequenceBounds
from cntk_layers.kernels.gpu.scan import scan_sequences
from cntk_layers.kernels.gpu.target import GpuTarget
from cntk_layers.ops.structured import alignments
from cntk_layers.ops.structured.alignments import IMPOSSIBLE, Alignment, Lattice


@dataclasses.dataclass(frozen=True)
class KernelAligner:
    target: GpuTarget

    def __call__(self, log_probabilities: jax.Array, lattice: Lattice, *, needs_posteriors: bool) -> Alignment:
        with fall_back("CTC"):
            return alignments.align_labels(
                log_probabilities, lattice, needs_posteriors=needs_posteriors, compute_scores=self._compute_scores
            )
        return alignments.align_labels(log_probabilities, lattice, needs_posteriors=needs_posteriors)

    def _compute_scores(
        self, emissions: jax.Array, may_skip: jax.Array, is_initial: jax.Array, lattice: Lattice, direction: int
    ) -> jax.Array:
        def run_step(carries: Arrays, row: tuple[jax.Array, jax.Array]) -> tuple[Arrays, jax.Array]:
            scores = carries[0] + row[0]
            return [alignments.advance_scores(scores, row[1], direction)], scores

        starts, lengths = lattice.frame_starts, lattice.frame_counts
        # The carry starts from zeros, so the first frame's emissions must exclude the other states.
        is_first = jnp.arange(len(emissions)) == lattice.repeat_for_frames(starts + (lengths - 1) * (direction < 0))
        emissions += jnp.where(is_first[:, None] & ~lattice.repeat_for_frames(is_initial), IMPOSSIBLE, 0)
        sequence_of_row = jnp.minimum(lattice.segment_ids, len(starts) - 1)
        sequences = SequenceBounds(starts, lengths, sequence_of_row, lattice.step_capacity)
        carry_spec = jax.ShapeDtypeStruct(emissions.shape[1:], emissions.dtype)
        rows = emissions, lattice.repeat_for_frames(may_skip)
        return scan_sequences(self.target, sequences, run_step, [carry_spec], rows, direction < 0)
