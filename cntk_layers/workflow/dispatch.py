"""`open_dataset`: identifies the kind of the user's data."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from cntk_layers.readers import MinibatchSource, MinibatchSourceFromData, UserMinibatchSource
from cntk_layers.values import Value
from cntk_layers.values.sparse_rows import is_scipy_sparse
from cntk_layers.workflow.batching import DEFAULT_LIMIT, Batching
from cntk_layers.workflow.datasets import Dataset, IterableDataset, MemoryDataset, SourceDataset
from cntk_layers.workflow.fields import Examples, Schema, is_field_name, is_table

#: Arrays, lists, pandas objects or dicts of them; a minibatch source; an iterable of batches, or a function that
#: returns one. See docs/fit.md.
type Data = object


def open_dataset(schema: Schema, x: Any, y: Data, sample_weight: Data, batching: Batching) -> Dataset:
    """Return the data set that `x`, `y` and `sample_weight` describe."""
    if is_field_name(y):
        schema, y = dataclasses.replace(schema, label_name=y if isinstance(y, str) else y.name), None
    if isinstance(x, MinibatchSourceFromData):
        # It cannot shuffle.
        x = x.for_one_sweep().next_minibatch(sys.maxsize)
    if isinstance(x, tuple) and y is None and schema.labels and not schema.label_name and 2 <= len(x) <= 3:
        return open_dataset(schema, x[0], x[1], x[2] if len(x) == 3 else sample_weight, batching)
    has_batch_rows = hasattr(x, "column_names") and any(map(schema.is_batch_row, itertools.islice(x, 1)))
    if not has_batch_rows and _is_in_memory(x, y):
        return MemoryDataset(schema.bind_fields(x, y, sample_weight), schema.inputs, batching)
    if y is not None or not (sample_weight is None or is_field_name(sample_weight)):
        raise ValueError(f"the batches of a {type(x).__name__} hold their labels and weights; y may only name a field")
    if batching.shuffle:
        warnings.warn(f"shuffle=True has no effect on a {type(x).__name__}, which sets its own order", stacklevel=3)
    bind_fields = functools.partial(schema.bind_fields, sample_weight=sample_weight)
    if isinstance(x, (MinibatchSource, UserMinibatchSource)):
        return SourceDataset(x, bind_fields, batching.limit)

    def bind_batch(batch: object) -> Examples:
        if not is_table(batch) and (schema.label_name or sample_weight is not None):
            raise ValueError(f"y or sample_weight names a field, but a batch is a {type(batch).__name__}, not a dict")
        return bind_fields(batch) if is_table(batch) else schema.bind_batch(batch)

    return _open_iterable(x, batching, bind_batch, is_unbatched=is_table(x) and not has_batch_rows)


def _is_in_memory(x: Any, y: Data) -> bool:
    if is_table(x):
        return hasattr(x, "__len__")
    if isinstance(x, list) and x and y is None:
        # A list of batches has dicts, or tuples whose first element is more than a number.
        first = x[0]
        return not (is_table(first) or (isinstance(first, tuple) and first and not np.isscalar(first[0])))
    return isinstance(x, (list, tuple, Value)) or hasattr(x, "__array__") or is_scipy_sparse(x)


def _open_iterable(
    x: Any, batching: Batching, bind_batch: Callable[[Any], Examples], is_unbatched: bool
) -> IterableDataset:
    """With `is_unbatched`, `x` is a Hugging Face `IterableDataset` of examples, which batches them on request."""
    if not (callable(x) or isinstance(x, Iterable) or hasattr(x, "__getitem__")):
        raise TypeError(f"x is an array, a list, a dict, a table, a source or an iterable of batches, got {x!r}")
    if batching.batch_tokens is not None or (batching.batch_size is not None and not is_unbatched):
        raise ValueError(f"a {type(x).__name__} makes its own batches; omit batch_size and batch_tokens")

    def open_sweep(sweep_index: int) -> Iterable[Any]:
        for owner in (x, getattr(x, "sampler", None)):
            if set_epoch := getattr(owner, "set_epoch", None):
                set_epoch(sweep_index)
        if is_unbatched:
            return x.iter(batching.batch_size or DEFAULT_LIMIT.size)
        return x() if callable(x) and not isinstance(x, Iterable) else x

    dataset = IterableDataset(open_sweep, bind_batch)
    dataset.is_reiterable = not isinstance(x, Iterator)
    return dataset
