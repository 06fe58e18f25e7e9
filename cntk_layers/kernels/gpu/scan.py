"""Runs a JAX function of one row over ragged sequences, as `lax.scan` would over each, in one `LoopKernel`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from cntk_layers.kernels.gpu.elementwise import ELEMENTWISE_RULES
from cntk_layers.kernels.gpu.grouping import SequenceBounds, group_sequences
from cntk_layers.kernels.gpu.target import SLOT_COUNT, GpuTarget
from cntk_layers.kernels.gpu.tiles import Load, TileProgram, TileShape
from cntk_layers.kernels.gpu.tiling import tile_program
from cntk_layers.kernels.rows.statements import RowProgram
from cntk_layers.kernels.rows.translation import Translator, UnsupportedError, check_supported_arrays
from cntk_layers.ragged import take


def scan_sequences[Inputs, Outputs](
    target: GpuTarget,
    sequences: SequenceBounds,
    step_function: Callable[[list[jax.Array], Inputs], tuple[list[jax.Array], Outputs]],
    carry_specs: Sequence[jax.ShapeDtypeStruct],
    inputs: Inputs,
    is_reversed: bool,
) -> Outputs:
    """Return the rows of the outputs, with zeros in the padding rows. The result has no gradient.

    Args:
        target: The GPU.
        sequences: The sequences that the rows of `inputs` form.
        step_function: Maps (carries, inputs) to (carries, outputs), all with a leading axis of one row. Matrices that
            it multiplies by must come from its closure.
        carry_specs: The type of each carry, without the leading axis. Carries are zeros at a sequence's first step.
        inputs: A pytree of arrays with a leading axis of rows.
        is_reversed: Whether each sequence runs from its last row to its first.

    Raises:
        UnsupportedError: The kernel cannot express `step_function`.
    """
    # These import Pallas, which most programs never need.
    from cntk_layers.kernels.gpu.loop_kernel import KernelOperands, LoopKernel
    from cntk_layers.kernels.gpu.weights import pack_weights

    if jax.config.jax_enable_x64:
        raise UnsupportedError("the graph uses float64")
    closed_jaxpr, (_, output_specs) = jax.make_jaxpr(step_function, return_shape=True)(
        [spec.update(shape=(1, *spec.shape)) for spec in carry_specs],
        jax.tree.map(lambda array: jax.ShapeDtypeStruct((1, *array.shape[1:]), array.dtype), inputs),
    )
    program, output_parts = _translate_step(closed_jaxpr.jaxpr, len(carry_specs))
    # The buffers of the program are the constants, the carries and the inputs, in that order.
    statics = closed_jaxpr.consts
    rows = dict(enumerate(jax.tree.leaves(inputs), len(statics) + len(carry_specs)))
    kernel = LoopKernel(target, program, rows)

    groups, tile_shape = group_sequences(sequences, is_reversed), kernel.tile_shape
    step_count = len(groups.rows)
    tile_count = max(len(kernel.row_loads), len(program.outputs))
    size = max([math.prod(kernel.get_tiles_shape(step_count + 1, tile_count)), *(x.size for x in rows.values())])
    if size > np.iinfo(np.int32).max:
        raise UnsupportedError(f"an array of {size} elements is too large for 32-bit indices")
    static_rows = np.zeros(SLOT_COUNT, np.int32)
    row_tiles = [_pack_tile(load, rows[load.buffer], groups.rows, tile_shape) for load in kernel.row_loads]
    static_tiles = [_pack_tile(x, statics[x.buffer][None], static_rows, tile_shape) for x in kernel.static_loads]
    weights = (
        pack_weights(kernel.matmuls, statics, program.unit_count, tile_shape.block_count) if kernel.matmuls else None
    )
    operands = KernelOperands(groups.step_ranges, _concatenate(row_tiles, 2), _concatenate(static_tiles, 1), weights)
    output_tiles = kernel(operands, step_count)

    def unpack_output(spec: jax.ShapeDtypeStruct, parts: Sequence[int]) -> jax.Array:
        part, unit = np.divmod(np.arange(spec.size), program.unit_count)
        block, block_unit = np.divmod(unit, tile_shape.units_per_block)
        indices = block, np.take(parts, part) * tile_shape.units_per_block + block_unit, 0
        offsets = np.ravel_multi_index(indices, output_tiles.shape[1:]).astype(np.int32)
        steps, slots = jnp.divmod(groups.position_of_row[:, None], SLOT_COUNT)
        flat_indices = steps * math.prod(output_tiles.shape[1:]) + slots + offsets
        values = output_tiles.ravel().at[flat_indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return values.reshape(-1, *spec.shape[1:]).astype(spec.dtype)

    specs, structure = jax.tree.flatten(output_specs)
    return jax.tree.unflatten(structure, itertools.starmap(unpack_output, zip(specs, output_parts, strict=True)))


def _translate_step(jaxpr: Jaxpr, carry_count: int) -> tuple[TileProgram, list[list[int]]]:
    """Return the results of `tile_program`. A tile has as many units as the largest carry has elements."""
    types = [jax.ShapeDtypeStruct.like(variable.aval) for variable in (*jaxpr.constvars, *jaxpr.invars)]
    check_supported_arrays(*types)
    program, constant_count = RowProgram(), len(jaxpr.constvars)
    arguments = [program.add_buffer(each.shape) for each in types]
    values = Translator(program, ELEMENTWISE_RULES, range(constant_count)).translate_jaxpr(jaxpr, arguments)
    results = [program.get_view(program.materialize(value)).buffer for value in values]
    carries = list(enumerate(results[:carry_count], constant_count))
    unit_count = max(program.buffer_sizes[buffer] for buffer, _ in carries)
    return tile_program(program, unit_count, carries, results[carry_count:])


def _pack_tile(load: Load, array: jax.Array, rows: jax.Array | np.ndarray, tile_shape: TileShape) -> jax.Array:
    """Return [..., blocks, units, slots] for `rows` of shape [..., slots]."""
    offsets = np.pad(np.int32(load.offsets), (0, math.prod(tile_shape) - len(load.offsets)), "edge")
    # XLA fuses the computation of flat indices into the gather, whereas it would store pairs of indices.
    indices = rows[..., None, None, :] * math.prod(array.shape[1:]) + offsets.reshape(*tile_shape, 1)
    return take(jnp.ravel(array), indices).astype(np.float32)


def _concatenate(arrays: Sequence[jax.Array], axis: int) -> jax.Array | None:
    return jnp.concatenate(arrays, axis) if arrays else None
