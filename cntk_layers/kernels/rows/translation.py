"""Translates the jaxpr of a function of one row into a `RowProgram`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import cast

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from cntk_layers.graph.types import Shape
from cntk_layers.kernels.rows.statements import (
    MatmulStatement,
    RowProgram,
    Tensor,
    View,
    collect_dependencies,
    get_contiguous_strides,
)

# Maps each call primitive to the parameter that holds its jaxpr.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_REDUCERS = {"reduce_sum": "add", "reduce_max": "max", "reduce_or": "max", "reduce_min": "min", "reduce_and": "min"}
_IDENTITIES = ("stop_gradient", "copy", "optimization_barrier")
_MAX_EQUATION_COUNT = 2000
# A larger expression is stored, since each fusion that uses it would recompute it.
_MAX_EXPRESSION_SIZE = 80
# A matmul with a dimension below this size runs as a sum of elementwise products.
_MIN_MATMUL_DIMENSION = 8


class UnsupportedError(Exception):
    """A function cannot be compiled into a kernel. The message gives the reason."""


def check_supported_arrays(*arrays: jax.Array | jax.ShapeDtypeStruct | jax.core.ShapedArray) -> None:
    for array in arrays:
        if array.dtype not in (np.float32, np.bool_):
            raise UnsupportedError(f"an array of shape {array.shape} has dtype {array.dtype}, not float32 or bool")
        if not math.prod(array.shape):
            raise UnsupportedError(f"an array of shape {array.shape} is empty")


class Translator:
    """Appends the equations of jaxprs to `program`.

    The method `_translate_<primitive>` takes the result's shape, then that primitive's operands and parameters.

    Args:
        program: Holds the buffers of the operands.
        elementwise_primitives: The names of those that the kernel has a rule for.
        invariant_buffers: The buffers that are the same for all rows, and so can be the matrix of a matmul.
        block_width: The result of a matmul is padded to a multiple of this number of columns.
    """

    def __init__(
        self,
        program: RowProgram,
        elementwise_primitives: Collection[str],
        invariant_buffers: Collection[int] = (),
        block_width: int = 1,
    ) -> None:
        self._program, self._invariant_buffers, self._block_width = program, invariant_buffers, block_width
        self._elementwise_primitives = elementwise_primitives
        self._first_temporary_buffer = len(program.buffer_sizes)
        self._equation_count = 0

    def translate_jaxpr(self, jaxpr: Jaxpr, operands: Sequence[Tensor]) -> list[Tensor]:
        """`operands` are the jaxpr's constants, then its arguments."""
        variables = [*jaxpr.constvars, *jaxpr.invars]
        if len(variables) != len(operands):
            raise UnsupportedError("a nested function closes over constant arrays")
        environment = dict(zip(variables, operands, strict=True))

        def read_atom(atom: Var | Literal) -> Tensor:
            if not isinstance(atom, Literal):
                return environment[atom]
            if np.ndim(atom.val):
                raise UnsupportedError(f"a literal has shape {np.shape(atom.val)}; only scalar literals are supported")
            return self._program.add_constant(atom.val)

        for equation in jaxpr.eqns:
            self._equation_count += 1
            if self._equation_count > _MAX_EQUATION_COUNT:
                raise UnsupportedError(f"the function has more than {_MAX_EQUATION_COUNT} primitives")
            results = self._apply_equation(equation, list(map(read_atom, equation.invars)))
            environment.update(
                zip(equation.outvars, [results] if isinstance(results, Tensor) else results, strict=True)
            )
        return list(map(read_atom, jaxpr.outvars))

    def _apply_equation(self, equation: JaxprEqn, operands: list[Tensor]) -> Tensor | list[Tensor]:
        name, params = equation.primitive.name, equation.params
        result_types = [cast(jax.core.ShapedArray, variable.aval) for variable in equation.outvars]
        try:
            check_supported_arrays(*result_types)
        except UnsupportedError as error:
            raise UnsupportedError(f"in the results of the primitive {name}, {error}") from None
        if name in _CALLS:
            return self.translate_jaxpr(params[_CALLS[name]].jaxpr, operands)
        if name in _IDENTITIES:
            return operands
        if name in _REDUCERS:
            return self._program.reduce(operands[0], params["axes"], _REDUCERS[name])
        if name == "select_n" and len(operands) != 3:
            raise UnsupportedError(f"select_n has {len(operands) - 1} cases; only 2 are supported")
        if name in self._elementwise_primitives:
            return self._apply_elementwise(name, result_types[0].shape, *operands)
        rule: Callable[..., Tensor | list[Tensor]] | None = getattr(self, f"_translate_{name}", None)
        if rule is None:
            raise UnsupportedError(f"the primitive {name} has no translation rule")
        return rule(result_types[0].shape, *operands, **params)

    def _apply_elementwise(self, primitive: str, shape: Shape, *operands: Tensor | float) -> Tensor:
        program = self._program
        tensors = [x if isinstance(x, Tensor) else program.add_constant(x) for x in operands]
        tensors = [x if x.shape == shape else program.broadcast(x, shape, range(len(x.shape))) for x in tensors]
        result = program.apply_primitive(primitive, *tensors)
        is_large = len(collect_dependencies(program.nodes, [result.node])) > _MAX_EXPRESSION_SIZE
        return program.materialize(result) if is_large else result

    def _translate_convert_element_type(self, shape: Shape, x: Tensor, *, new_dtype: np.dtype, **_: object) -> Tensor:
        return self._apply_elementwise("ne", shape, x, 0.0) if new_dtype == np.bool_ else x

    def _translate_integer_pow(self, shape: Shape, x: Tensor, *, y: int) -> Tensor:
        power = self._program.add_constant(1.0, shape)
        for bit in f"{abs(y):b}":
            power = self._apply_elementwise("square", shape, power)
            if bit == "1":
                power = self._apply_elementwise("mul", shape, power, x)
        return power if y >= 0 else self._apply_elementwise("div", shape, 1.0, power)

    def _translate_broadcast_in_dim(
        self, shape: Shape, x: Tensor, /, *, broadcast_dimensions: Shape, **_: object
    ) -> Tensor:
        return self._program.broadcast(x, shape, broadcast_dimensions)

    def _translate_transpose(self, shape: Shape, x: Tensor, *, permutation: Shape) -> Tensor:
        return self._program.transpose(x, permutation)

    def _translate_squeeze(self, shape: Shape, x: Tensor, **_: object) -> Tensor:
        return self._program.reshape(x, shape)

    def _translate_reshape(self, shape: Shape, x: Tensor, *, dimensions: Shape | None, **_: object) -> Tensor:
        return self._program.reshape(self._program.transpose(x, dimensions) if dimensions else x, shape)

    def _translate_slice(
        self, shape: Shape, x: Tensor, *, start_indices: Shape, strides: Shape | None, **_: object
    ) -> Tensor:
        return self._program.slice(x, start_indices, shape, strides)

    def _translate_rev(self, shape: Shape, x: Tensor, *, dimensions: Shape) -> Tensor:
        starts = [size - 1 if axis in dimensions else 0 for axis, size in enumerate(shape)]
        return self._program.slice(x, starts, shape, [-1 if start else 1 for start in starts])

    def _translate_split(self, shape: Shape, x: Tensor, *, sizes: Sequence[int], axis: int) -> list[Tensor]:
        parts = []
        for start, stop in itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0)):
            starts = [start if index == axis else 0 for index in range(len(shape))]
            parts.append(self._program.slice(x, starts, (*shape[:axis], stop - start, *shape[axis + 1 :])))
        return parts

    def _translate_concatenate(self, shape: Shape, *parts: Tensor, dimension: int) -> Tensor:
        result, sizes = self._program.add_buffer(shape), [part.shape[dimension] for part in parts]
        destinations = self._translate_split(shape, result, sizes=sizes, axis=dimension)
        for destination, part in zip(destinations, parts, strict=True):
            self._program.assign(destination, part)
        return result

    def _translate_stack(self, shape: Shape, *parts: Tensor, axis: int) -> Tensor:
        expanded_parts = [self._program.reshape(part, (*shape[:axis], 1, *shape[axis + 1 :])) for part in parts]
        return self._translate_concatenate(shape, *expanded_parts, dimension=axis)

    def _translate_unstack(self, shape: Shape, x: Tensor, *, axis: int) -> list[Tensor]:
        parts = self._translate_split(x.shape, x, sizes=[1] * x.shape[axis], axis=axis)
        return [self._program.reshape(part, shape) for part in parts]

    def _translate_pad(
        self, shape: Shape, x: Tensor, fill: Tensor, *, padding_config: Sequence[tuple[int, int, int]]
    ) -> Tensor:
        program, (low, high, interior) = self._program, np.array(padding_config, int).reshape(-1, 3).T
        # Negative padding is applied as a slice of the padded buffer.
        low_crop, high_crop = np.maximum(-low, 0), np.maximum(-high, 0)
        padded = program.add_buffer(tuple((shape + low_crop + high_crop).tolist()))
        program.assign(padded, program.broadcast(fill, padded.shape, ()))
        program.assign(program.slice(padded, (low + low_crop).tolist(), x.shape, (interior + 1).tolist()), x)
        return program.slice(padded, low_crop.tolist(), shape)

    def _translate_dot_general(
        self,
        shape: Shape,
        lhs: Tensor,
        rhs: Tensor,
        *,
        dimension_numbers: jax.lax.DotDimensionNumbers,
        precision: object,
        **_: object,
    ) -> Tensor:
        program, ((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch)) = self._program, dimension_numbers

        def sort_axes(x: Tensor, batch: Sequence[int], contracting: Sequence[int]) -> Tensor:
            free = [axis for axis in range(len(x.shape)) if axis not in (*batch, *contracting)]
            return program.transpose(x, [*batch, *free, *contracting])

        lhs, rhs = sort_axes(lhs, lhs_batch, lhs_contracting), sort_axes(rhs, rhs_batch, rhs_contracting)
        if not lhs_batch and len(lhs_contracting) == 1:
            is_full_precision = precision not in (None, (jax.lax.Precision.DEFAULT,) * 2)
            if result := self._add_matmul(lhs, rhs, is_full_precision):
                return result
            if result := self._add_matmul(rhs, lhs, is_full_precision):
                return program.transpose(result, [len(shape) - 1, *range(len(shape) - 1)])

        batch_rank, lhs_rank = len(lhs_batch), len(lhs.shape) - len(lhs_contracting)
        contracted_shape = lhs.shape[lhs_rank:]
        if (
            min(map(math.prod, (shape[batch_rank:lhs_rank], shape[lhs_rank:], contracted_shape)))
            > _MIN_MATMUL_DIMENSION
        ):
            raise UnsupportedError(
                f"a matmul of shapes {lhs.shape} and {rhs.shape} is too large to run elementwise, "
                "and neither operand is a whole loop-invariant matrix"
            )
        outer_shape = shape + contracted_shape
        summed_axes = range(len(shape), len(outer_shape))
        lhs = program.broadcast(lhs, outer_shape, [*range(lhs_rank), *summed_axes])
        rhs = program.broadcast(rhs, outer_shape, [*range(batch_rank), *range(lhs_rank, len(outer_shape))])
        return program.reduce(program.apply_primitive("mul", lhs, rhs), summed_axes, "add")

    def _add_matmul(self, rows: Tensor, matrix: Tensor, is_full_precision: bool) -> Tensor | None:
        """`rows @ matrix.T` as a `MatmulStatement`, or None unless `matrix` is a whole loop-invariant buffer."""
        program, view = self._program, self._program.nodes[matrix.node]
        if not isinstance(view, View) or view.buffer not in self._invariant_buffers:
            return None
        if len(matrix.shape) != 2 or min(matrix.shape) < _MIN_MATMUL_DIMENSION:
            return None
        (column_count, depth), leading_shape = matrix.shape, rows.shape[:-1]
        if program.buffer_sizes[view.buffer] != column_count * depth:
            return None
        if view.strides not in ((depth, 1), (1, column_count)):
            return None
        lhs = rows if self._is_whole_temporary(rows) else program.materialize(rows)
        padded_result = program.add_buffer((*leading_shape, column_count + -column_count % self._block_width))
        program.statements.append(
            MatmulStatement(
                result_buffer=program.get_view(padded_result).buffer,
                lhs_buffer=program.get_view(lhs).buffer,
                rhs_buffer=view.buffer,
                is_rhs_transposed=view.strides[1] == 1,
                row_count=math.prod(leading_shape),
                depth=depth,
                column_count=column_count,
                is_full_precision=is_full_precision,
            )
        )
        return program.slice(padded_result, [0] * len(rows.shape), (*leading_shape, column_count))

    def _is_whole_temporary(self, x: Tensor) -> bool:
        view = self._program.nodes[x.node]
        return (
            isinstance(view, View)
            and view.buffer >= self._first_temporary_buffer
            and self._program.buffer_sizes[view.buffer] == math.prod(x.shape)
            and view == View(view.buffer, 0, get_contiguous_strides(x.shape))
        )
