"""`Value`: one input's or output's data for a minibatch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from cntk_layers.graph.axis import BATCH_AXIS
from cntk_layers.graph.device import DeviceDescriptor, cpu
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.type_aliases import DTypeLike, FeedData, ShapeLike
from cntk_layers.graph.types import shapes_match
from cntk_layers.graph.variable import Variable, as_variable, input_variable
from cntk_layers.values.array_view import NDArrayView, RawView, copy_contents, parse_read_only_flag
from cntk_layers.values.nesting import check_nesting_depth, compute_padding_mask, parse_nested_samples, suggest_nesting
from cntk_layers.values.parsing import (
    ONE_HOT_SKIP,
    encode_one_hot,
    is_item_list,
    join_sequences,
    parse_samples,
    reshape_samples,
)
from cntk_layers.values.raw import RawInterface
from cntk_layers.values.sparse_rows import SparseRows, copy_as_dense, is_scipy_sparse


class Value:
    """A minibatch of samples or sequences. Nothing changes it once it is made.

    It is stored without padding: `rows` holds every sample, sequence after sequence.

    Args:
        batch: A list with an array or a sparse matrix for each sequence, or one tensor.
        seq_starts: For each sequence, False if it continues the one at its index in the previous minibatch.
        device: Accepted for compatibility. Data moves to a device when a model needs it.

    Example:
        >>> value = C.Value.one_hot([[0, 2], [1]], 3)
        >>> value.shape, value.mask.tolist()
        ((2, 2, 3), [[2, 1], [2, 0]])
    """

    ONE_HOT_SKIP = ONE_HOT_SKIP

    rows: np.ndarray | SparseRows
    #: Steps in each innermost sequence; None if the data has no sequence axis, or none that is known yet.
    lengths: np.ndarray | None = None
    #: For nested sequences, the lengths along each other sequence axis, outermost first.
    outer_lengths: tuple[np.ndarray, ...] = ()
    #: For each outermost sequence, its position in the previous minibatch, or -1 if it starts here. None: all start.
    continues: np.ndarray | None = None
    #: The minibatch size that the reader was asked for. Later minibatches will have about that many rows.
    row_limit = 0
    is_read_only = False
    #: Always true: unlike CNTK's, a value outlives the next call.
    is_valid = True

    def __init__(
        self, batch: FeedData, seq_starts: Sequence[bool] | None = None, device: DeviceDescriptor | None = None
    ) -> None:
        if isinstance(batch, (list, tuple)) and batch and (is_scipy_sparse(batch[0]) or np.ndim(batch[0]) > 0):
            self.rows, self.lengths = join_sequences(batch)
        else:
            self.rows = copy_contents(NDArrayView.from_data(batch, borrow=True).contents)
        if seq_starts is not None and self.lengths is None and len(self.shape) > 1:
            sequences, steps, *sample = self.shape
            self.rows, self.lengths = self.rows.reshape((sequences * steps, *sample)), np.full(sequences, steps)
        if seq_starts is not None:
            self.continues = _parse_start_flags(seq_starts, len(self))

    @staticmethod
    def from_rows(
        rows: np.ndarray | SparseRows,
        lengths: np.ndarray | None = None,
        continues: np.ndarray | None = None,
        row_limit: int = 0,
        outer_lengths: tuple[np.ndarray, ...] = (),
    ) -> Value:
        """Wrap flat rows without copying. The caller must not write to them afterwards.

        Args:
            rows: All samples, sequence after sequence.
            lengths: The step count of each innermost sequence, or None without a sequence axis.
            continues: For each sequence, its index in the previous minibatch, or -1 if it starts here. None if all
                start.
            row_limit: The minibatch size that was requested from a reader, or 0.
            outer_lengths: For nested sequences, the lengths along each other sequence axis, outermost first.

        Returns:
            A value that shares these arrays.
        """
        value = Value.__new__(Value)
        value.rows, value.lengths, value.continues, value.row_limit = rows, lengths, continues, row_limit
        value.outer_lengths = outer_lengths
        return value

    def replace_rows(self, rows: np.ndarray | SparseRows) -> Value:
        """Combine the same sequence structure with other samples.

        Args:
            rows: The new samples, as many as `self.rows` has.

        Returns:
            A new value.
        """
        return Value.from_rows(rows, self.lengths, self.continues, self.row_limit, self.outer_lengths)

    @staticmethod
    def create(
        var: Operand,
        data: FeedData,
        seq_starts: Sequence[bool] | None = None,
        device: DeviceDescriptor | None = None,
        read_only: bool = False,
    ) -> Value:
        """Convert data for a variable.

        Args:
            var: The variable that supplies the element type and the sample shape.
            data: Data in any form that `eval` accepts. A tensor keeps its shape. The items of a list, and those of a
                tensor with `seq_starts`, become sequences.
            seq_starts: For each sequence, False if it continues the one at its index in the previous minibatch.
            device: Accepted for compatibility. Data moves to a device when a model needs it.
            read_only: Whether to mark the result as read-only.

        Returns:
            A value with a copy of the data.
        """
        variable = as_variable(var)
        if isinstance(data, np.ndarray) and data.dtype.kind == "f" and seq_starts is None:
            if not shapes_match(data.shape[data.ndim - len(variable.shape) :], variable.shape):
                # CNTK takes only the element type from `var`, so programs pass a variable of any shape.
                variable = input_variable(data.shape[1:], variable.dtype)
        value = _parse_value(variable, data, seq_starts if variable.dynamic_axes else None)
        if variable.dynamic_axes and (is_item_list(data) or seq_starts is not None):
            if value.lengths is None:
                value.lengths = np.ones(len(value.rows), int)
        elif not (isinstance(data, Value) or value.outer_lengths) and not (is_item_list(data) and value.is_sparse):
            shape = np.shape(cast(np.ndarray, data))
            if shape != value.shape and math.prod(shape) == math.prod(value.rows.shape):
                value = Value.from_rows(value.rows.reshape(shape))
        value.is_read_only = read_only
        return value

    @staticmethod
    def one_hot(
        batch: np.ndarray | Sequence[object],
        num_classes: ShapeLike,
        dtype: DTypeLike = None,
        device: DeviceDescriptor | None = None,
    ) -> Value:
        """Create sparse one-hot vectors.

        Args:
            batch: A list of ids, or a list of sequences of ids. `Value.ONE_HOT_SKIP` gives a zero vector.
            num_classes: The size of a vector; or a sample shape, for which each sample takes several ids.
            dtype: float32, float64 or float16. The default is float32.
            device: Accepted for compatibility. Data moves to a device when a model needs it.

        Returns:
            A sparse value, with a sequence axis if `batch` has sequences.
        """
        return Value.from_rows(*encode_one_hot(batch, num_classes, dtype))

    @property
    def lengths_by_axis(self) -> tuple[np.ndarray, ...]:
        """The lengths along each sequence axis, outermost first."""
        return () if self.lengths is None else (*self.outer_lengths, self.lengths)

    @property
    def num_sequences(self) -> int:
        """The number of items in the minibatch."""
        return len(self.rows if self.lengths is None else self.lengths_by_axis[0])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape it would have if every sequence were padded to the longest."""
        if self.lengths is None:
            return self.rows.shape
        return (len(self), *(int(lengths.max(initial=0)) for lengths in self.lengths_by_axis), *self.rows.shape[1:])

    @property
    def dtype(self) -> type[np.floating]:
        """The NumPy element type."""
        return self.rows.dtype.type

    @property
    def is_sparse(self) -> bool:
        """Whether only the non-zero elements are stored."""
        return isinstance(self.rows, SparseRows)

    @property
    def mask(self) -> np.ndarray:
        """For each sequence and step: 2 where a sequence starts, 1 where it continues, 0 for padding."""
        mask = compute_padding_mask(self.lengths_by_axis or [np.ones(len(self.rows), int)]).astype(np.int8)
        # Only an outermost sequence can continue.
        mask[slice(None) if self.continues is None or self.outer_lengths else self.continues < 0, ..., :1] *= 2
        return mask

    @property
    def device(self) -> DeviceDescriptor:
        """Where it is stored, which is always the CPU."""
        return cpu()

    @property
    def data(self) -> NDArrayView:
        """A copy as one tensor of `shape`, padded with zeros."""
        rows = self.rows
        if self.lengths is None:
            return NDArrayView.of(copy_contents(rows), self.is_read_only)
        is_valid = self.mask > 0
        if isinstance(rows, SparseRows):
            indptr = rows.indptr[np.concatenate([[0], is_valid.cumsum()])]
            padded_rows = SparseRows(indptr, rows.indices, rows.values, (is_valid.size, *rows.shape[1:]))
            return NDArrayView.of(padded_rows.reshape(self.shape), self.is_read_only)
        padded = np.zeros(self.shape, rows.dtype)
        padded[is_valid] = rows
        return NDArrayView.of(padded, self.is_read_only)

    def dense_rows(self) -> np.ndarray:
        """`rows` as a NumPy array, which must not be written to."""
        return self.rows.to_dense() if isinstance(self.rows, SparseRows) else self.rows

    def as_sequences(self, variable: Operand | None = None) -> list[Any]:
        """Split the value into its sequences.

        Args:
            variable: Accepted for compatibility. A value records its own sample shape.

        Returns:
            A list with an array, or a CSR matrix, for each sequence. Nested sequences give nested lists.
        """
        if not isinstance(self.rows, SparseRows) or len(self.rows.shape) != 2:
            rows = copy_as_dense(self.rows)
            return list(np.atleast_1d(rows)) if self.lengths is None else split_rows(rows, *self.lengths_by_axis)
        return split_rows(self.rows.to_scipy(), *self.lengths_by_axis or [np.array([len(self.rows)])])

    def asarray(self) -> Any:
        """An array of `shape`, padded with zeros; a CSR matrix if it is sparse and has two axes."""
        return self.data.asarray()

    def deep_clone(self, *args: DeviceDescriptor | bool) -> Value:
        """Copy the value.

        Args:
            *args: Optionally a device, and then whether the copy is read-only.

        Returns:
            An equal value.
        """
        copy = RawValue(self)
        copy.is_read_only = parse_read_only_flag(args, self.is_read_only)
        return copy

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.data, dtype)

    def __len__(self) -> int:
        return self.num_sequences

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Value([{' x '.join(map(str, self.shape))}], CPU)"


class RawValue(RawInterface, Value):
    """What `deep_clone` returns, and what a `UserFunction` with `as_numpy=False` receives."""

    def __init__(self, value: Value) -> None:
        self.__dict__.update(value.__dict__)

    @property
    def data(self) -> NDArrayView:
        return RawView.of(super().data.contents, bool(self.is_read_only))


def to_value(variable: Variable, data: Any, start_flags: Sequence[bool] | None = None) -> Value:
    """Data as rows with the variable's shape, element type and dynamic axes. Arrays are copied: steps run later."""
    shape, dtype, axes, is_sparse = variable._type
    is_plain_batch = type(data) is np.ndarray and axes == (BATCH_AXIS,) and not is_sparse and start_flags is None
    if is_plain_batch and data.shape[1:] == shape and data.ndim and len(data):
        return Value.from_rows(np.array(data, dtype, order="C"))
    value = _parse_value(variable, data, start_flags)
    if value.lengths is not None and not variable.has_sequence_axis():
        if (value.lengths != 1).any():
            raise ValueError(
                f"cannot feed {variable}: it takes one sample for each item, but got sequences of up to "
                f"{value.lengths.max()} steps; declare it with sequence.input_variable"
            )
        value.lengths = None
    if not axes and len(value.rows) != 1:
        raise ValueError(f"cannot feed {variable}: it has no batch axis, but got {len(value.rows)} samples")
    return value


def _parse_value(variable: Variable, data: Any, start_flags: Sequence[bool] | None) -> Value:
    """Data as rows with the variable's sample shape and element type, on whichever dynamic axes it has."""
    if isinstance(getattr(data, "__dict__", {}).get("data"), Value):
        data = data.data  # A MinibatchData.
    elif isinstance(data, NDArrayView):
        data = Value(data)
    flag_count = None if start_flags is None else len(start_flags)
    try:
        if isinstance(data, Value):
            check_nesting_depth(variable, len(data.lengths_by_axis))
            rows, lengths = reshape_samples(variable, (data.rows, data.lengths), True, flag_count)
            value = Value.from_rows(rows, lengths, data.continues, data.row_limit, data.outer_lengths)
        elif variable._type.is_nested:
            samples, outer_lengths = parse_nested_samples(variable, data)
            value = Value.from_rows(*samples, outer_lengths=outer_lengths)
        else:
            value = Value.from_rows(*parse_samples(variable, data, flag_count))
        if value.num_sequences == 0:
            raise ValueError("the minibatch is empty")
        if start_flags is not None:
            value.continues = _parse_start_flags(start_flags, value.num_sequences)
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot feed {variable}: {error}{suggest_nesting(variable, data)}") from None
    if isinstance(value.rows, np.ndarray):
        value.rows = value.rows.astype(variable.dtype, copy=False)
        if variable.is_sparse and variable.is_input and variable.shape:
            value.rows = SparseRows.from_dense(value.rows)
    return value


def asvalue(variable: Variable, data_array: Any) -> Value:
    """Data as a `Value` that fits a variable."""
    return Value.create(variable, data_array)


def split_rows(rows: Any, *lengths_by_axis: np.ndarray) -> list[Any]:
    """Return `rows` as a list of sequences, which is nested if there are lengths for several axes."""
    for lengths in reversed(lengths_by_axis):
        ends = lengths.cumsum().tolist()
        rows = [rows[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return list(rows)


def _parse_start_flags(start_flags: Sequence[bool], sequence_count: int) -> np.ndarray | None:
    """`Value.continues`: a sequence whose flag is false continues the one at its index in the previous minibatch."""
    if len(start_flags) != sequence_count:
        raise ValueError(f"there are {sequence_count} sequences but {len(start_flags)} start flags")
    if all(start_flags):
        return None
    return np.where(np.asarray(start_flags, bool), -1, np.arange(sequence_count))
