"""Sizes of axes: integers, or polynomials in the sizes that are known only when data is fed."""

from __future__ import annotations

import functools
import keyword
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cntk_layers.formats.onnx.importing.polynomials import Polynomial, create_symbol, maximum, minimum
from cntk_layers.graph.function import apply
from cntk_layers.graph.op import Op
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.onnx.dynamic_sizes import SEQUENCE_RANGE, SOURCE_BATCH_AXIS, SOURCE_SEQUENCE_AXIS
from cntk_layers.ops.onnx.size_expressions import evaluate_expression

#: An `int` or a `Polynomial`. Converters use one arithmetic for both, and test `is_symbolic` where they need a number.
type Size = Any
type Sizes = tuple[Size, ...]


class DynamicAxisError(ValueError):
    """A node cannot be converted with the current choice of batch axis, sequence axes and open sizes."""


class Symbol(NamedTuple):
    """The size of an axis of a variable."""

    name: str
    table: SymbolTable
    source: Variable
    source_axis: int
    #: The size that the file states for an axis that has been made dynamic.
    declared_size: int | None

    @property
    def size(self) -> Size:
        return create_symbol(self.name, self)


class SymbolTable:
    """The symbols of one model."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self.sequences: dict[Size, Variable] = {}
        #: A variable that has only the batch axis, unless the graph is converted without one.
        self.batch_source: Variable | None = None
        self.batch_size: Size | None = None

    def define_symbol(self, name: str, source: Variable, source_axis: int, declared_size: int | None = None) -> Size:
        name = re.sub(r"\W", "_", name[:40], flags=re.ASCII)
        name = name if name[0].isalpha() else f"size_{name}"
        while name in self._names or keyword.iskeyword(name):
            name += f"_{len(self._names)}"
        self._names.add(name)
        size = Symbol(name, self, source, source_axis, declared_size).size
        if source_axis == SOURCE_SEQUENCE_AXIS:
            self.sequences[size] = source
        return size


def is_symbolic(size: Size) -> bool:
    return isinstance(size, Polynomial)


def find_symbols(size: Size) -> Mapping[str, Symbol]:
    return size.symbols if is_symbolic(size) else {}


def get_symbol_table(size: Size) -> SymbolTable:
    return next(iter(find_symbols(size).values())).table


def is_ragged(size: Size) -> bool:
    """Whether `size` depends on a sequence length, and so differs between the items of a minibatch."""
    return any(symbol.source_axis == SOURCE_SEQUENCE_AXIS for symbol in find_symbols(size).values())


def find_batch_size(size: Size) -> Size | None:
    """The symbol of the batch size, if `size` depends on it."""
    return next((s.size for s in find_symbols(size).values() if s.source_axis == SOURCE_BATCH_AXIS), None)


def substitute_declared_sizes(size: Size, overrides: Mapping[Size, int] | None = None) -> Size:
    """`size` for inputs of the sizes that the file states. Other symbols remain."""
    values = {
        name: (overrides or {}).get(symbol.size) or symbol.declared_size or symbol.size
        for name, symbol in find_symbols(size).items()
    }
    return evaluate_expression(str(size), values, minimum, maximum) if values else size


def multiply_sizes(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def compare_less(left: Size, right: Size) -> Size:
    """1 if `left < right`, else 0. It is an integer if that does not depend on the symbols."""
    return minimum(maximum(right - left, 0), 1)


def select_size(condition: Size, if_true: Size, if_false: Size) -> Size:
    return condition * if_true + (1 - condition) * if_false


def require_fixed(size: Size, description: str) -> int:
    if is_symbolic(size):
        raise DynamicAxisError(f"its {description} must be fixed, but is {size}")
    return size


def apply_size_op(op: Op, size: Size, dtype: type[np.floating] = np.float32) -> Variable:
    """The result of an op of `ops.onnx.dynamic_sizes`, which evaluates `size` for each minibatch."""
    symbols = find_symbols(size)
    return apply(
        op,
        *(symbol.source for symbol in symbols.values()),
        expression=str(size),
        symbols=tuple(symbols),
        source_axes=tuple(symbol.source_axis for symbol in symbols.values()),
        new_data_type=dtype,
    ).output


def get_sequence_of_length(length: Size) -> Variable:
    """A variable on the sequence axis of this ragged length. Only its dynamic axes are of use."""
    sequences = get_symbol_table(length).sequences
    if length not in sequences:
        sequences[length] = apply_size_op(SEQUENCE_RANGE, length)
    return sequences[length]
