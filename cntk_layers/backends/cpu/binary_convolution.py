"""Runs the bit counting of a packed binary convolution in a CPU kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax

from cntk_layers.backends.cpu.geometry import get_geometry
from cntk_layers.compiler.ir.graph import FlatGraph, Instruction
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.vision.bits import count_differing_bits
from cntk_layers.ops.nn.binary import BINARY_CONVOLUTION, convolve_bits
from cntk_layers.ops.nn.windows import Window
from cntk_layers.ragged import Context, Rows


def _lower(context: Context, bits: Rows, x: Rows, *, target: CpuTarget, **options: object) -> Rows:
    def count_bits(words: jax.Array, kernel: jax.Array, windows: Sequence[Window]) -> jax.Array:
        geometry = get_geometry(len(words), (words.shape[3], *x.shape[1:]), len(kernel), windows)
        return count_differing_bits(target, geometry, words, kernel)

    return convolve_bits(count_bits, bits, x, **options)


_KERNEL_OP = dataclasses.replace(BINARY_CONVOLUTION, lower=_lower)


def find_binary_convolutions(graph: FlatGraph) -> list[Instruction]:
    return [instruction for instruction in graph.producer.values() if instruction.op is BINARY_CONVOLUTION]


def make_kernel_instruction(instruction: Instruction, target: CpuTarget) -> Instruction:
    return dataclasses.replace(instruction, op=_KERNEL_OP, attributes=instruction.attributes | {"target": target})
