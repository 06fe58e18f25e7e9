"""The forward-backward algorithm of CTC, for each sequence at its own numbers of frames and labels."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.kernels.cpu.codegen.elementwise import ELEMENTWISE_RULES, emit_exp
from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Shape
from cntk_layers.kernels.cpu.codegen.sizes import round_up
from cntk_layers.kernels.cpu.codegen.target import CpuTarget

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

# The columns of `spans`, which has a row for each sequence.
_SPAN_FIELDS = _FRAME_START, _FRAME_COUNT, _LABEL_COUNT = range(3)
# The cost of one label at one frame, in multiply-adds.
_LABEL_COST = 200
# Enough terms of the series of atanh for float32, where its argument is at most 1/3.
_ATANH_TERM_COUNT = 7


def _emit_log_add_exp(builder: FunctionBuilder, x: Value, y: Value) -> Value:
    """log(1 + r) is 2 atanh(r / (2 + r)). LLVM's logarithm would call the C library for each element."""
    ratio = emit_exp(builder, (x - y).call_intrinsic("fabs") * -1.0)
    argument = ratio / (ratio + 2.0)
    square = argument * argument
    coefficients = [builder.make_constant(2 / (2 * n + 1)) for n in reversed(range(_ATANH_TERM_COUNT))]
    series = functools.reduce(lambda total, coefficient: total.multiply_add(square, coefficient), coefficients)
    return series.multiply_add(argument, builder.select(x > y, x, y))


@dataclasses.dataclass(frozen=True)
class AlignLabels(ParallelKernel):
    """(spans, labels, may_skip, log-probabilities) -> (log-likelihoods, posteriors, the forward scores).

    A task is one sequence. Without `needs_posteriors`, only the first result exists.
    """

    sequence_count: int
    row_capacity: int
    class_count: int
    #: The number of columns of `labels` and `may_skip`: whole vectors, with at least two columns of padding.
    width: int
    blank: int
    #: The finite score that stands for the logarithm of 0.
    impossible: float
    needs_posteriors: bool

    @property
    def task_count(self) -> int:
        return self.sequence_count

    @property
    def cost(self) -> int:
        return self.row_capacity * self.width * _LABEL_COST

    @property
    def result_shapes(self) -> list[Shape]:
        tables = [(self.row_capacity, self.class_count), (self.row_capacity, 2 * self.width)]
        return [(self.sequence_count,), *(tables if self.needs_posteriors else [])]

    @property
    def region_size(self) -> int:
        """A score for each state, and a vector into which shifted accesses may reach."""
        return 2 * self.width + self.target.vector_width

    @property
    def scratch_size(self) -> int:
        return 4 * self.region_size

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        spans, labels, may_skip, log_probabilities, log_likelihoods, *tables = buffers
        span, offset = spans + task * len(_SPAN_FIELDS), task * self.width
        first_row, frame_count = span.load_int32(_FRAME_START), span.load_int32(_FRAME_COUNT)
        states = _StateEmitter(
            self, builder, scratch, labels + offset, may_skip + offset, span.load_int32(_LABEL_COUNT)
        )

        states.reset_scores(is_backward=False)
        with builder.for_range(frame_count) as frame:
            row = first_row + frame
            states.advance_frame(log_probabilities + row * self.class_count, is_backward=False)
            if tables:
                states.store_scores(tables[1] + row * (2 * self.width))
        states.store_total(log_likelihoods + task)
        if tables:
            posteriors, forward_scores = tables
            states.reset_scores(is_backward=True)
            with builder.for_range(frame_count) as frame:
                row = first_row + frame_count - 1 - frame
                states.advance_frame(log_probabilities + row * self.class_count, is_backward=True)
                states.store_posteriors(posteriors + row * self.class_count, forward_scores + row * (2 * self.width))


class _StateEmitter:
    """Emits the operations on one sequence's states.

    An array of states has two halves. Index n of the first is the blank before label n, and index n + 1 of the second
    is label n. All other elements are impossible, so that no loop needs a mask.
    """

    def __init__(
        self,
        kernel: AlignLabels,
        builder: FunctionBuilder,
        scratch: Pointer,
        labels: Pointer,
        may_skip: Pointer,
        label_count: Value,
    ) -> None:
        self._kernel, self._builder, self._scalar_builder = kernel, builder, builder.with_vector_width(1)
        self._scratch, self._labels, self._may_skip, self._label_count = scratch, labels, may_skip, label_count
        self._half_size = (label_count + (builder.vector_width + 1)) // builder.vector_width * builder.vector_width
        regions = (scratch + index * kernel.region_size for index in range(4))
        # `_scores` include the frame's emissions, and `_incoming` does not.
        self._scores, self._incoming, self._emissions, self._weights = regions

    def _to_scalars(self, pointer: Pointer) -> Pointer:
        return self._scalar_builder.rebind_pointer(pointer)

    def _get_label_scalars(self, states: Pointer) -> Pointer:
        return self._to_scalars(states + (self._half_size + 1))

    def reset_scores(self, *, is_backward: bool) -> None:
        """Start in the outermost blank, one frame outside the sequence."""
        builder = self._builder
        with builder.for_chunks(self._kernel.scratch_size, builder.vector_width) as index:
            self._scratch[index] = builder.make_constant(self._kernel.impossible)
        self._to_scalars(self._scores)[self._label_count if is_backward else 0] = self._scalar_builder.zero

    def advance_frame(self, log_probabilities: Pointer, *, is_backward: bool) -> None:
        builder, half_size = self._builder, self._half_size
        with builder.for_range(self._label_count) as label:
            emission = self._to_scalars(log_probabilities)[self._labels.load_int32(label)]
            self._get_label_scalars(self._emissions)[label] = emission
        # Each blank lies between the label that it is entered from and the label that it leads to.
        source, destination = (half_size + 1, half_size) if is_backward else (half_size, half_size + 1)
        with builder.for_chunks(half_size, builder.vector_width) as index:
            blanks = self._scores[index]
            self._incoming[index] = merged = _emit_log_add_exp(builder, blanks, self._scores[source + index])
            entering = builder.select(self._may_skip[index] > 0.0, merged, blanks)
            self._incoming[destination + index] = _emit_log_add_exp(
                builder, self._scores[destination + index], entering
            )
            self._emissions[index] = log_probabilities.load_broadcast(self._kernel.blank)
        with builder.for_chunks(2 * half_size, builder.vector_width) as index:
            self._scores[index] = self._incoming[index] + self._emissions[index]

    def store_scores(self, destination: Pointer) -> None:
        self._scores.copy_to(destination, 2 * self._half_size)

    def store_total(self, destination: Pointer) -> None:
        """Store the log-probability of the last blank and the last label together."""
        last_states = self._to_scalars(self._scores + self._label_count)
        destination[0] = _emit_log_add_exp(self._scalar_builder, last_states[0], last_states[self._half_size])

    def store_posteriors(self, posteriors: Pointer, forward_scores: Pointer) -> None:
        """In the backward pass: take the softmax over the frame's states, and sum it by class."""
        builder, weights, width = self._builder, self._weights, self._builder.vector_width
        maximum = functools.partial(ELEMENTWISE_RULES["max"], builder)
        maxima, sums = [builder.make_constant(self._kernel.impossible)], [builder.zero] * 2
        with builder.for_chunks(2 * self._half_size, width, maxima) as index:
            weights[index] = joint_scores = forward_scores[index] + self._incoming[index]
            maxima[0] = maximum(maxima[0], joint_scores)
        shift = builder.broadcast_first_element(builder.reduce_vector(maxima[0], maximum))
        with builder.for_chunks(self._half_size, width, sums) as index:
            for half, offset in enumerate((index, self._half_size + index)):
                weights[offset] = weight = emit_exp(builder, weights[offset] - shift)
                sums[half] += weight
        blank_total, label_total = (builder.reduce_vector(each, operator.add) for each in sums)
        scale, classes = 1.0 / (blank_total + label_total), self._to_scalars(posteriors)
        classes.fill_zeros(self._kernel.class_count)
        classes[self._kernel.blank] = blank_total * scale
        with builder.for_range(self._label_count) as label:
            classes[self._labels.load_int32(label)] += self._get_label_scalars(weights)[label] * scale


def align_labels(
    target: CpuTarget,
    spans: jax.Array,
    labels: jax.Array,
    may_skip: jax.Array,
    log_probabilities: jax.Array,
    *,
    blank: int,
    impossible: float,
    needs_posteriors: bool,
) -> list[jax.Array]:
    """The results of `AlignLabels`. The posteriors of rows outside all `spans` are uninitialized."""
    (row_capacity, class_count), width = log_probabilities.shape, round_up(labels.shape[1] + 2, target.vector_width)
    padding = [(0, 0), (0, width - labels.shape[1])]
    # The kernel uses the labels as addresses.
    labels = jnp.pad(labels.clip(0, class_count - 1).astype(np.int32), padding)
    kernel = AlignLabels(target, len(spans), row_capacity, class_count, width, blank, impossible, needs_posteriors)
    return kernel(spans.astype(np.int32), labels, jnp.pad(may_skip.astype(np.float32), padding), log_probabilities)
