"""`Function.predict`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from cntk_layers.graph.function import Function
from cntk_layers.graph.variable import Variable
from cntk_layers.readers.base import check_integer
from cntk_layers.runtime.function_methods import evaluate_batches
from cntk_layers.values import Value
from cntk_layers.values.sparse_rows import copy_as_dense
from cntk_layers.values.value import split_rows
from cntk_layers.workflow.batching import Batching, choose_inference_limit
from cntk_layers.workflow.columns import Column
from cntk_layers.workflow.dispatch import Data, open_dataset
from cntk_layers.workflow.fields import Examples, Schema
from cntk_layers.workflow.methods import fallback_method
from cntk_layers.workflow.objective import list_model_inputs
from cntk_layers.workflow.progress import Verbosity, report_progress

#: An array with a row for each example or, for a sequence output, a list with an array (or a list of them) for each.
type Prediction = np.ndarray | list[np.ndarray]


class _OutputBuffer:
    """Collects one output. It grows in place, because concatenating the batches would double the memory."""

    def __init__(self, variable: Variable) -> None:
        if not variable.has_batch_axis():
            raise ValueError(f"predict needs an output for each example, but {variable} has no batch axis; use eval")
        self._variable, self._bytes = variable, bytearray()
        self._sequences: list[np.ndarray] = []
        self._sample_shape: tuple[int, ...] | None = None

    def append_batch(self, value: Value) -> None:
        if value.lengths is not None:
            self._sequences += split_rows(copy_as_dense(value.rows), *value.lengths_by_axis)
            return
        rows = np.ascontiguousarray(value.dense_rows(), self._variable.dtype)
        if self._sample_shape not in (None, rows.shape[1:]):
            raise ValueError(f"{self._variable} has the shapes {self._sample_shape} and {rows.shape[1:]}; use eval")
        self._sample_shape = rows.shape[1:]
        self._bytes += rows.data

    def get_prediction(self) -> Prediction:
        if self._variable.has_sequence_axis():
            return self._sequences
        return np.frombuffer(self._bytes, self._variable.dtype).reshape(-1, *self._sample_shape or ())


def _bind_inputs(inputs: Sequence[Variable], batch: Examples) -> dict[Variable, Column]:
    if batch.has_continued_sequences:
        raise ValueError("predict returns whole sequences; create the source without truncation_length")
    return dict(zip(inputs, batch.columns, strict=True))


@fallback_method
def predict(
    self: Function,
    x: Data,
    batch_size: int | None = None,
    *,
    batch_tokens: int | None = None,
    steps: int | None = None,
    verbose: Verbosity = 0,
) -> Prediction | tuple[Prediction, ...]:
    """Compute the outputs in inference mode, one batch at a time, in the order of the data.

    Args:
        x: The inputs, as for `fit`. Labels in it are skipped. A minibatch source is read for one sweep, and rewound;
            create it with `randomize=False` for the order of its file.
        batch_size: The number of examples (sequences) in a batch.
        batch_tokens: Instead, the largest number of time steps in a batch. The default is 4,096, or fewer large ones.
        steps: The largest number of batches to read.
        verbose: 0 is silent, 1 shows a progress bar, and 2 prints a line at the end.

    Returns:
        An array of shape `[examples, *shape]`, or for a sequence output a list of `[steps, *shape]` arrays. A model
        with several outputs gives a tuple of those.

    Example:
        >>> (2 * C.sequence.input_variable(1)).predict([[1, 2], [3]], batch_size=1)
        [array([[2.], [4.]], dtype=float32), array([[6.]], dtype=float32)]
    """
    inputs, outputs = list_model_inputs(self), self.outputs
    buffers = {output: _OutputBuffer(output) for output in outputs}
    batching = Batching(batch_size, batch_tokens, choose_inference_limit([*inputs, *outputs]))
    dataset = open_dataset(Schema(inputs), x, None, None, batching)
    with dataset.rewind_on_exit():
        dataset.peek_examples()
        batches = itertools.islice(dataset.iterate_sweep(), None if steps is None else check_integer("steps", steps, 1))
        feeds = (_bind_inputs(inputs, batch) for batch in report_progress(batches, dataset.example_count, verbose))
        for values in evaluate_batches(self, feeds):
            for output, buffer in buffers.items():
                buffer.append_batch(values[output])
    predictions = tuple(buffers[output].get_prediction() for output in outputs)
    return predictions if len(predictions) > 1 else predictions[0]
