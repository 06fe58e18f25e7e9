"""`BatchStream`: a resumable position in the endless series of a data set's sweeps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from cntk_layers.workflow.datasets import Dataset
from cntk_layers.workflow.fields import Examples


class BatchStream:
    def __init__(self, dataset: Dataset, sweep_index: int) -> None:
        self._dataset, self._sweep_index, self._batch_index = dataset, sweep_index, 0
        #: The data set's state at the start of this sweep. Resuming repeats the sweep up to `_batch_index`.
        self._sweep_state = dataset.get_state()

    def __iter__(self) -> Iterator[tuple[Examples, bool]]:
        """Yield each batch, and whether it ends a sweep."""
        while True:
            batches = self._dataset.iterate_sweep(self._sweep_index, self._batch_index)
            current = next(batches, None)
            if current is None:
                raise ValueError("the data has run out of batches; pass a function that returns a new iterator")
            for following in itertools.chain(batches, [None]):
                self._batch_index += 1
                if following is None:
                    self._sweep_index, self._batch_index = self._sweep_index + 1, 0
                    self._sweep_state = self._dataset.get_state()
                yield current, following is None
                current = following or current

    def get_state(self) -> dict[str, Any]:
        return {"sweep": self._sweep_index, "batch": self._batch_index, "dataset": self._sweep_state}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        self._dataset.restore_state(state["dataset"])
        self._sweep_index, self._batch_index, self._sweep_state = state["sweep"], state["batch"], state["dataset"]
