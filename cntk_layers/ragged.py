"""Values as lowerings see them: flat rows, plus a layout that says which sequence each belongs to.

Arrays have a fixed capacity. Padding rows are copies of row 0, and padding sequences
are copies of sequence 0: zeros would give NaN gradients even under a masked loss.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sparse:
    """An array stored as a few (index, value) pairs along its last axis. Unused pairs have value 0."""

    indices: Any
    values: Any
    dim: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.dim)

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def astype(self, dtype: Any) -> Sparse:
        return Sparse(self.indices, self.values.astype(dtype), self.dim)


class RowGradient(NamedTuple):
    """A table's gradient, zero but for some rows. `indices` are distinct; one past the table's end is unused."""

    indices: jax.Array
    values: jax.Array

    def dense(self, like: jax.Array) -> jax.Array:
        return jnp.zeros_like(like).at[self.indices].set(self.values, mode="drop")


def sum_row_gradients(indices: jax.Array, values: jax.Array, table_size: int) -> RowGradient:
    """The gradient to which each row of `values` adds at its entry of `indices`, which may repeat."""
    unique_indices, inverse = jnp.unique(indices, return_inverse=True, size=len(indices), fill_value=table_size)
    return RowGradient(unique_indices, jnp.zeros_like(values).at[inverse].add(values))


@runtime_checkable
class FactoredGradient(Protocol):
    """A gradient that applies its own update, typically as the two factors of a matmul that has not been computed."""

    def to_dense(self) -> jax.Array: ...

    def store(self) -> FactoredGradient:
        """Return the gradient in a form whose `to_dense` and `apply_update` share one computation."""

    def apply_update(
        self, rule: Callable[..., Sequence[jax.Array]], tensors: Sequence[jax.Array]
    ) -> Sequence[jax.Array]:
        """Return `rule(gradient, *tensors)`, which are the new tensors, without storing the gradient if possible."""


type Gradient = jax.Array | RowGradient | FactoredGradient
type RowData = jax.Array | Sparse


def dense(data: Any) -> jax.Array:
    """An ordinary array, whether or not `data` is `Sparse`."""
    if not isinstance(data, Sparse):
        return data
    if data.values.shape[-1] == 1:
        return jnp.where(data.indices == jnp.arange(data.dim), data.values, 0)
    leading = jnp.indices(data.indices.shape, sparse=True)[:-1]
    return jnp.zeros(data.shape, data.dtype).at[(*leading, data.indices)].add(data.values)


def take(data: Any, rows: jax.Array) -> Any:
    """The given rows of a dense or sparse array. The indices must be in bounds."""
    return jax.tree.map(
        lambda part: jnp.asarray(part).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), data
    )


def where_rows(condition: jax.Array, data: Any, other: Any) -> jax.Array:
    """`jnp.where` with a condition for each row."""
    return jnp.where(jnp.expand_dims(condition, tuple(range(condition.ndim, data.ndim))), data, other)


@dataclasses.dataclass(eq=False)
class Layout:
    """The rows of a value that has only a batch axis: one for each item."""

    capacity: int
    count: Any

    @property
    def dynamic_rank(self) -> int:
        """The number of dynamic axes."""
        return 1

    @property
    def valid(self) -> jax.Array:
        return jnp.arange(self.capacity, dtype=np.int32) < self.count

    def mask_padding(self, data: jax.Array, fill: Any = 0) -> jax.Array:
        """`data` with `fill` in its padding rows, ready for a reduction."""
        return where_rows(self.valid, data, jnp.asarray(fill, data.dtype))

    def refill_padding(self, data: jax.Array) -> jax.Array:
        """`data` with copies of row 0 in its padding rows, as every result must have."""
        return where_rows(self.valid, data, data[:1])


@dataclasses.dataclass(eq=False)
class SequenceLayout(Layout):
    """The rows of a value that has a sequence axis: every step, sequence after sequence."""

    #: The layout with one row for each sequence. That of nested sequences is itself a `SequenceLayout`.
    batch: Layout
    lengths: Any
    starts: Any
    sequence_of_row: Any
    step_of_row: Any
    #: For each sequence, its position in the previous minibatch or -1. None if all start here.
    continues: Any = None
    #: At least the longest length, where the layout is unpacked into a padded axis; else 0.
    width: int = 0
    #: Where a loop runs over it: the number of batch slots and of time steps, and the rows in the order of the slots.
    slot_count: int = 0
    step_count: Any = None
    row_order: Any = None
    #: A static upper bound on `step_count`, or 0.
    step_capacity: int = 0

    @property
    def dynamic_rank(self) -> int:
        return self.batch.dynamic_rank + 1

    @property
    def length_of_row(self) -> jax.Array:
        return take(self.lengths, self.sequence_of_row)

    @property
    def segment_ids(self) -> jax.Array:
        """Sorted ids for `jax.ops.segment_*`, which drop the padding rows."""
        return jnp.where(self.valid, self.sequence_of_row, self.batch.capacity)


class Rows(NamedTuple):
    """`data` is [capacity, *shape], or just [*shape] if `layout` is None: a value without dynamic axes."""

    data: Any
    layout: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self.data.shape[1:] if self.layout else self.data.shape

    def broadcast_to_layout(self, layout: Any) -> Rows:
        """The same value repeated onto a layout with at least its dynamic axes."""
        if layout is None or self.layout is layout:
            return self
        if self.layout is None:
            spread = jax.tree.map(lambda part: jnp.broadcast_to(part, (layout.capacity, *part.shape)), self.data)
            return Rows(spread, layout)
        indices, outer = layout.sequence_of_row, layout.batch
        while outer.dynamic_rank > self.layout.dynamic_rank:
            indices, outer = take(outer.sequence_of_row, indices), outer.batch
        return Rows(take(self.data, indices), layout)

    def broadcast_to_sequences(self, layout: SequenceLayout) -> Rows:
        """A value from further out than the sequences of a nested `layout`, repeated for each; any other as it is."""
        is_further_out = self.layout and self.layout.dynamic_rank < layout.batch.dynamic_rank
        return self.broadcast_to_layout(layout.batch) if is_further_out else self


class RowSelection(NamedTuple):
    """A list of rows of another array for each row i: `indices[i, starts[i] : stop]`."""

    indices: jax.Array
    starts: jax.Array
    stop: jax.Array


@dataclasses.dataclass
class Context:
    """What the lowering of an op that crosses rows may ask of the compiler."""

    training: bool
    #: The layout of the op's outputs.
    layout: Any
    #: `Plan.static` and `Plan.rows` of this node, the latter padded to the layout's capacity.
    static: Any
    planned: Any
    #: The node's input variables.
    operands: list[Any]
    #: (parameter or constant, new value): stored once the step has succeeded.
    update: Callable[[Any, jax.Array], None]
    #: A parameter's or constant's value from an earlier `update` in this step, or None.
    latest: Callable[[Any], Any]
    #: What `Op.carry` kept of the previous minibatch, in the order of this one. None if no sequence continues.
    carried: Any = None
    has_static_loops: bool = False

    def get_step_capacity(self, layout: Layout) -> int:
        """Return a static bound on the layout's lengths, or 0 if this device runs loops with dynamic bounds."""
        return (layout.width if isinstance(layout, SequenceLayout) else 1) * self.has_static_loops


class HostRows(NamedTuple):
    """An operand as an op's `plan` sees it on the host, before the step."""

    #: Items in the minibatch (if it is nested, its innermost sequences), or None without a batch axis.
    items: Any
    #: Steps in each innermost sequence, or None without a sequence axis.
    lengths: Any
    continues: Any
    #: The declared shape of a sample.
    shape: tuple[int, ...]
    #: Computes the valid rows in an earlier stage. That costs a second call, so use it only where needed.
    fetch: Callable[[], np.ndarray]
    training: bool
    #: Shared by all plans of one step, its earlier stages included, for work that must happen only once.
    memo: dict[Any, Any]
    #: What the op's `carry` kept of the previous minibatch, in the order of that one, or None.
    carried: Any = None
    #: The number of dynamic axes.
    dynamic_rank: int = 0

    @property
    def is_nested(self) -> bool:
        return self.dynamic_rank > 2


class Plan(NamedTuple):
    """What the host works out for one node."""

    #: For an op that makes a new layout: the length of each sequence (all 1 for a batch axis alone).
    lengths: Any = None
    #: An integer for each output row.
    rows: Any = None
    #: Anything that decides array shapes. Each new value compiles the graph again.
    static: Hashable = None
