"""A nested model equals a Python loop of the flat model over the inner sequences."""

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import cntk as C
from cntk import layers
from cntk import sequence as S
from cntk.layers import Sequence, SequenceOver, Tensor
from tests.sequences.nested_cases import (
    LENGTHS,
    MODELS,
    SIZE,
    assert_nested_close,
    build_nested_model,
    make_nested_data,
    make_outer_data,
)
from tests.support import mark_slow_except, use_backend


class LoopComparison:
    """One of `MODELS` on nested and on flat inputs, with shared parameters."""

    def __init__(self, name):
        self.model, self.x, self.context = build_nested_model(name)
        self.flat_x = S.input_variable(SIZE, needs_gradient=True)
        self.flat_context = C.input_variable(SIZE, needs_gradient=True)
        self.flat_model = self.model.clone("share", {self.x: self.flat_x, self.context: self.flat_context})
        self.losses = C.sin(self.model), C.sin(self.flat_model)
        # A first minibatch that is large enough for all later ones saves compilations.
        self.run_flat(make_nested_data([[6]])[0][0], np.ones(SIZE))

    def run_flat(self, sequence, vector):
        x, context, model = self.flat_x, self.flat_context, self.flat_model
        return self.losses[1].grad({x: [sequence], context: [vector]}, [x, context, *model.parameters], [model.output])

    def assert_equal(self, lengths):
        x, context, parameters = self.x, self.context, self.model.parameters
        sequences, vectors = make_nested_data(lengths), make_outer_data(lengths)
        feeds = {x: sequences, context: vectors}
        gradients, outputs = self.losses[0].grad(feeds, [x, context, *parameters], [self.model.output])
        assert list(map(len, outputs)) == list(map(len, lengths))
        assert all(np.isfinite(array).all() for array in jax.tree.leaves([outputs, list(gradients.values())]))
        totals = {parameter: np.zeros(parameter.shape) for parameter in parameters}
        for item, word in ((item, word) for item, inner in enumerate(lengths) for word in range(len(inner))):
            if not lengths[item][word]:
                # These models have no initial state or bias after a reduction, unless they have parameters to compare.
                assert parameters or not outputs[item][word].any()
                continue
            expected_gradients, (expected,) = self.run_flat(sequences[item][word], vectors[item][word])
            assert_nested_close(outputs[item][word], expected)
            assert_nested_close(gradients[x][item][word], expected_gradients[self.flat_x][0])
            assert_nested_close(gradients[context][item][word], expected_gradients[self.flat_context][0])
            totals = {parameter: total + expected_gradients[parameter] for parameter, total in totals.items()}
        for parameter, total in totals.items():
            assert_allclose(gradients[parameter], total, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", mark_slow_except(MODELS, "reductions"))
def test_values_and_gradients_equal_a_loop_over_inner_sequences(name):
    # The bias of its last projection has a gradient for empty sequences too.
    lengths = [[3, 1], [], [5, 2]] if name == "attention for outer queries" else LENGTHS
    LoopComparison(name).assert_equal(lengths)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["initial state", "running sum", "self-attention", "character CNN"])
def test_each_back_end_equals_the_loop(name, backend):
    with use_backend(backend):
        LoopComparison(name).assert_equal(LENGTHS)


def test_a_character_encoder_equals_numpy_whatever_else_is_in_the_minibatch():
    characters, words = S.input_variable(SIZE, nested=True, needs_gradient=True), S.input_variable(SIZE)
    encoded = layers.Fold(lambda h, x: C.tanh(0.5 * h + x), initial_state=0.25)(characters * words)
    model = layers.Recurrence(C.plus)(encoded)

    def run_loop(sentence, vectors):
        """Return the outputs, and the gradient of their sum."""
        finals, gradients = [], []
        for index, (word, vector) in enumerate(zip(sentence, vectors, strict=True)):
            states = [np.full(SIZE, 0.25)]
            for character in word:
                states.append(np.tanh(0.5 * states[-1] + character * vector))
            finals.append(states[-1])
            slopes = np.reshape([0.5 * (1 - state**2) for state in states[:0:-1]], (-1, SIZE))
            gradients.append(2 * (len(sentence) - index) * vector * slopes.cumprod(0)[::-1])
        return np.reshape(finals, (-1, SIZE)).cumsum(0), gradients

    @given(st.lists(st.lists(st.integers(0, 5), max_size=4), min_size=1, max_size=4))
    @example([[]])
    @example([[0], [0, 0]])
    @example([[5] * 4, [4] * 4, [5] * 4, [5] * 4])
    def check_minibatch(lengths):
        sentences, vectors = make_nested_data(lengths), make_outer_data(lengths)
        gradients, outputs = model.grad({characters: sentences, words: vectors}, [characters], [model.output])
        expected_outputs, expected_gradients = zip(*map(run_loop, sentences, vectors), strict=True)
        assert_nested_close(outputs, list(expected_outputs))
        assert_nested_close(gradients, list(expected_gradients))

    check_minibatch()


def test_empty_inner_sequences_give_initial_states_and_zeros():
    x, start = S.input_variable(1, nested=True), S.input_variable(1, needs_gradient=True)
    learned = C.parameter(1, 7)
    model = C.splice(
        layers.Fold(C.plus, initial_state=learned)(x),
        layers.Fold(C.plus, go_backwards=True, initial_state=5)(x),
        S.last(layers.RecurrenceFrom(C.plus)(start, x)),
        *(reduce(x) for reduce in (S.first, S.last, S.reduce_sum, S.reduce_max)),
    )
    gradients, outputs = model.grad({x: [[[], [-1, -2], []]], start: [[3, 4, 6]]}, [learned, start], [model.output])
    assert outputs[0].tolist() == [[7, 5, 3, 0, 0, 0, 0], [4, 2, 1, -1, -2, -3, -1], [7, 5, 6, 0, 0, 0, 0]]
    assert (gradients[learned].tolist(), gradients[start][0].tolist()) == ([3], [[1]] * 3)


def test_three_sequence_axes_reduce_one_at_a_time():
    x = C.input_variable(**Sequence[Sequence[Sequence[Tensor[()]]]])
    start = C.input_variable(())
    sums = S.reduce_sum(x)
    running = layers.RecurrenceFrom(C.plus)(start, x - S.reduce_max(sums))
    feeds = {x: [[[[1, 2], [3]], []], [[[], [4, 5]]]], start: [100, 200]}
    results = C.combine(running, sums, S.reduce_sum(S.reduce_sum(sums))).eval(feeds)
    assert [jax.tree.map(np.ndarray.tolist, result) for result in results.values()] == [
        [[[[98, 97], [100]], []], [[[], [195, 191]]]],
        [[[3, 3], []], [[0, 9]]],
        [6, 9],
    ]


def test_an_outer_sequence_continues_in_the_next_minibatch():
    x = S.input_variable((), nested=True)
    model = layers.Recurrence(C.plus)(layers.Fold(C.plus)(x) + S.first(x))
    assert model.eval(([[[1, 2], [3]], [[10]]], [True, True]))[0].ravel().tolist() == [4, 10]
    assert [each.ravel().tolist() for each in model.eval(([[[4]], [[1], [1]]], [False, True]))] == [[18], [2, 4]]


@pytest.mark.slow
def test_batch_normalization_and_means_count_the_inner_samples():
    x = S.input_variable(SIZE, nested=True, needs_gradient=True)
    data = make_nested_data(LENGTHS)
    rows = np.concatenate(jax.tree.leaves(data))
    model = layers.BatchNormalization()(x) + C.reduce_mean(x, C.Axis.all_axes())
    _, outputs = model.grad(data, outputs=[model.output])
    expected = (rows - rows.mean(0)) / rows.std(0) + rows.mean()
    assert_allclose(np.concatenate(jax.tree.leaves(outputs)), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_empty_sequences_keep_the_element_type(dtype):
    x = S.input_variable((), dtype, nested=True)
    (result,) = (S.reduce_max(x) + layers.Fold(C.plus, initial_state=3)(x)).eval([[[1, 2], []]])
    assert (result.dtype, result.ravel().tolist()) == (dtype, [8, 3])


@pytest.mark.slow
def test_a_crf_and_ctc_score_each_inner_sequence():
    x, labels = (S.input_variable(SIZE, nested=True, is_sparse=is_sparse) for is_sparse in (False, True))
    flat_x, flat_labels = S.input_variable(SIZE), S.input_variable(SIZE, is_sparse=True)
    path = layers.CRF(SIZE)(x)
    path.parameters[0].value = np.random.default_rng(0).normal(size=path.parameters[0].shape)
    losses = C.splice(layers.crf_loss(path, labels), C.ctc_loss(x, S.slice(labels, 0, 2), zero_infinity=True))
    data, ids = make_nested_data(LENGTHS), [[[1] * length for length in inner] for inner in LENGTHS]
    flat_losses = losses.clone("share", {x: flat_x, labels: flat_labels})
    expected = flat_losses.eval({flat_x: sum(data, []), flat_labels: sum(ids, [])})
    assert_allclose(np.concatenate(losses.eval({x: data, labels: ids})), expected, atol=1e-5)


@pytest.mark.slow
def test_a_decoder_attends_to_an_encoded_nested_source():
    source = S.input_variable(SIZE, sequence_axis=C.Axis("source"), nested=True)
    history = S.input_variable(5, is_sparse=True)
    states = layers.Recurrence(layers.RNNStep(4))(history)
    attended = layers.MultiHeadAttention(4, 1, cross=True)(states, layers.Fold(layers.GRU(3))(source))
    logits, data = layers.Dense(5)(9 * attended + states), make_nested_data([[2, 0, 3], [1]])
    tokens = C.decoding.Decoder(logits, history, start=0, max_length=4).greedy({source: data})
    forced = logits.eval({source: data, history: [[0, *each[:-1]] for each in tokens]})
    assert [each.argmax(1).tolist() for each in forced] == tokens


def test_each_inner_sequence_has_its_own_dropout_mask():
    x = S.input_variable(40, nested=True, needs_gradient=True)
    ((first, second),) = S.dropout(x, 0.5, seed=1).grad(np.ones((1, 2, 3, 40)))
    assert (first == first[0]).all() and (second == second[0]).all() and (first != second).any()


@pytest.mark.slow
@pytest.mark.parametrize("is_in_loop", [False, True])
def test_a_user_function_gets_nested_lists(is_in_loop):
    class Double(C.UserFunction):
        def infer_outputs(self):
            return [C.output_variable(self.inputs[0].shape, np.float32, self.inputs[0].dynamic_axes)]

        def forward(self, sentences, device=None, outputs_to_retain=None):
            return None, [[2 * word for word in sentence] for sentence in sentences]

        def backward(self, state, gradients):
            return self.forward(gradients)[1]

    def compute_gradient(double):
        x = S.input_variable(SIZE, nested=True, needs_gradient=True)
        model = layers.Recurrence(lambda h, x: double(h + x))(x) if is_in_loop else double(x)
        return C.sin(model).grad(make_nested_data(LENGTHS))

    assert_nested_close(compute_gradient(lambda x: C.user_function(Double([x]))), compute_gradient(lambda x: 2 * x))


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda x, words: C.forward_backward(C.labels_to_graph(x), x, 1), "ForwardBackward.*does not take nested"),
        (lambda x, words: C.edit_distance_error(x, words), "EditDistanceError.*does not take nested"),
        (lambda x, words: C.ctc_loss(x, words), "CTCLoss.*same outer axes"),
        (lambda x, words: S.scatter(words, x[0]), "Scatter.*same outer axes"),
        (lambda x, words: S.gather(x, words[0]), "Gather.*more dynamic axes"),
        (lambda x, words: S.gather(x, x[0], (0, 1)), "Where.*use sequence.first"),
        (lambda x, words: S.past_value(words, x), "PastValue.*initial state.*nesting"),
        (lambda x, words: S.past_value(x, S.slice(words, 1, 0)), "PastValue.*initial state.*nesting"),
        (lambda x, words: x + S.slice(words, 1, 0), "Plus.*different sequence axes"),
        (lambda x, words: C.to_sequence(x), "ToSequence.*no sequence axis"),
        (lambda x, words: C.to_sequence_like(S.last(words), x), "ToSequenceLike.*outer axes"),
        (lambda x, words: C.reduce_sum(x, C.Axis.default_batch_axis()), "cannot be reduced over the batch"),
        (lambda x, words: C.decoding.Decoder(x + 1, x).greedy(), "history must be .* is a nested sequence"),
    ],
)
def test_unsupported_uses_are_refused_by_name(create_model, message):
    x, words = S.input_variable(SIZE, nested=True), S.input_variable(SIZE)
    with pytest.raises((ValueError, RuntimeError), match=message):
        create_model(x, words).eval({x: make_nested_data(LENGTHS), words: make_outer_data(LENGTHS)})


def test_an_outer_loop_cannot_contain_an_inner_reduction():
    x, words, state = S.input_variable(SIZE, nested=True), S.input_variable(SIZE), C.placeholder(SIZE)
    result = S.reduce_sum(x * S.past_value(state)) + words
    with pytest.raises(RuntimeError, match="ReduceSum needs all steps at once"):
        result.replace_placeholders({state: result}).eval(
            {x: make_nested_data(LENGTHS), words: make_outer_data(LENGTHS)}
        )


def test_nested_types():
    type_ = SequenceOver[C.Axis("words")][Sequence[Tensor[3]]]
    x = S.input_variable(3, sequence_axis=C.Axis("words"), nested=True)
    assert str(x.type) == str(type_) == "SequenceOver[words][Sequence[Tensor[3]]]"
    assert C.input_variable(**type_).dynamic_axes == x.dynamic_axes
    assert S.last(x).dynamic_axes == (C.Axis.default_batch_axis(), C.Axis("words"))
    with pytest.raises(ValueError, match="at most 8 sequence axes, got 9"):
        C.input_variable(3, dynamic_axes=[C.Axis.default_dynamic_axis()] * 9)


def test_nested_inputs_with_their_own_inner_axes_may_differ_in_length():
    characters, pieces = S.input_variable((), nested=True), S.input_variable((), nested=C.Axis("pieces"))
    model = S.reduce_sum(characters) * S.reduce_sum(pieces)
    assert model.eval({characters: [[[1, 2], [3]]], pieces: [[[10], [1, 1, 2]]]})[0].tolist() == [30, 12]
    with pytest.raises(RuntimeError, match="different sequence axes"):
        characters + pieces


def test_lengths_that_differ_are_located():
    x, y, words = (S.input_variable((), nested=name != "words", name=name) for name in ("x", "y", "words"))
    with pytest.raises(ValueError, match=r"sequence 1 has 2 steps in Input\('x'.* but 1 in Input\('words'"):
        (x + words).eval({x: [[[1]], [[1], [2]]], words: [[1], [1]]})
    with pytest.raises(ValueError, match=r"sequence \[1\]\[0\] has 1 steps in .* but 2 in .*nested=Axis"):
        (x + y).eval({x: [[[1]], [[1], [2]]], y: [[[1]], [[1, 1], [2]]]})
