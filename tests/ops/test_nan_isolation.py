"""NaN and infinity stay in their own sample, sequence, convolution group and table row."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from cntk import layers
from cntk import sequence as S
from tests.support import ragged, use_backend

# The first row has an unused pair, whose index is 0.
UNEVEN_ROWS = scipy.sparse.csr_matrix(np.float32([[0, 1, 0, 0, 0], [0, 1, 1, 0, 0]]))
SPARSE_CONSUMERS = {
    "times": C.times,
    "times_transpose": lambda x, table: C.times_transpose(x, C.swapaxes(table)),
    "sparse right operand": lambda x, table: C.times_transpose(C.swapaxes(table), x),
    "element_times": lambda x, table: C.reduce_sum(x * C.swapaxes(table), axis=-1),
}


@pytest.mark.parametrize("name", SPARSE_CONSUMERS)
@pytest.mark.parametrize("special_value", [-np.inf, np.nan])
def test_unreferenced_table_row_does_not_affect_sparse_product(name, special_value):
    table = np.ones((5, 2), np.float32)
    table[0] = special_value
    model = SPARSE_CONSUMERS[name](C.input_variable(5, is_sparse=True), C.parameter(init=table))
    assert model.eval(UNEVEN_ROWS).reshape(2, 2).tolist() == [[1, 1], [2, 2]]


def test_nan_cotangent_reaches_only_the_table_rows_of_its_sample():
    x, scale, table = C.input_variable(5, is_sparse=True), C.input_variable(()), C.parameter((5, 2))
    gradient = (C.times(x, table) * scale).grad({x: UNEVEN_ROWS, scale: [np.nan, 1]}, [table])
    assert_array_equal(gradient[:, 0], [0, np.nan, 1, 0, 0])


def test_a_sparse_value_of_zero_keeps_its_gradient():
    scale, table = C.parameter((), init=0), np.float32([[np.inf], [3]])
    assert C.times(C.input_variable(2, is_sparse=True) * scale, table).grad([1], [scale]) == 3


@pytest.mark.parametrize("is_sparse", [False, True])
def test_cross_entropy_ignores_a_class_whose_logit_is_minus_infinity(is_sparse):
    logits, labels = C.input_variable(5, needs_gradient=True), C.input_variable(5, is_sparse=is_sparse)
    loss = C.cross_entropy_with_softmax(logits, labels)
    feed = {logits: [[-np.inf, 0, 0, 0, 0]] * 2, labels: UNEVEN_ROWS if is_sparse else UNEVEN_ROWS.toarray()}
    gradient, value = loss.grad(feed, [logits], [loss.output])
    assert_allclose(value.ravel(), [np.log(4), 2 * np.log(4)], rtol=1e-6)
    assert_allclose(gradient[0], [0, -0.75, 0.25, 0.25, 0.25], atol=1e-6)


@pytest.mark.parametrize(("groups", "dtype"), [(2, np.float32), (4, np.float32), (4, np.float64)])
def test_nan_stays_in_its_convolution_group(groups, dtype):
    x, kernel = C.input_variable((4, 6, 6), dtype, True), C.parameter((4, 4 // groups, 3, 3), 1, dtype)
    output = C.square(C.convolution(kernel, x, auto_padding=[False, True, True], groups=groups))
    images = np.random.default_rng(0).normal(size=(2, 4, 6, 6))
    expected_gradients, expected = output.grad({x: images}, [x, kernel], [output.output])
    images[0, 0] = np.nan
    gradients, actual = output.grad({x: images}, [x, kernel], [output.output])
    expected[0, : 4 // groups] = expected_gradients[x][0, : 4 // groups] = np.nan
    expected_gradients[kernel][: 4 // groups] = np.nan
    assert_array_equal(actual, expected)
    np.testing.assert_equal(gradients, expected_gradients)


SIZE = 16


def create_affine_recurrence():
    gate = layers.Dense(SIZE, C.sigmoid)
    return layers.Recurrence(lambda state, x: gate(x) * state + x)


def create_additive_attention():
    attend, cell = layers.AttentionModel(SIZE), layers.RNNStep(SIZE)
    return lambda memory: layers.Recurrence(lambda state, x: cell(state, x + attend(memory, state)))(memory)


def create_image_layers():
    convolve = layers.Convolution2D(3, 64, C.relu, pad=True)
    stack = [convolve, layers.Convolution2D(3, 32, pad=True, groups=2), layers.MaxPooling((2, 2)), layers.Dense(SIZE)]
    return layers.Sequential([lambda x: C.reshape(x, (1, 4, 4)), *stack])


#: Each creates a function from a sequence of SIZE elements to another.
LAYER_FACTORIES = [
    lambda: layers.Sequential([layers.Dense(1024, C.relu), layers.Dense(SIZE)]),
    lambda: layers.Recurrence(layers.LSTM(SIZE)),
    lambda: layers.Recurrence(layers.GRU(SIZE), go_backwards=True),
    create_affine_recurrence,
    create_additive_attention,
    create_image_layers,
    lambda: layers.MultiHeadAttention(SIZE, 2),
    lambda: layers.TransformerBlock(SIZE, 2, causal=True),
    lambda: layers.Convolution(3, SIZE, sequential=True, pad=True),
    lambda: layers.SequentialConvolution(3, SIZE, strides=2, pad=True),
    lambda: lambda x: S.softmax(x) + S.reduce_max(x) * S.reduce_sum(x),
    lambda: lambda x: S.past_value(x, time_step=2) * S.future_value(x, 1),
]
SEED_COUNT = 4


def create_random_model(seed):
    """The seeds partition the layers, so that each layer is in one model."""
    indices = np.random.default_rng(0).permutation(len(LAYER_FACTORIES))[seed::SEED_COUNT]
    model = S.input_variable(SIZE, needs_gradient=True)
    for index in indices:
        model = LAYER_FACTORIES[index]()(model)
    return C.square(model)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, SEED_COUNT))])
def test_nan_in_one_sequence_changes_no_other(backend, seed):
    model, rng = create_random_model(seed), np.random.default_rng(seed)
    with use_backend(backend):
        model.grad(ragged([20] * 6, SIZE), outputs=[model.output])
        for trial in range(12):
            lengths = rng.integers(1, 21, 6)
            lengths[trial % 6] *= trial < 6
            sequences = ragged(lengths, SIZE, trial)
            expected = model.grad(sequences, outputs=[model.output])
            # Padding rows are copies of the first row, so its sequence is tried most often.
            poisoned_index = rng.choice(np.flatnonzero(lengths)) if trial % 2 else np.argmax(lengths > 0)
            sequences[poisoned_index][:: rng.integers(1, 9)] = rng.choice([np.nan, np.inf, -np.inf])
            for actual_part, expected_part in zip(model.grad(sequences, outputs=[model.output]), expected, strict=True):
                for index in set(range(6)) - {poisoned_index}:
                    assert np.isfinite(actual_part[index]).all()
                    assert_allclose(actual_part[index], expected_part[index], rtol=1e-4, atol=1e-5)


def test_nan_does_not_propagate_between_sequences_in_xla_attention():
    """float64 selects the XLA lowering, as CNTK_LAYERS_KERNELS=0 does."""
    with C.default_options(dtype=np.float64):
        model = layers.MultiHeadAttention(4, 2)(C.sequence.input_variable(4))
    sequences = [np.full((1, 4), np.nan), np.ones((20, 4))] + [np.ones((1, 4))] * 30
    assert all(np.isfinite(output).all() for output in model.eval(sequences)[1:])
