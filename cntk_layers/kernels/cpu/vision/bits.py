"""Convolution of packed bits, by XOR and population count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from cntk_layers.kernels.cpu.codegen.sizes import find_largest_divisor
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.vision.direct import DirectForward
from cntk_layers.kernels.cpu.vision.geometry import Geometry
from cntk_layers.kernels.cpu.vision.padding import pad_axis, pad_geometry
from cntk_layers.kernels.cpu.vision.tiling import ReductionAxis

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

# The number of 8-bit population counts that a byte can accumulate without overflow.
_MAX_COUNTS_PER_BYTE = 255 // 8


class BinaryConvolution(DirectForward):
    """Counts the bits in which inputs and filters differ. The inner loop accumulates in bytes, which is cheapest."""

    @property
    def tile_height(self) -> int:
        # The byte accumulators need registers of their own.
        return super().tile_height // 2

    def accumulate_term(self, lhs: Value, rhs: Value, accumulator: Value) -> Value:
        bit_counts = (lhs.bitcast_to_integers(8) ^ rhs.bitcast_to_integers(8)).call_intrinsic("ctpop")
        return (accumulator.bitcast_to_integers(8) + bit_counts).bitcast_to_floats()

    def accumulate_tile(
        self,
        builder: FunctionBuilder,
        accumulators: list[Value],
        lhs: Pointer,
        row_offsets: Sequence[int],
        rhs: Pointer,
        axes: Sequence[ReductionAxis],
    ) -> None:
        if len(axes) != 1:
            super().accumulate_tile(builder, accumulators, lhs, row_offsets, rhs, axes)
            return
        (axis,) = axes
        chunk = axis._replace(size=find_largest_divisor(axis.size, _MAX_COUNTS_PER_BYTE))
        with builder.for_chunks(axis.size, chunk.size, accumulators) as start:
            byte_counts = [builder.zero] * len(accumulators)
            lhs, rhs = lhs + start * axis.lhs_stride, rhs + start * axis.rhs_stride
            super().accumulate_tile(builder, byte_counts, lhs, row_offsets, rhs, [chunk])
            for index, counts in enumerate(byte_counts):
                accumulators[index] += _sum_bytes(counts)


def _sum_bytes(vector: Value) -> Value:
    """The sum of the four bytes of each element, as a float."""
    words = vector.bitcast_to_integers(32)
    pairs = (words & 0x00FF00FF) + (words >> 8 & 0x00FF00FF)
    return ((pairs & 0xFFFF) + (pairs >> 16)).convert_to_floats()


def count_differing_bits(target: CpuTarget, geometry: Geometry, words: jax.Array, filters: jax.Array) -> jax.Array:
    """[image, y, x, filter], for `words` [image, y, x, word] and `filters` [filter, y, x, word]. Padding is zeros."""
    padded = pad_geometry(target, geometry)
    blocks = pad_axis(filters, padded.filter_count, 0).reshape(-1, target.block_width, filters[0].size).swapaxes(1, 2)
    (counts,) = BinaryConvolution(target, padded, False)(words, blocks, np.zeros(padded.filter_count, np.float32))
    return counts[..., : geometry.filter_count]
