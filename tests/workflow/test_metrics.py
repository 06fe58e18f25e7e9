import functools

import numpy as np
import pytest
import sklearn.metrics as reference
from hypothesis import given
from hypothesis import strategies as st

import cntk as C
from tests.workflow.models import compute_cross_entropy

rng = np.random.default_rng(1)


@pytest.mark.parametrize("batch_size", [7, pytest.param(100, marks=pytest.mark.slow)])
def test_multiclass_metrics_equal_scikit_learn(batch_size):
    scores, true = rng.normal(size=(49, 6)).astype(np.float32), rng.integers(0, 4, 49)
    scores[:, 5] = -9  # Class 4 is only predicted, and class 5 never occurs.
    predicted = scores.argmax(-1)
    expected = {
        "accuracy": reference.accuracy_score(true, predicted),
        "top_2_accuracy": reference.top_k_accuracy_score(true, scores, k=2, labels=range(6)),
        "perplexity": np.exp(compute_cross_entropy(scores, true).mean()),
        "classification_error": reference.zero_one_loss(true, predicted),
        "matthews_corrcoef": reference.matthews_corrcoef(true, predicted),
    }
    metrics = [*list(expected)[:3], C.classification_error, C.metrics.DatasetMetric(reference.matthews_corrcoef)]
    for average in ("macro", "micro", "weighted"):
        values = reference.precision_recall_fscore_support(true, predicted, average=average, zero_division=0)
        for metric_type, value in zip((C.metrics.Precision, C.metrics.Recall, C.metrics.F1Score), values, strict=False):
            metrics.append(metric_type(average, f"{average} {metric_type.__name__}"))
            expected[metrics[-1].name] = value
    actual = C.alias(C.input_variable(6)).evaluate(scores, true, metrics=metrics, batch_size=batch_size)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_a_single_output_is_a_probability():
    probabilities, true = rng.random(40), rng.random(40) > 0.6
    auc = C.metrics.DatasetMetric(reference.roc_auc_score, class_ids=False, name="auc")
    names = ["accuracy", "precision", "recall", "f1"]
    expected = {name: getattr(reference, f"{name}_score")(true, probabilities > 0.5) for name in names}
    actual = C.alias(C.input_variable(1)).evaluate(probabilities, true, metrics=[*names, auc], batch_size=8)
    assert actual == pytest.approx(expected | {"auc": reference.roc_auc_score(true, probabilities)})


def score_sequences(metric, predicted, true, class_count):
    model = C.alias(C.sequence.input_variable(class_count))
    return model.evaluate([np.eye(class_count)[ids] for ids in predicted], true, metrics=metric)[metric.name]


def test_span_f1_needs_both_ends_and_the_type():
    tags = C.Vocabulary(["O", "B-a", "I-a", "B-b", "I-b", "E-b", "S-b"])
    true = ["B-a I-a O B-b", "I-b I-b B-a B-a", "B-b E-b S-b", "B-a I-b"]  # 2 + 3 + 2 + 2 spans.
    predicted = ["B-a O O B-b", "B-b I-b B-a I-a", "B-b I-b B-b", "B-b I-b"]  # 7 spans, of which 1 + 1 + 2 match.
    predicted, true = (tags.encode(map(str.split, texts)) for texts in (predicted, true))
    assert score_sequences(C.metrics.SpanF1(tags), predicted, true, len(tags)) == 2 * 4 / (9 + 7)


@functools.cache
def count_edits(a, b):
    if not a or not b:
        return len(a + b)
    return min(count_edits(a[1:], b) + 1, count_edits(a, b[1:]) + 1, count_edits(a[1:], b[1:]) + (a[0] != b[0]))


@given(*[st.lists(st.integers(0, 2), min_size=1, max_size=8)] * 2)
def test_edit_distance_equals_its_definition(predicted, true):
    values = [C.Value([np.float32(ids)]) for ids in (predicted, true)]
    metric = C.metrics.EditDistance()
    expected = count_edits(tuple(predicted), tuple(true)) / len(true)
    assert metric.compute_result(metric.compute_statistics(values, 1)) == expected


def test_edit_distance_decodes_ctc_against_labels_on_their_own_axis():
    model, labels = C.alias(C.sequence.input_variable(3)), C.sequence.input_variable(3, sequence_axis=C.Axis("labels"))
    loss = C.sequence.reduce_sum(C.reduce_sum(model)) + C.sequence.reduce_sum(C.reduce_sum(labels))
    frames = [np.eye(3)[ids] for ids in ([0, 0, 2, 0, 1], [2, 1, 1])]
    scores = model.evaluate(frames, [[0, 0, 1], [0, 1]], loss=loss, metrics=C.metrics.EditDistance(blank=2))
    assert scores == {"loss": (8 + 5) / 2, "edit_distance": 1 / 5}


def test_a_numpy_function_is_pointed_to_dataset_metric():
    with pytest.raises((TypeError, ValueError), match="DatasetMetric"):
        C.alias(C.input_variable(3)).evaluate(np.eye(3), [0, 1, 2], metrics=[reference.f1_score])
