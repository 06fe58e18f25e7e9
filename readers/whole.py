"""One pass over a whole data set, in the order of the file."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from cntk_layers.readers.base import Minibatch
from cntk_layers.readers.columns import Column
from cntk_layers.readers.from_data import MinibatchSourceFromData
from cntk_layers.readers.source import DeserializersLike, MinibatchSource
from cntk_layers.readers.streams import StreamInformation

from cntk_layers.graph.record import Record
from cntk_layers.values import SparseRows, Value

_ELEMENTS_AT_ONCE = 2**22

#: Data from which a new source of one sweep can be made.
type ReadableData = MinibatchSource | MinibatchSourceFromData | DeserializersLike


def _open_one_sweep(data: ReadableData) -> tuple[MinibatchSource | MinibatchSourceFromData, Iterator[Minibatch]]:
    """A new source, so that the user's keeps its position, and its minibatches."""
    source: MinibatchSource | MinibatchSourceFromData
    if isinstance(data, MinibatchSourceFromData):
        source = data.for_one_sweep()
    else:
        parts, max_errors = (data.deserializers, data.max_errors) if isinstance(data, MinibatchSource) else (data, 0)
        source = MinibatchSource(parts, max_sweeps=1, randomize=False, max_errors=max_errors)
    # An image of unknown size has a negative dimension, and is taken to be large.
    widths = [it.dimension if it.dimension > 0 else 2**18 for it in source.stream_infos() if not it.is_sparse]
    return source, source.minibatches(max(_ELEMENTS_AT_ONCE // (sum(widths) + 64), 1))


def read_all(source: ReadableData) -> Record:
    """Read every sequence into memory, in the order of the file.

    Args:
        source: A source, a deserializer or a list of deserializers. A source keeps its position.

    Returns:
        A `Value` for each stream, by name as a key or an attribute. They can be fed to a model, and the record given to
        `write_ctf`, `write_cbf` or `MinibatchSourceFromData`.
    """
    source, sweep = _open_one_sweep(source)
    minibatches, values = list(sweep), {}
    for stream in source.stream_infos():
        parts = [minibatch.pop(stream).data for minibatch in minibatches]
        if len(shapes := {part.rows.shape[1:] for part in parts}) > 1:
            raise ValueError(
                f"stream '{stream.name}' has samples of shapes {sorted(shapes)[:2]}; add a scale transform"
            )
        column = Column.join([Column.of(part.rows, part.lengths) for part in parts])
        values[stream.name] = Value.from_rows(column.rows, None if parts[0].lengths is None else column.lengths)
    return Record(**values)


def mean_and_inverse_std(source: ReadableData, stream: str | StreamInformation) -> tuple[np.ndarray, np.ndarray]:
    """The mean and 1 / standard deviation of each element of a stream, for `per_dim_mean_variance_normalize`.

    Args:
        source: As for `read_all`. It is read in minibatches, so it need not fit in memory.
        stream: The stream, or its name.

    Returns:
        Two arrays with the shape of one sample. An element that never changes gets the factor 1.

    Example:
        >>> C.io.mean_and_inverse_std(C.io.MinibatchSourceFromData({"x": np.float32([[1, 7], [5, 7]])}), "x")
        (array([3., 7.], dtype=float32), array([0.5, 1. ], dtype=float32))
    """
    source, sweep = _open_one_sweep(source)
    information = source.stream_info(stream if isinstance(stream, str) else stream.name)
    count, mean, squares = 0, np.zeros(()), np.zeros(())
    for minibatch in sweep:
        rows = minibatch[information].data.rows
        if count and mean.shape != rows.shape[1:]:
            raise ValueError(f"stream '{information.name}' has samples of several shapes; add a scale transform")
        own_mean, own_squares = _compute_moments(rows)
        step, weight = own_mean - mean, len(rows) / (count + len(rows))
        mean, squares = mean + step * weight, squares + own_squares + step**2 * count * weight
        count += len(rows)
    deviation = np.sqrt(squares / count)
    is_constant = deviation <= 1e-12 * np.abs(mean)
    return mean.astype(information.dtype), (1 / np.where(is_constant, 1, deviation)).astype(information.dtype)


def _compute_moments(rows: np.ndarray | SparseRows) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the rows, and the sum of their squared differences from it."""
    if not isinstance(rows, SparseRows):
        mean = rows.mean(axis=0, dtype=np.float64)
        return mean, np.square(rows - mean).sum(axis=0)
    matrix = rows.to_scipy()
    matrix.sum_duplicates()
    width = matrix.shape[1]
    mean = np.bincount(matrix.indices, matrix.data, width) / len(rows)
    zeros = len(rows) - np.bincount(matrix.indices, minlength=width)
    squares = np.bincount(matrix.indices, np.square(matrix.data - mean[matrix.indices]), width) + zeros * mean**2
    return mean.reshape(rows.shape[1:]), squares.reshape(rows.shape[1:])
