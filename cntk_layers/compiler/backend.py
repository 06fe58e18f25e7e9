"""The interface between the compiler and a device, and the settings that a compilation depends on."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import jax

from cntk_layers.compiler.ir.graph import FlatGraph, Loop
from cntk_layers.compiler.ir.loop_body import LoopBody, LoopMatmul, LoopOperands, LoopSchedule, RowSpec
from cntk_layers.ragged import FactoredGradient, Rows, RowSelection

type XlaOptions = tuple[tuple[str, bool | int | str], ...]
#: Maps the cotangent of a loss to the gradient of each parameter, by the parameter's index.
type ParameterVjp = Callable[[jax.Array], dict[int, jax.Array]]
#: Multiplies `[capacity, depth]` rows by a fixed weight. Padding rows of the result are unspecified.
type PreparedMatmul = Callable[[Rows], jax.Array]


@dataclasses.dataclass(frozen=True)
class CostModel:
    """The estimates from which capacities are chosen."""

    #: One compilation takes about as long as this many floating-point operations.
    compilation_flops: float
    #: A time step costs as much as this many additional batch slots, to read its weights or launch its kernels.
    step_overhead_slots: int
    #: However small its arithmetic, a time step takes as long as this many floating-point operations.
    min_step_flops: float = 0.0
    #: Padding rows that cost fewer floating-point operations than this do not measurably slow a call.
    negligible_flops: float = 0.0
    #: Whether the number of time steps is a capacity. A GPU must wait for the host to test a loop's dynamic bound.
    has_static_loops: bool = False


class Backend(Protocol):
    """Device-specific lowerings. Implementations are immutable and hashable, since they are part of cache keys."""

    @property
    def cost_model(self) -> CostModel: ...

    def specialize_for_inference(self) -> Backend:
        """Return a variant for programs that have no gradient, and whose packed weights can be cached."""

    def make_transformable(self) -> Backend:
        """Return a variant whose matmuls and attention support every JAX transformation, for `to_jax`."""

    def split_device(self, max_count: int) -> tuple[int, Backend]:
        """Return how many of `max_count` independent calls should run at once, and the back end for each of them."""

    def rewrite_graph(self, graph: FlatGraph) -> None:
        """Replace instructions in place, after the device-independent passes."""

    def choose_unroll_factor(self, loop: Loop) -> int:
        """Return the number of time steps in one iteration of `loop`: a power of two."""

    def compute_matmul(self, rows: Rows, weight: jax.Array) -> jax.Array:
        """Multiply `[capacity, depth]` rows by a `[depth, columns]` weight."""

    def compute_attention(
        self, query: Rows, key: Rows, value: Rows, *, is_causal: bool, window: int | None
    ) -> jax.Array:
        """Compute dot-product attention within each sequence. Rows are `[heads, size]`.

        `key` and `value` may have fewer heads than `query`. The options are those of `sequence.attention`.
        """

    def prepare_matmul(self, weight: jax.Array, *, is_transposed: bool) -> PreparedMatmul:
        """Return the matmul by a matrix, or by its transpose, for the steps of a decoder. It has no gradient."""

    def allocate_buffers(self, specs: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
        """Return arrays whose contents are unspecified."""

    def attend_to_cache(self, query: Rows, keys: jax.Array, values: jax.Array, selection: RowSelection) -> jax.Array:
        """Compute each query's attention to its selected rows of `[row, heads, size]` keys and values.

        A query with no keys gets zeros. Padding rows of the result are unspecified, and it has no gradient.
        """

    def gather_rows(self, table: jax.Array, indices: jax.Array) -> jax.Array:
        """Return `table[indices]`, without a gradient. An index past the end selects the last row."""

    def create_loop_matmul(self, operand: RowSpec, weight: jax.Array, result: RowSpec) -> LoopMatmul:
        """Return the op that multiplies each time step's rows by a loop-invariant matrix."""

    def run_loop(self, body: LoopBody, schedule: LoopSchedule, operands: LoopOperands) -> list[jax.Array]:
        """Return the loop's buffers, differentiably. Their padding rows are unspecified."""

    def compute_parameter_gradients(
        self, vjp_function: ParameterVjp, cotangent: jax.Array, *, allow_factored: bool
    ) -> Mapping[int, jax.Array | FactoredGradient]:
        """Call `vjp_function` for gradients that learners will apply to donated parameters."""


@dataclasses.dataclass(frozen=True)
class CompileOptions:
    """Everything besides the graph and the array sizes that an executable depends on. Every cache key includes it."""

    backend: Backend
    mixed_precision: bool = False
    xla_options: XlaOptions = ()
