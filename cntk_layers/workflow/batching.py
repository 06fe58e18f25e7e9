"""The size of batches, and the selection of examples from them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cntk_layers.graph.variable import Variable
from cntk_layers.readers.base import check_integer
from cntk_layers.train.distributed.workers import WorkerGroup
from cntk_layers.workflow.columns import create_selector
from cntk_layers.workflow.fields import Examples

_BATCH_ELEMENT_COUNT = 2**22


class BatchLimit(NamedTuple):
    size: int
    counts_tokens: bool = False


DEFAULT_LIMIT = BatchLimit(32)


@dataclasses.dataclass(frozen=True)
class Batching:
    """The user's arguments, each of which may be None, and the limit that applies if neither size is given."""

    batch_size: int | None
    batch_tokens: int | None
    default_limit: BatchLimit
    shuffle: bool | None = False
    seed: int = 0

    @property
    def limit(self) -> BatchLimit:
        if self.batch_size is not None and self.batch_tokens is not None:
            raise ValueError(f"give batch_size or batch_tokens, not both; got {self.batch_size}, {self.batch_tokens}")
        if self.batch_tokens is not None:
            return BatchLimit(check_integer("batch_tokens", self.batch_tokens, 1), True)
        if self.batch_size is not None:
            return BatchLimit(check_integer("batch_size", self.batch_size, 1))
        return self.default_limit


def choose_inference_limit(variables: Iterable[Variable]) -> BatchLimit:
    """Return a batch of 32 to 4,096 tokens, in which the largest dense variable has about 4 million elements."""
    shapes = [each.shape for each in variables if not (each.is_sparse and each.is_input)]
    sizes = [math.prod(shape) if min(shape, default=0) >= 0 else _BATCH_ELEMENT_COUNT for shape in shapes]
    return BatchLimit(int(np.clip(_BATCH_ELEMENT_COUNT // max(sizes, default=1), 32, 4096)), True)


def require_whole_sequences(examples: Examples) -> None:
    if examples.has_continued_sequences:
        raise ValueError("truncated sequences cannot be regrouped; pass batch_tokens, and use a single worker")


def select_examples(examples: Examples, indices: np.ndarray) -> Examples:
    require_whole_sequences(examples)
    return Examples([create_selector(column)(indices) for column in examples.columns], len(indices))


def select_shard(examples: Examples, group: WorkerGroup) -> Examples | None:
    """Return this worker's examples of a batch, or None if it has none."""
    if group.size == 1:
        return examples
    indices = np.arange(group.rank, examples.example_count, group.size)
    return select_examples(examples, indices) if len(indices) else None
