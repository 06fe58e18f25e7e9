import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax

import cntk as C
from tests.support import assert_parameter_gradients_match_differences, ragged

S = C.sequence
BLANK = 2


def two_sequences(size, **options):
    return [S.input_variable(size, sequence_axis=C.Axis(name), **options) for name in ("first", "second")]


def collapsed(path):
    return [token for token, _ in itertools.groupby(path) if token != BLANK]


def enumerated_ctc(labels, logits):
    chances, frames = softmax(logits, 1), np.arange(len(logits))
    paths = (path for path in itertools.product(range(3), repeat=len(logits)) if collapsed(path) == labels)
    return -np.log(sum(chances[frames, path].prod() for path in paths))


@pytest.mark.slow
def test_ctc_sums_over_every_alignment():
    marks, features = two_sequences(3, dtype=np.float64)
    scale = C.parameter(3, init=1, dtype=np.float64)
    loss = C.forward_backward(C.labels_to_graph(marks), features * scale, BLANK)
    labels, logits = [[0, 0, 1], [], [1], [1, 0]], ragged([5, 3, 1, 4], 3, dtype=np.float64)
    feeds = {marks: [2 * np.eye(3)[own] for own in labels], features: logits}
    assert_allclose(loss.eval(feeds), sum(map(enumerated_ctc, labels, logits)), rtol=1e-10)
    assert_parameter_gradients_match_differences(loss, feeds)

    gradient = loss.grad(feeds, [scale])
    feeds = {marks: [*feeds[marks], 2 * np.eye(3)[[0, 0]]], features: [*logits, logits[0][:2]]}
    assert loss.eval(feeds) >= 1e11
    assert_allclose(loss.grad(feeds, [scale]), gradient)


@pytest.mark.slow
def test_delayed_ctc_has_the_gradient_of_its_value():
    marks, features = two_sequences(3, dtype=np.float64)
    loss = C.forward_backward(C.labels_to_graph(marks), features * C.parameter(3, 1, np.float64), BLANK, 1)
    labels = np.eye(3)[[0, 0, 1, 1, 1, 0, 0]] * np.c_[[2, 1, 2, 1, 1, 2, 1]]
    assert_parameter_gradients_match_differences(loss, {marks: [labels], features: ragged([7], 3, dtype=np.float64)})


def levenshtein(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


@pytest.fixture(scope="module")
def edit_distance():
    metric = C.edit_distance_error(*two_sequences(3), squashInputs=True, tokensToIgnore=[BLANK])
    metric.eval({argument: [np.eye(3)[[0] * 8]] * 3 for argument in metric.arguments})
    return metric


@given(st.lists(st.tuples(*[st.lists(st.integers(0, 2), max_size=8)] * 2), min_size=1, max_size=3))
def test_edit_distance_is_levenshteins(edit_distance, pairs):
    firsts, seconds = zip(*pairs, strict=True)
    value = edit_distance(*([np.eye(3)[own] for own in side] for side in (firsts, seconds)))
    references = [[token for token in second if token != BLANK] for second in seconds]
    edits = sum(map(levenshtein, map(collapsed, firsts), references))
    assert value == pytest.approx(edits * sum(map(len, firsts)) / max(sum(map(len, references)), 1))


@pytest.mark.parametrize("duplicates", [True, False])
def test_samples_come_as_often_as_their_inclusion_frequency(duplicates):
    weights = np.array([1, 0, 2, 3, 4, 2, 3, 1, 4], np.float32)
    sample = C.random_sample(weights, 3, duplicates, seed=1)
    counts = np.array([sample.eval().toarray().sum(0) for _ in range(1000)])
    expected = C.random_sample_inclusion_frequency(weights, 3, duplicates).eval()
    assert expected.sum() == pytest.approx(3, rel=1e-4)
    assert_allclose(counts.mean(0), expected, atol=0.06)
    assert (counts.max() > 1) == duplicates and not counts[:, 1].any()


def test_impossible_samples_are_refused():
    with pytest.raises(ValueError, match="below the 3 classes"):
        C.random_sample([1, 1, 1], 3, False)
    with pytest.raises(RuntimeError, match="negative"):
        C.random_sample([2, -1, 1], 1, True).eval()
    with pytest.raises(ValueError, match="weights of shape"):
        C.nce_loss(C.parameter((2, 3)), C.parameter((3, 1)), C.input_variable(2), C.input_variable(3), np.ones(3))


def test_ranking_of_several_groups_matches_the_original():
    score, gain, group = C.input_variable((), needs_gradient=True), C.input_variable(()), C.input_variable(())
    loss, metric = C.lambda_rank(score, gain, group), C.ndcg_at_1(score, gain, group)
    # Tied scores, a group without gains, and a group id that comes back.
    feeds = {score: [1, 1, 1, 2, 1, 5], gain: [3, 2, 1, 0, 0, 0], group: [1, 1, 1, 2, 2, 1]}
    gradient, value = loss.grad(feeds, [score], [loss.output])
    assert value == pytest.approx(442.0004, rel=1e-5)
    assert_allclose(gradient, [-0.1187, -0.025, 0.1438, 0, 0, 0], atol=1e-4)
    assert metric.eval(feeds) == pytest.approx(200 / 3)


def test_negative_samples_come_from_the_same_step_of_other_sequences():
    x, y = S.input_variable(2), S.input_variable(2)
    cosines = np.array([0.1, 0.2, 0.3, 0.4, 0.5])
    vectors = np.c_[cosines, np.sqrt(1 - cosines**2)]
    feeds = {x: np.split(np.eye(2)[[0] * 5], [2]), y: np.split(vectors, [2])}
    actual = np.concatenate(C.cosine_distance_with_negative_samples(x, y, 1, 1).eval(feeds))
    assert_allclose(actual, np.c_[cosines, [0.3, 0.4, 0.2, 0.5, 0.1]], atol=1e-6)


def test_ctc_labels_on_their_own_axis_may_be_token_ids():
    logits = C.sequence.input_variable(4)
    labels = C.sequence.input_variable(4, is_sparse=True, sequence_axis=C.Axis("labels"))
    feed = {logits: [np.random.default_rng(0).normal(size=(10, 4)).astype(np.float32)], labels: [[0, 1, 2]]}
    loss = C.forward_backward(C.labels_to_graph(labels), logits, blankTokenId=3)
    np.testing.assert_allclose(loss.eval(feed), 6.43, atol=0.01)  # PyTorch's ctc_loss.


def test_ctc_token_ids_equal_marked_labels():
    logits, labels = C.sequence.input_variable(4), C.sequence.input_variable(4, sequence_axis=C.Axis("labels"))
    loss = C.forward_backward(C.labels_to_graph(labels), logits, blankTokenId=3)
    frames = [np.random.default_rng(0).normal(size=(length, 4)) for length in (60, 3, 4)]
    transcripts = [np.eye(4)[ids] for ids in ([0, 0, 1, 2] * 5, [], [1, 1])]
    expected = loss.eval({logits: frames, labels: [2 * transcript for transcript in transcripts]})
    assert loss.eval({logits: frames, labels: transcripts}) == expected < 1e3


@pytest.mark.parametrize("label_value", [1, 2])
def test_edit_distance_keeps_repeated_tokens_of_a_reference_on_its_own_axis(label_value):
    hypothesis = C.sequence.input_variable(3)
    reference = C.sequence.input_variable(3, sequence_axis=C.Axis("labels"))
    error = C.edit_distance_error(hypothesis, reference, squashInputs=True, tokensToIgnore=[2])
    one_hot = np.eye(3, dtype=np.float32)
    assert error.eval({hypothesis: [one_hot[[1, 2, 1]]], reference: [label_value * one_hot[[1, 1]]]}) == 0
    assert error.eval({hypothesis: [one_hot[[1, 1, 2]]], reference: [label_value * one_hot[[1, 1]]]}) > 0


def test_edit_distance_merges_repeats_of_frame_aligned_labels():
    hypothesis, reference = C.sequence.input_variable(3), C.sequence.input_variable(3)
    error = C.edit_distance_error(hypothesis, reference, squashInputs=True, tokensToIgnore=[2])
    feed = {hypothesis: [np.eye(3)[[1, 2, 1]]], reference: [np.eye(3)[[1, 1, 1]] * [[2], [2], [1]]]}
    assert error.eval(feed) == 3  # Recorded from CNTK 2.7.
