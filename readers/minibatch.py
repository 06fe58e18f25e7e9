"""One stream's part of a minibatch."""

from __future__ import annotations

from typing import Any

import numpy as np

from cntk_layers.graph.type_aliases import TensorLike
from cntk_layers.graph.variable import Variable
from cntk_layers.values import Value


class MinibatchData:
    """A `Value`, in `data`, with its counts. Feed it to a model as it is.

    Args:
        value: One stream's data: a `Value`, or an array to make one from.
        num_sequences: The size of the batch axis.
        num_samples: The total number of steps in all sequences, without padding.
        sweep_end: Whether the minibatch holds the last sequence of a sweep.
    """

    data: Value = None  # type: ignore[assignment]
    num_sequences = 0
    num_samples = 0
    #: Whether the minibatch holds the last sequence of a sweep.
    end_of_sweep = False

    def __init__(self, value: TensorLike, num_sequences: int, num_samples: int, sweep_end: bool) -> None:
        self.data = value if isinstance(value, Value) else Value(value)
        self.num_sequences, self.num_samples, self.end_of_sweep = num_sequences, num_samples, sweep_end

    @property
    def number_of_sequences(self) -> int:
        """Another name for `num_sequences`."""
        return self.num_sequences

    @property
    def number_of_samples(self) -> int:
        """Another name for `num_samples`."""
        return self.num_samples

    @property
    def sweep_end(self) -> bool:
        """Another name for `end_of_sweep`."""
        return self.end_of_sweep

    @property
    def shape(self) -> tuple[int, ...]:
        """(sequences, longest sequence, *sample shape)."""
        return self.data.shape

    @property
    def is_sparse(self) -> bool:
        """Whether only the non-zero elements are stored."""
        return self.data.is_sparse

    @property
    def mask(self) -> np.ndarray:
        """For each sequence and step: 2 where a sequence starts, 1 where it continues, 0 for padding."""
        return self.data.mask

    def as_sequences(self, variable: Variable | None = None) -> list[Any]:
        """Split the data into its sequences, without padding.

        Args:
            variable: Accepted for CNTK programs; it has no effect.

        Returns:
            An array of shape `(steps, *sample_shape)`, or a CSR matrix, for each sequence.
        """
        return self.data.as_sequences(variable)

    def asarray(self) -> np.ndarray:
        """A dense array of `shape`, padded with zeros."""
        return self.data.asarray()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.asarray(), dtype)

    def __len__(self) -> int:
        return self.num_sequences

    def __repr__(self) -> str:
        return f"MinibatchData(data={self.data!r}, samples={self.num_samples}, seqs={self.num_sequences})"
