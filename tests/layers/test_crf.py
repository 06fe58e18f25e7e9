"""`CRF` against the enumeration of all paths."""

import functools
import itertools
import re

import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from cntk.layers import CRF, crf_log_likelihood, crf_loss, crf_marginals, list_forbidden_transitions
from tests.formats.onnx_runtime import assert_export_matches_eval, evaluate_outputs, randomize_parameters
from tests.formats.test_exchange import save_and_load
from tests.support import (
    BACKENDS,
    assert_parameter_gradients_match_differences,
    assert_sequences_close,
    ragged,
    use_backend,
)

TAGS = ["O", "B-x", "I-x", "B-y"]
FORBIDDEN = [*list_forbidden_transitions(TAGS), (3, None)]
LABELS = [[1, 2, 2, 0], [0], [], [3, 1, 2]]


def enumerate_paths(layer, emissions):
    """The log-probability of every path. That of a forbidden one is -inf."""
    transitions, start, end = (
        getattr(layer, name).value.astype(np.float64) for name in ("transitions", "start", "end")
    )
    scores = {}
    for path in itertools.product(range(len(TAGS)), repeat=len(emissions)):
        scores[path] = emissions[range(len(path)), list(path)].sum(dtype=np.float64)
        scores[path] += sum(transitions[pair] for pair in itertools.pairwise(path))
        scores[path] += start[path[0]] + end[path[-1]] if path else 0
        if set(itertools.pairwise([None, *path, None])) & set(FORBIDDEN):
            scores[path] = -np.inf
    total = np.logaddexp.reduce(list(scores.values()))
    return {path: score - total for path, score in scores.items()}


def create_graph(layer, dtype=np.float32):
    emissions = C.sequence.input_variable(len(TAGS), dtype, needs_gradient=True)
    labels, path = C.sequence.input_variable(len(TAGS), dtype, is_sparse=True), layer(emissions)
    return emissions, labels, C.combine(path, crf_marginals(path), crf_log_likelihood(path, labels))


@functools.cache
def get_shared_graph():
    """Each of its programs is compiled once for all examples."""
    layer = CRF(len(TAGS), FORBIDDEN)
    emissions, labels, outputs = create_graph(layer)
    return layer, emissions, labels, outputs, C.combine(outputs.outputs[2])


def assert_equals_enumeration(data):
    layer, emissions, labels, outputs, log_likelihood = get_shared_graph()
    feeds = {emissions: data, labels: LABELS}
    paths, marginals, log_likelihoods = evaluate_outputs(outputs, feeds)
    gradients, one_hot = log_likelihood.grad(feeds, [emissions]), np.eye(len(TAGS))
    for index, scores in enumerate(enumerate_paths(layer, each) for each in data):
        expected = sum(np.exp(score) * one_hot[list(path)] for path, score in scores.items())
        assert_array_equal(paths[index], one_hot[list(max(scores, key=scores.get))])
        assert_allclose(marginals[index], expected, atol=1e-4)
        assert_allclose(log_likelihoods[index], scores[tuple(LABELS[index])], rtol=1e-5, atol=1e-3)
        assert_allclose(gradients[index], one_hot[LABELS[index]] - expected, atol=1e-4)


@pytest.mark.parametrize("name", ["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("xla", "gpu"))])
@given(st.sampled_from([1, 300]), st.sampled_from([1, 300]), st.integers(0, 99))
def test_path_marginals_likelihood_and_gradient_equal_enumeration(name, emission_scale, transition_scale, seed):
    for parameter in randomize_parameters(get_shared_graph()[0], seed).parameters:
        parameter.value *= transition_scale
    with use_backend(BACKENDS[name]):
        assert_equals_enumeration([emission_scale * x for x in ragged(map(len, LABELS), len(TAGS), seed)])


def test_a_path_through_an_improbable_tag_is_not_lost():
    """I-x needs B-x before it, whose probability at that step underflows."""
    randomize_parameters(get_shared_graph()[0])
    data = ragged(map(len, LABELS), len(TAGS))
    data[0][0, 1], data[0][1, 2], data[3][1, 0] = -1000, 2000, -np.inf
    with use_backend(BACKENDS["cpu"]):
        assert_equals_enumeration(data)


def test_forbidden_labels_have_no_probability_and_no_gradient():
    _, emissions, labels, _, log_likelihood = get_shared_graph()
    feeds = {emissions: ragged(map(len, LABELS), len(TAGS)), labels: [[1, 0, 2, 0], [2], [], [0, 0, 3]]}
    gradients, values = log_likelihood.grad(feeds, [emissions], log_likelihood.outputs)
    assert_array_equal(values, [-np.inf, -np.inf, 0, -np.inf])
    assert not np.concatenate(gradients).any()


@pytest.mark.slow
def test_tied_paths_give_one_valid_path():
    path = CRF(2, [(0, 0), (1, 1)])(C.sequence.input_variable(2))
    assert_array_equal(path.eval(np.zeros((1, 3, 2)))[0], np.eye(2)[[0, 1, 0]])


@pytest.mark.slow
def test_parameter_gradients_match_differences():
    with C.default_options(dtype=np.float64):
        emissions, labels, outputs = create_graph(randomize_parameters(CRF(len(TAGS), FORBIDDEN)), np.float64)
    feeds = {emissions: ragged(map(len, LABELS), len(TAGS), dtype=np.float64), labels: LABELS}
    assert_parameter_gradients_match_differences(C.combine(outputs.outputs[2]), feeds)


@pytest.mark.slow
def test_a_long_sequence_keeps_its_precision():
    """With zero transitions, the steps are independent."""
    emissions, labels, outputs = create_graph(CRF(len(TAGS)))
    data = ragged([5000], len(TAGS))[0] + 100
    expected = data - np.logaddexp.reduce(data, 1, np.float64, keepdims=True)
    _, marginals, log_likelihoods = evaluate_outputs(outputs, {emissions: [data], labels: [[1] * len(data)]})
    assert_allclose(marginals[0], np.exp(expected), atol=2e-5)
    assert_allclose(log_likelihoods, [expected[:, 1].sum()], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), 1, 4])
def test_labels_may_be_ids_or_dense_vectors(shape):
    layer, data = randomize_parameters(CRF(len(TAGS), FORBIDDEN)), ragged(map(len, LABELS), len(TAGS))
    emissions, labels = C.sequence.input_variable(len(TAGS)), C.sequence.input_variable(shape)
    loss, tags = crf_loss(layer(emissions), labels), [np.eye(4)[ids] if shape == 4 else ids for ids in LABELS]
    expected = [-enumerate_paths(layer, x)[tuple(ids)] for x, ids in zip(data, LABELS, strict=True)]
    assert_allclose(loss.eval({emissions: data, labels: tags}), expected, rtol=1e-5)
    for invalid_id in () if shape == 4 else (-1, 4):
        with pytest.raises(RuntimeError, match="past the end"):
            loss.eval({emissions: data, labels: [LABELS[0], [invalid_id], *LABELS[2:]]})


@pytest.mark.slow
def test_fit_learns_what_only_the_transitions_know():
    """The tags alternate from B-x, and the inputs say nothing."""
    inputs, tags = [np.zeros((n, 1)) for n in range(1, 9)], [([1, 0] * 4)[:n] for n in range(1, 9)]
    layers = C.layers.Sequential([C.layers.Dense(len(TAGS)), CRF(len(TAGS), FORBIDDEN)], name="tagger")
    model, metrics = layers(C.sequence.input_variable(1)), [C.metrics.SpanF1(TAGS), "accuracy"]
    history = model.fit(inputs, tags, loss=crf_loss, optimizer=optax.adam(0.3), metrics=metrics, epochs=30, verbose=0)
    assert history["span_f1"][0] < 1 == history["span_f1"][-1]
    scores = save_and_load(model).evaluate(inputs, tags, loss=crf_loss, metrics=metrics)
    assert scores == model.evaluate(inputs, tags) and scores["loss"] < 0.1


@pytest.mark.slow
def test_files_and_clones_keep_the_layer_whole(tmp_path):
    path = randomize_parameters(CRF(len(TAGS), FORBIDDEN, name="crf"))(C.sequence.input_variable(len(TAGS)))
    data = ragged(map(len, LABELS), len(TAGS))
    expected = crf_marginals(path).eval(data)
    path.save(tmp_path / "path.onnx", C.ModelFormat.ONNX)
    for copy in save_and_load(path), path.clone("freeze"), C.load_model(tmp_path / "path.onnx"):
        assert_sequences_close(crf_marginals(copy).eval(data), expected)
    emissions, labels, outputs = create_graph(path)
    feeds = {emissions: data, labels: [np.eye(4, dtype=np.float32)[ids] for ids in LABELS]}
    assert_export_matches_eval(outputs, feeds, tmp_path / "all.onnx", token_ids=True)


def test_fit_refuses_a_loss_on_the_best_path():
    model = C.layers.Sequential([C.layers.Dense(2), CRF(2)])(C.sequence.input_variable(1))
    with pytest.raises(ValueError, match="no gradient for any parameter.*crf_loss"):
        model.fit(ragged([2], 1), [[0, 1]], loss=C.cross_entropy_with_softmax, optimizer=optax.sgd(1))


def test_parameters_have_paths_and_initial_values():
    layer = CRF(2, init=np.float32([[1, 2], [3, 4]]), name="crf")
    assert {path: p.value.tolist() for path, p in layer.named_parameters().items()} == {
        "crf/transitions": [[1, 2], [3, 4]],
        "crf/start": [0, 0],
        "crf/end": [0, 0],
    }


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: CRF(0), "the number of tags"),
        (lambda x: CRF(TAGS), "the number of tags"),
        (lambda x: CRF(4, [(0, 4)]), r"ids from 0 to 3 .* got \(0, 4\)"),
        (lambda x: CRF(4, TAGS), "list_forbidden_transitions"),
        (lambda x: CRF(2, np.eye(2, dtype=bool)), "pairs of tag ids"),
        (lambda x: CRF(4, init=np.zeros((3, 3))), "shape"),
        (lambda x: CRF(3, name="tags")(x), "CRF 'tags'"),
        (lambda x: CRF(4)(C.input_variable(4)), "no sequence axis"),
        (lambda x: crf_loss(C.layers.Dense(4)(x), x), "the output of a CRF"),
        (lambda x: crf_marginals(x), "the output of a CRF"),
        (lambda x: crf_loss(CRF(4)(x), x[:3]), r"labels of shape \(4,\)"),
        (lambda x: list_forbidden_transitions(["NOUN", "VERB"]), "none starts with B or S"),
    ],
)
def test_mistakes_are_reported(build, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        build(C.sequence.input_variable(4))


@pytest.mark.parametrize(
    ("prefixes", "pattern"), [("BI", r"(O|B-(.)(I-\2)*)*"), ("BIES", r"(O|S-.|B-(.)(I-\2)*E-\2)*")]
)
def test_forbidden_transitions_leave_exactly_the_well_formed_sequences(prefixes, pattern):
    tags = ["O", *(f"{prefix}-{entity_type}" for prefix in prefixes for entity_type in "xy")]
    forbidden = set(list_forbidden_transitions(C.Vocabulary(tags)))
    for path in (path for length in range(4) for path in itertools.product(range(len(tags)), repeat=length)):
        is_well_formed = bool(re.fullmatch(pattern, "".join(tags[index] for index in path)))
        assert forbidden.isdisjoint(itertools.pairwise([None, *path, None])) == is_well_formed


@pytest.mark.slow
def test_nested_sequences_have_a_loss_for_each_inner_sequence():
    layer, data = randomize_parameters(CRF(len(TAGS), FORBIDDEN)), ragged(map(len, LABELS), len(TAGS))
    emissions, labels = (C.sequence.input_variable(len(TAGS), is_sparse=flag, nested=True) for flag in (False, True))
    losses = crf_loss(layer(emissions), labels).eval(
        {emissions: [data[:3], data[3:]], labels: [LABELS[:3], LABELS[3:]]}
    )
    expected = [-enumerate_paths(layer, x)[tuple(ids)] for x, ids in zip(data, LABELS, strict=True)]
    assert_sequences_close(losses, [expected[:3], expected[3:]])
