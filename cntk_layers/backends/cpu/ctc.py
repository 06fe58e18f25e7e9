"""Runs the forward-backward algorithm of the CTC losses in a CPU kernel."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.backends.fallback import log_fallback
from cntk_layers.kernels.cpu import ctc
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.ops.structured.alignments import IMPOSSIBLE, Alignment, Lattice, align_labels


@dataclasses.dataclass(frozen=True)
class KernelAligner:
    target: CpuTarget

    def __call__(self, log_probabilities: jax.Array, lattice: Lattice, *, needs_posteriors: bool) -> Alignment:
        if log_probabilities.dtype != np.float32 or lattice.is_allowed is not None:
            log_fallback("CTC", "the kernel takes float32, and no delayConstraint")
            return align_labels(log_probabilities, lattice, needs_posteriors=needs_posteriors)
        log_likelihoods, *tables = ctc.align_labels(
            self.target,
            jnp.stack([lattice.frame_starts, lattice.frame_counts, lattice.label_counts], 1),
            lattice.labels,
            lattice.may_skip,
            log_probabilities,
            blank=lattice.blank,
            impossible=IMPOSSIBLE,
            needs_posteriors=needs_posteriors,
        )
        return Alignment(log_likelihoods, tables[0] if needs_posteriors else None)
