"""The definition of an operation: its type rule, its lowering, and how it treats rows."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

Rule = Callable[..., Any]


class RowClass(enum.Enum):
    """What an op's lowering sees."""

    PER_ROW = "one sample of each operand; the compiler adds the rows, and may run it inside a loop"
    ACROSS = "a `Context`, then each operand's `Rows` whole"
    DELAY = "as ACROSS, and it may close a loop"
    STRUCTURE = "nothing: blocks and `combine` vanish when a graph is compiled"


@dataclasses.dataclass(frozen=True)
class Check:
    """An elementwise condition on one operand of an op."""

    message: str
    operand_index: int
    #: Operands -> which elements are invalid. It reads only the shapes of the other operands, and accepts NumPy arrays.
    is_invalid: Rule


@dataclasses.dataclass(eq=False)
class Op:
    """A kind of node. Every rule is called with the node's attributes as keyword arguments."""

    name: str
    lower: Rule
    rows: RowClass
    #: Operand shapes -> output shape, or a list of them. Called once all operand shapes are known.
    shape: Rule
    #: Operand types -> the outputs' dynamic axes, or None if not known yet. Default: the widest.
    axes: Rule | None = None
    #: Operand types -> element type. Default: that of the operands.
    dtype: Rule | None = None
    #: Operand types -> whether the output is declared sparse. Default: no.
    sparse: Rule | None = None
    #: Attributes -> number of outputs. Default: one.
    arity: Rule | None = None
    #: Operand shapes -> the same, with inferred dimensions (-1) filled in.
    resolve: Rule | None = None
    #: (inference level 1 to 3, operand shapes with None among them) -> a likely output shape, to start a loop.
    guess: Rule | None = None
    #: Operands as `HostRows` -> `Plan` or None. Runs on the host before each step; may raise on bad lengths.
    plan: Rule | None = None
    #: Whether `plan` gives the lengths of the output's dynamic axes, instead of an operand giving them.
    new_layout: bool = False
    #: The only operand whose sequences the output shares. Default: every operand on the output's axis.
    layout_of: int | None = None
    #: A condition on an operand's values. A call that violates it raises, and changes nothing.
    check: Check | None = None
    #: (free axis, operand shapes) -> KEEP if positions along that axis of the first operand that has one
    #: stay apart, a value that leaves the result unchanged if they are combined, or None if neither.
    padded: Rule | None = None
    #: Operands whose values are never read: only their types and lengths matter.
    references: tuple[int, ...] = ()
    #: Operands whose sequences cannot continue from the previous minibatch. A call in which one does raises.
    whole_sequence_operands: tuple[int, ...] = ()
    #: Arguments as for `lower` -> arrays with one row for each sequence, which are `Context.carried` in the next call.
    carry: Rule | None = None
    #: Operands that the lowering takes as `Sparse`. Others are made dense first.
    takes_sparse: tuple[int, ...] = ()
    #: The lowering takes `key`, a JAX key; a per-row op gets one for each row, or with the attribute `per_sequence`
    #: one for each sequence. Nodes need `rng_seed`.
    random: bool = False
    #: A per-row lowering takes `training`, a bool.
    uses_training_flag: bool = False
    #: Linear in each of its two operands, so a loop may take a weight's gradient after its last step.
    bilinear: bool = False
    #: Although it keeps the batch axis, an item's result or a stored variable depends on the other items.
    couples_items: bool = False
    #: Calls back into Python, so a step may fail half way and must not donate its buffers.
    calls_back: bool = False
    #: Its lowering traces a user's function, which may read Python state, so no other graph reuses its executable.
    traces_user_code: bool = False
    #: Lets an op that calls back run in a loop, where it must not be recomputed: (forward, backward), with
    #: forward(active_mask, operands, requires_gradient) -> (outputs, an int32 state handle) and backward(active_mask,
    #: handle, operands, gradients of the outputs) -> gradients of the operands. Operands are `Rows`, the rest arrays;
    #: `active_mask` flags the batch slots that hold valid rows.
    in_loop: tuple[Rule, Rule] | None = None
    #: Operand types -> (op, attributes): a simpler op that the compiler runs where the types allow it.
    specialize: Rule | None = None
    #: (operand variables, the instruction that produces each variable upstream) -> a `Function` of those operands,
    #: which the compiler runs instead of this op.
    expand: Rule | None = None
    #: The lowering iterates over its operands' time steps, and calls `Context.get_step_capacity` for a bound.
    iterates_over_steps: bool = False
    differentiable: bool = True
    #: Files and graph walks list the operands right to left, as for `times`.
    reversed_operands: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return find_op, (self.name,)


KEEP = "keep"
OPS: dict[str, Op] = {}


def find_op(name: str) -> Op:
    return OPS[name]


def define(name: str, rows: RowClass, **rules: Any) -> Callable[[Rule], Op]:
    """Register the decorated function as the lowering of a new op."""

    def register(lower: Rule) -> Op:
        if name in OPS:
            raise ValueError(f"op {name} is defined twice")
        OPS[name] = Op(name, lower, rows, **rules)
        return OPS[name]

    return register


def row_op(name: str, **rules: Any) -> Callable[[Rule], Op]:
    """Define an op from a function of single samples."""
    return define(name, RowClass.PER_ROW, **rules)


def cross_op(name: str, **rules: Any) -> Callable[[Rule], Op]:
    """Define an op that combines or moves rows, from a function of a `Context` and `Rows`."""
    return define(name, RowClass.ACROSS, **rules)


def _never_lowered(*_: Any) -> None:
    raise AssertionError("structural nodes are removed before lowering")


BLOCK = define("Block", RowClass.STRUCTURE, shape=_never_lowered)(_never_lowered)
COMBINE = define("Combine", RowClass.STRUCTURE, shape=_never_lowered)(_never_lowered)
