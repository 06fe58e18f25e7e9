"""Metrics that are exact over a whole data set, whatever the batch size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np

from cntk_layers import ops
from cntk_layers.decoding.ctc import collapse_alignment
from cntk_layers.graph.function import Function
from cntk_layers.graph.variable import Variable
from cntk_layers.layers.tag_schemes import split_tag
from cntk_layers.ops.structured.ctc_ids import normalize_blank
from cntk_layers.train.slicing import get_sequence_lengths
from cntk_layers.values import Value
from cntk_layers.values.value import split_rows

__all__ = [
    "Accuracy",
    "DatasetMetric",
    "EditDistance",
    "F1Score",
    "Mean",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "SpanF1",
    "TopKAccuracy",
]

#: Builds a graph from the model's output and the labels, as `C.squared_error` does.
type GraphFunction = Callable[[Variable, Variable], Function]
type Average = Literal["binary", "macro", "micro", "weighted"]
#: Arrays that summarize some batches.
type Statistics = list[np.ndarray]


class Metric:
    """The base class. The graph reduces a batch to a few values, and the host reduces those to statistics.

    Args:
        name: Its key in logs and scores.
    """

    #: Whether it compares a single output with 0.5, so that a logit must first become a probability.
    _thresholds_output = False

    def __init__(self, name: str) -> None:
        self.name = name

    def build_outputs(self, output: Variable, target: Variable) -> Sequence[Function | Variable]:
        """Return the values that `compute_statistics` needs, from the model's `output` and the labels `target`."""
        raise NotImplementedError(f"{type(self).__name__} must define build_outputs(output, target)")

    def compute_statistics(self, values: Sequence[Value], sample_count: int) -> Statistics:
        """Summarize the `values` of `build_outputs` for one batch, whose loss has `sample_count` samples."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_statistics(values, sample_count)")

    def merge_statistics(self, total: Statistics, statistics: Statistics) -> Statistics:
        """Return `total` combined with further `statistics`. The default is their sum."""
        return list(map(np.add, total, statistics))

    def compute_result(self, statistics: Statistics) -> float:
        """Return the score for the `statistics` of all batches."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_result(statistics)")


def _divide(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else 0.0


def _get_function_name(function: object) -> str:
    name = function.name if isinstance(function, Function) else getattr(function, "__name__", "")
    return name.strip("<>") or "metric"


def _count_classes(output: Variable) -> int:
    """An output with one element is the probability of class 1."""
    return max(math.prod(output.shape[-1:]), 2)


def _build_class_ids(scores: Variable) -> Function:
    if scores.shape[-1:] in ((), (1,)):
        return ops.greater(scores, 0.5)
    return ops.argmax(ops.cast(scores, np.float32) if scores.dtype == np.float16 else scores, axis=-1)


def _read_class_ids(value: Value) -> np.ndarray:
    return value.dense_rows().astype(np.int64).ravel()


def _read_id_sequences(value: Value) -> list[np.ndarray]:
    if value.lengths is None:
        return list(_read_class_ids(value).reshape(len(value), -1))
    return split_rows(_read_class_ids(value), value.lengths)


class Mean(Metric):
    """The mean of a graph's value over all samples.

    Args:
        function: `(output, target) -> Function`, such as `C.squared_error`; or a graph on the model's and the loss's
            inputs.
        name: Its key. The default is the function's name.
    """

    def __init__(self, function: GraphFunction | Function, name: str | None = None) -> None:
        super().__init__(name or _get_function_name(function))
        self.function = function

    def build_outputs(self, output: Variable, target: Variable) -> Sequence[Function | Variable]:
        if isinstance(self.function, Function) and not self.function.placeholders:
            return [self.function]
        hint = "for a function of NumPy arrays, use C.metrics.DatasetMetric(function)"
        try:
            result = self.function(output, target)
        except (TypeError, ValueError, AttributeError) as error:
            error.add_note(f"The metric '{self.name}' was called with graph variables; {hint}.")
            raise
        if not isinstance(result, (Function, Variable)):
            raise TypeError(f"the metric '{self.name}' must return a graph, got {result!r}; {hint}")
        return [result]

    def compute_statistics(self, values: Sequence[Value], sample_count: int) -> Statistics:
        rows = values[0].dense_rows()
        return [np.array([rows.sum(dtype=np.float64), sample_count])]

    def compute_result(self, statistics: Statistics) -> float:
        return _divide(*statistics[0])


class Accuracy(Mean):
    """The fraction of samples whose highest score is the label's. A single output is compared with 0.5.

    Args:
        name: Its key.
    """

    _thresholds_output = True

    def __init__(self, name: str = "accuracy") -> None:
        super().__init__(_build_accuracy, name)


def _build_accuracy(output: Variable, target: Variable) -> Function:
    if target.is_sparse and len(output.shape) == 1 and output.shape != (1,):
        return 1 - ops.classification_error(output, target)
    return ops.reduce_mean(ops.equal(_build_class_ids(output), _build_class_ids(target)))


class TopKAccuracy(Mean):
    """The fraction of samples for which fewer than `k` classes score higher than the label.

    Args:
        k: The number of guesses.
        name: Its key. The default is `top_<k>_accuracy`.
    """

    def __init__(self, k: int = 5, name: str | None = None) -> None:
        if k < 1:
            raise ValueError(f"k must be at least 1, got {k}")

        def build_hits(output: Variable, target: Variable) -> Function:
            label_score = ops.reduce_sum(ops.element_select(ops.hardmax(target), output, 0))
            # A NaN score is a miss.
            return ops.less(ops.reduce_sum(1 - ops.less_equal(output, label_score)), min(k, _count_classes(output)))

        super().__init__(build_hits, name or f"top_{k}_accuracy")


class Perplexity(Mean):
    """The exponential of the mean cross entropy. The model's output is the scores before the softmax.

    Args:
        name: Its key.
    """

    def __init__(self, name: str = "perplexity") -> None:
        super().__init__(ops.cross_entropy_with_softmax, name)

    def compute_result(self, statistics: Statistics) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super().compute_result(statistics)))


class _ClassIdMetric(Metric):
    """A metric of the predicted and the true class ids."""

    _class_count: int
    _thresholds_output = True

    def build_outputs(self, output: Variable, target: Variable) -> Sequence[Function | Variable]:
        self._class_count = _count_classes(output)
        return [_build_class_ids(output), _build_class_ids(target)]


class _ConfusionMetric(_ClassIdMetric):
    _default_name: str
    #: The score is `true positives / (share * predicted count + (1 - share) * true count)`.
    _predicted_share: float

    def __init__(self, average: Average | None = None, name: str | None = None) -> None:
        if average not in (None, "binary", "macro", "micro", "weighted"):
            raise ValueError(f"average is 'binary', 'macro', 'micro' or 'weighted', got {average!r}")
        super().__init__(name or self._default_name)
        self.average = average

    def build_outputs(self, output: Variable, target: Variable) -> Sequence[Function | Variable]:
        if self.average == "binary" and _count_classes(output) > 2:
            raise ValueError(f"average='binary' needs 2 classes, but the model's output has shape {output.shape}")
        return super().build_outputs(output, target)

    def compute_statistics(self, values: Sequence[Value], sample_count: int) -> Statistics:
        predicted, true = map(_read_class_ids, values)
        groups = true[predicted == true], predicted, true
        return [np.bincount(ids, minlength=self._class_count).astype(np.float64) for ids in groups]

    def compute_result(self, statistics: Statistics) -> float:
        hits, predicted, true = statistics
        denominators = self._predicted_share * predicted + (1 - self._predicted_share) * true
        scores = np.divide(hits, denominators, out=np.zeros_like(hits), where=denominators > 0)
        match self.average or ("binary" if len(hits) == 2 else "macro"):
            case "binary":
                return float(scores[1])
            case "micro":
                return _divide(hits.sum(), denominators.sum())
            case "weighted":
                return _divide(scores @ true, true.sum())
        return _divide(scores.sum(), int(np.count_nonzero(predicted + true)))


class Precision(_ConfusionMetric):
    """The fraction of a class's predictions that are correct.

    Args:
        average: As in scikit-learn. The default is "binary" for two classes, and otherwise "macro".
        name: Its key.
    """

    _default_name, _predicted_share = "precision", 1.0


class Recall(_ConfusionMetric):
    """The fraction of a class's samples that are predicted as that class.

    Args:
        average: As in scikit-learn. The default is "binary" for two classes, and otherwise "macro".
        name: Its key.
    """

    _default_name, _predicted_share = "recall", 0.0


class F1Score(_ConfusionMetric):
    """The harmonic mean of a class's precision and recall.

    Args:
        average: As in scikit-learn. The default is "binary" for two classes, and otherwise "macro".
        name: Its key.
    """

    _default_name, _predicted_share = "f1", 0.5


class SpanF1(_ClassIdMetric):
    """The F1 score of whole entities, whose type and both ends must match. As in CoNLL, a stray `I-` starts one.

    Args:
        tags: The tag of each class id, such as `["O", "B-city", "I-city"]`, or a `Vocabulary`. `E-` and `S-` also work.
        name: Its key.
    """

    def __init__(self, tags: Iterable[str], name: str = "span_f1") -> None:
        super().__init__(name)
        pairs = list(map(split_tag, tags))
        if all(prefix == "O" for prefix, _ in pairs):
            raise ValueError("SpanF1 needs tags such as 'B-city' and 'I-city', but none starts with B, I, E or S")
        self._prefixes = np.array([prefix for prefix, _ in pairs])
        self._type_ids = np.unique([entity_type for _, entity_type in pairs], return_inverse=True)[1]

    def build_outputs(self, output: Variable, target: Variable) -> Sequence[Function | Variable]:
        if not output.has_sequence_axis() or output.shape != self._prefixes.shape:
            raise ValueError(f"SpanF1 needs a sequence of scores for its {len(self._prefixes)} tags, got {output}")
        return super().build_outputs(output, target)

    def _find_spans(self, value: Value) -> set[tuple[int, int, int]]:
        """Return each entity's first row, last row and type id."""
        ids, lengths = _read_class_ids(value), get_sequence_lengths(value)
        prefixes, type_ids = self._prefixes[ids], self._type_ids[ids]
        is_continuation = np.zeros(len(ids) + 1, bool)
        is_continuation[1:-1] = np.isin(prefixes[1:], ("I", "E")) & np.isin(prefixes[:-1], ("B", "I"))
        is_continuation[1:-1] &= type_ids[1:] == type_ids[:-1]
        is_continuation[lengths.cumsum()] = False
        starts = np.flatnonzero((prefixes != "O") & ~is_continuation[:-1])
        ends = np.flatnonzero((prefixes != "O") & ~is_continuation[1:])
        return set(zip(starts.tolist(), ends.tolist(), type_ids[starts].tolist(), strict=True))

    def compute_statistics(self, values: Sequence[Value], sample_count: int) -> Statistics:
        predicted, true = map(self._find_spans, values)
        return [np.array([2 * len(predicted & true), len(predicted) + len(true)], np.float64)]

    def compute_result(self, statistics: Statistics) -> float:
        return _divide(*statistics[0])


class EditDistance(_ClassIdMetric):
    """The Levenshtein distance between the predicted and the true sequences, divided by the number of true tokens.

    Args:
        blank: For CTC, the id of the blank. Repeated predictions are merged, and then blanks are removed.
        name: Its key.
    """

    def __init__(self, blank: int | None = None, name: str = "edit_distance") -> None:
        super().__init__(name)
        self.blank = blank

    def compute_statistics(self, values: Sequence[Value], sample_count: int) -> Statistics:
        predicted, true = map(_read_id_sequences, values)
        if self.blank is not None:
            blank = normalize_blank(self.blank, self._class_count)
            predicted = [collapse_alignment(ids, blank) for ids in predicted]
        return [np.array([sum(map(_count_edits, predicted, true)), sum(map(len, true))], np.float64)]

    def compute_result(self, statistics: Statistics) -> float:
        return _divide(*statistics[0])


def _count_edits(predicted: np.ndarray, true: np.ndarray) -> int:
    distances = offsets = np.arange(len(true) + 1)
    for token in predicted:
        without_insertions = np.append(
            distances[0] + 1, np.minimum(distances[1:] + 1, distances[:-1] + (true != token))
        )
        distances = np.minimum.accumulate(without_insertions - offsets) + offsets
    return int(distances[-1])


class DatasetMetric(Metric):
    """A function of NumPy arrays, called once with all samples. It keeps them in memory until then.

    Args:
        function: `(y_true, y_pred) -> float`, as in scikit-learn. The steps of all sequences are concatenated.
        class_ids: Whether it gets class ids. With False, it gets the label vectors and the model's outputs.
        name: Its key. The default is the function's name.
    """

    def __init__(
        self, function: Callable[[np.ndarray, np.ndarray], float], class_ids: bool = True, name: str | None = None
    ) -> None:
        super().__init__(name or _get_function_name(function))
        self.function, self.class_ids, self._thresholds_output = function, class_ids, class_ids

    def build_outputs(self, output: Variable, target: Variable) -> Sequence[Function | Variable]:
        return [_build_class_ids(each) if self.class_ids else each for each in (target, output)]

    def compute_statistics(self, values: Sequence[Value], sample_count: int) -> Statistics:
        return [np.array(value.dense_rows()) for value in values]

    def merge_statistics(self, total: Statistics, statistics: Statistics) -> Statistics:
        total.extend(statistics)
        return total

    def compute_result(self, statistics: Statistics) -> float:
        arrays = np.concatenate(statistics[0::2]), np.concatenate(statistics[1::2])
        return float(self.function(*(each.astype(np.int64).ravel() if self.class_ids else each for each in arrays)))
