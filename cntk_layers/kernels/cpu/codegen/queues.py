"""Maps the tasks of consecutive phases to entries of the workers' queues.

A phase has the same entries in every queue. Its tasks are split evenly among the queues, so some entries are empty.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from cntk_layers.kernels.cpu.codegen.sizes import ceil_divide, split_range

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Value


def get_phase_offsets(task_counts: Sequence[int], queue_count: int) -> list[int]:
    """The index of the first entry of each phase, then the total number of entries in a queue."""
    return [0, *itertools.accumulate(ceil_divide(task_count, queue_count) for task_count in task_counts)]


def find_phase_start(builder: FunctionBuilder, phase_offsets: Sequence[int], index: Value) -> Value:
    """The offset of the phase that contains entry `index`."""
    start = builder.make_index(0)
    for offset in phase_offsets[1:-1]:
        start = builder.select(index >= offset, builder.make_index(offset), start)
    return start


@contextlib.contextmanager
def select_task(
    builder: FunctionBuilder, task_count: int, queue_count: int, queue: Value, index_in_phase: Value
) -> Iterator[Value]:
    """Emit a block that runs only if an entry holds a task of a phase, and yield the number of that task."""
    first_task, queue_task_count = split_range(task_count, queue_count, queue)
    with builder.if_then((index_in_phase >= 0) & (index_in_phase < queue_task_count)):
        yield first_task + index_in_phase
