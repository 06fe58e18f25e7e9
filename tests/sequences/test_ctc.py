"""`ctc_loss` and CTC decoding, against PyTorch's recorded results and against enumeration."""

import collections
import functools
import itertools
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import cntk as C
from cntk.decoding import ctc_beam_search, ctc_greedy_search
from tests.formats.onnx_runtime import assert_export_matches_eval
from tests.formats.test_exchange import save_and_load
from tests.support import assert_sequences_close, ragged, use_backend

LABEL_AXIS = C.Axis("labels")


def create_inputs(class_count, label_shape=(), dtype=np.float32, **label_options):
    logits = C.sequence.input_variable(class_count, dtype, needs_gradient=True)
    return logits, C.sequence.input_variable(label_shape, sequence_axis=LABEL_AXIS, **label_options)


def enumerate_transcripts(logits, blank):
    """The log-probability of every label sequence that has an alignment."""
    log_probabilities = logits - np.logaddexp.reduce(logits, 1, np.float64, keepdims=True)
    scores = collections.defaultdict(lambda: -np.inf)
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        tokens = tuple(token for token, _ in itertools.groupby(path) if token != blank)
        scores[tokens] = np.logaddexp(scores[tokens], log_probabilities[range(len(path)), list(path)].sum())
    return {tokens: score for tokens, score in scores.items() if score > -np.inf}


@pytest.fixture(scope="module")
def recorded():
    with np.load(Path(__file__).with_name("ctc_losses.npz")) as file:
        arrays = dict(file)
    for name, counts in ("logits", "frame_counts"), ("labels", "label_counts"):
        arrays[name] = np.split(arrays[name], arrays[counts].cumsum()[:-1])
    return arrays


def assert_matches_pytorch(recorded, dtype, tolerance):
    logits, labels = create_inputs(5, dtype=dtype)
    loss = C.ctc_loss(logits, labels, int(recorded["blank"]))
    gradients, losses = loss.grad({logits: recorded["logits"], labels: recorded["labels"]}, [logits], [loss.output])
    assert np.isinf(recorded["losses"]).sum() == 2
    assert losses.dtype == dtype
    assert_allclose(losses, recorded["losses"], rtol=tolerance / 100)
    assert_allclose(np.concatenate(gradients), recorded["gradients"], atol=tolerance)


def test_losses_and_gradients_equal_pytorchs(recorded, backend):
    with use_backend(backend):
        assert_matches_pytorch(recorded, np.float32, 1e-4)


@pytest.mark.slow
def test_float64_losses_and_gradients_equal_pytorchs(recorded):
    assert_matches_pytorch(recorded, np.float64, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 1e6])
def test_losses_equal_enumeration_for_every_transcript(backend, scale):
    (logits, labels), (scores,) = create_inputs(3), ragged([4], 3)
    scores = scale * scores
    scores[1, 0] = -np.inf
    transcripts = [tokens for length in range(5) for tokens in itertools.product((0, 1), repeat=length)]
    expected = enumerate_transcripts(scores, blank=2)
    loss = C.ctc_loss(logits, labels, blank=-1)
    with use_backend(backend):
        feeds = {logits: [scores] * len(transcripts), labels: list(map(list, transcripts))}
        gradients, losses = loss.grad(feeds, [logits], [loss.output])
    assert_allclose(-losses, [expected.get(tokens, -np.inf) for tokens in transcripts], rtol=1e-5, atol=1e-5)
    assert_allclose(np.sum(gradients, -1), 0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_sequences_without_frames_or_with_nan_leave_the_others_alone(backend, zero_infinity):
    logits, labels = create_inputs(2)
    frames = [np.zeros((length, 2), np.float32) for length in (2, 0, 0, 2)]
    frames[0][0, 1] = np.nan
    loss = C.ctc_loss(logits, labels, zero_infinity=zero_infinity)
    with use_backend(backend):
        gradients, losses = loss.grad({logits: frames, labels: [[1], [], [1], [1]]}, [logits], [loss.output])
    assert_allclose(losses, [np.nan, 0, 0 if zero_infinity else np.inf, -np.log(0.75)], rtol=1e-6)
    assert_allclose(gradients[3], [[1 / 6, -1 / 6]] * 2, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["column", "sparse", "dense", "without_blank", "computed"])
def test_every_form_of_labels_gives_the_same_loss(form):
    transcripts, frames = [[1, 0, 0], [], [1]], ragged([5, 2, 3], 3)
    size = {"column": 1, "without_blank": 2}.get(form, 3)
    logits, labels = create_inputs(3, size, is_sparse=form in ("sparse", "without_blank"))
    data = [np.eye(3)[tokens] for tokens in transcripts] if form in ("dense", "computed") else transcripts
    loss = C.ctc_loss(logits, C.argmax(labels) if form == "computed" else labels, blank=2)
    expected = [-enumerate_transcripts(x, 2)[tuple(tokens)] for x, tokens in zip(frames, transcripts, strict=True)]
    assert_allclose(loss.eval({logits: frames, labels: data}), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("label_shape", "bad_labels", "message"),
    [
        ((), [1, 0], "sequence 2 of the minibatch has the label 0, which is the blank"),
        ((), [3], "the label 3, but ids are integers from 0 to 2"),
        ((), [-100], "the label -100"),
        ((), [1.5], "the label 1.5"),
        ((), [np.nan], "the label nan"),
        (3, [[0, 0.5, 0.5]], "not a one-hot vector"),
    ],
)
def test_invalid_labels_are_refused(label_shape, bad_labels, message):
    logits, labels = create_inputs(3, label_shape)
    valid = np.eye(3)[[1]] if label_shape else np.ones(1)
    with pytest.raises(ValueError, match=f"CTCLoss 'ctc': .*{message}"):
        C.ctc_loss(logits, labels, name="ctc").eval(
            {logits: ragged([3] * 3, 3), labels: [valid, valid[:0], bad_labels]}
        )


def test_invalid_graphs_are_refused():
    logits, labels = create_inputs(3)
    for build, message in (
        (lambda: C.ctc_loss(logits, labels, 3), "blank is 3, but there are 3 classes"),
        (lambda: C.ctc_best_path(logits, -4), "blank is -4"),
        (lambda: C.ctc_loss(*create_inputs(3, 4)), "at most 3 elements"),
        (lambda: C.ctc_loss(*create_inputs((3, 2))), "must be a vector"),
        (lambda: C.ctc_loss(logits, C.input_variable(1)), "no sequence axis"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=message):
            build()


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [False, True])
def test_loss_and_best_path_save_and_export(is_sparse, tmp_path):
    logits, labels = create_inputs(3, 3 if is_sparse else (), is_sparse=is_sparse)
    model = C.combine(C.ctc_loss(logits, labels, -1, zero_infinity=is_sparse), C.ctc_best_path(logits, -1))
    loaded = save_and_load(model)
    assert loaded.outputs[0].owner._root.attributes == {"blank": -1, "zero_infinity": is_sparse}
    steps = np.eye(3, dtype=np.float32) if is_sparse else np.arange(3, dtype=np.float32)
    data = ragged([6, 2, 2, 0], 3), [steps[tokens] for tokens in ([1, 0, 0], [], [1, 1], [])]
    feeds = dict(zip(loaded.arguments, data, strict=True))
    assert_export_matches_eval(loaded, feeds, tmp_path / "model.onnx", token_ids=is_sparse)


@pytest.mark.slow
@pytest.mark.parametrize("blank", [0, -1])
def test_fit_gives_the_labels_an_axis_of_their_own(blank):
    rng = np.random.default_rng(0)
    transcripts = [[], *(rng.integers(1, 3, length).tolist() for length in rng.integers(4, size=31))]
    frames = [np.eye(4)[[0, *(x for token in tokens for x in (token, token, 0))]] for tokens in transcripts]
    model = C.layers.Dense(4)(C.sequence.input_variable(4))
    loss, metric = functools.partial(C.ctc_loss, blank=blank), C.metrics.EditDistance(blank)
    history = model.fit(
        frames, transcripts, loss=loss, optimizer=optax.adam(0.3), metrics=[metric], epochs=60, verbose=0
    )
    assert history["edit_distance"][-1] == 0
    assert ctc_greedy_search(model.predict(frames), blank) == transcripts
    assert model.clone("share").evaluate(frames, transcripts, metrics=[metric]) == {"edit_distance": 0}
    with pytest.raises(ValueError, match="class_weight needs a loss for each step"):
        model.fit(frames, transcripts, loss=loss, optimizer=optax.adam(0.3), class_weight={1: 2.0})


@given(st.integers(0, 5), st.integers(1, 4), st.integers(0, 3), st.sampled_from([0.1, 3, 500]), st.integers(0, 99))
def test_a_wide_beam_equals_enumeration(frame_count, class_count, blank, scale, seed):
    logits, blank = scale * ragged([frame_count], class_count, seed, np.float64)[0], blank % class_count
    if frame_count and class_count > 1 and seed % 2:
        logits[seed % frame_count, seed % class_count] = -np.inf
    expected = enumerate_transcripts(logits, blank)
    (results,) = ctc_beam_search([logits], blank, width=1000)
    assert len(results) == len(expected)
    assert {tuple(tokens): score for tokens, score in results} == pytest.approx(expected)
    assert [each.score for each in results] == pytest.approx(sorted(expected.values(), reverse=True))


def search_with_dictionaries(logits, width):
    """Prefix beam search with blank 0, on (prefix, whether the alignment ends in a blank) -> probability."""
    beam = {((), True): 1.0}
    for probabilities in np.exp(logits) / np.exp(logits).sum(1, keepdims=True):
        extended, totals = collections.Counter(), collections.Counter()
        for ((prefix, ends_in_blank), mass), token in itertools.product(beam.items(), range(logits.shape[1])):
            is_new = token != 0 and (ends_in_blank or prefix[-1] != token)
            extended[prefix + (token,) * is_new, token == 0] += mass * probabilities[token]
            totals[prefix + (token,) * is_new] += mass * probabilities[token]
        best = dict(totals.most_common(width))
        beam = {key: mass for key, mass in extended.items() if key[0] in best}
    return best


@given(st.integers(1, 6), st.integers(0, 99))
def test_a_narrow_beam_keeps_the_best_prefixes(width, seed):
    (logits,) = ragged([40], 3, seed, np.float64)
    (results,) = ctc_beam_search([logits], width=width)
    expected = {tokens: np.log(mass) for tokens, mass in search_with_dictionaries(logits, width).items()}
    assert {tuple(tokens): score for tokens, score in results} == pytest.approx(expected)


def test_greedy_decoding_merges_repeats_before_it_removes_blanks():
    logits = [np.eye(3)[path] for path in ([0, 0, 2, 0, 1, 1], [2, 2], [], [1])]
    expected = [[0, 0, 1], [], [], [1]]
    assert ctc_greedy_search(logits, blank=2) == expected
    assert [ids.tolist() for ids in C.ctc_best_path(C.sequence.input_variable(3), -1).eval(logits)] == expected


@pytest.mark.parametrize("search", [ctc_greedy_search, ctc_beam_search])
def test_invalid_logits_are_refused(search):
    for logits, blank, message in (
        (np.zeros((4, 3)), 0, "put a single sequence in a list"),
        ([np.zeros((4, 3))], 3, "blank is 3"),
        ([np.zeros((1, 2)), [[0, np.nan]]], 0, "sequence 1 of logits has a frame with NaN"),
        (C.sequence.input_variable(3), 0, "ctc_best_path"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            search(logits, blank)


def test_a_beam_needs_a_positive_width():
    with pytest.raises(ValueError, match="width must be at least 1"):
        ctc_beam_search([np.zeros((1, 2))], width=0)


@pytest.mark.slow
def test_to_jax_gives_the_gradient_of_grad():
    (frames, labels), data = create_inputs(2), (ragged([5, 3], 2), [[1, 2], [2]])
    loss = C.ctc_loss(C.layers.Dense(3, name="head")(frames), labels)
    parameters, apply = loss.to_jax()
    gradients = jax.jit(jax.grad(lambda values, batch: apply(values, batch).sum()))(parameters, apply.pack(*data))
    expected = loss.grad(dict(zip((frames, labels), data, strict=True)), [loss.head.W])
    assert_allclose(gradients["head/W"], expected, atol=1e-5)


@pytest.mark.slow
def test_nested_sequences_have_a_loss_for_each_inner_sequence():
    logits, labels = C.sequence.input_variable(3, nested=True), C.sequence.input_variable((), nested=LABEL_AXIS)
    frames, transcripts = ragged([3, 0, 2], 3), [[1, 1], [], [2]]
    feeds = {logits: [frames[:2], frames[2:]], labels: [transcripts[:2], transcripts[2:]]}
    expected = [-enumerate_transcripts(x, 0)[tuple(tokens)] for x, tokens in zip(frames, transcripts, strict=True)]
    assert_sequences_close(C.ctc_loss(logits, labels).eval(feeds), [expected[:2], expected[2:]])
