"""Integer arithmetic for tile sizes and task ranges."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import Index, Value

#: The number of floats in a cache line.
CACHE_LINE = 16


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_divide(number, multiple) * multiple


def find_largest_divisor(number: int, limit: int) -> int:
    """The largest divisor of `number` that is at most `limit`, or 1."""
    return next((divisor for divisor in range(min(number, limit), 1, -1) if number % divisor == 0), 1)


def split_range(total: Index, part_count: int, part: Value) -> tuple[Value, Value]:
    """The start and the length of part `part`, when `range(total)` is split into `part_count` nearly equal parts."""
    start = part * total // part_count
    return start, (part + 1) * total // part_count - start
