"""Models for the tests of the loop kernel."""

import numpy as np

import cntk_layers as C
from cntk_layers.backends.gpu.backend import GpuBackend
from cntk_layers.kernels.gpu.target import GpuTarget, get_device_target
from cntk_layers.kernels.rows.translation import UnsupportedError
from cntk_layers.layers import CRF, GRU, LSTM, Dense, LayerNormalization, Recurrence, RecurrenceFrom, RNNStep
from tests.support import ragged

try:
    TARGET = get_device_target()
except UnsupportedError:
    TARGET = GpuTarget(is_interpreted=True)
KERNEL_BACKEND = GpuBackend(uses_kernels=True, target=TARGET)

INPUT_SIZE = 5
# The interpreter takes a large part of a second for each time step of each group of 8 sequences.
LENGTHS = [2, 3, 1] if TARGET.is_interpreted else [2, 37, 1, 12] * 9
TWO_GROUPS = [1, 2, 1, 4, 1, 1, 3, 1, 2, 2]


def make_normalized_lstm(size):
    project_input, project_state = Dense(4 * size), Dense(4 * size, bias=False)
    normalize_gates, normalize_cell = LayerNormalization(), LayerNormalization()

    def run_step(h, c, x):
        gates = project_input(x) + normalize_gates(project_state(h))
        input_gate, forget_gate, candidate, output_gate = (gates[n * size : (n + 1) * size] for n in range(4))
        c = C.sigmoid(forget_gate) * c + C.sigmoid(input_gate) * C.tanh(candidate)
        return C.sigmoid(output_gate) * C.tanh(normalize_cell(c)), c

    return run_step


def make_elementwise_cell(size):
    project_input, scale = Dense(size), C.parameter(size, init=C.uniform(1))
    return lambda h, x: C.tanh(scale * h + project_input(x))


def make_rotating_cell(size):
    cell = RNNStep(size)
    return lambda h, x: cell(h, x) + C.splice(h[size - 1], h[5 : size - 1], h[:5])


def make_softmax_cell(size):
    project_input = Dense(size)
    return lambda h, x: C.softmax(C.splice(h[200:], h[:200]) * size + project_input(x))


def make_random_cell(size, seed):
    """Each operation takes random earlier values, and the new state depends on all of them."""
    rng = np.random.default_rng(seed)
    split = int(rng.integers(1, size))
    operations = [
        lambda x, y: C.sigmoid(x) * y,
        lambda x, y: C.softplus(x) - C.elu(y),
        lambda x, y: C.element_select(C.greater(x, 0.1), x, C.sin(y)),
        lambda x, y: C.softmax(x) + C.reduce_max(y),
        lambda x, y: C.splice(x[split:], y[:split]),
        lambda x, y: x * y[split] + C.reduce_mean(x),
        lambda x, y: Dense(size, input_rank=1)(C.splice(x, y)),
        lambda x, y: Dense(size)(Dense(size + 9, C.relu)(x)) + y,
        lambda x, y: C.gelu(x) * C.parameter(size, init=C.uniform(1)) + y,
    ]
    choices = [(operations[n], rng.integers(count + 2, size=2)) for count, n in enumerate(rng.permutation(9)[:4])]

    def run_step(h, x):
        values = [C.reconcile_dynamic_axes(h, x) + C.constant(0.2, size), Dense(size)(x)]
        for operation, indices in choices:
            values.append(operation(*(values[index] for index in indices)))
        return C.tanh(sum(values[1:], values[0]) / 3)

    return run_step


def build_recurrence(cell, go_backwards=False, lengths=LENGTHS):
    """Return a model whose gradient differs from row to row, and its feeds."""
    x = C.sequence.input_variable(INPUT_SIZE, needs_gradient=True)
    model = C.sin(Recurrence(cell, go_backwards, initial_state=0.1)(x) + C.reduce_sum(x))
    return model, {x: ragged(lengths, INPUT_SIZE)}


def build_recurrence_from_encoder():
    """The initial state and a context have one value for each sequence."""
    x = C.sequence.input_variable(INPUT_SIZE, needs_gradient=True)
    initial, context = Dense(12)(C.sequence.last(x)), Dense(12)(C.sequence.first(x))
    cell = RNNStep(12)
    states = RecurrenceFrom(lambda h, item: cell(h, item) * C.sequence.broadcast_as(context, item))(initial, x)
    return C.sin(states), {x: ragged(LENGTHS, INPUT_SIZE)}


def build_crf(tag_count=9):
    x, labels = C.sequence.input_variable(tag_count, needs_gradient=True), C.sequence.input_variable(())
    rng = np.random.default_rng(0)
    feeds = {x: ragged(LENGTHS, tag_count), labels: [np.float32(rng.integers(tag_count, size=n)) for n in LENGTHS]}
    path = CRF(tag_count, init=C.normal(1))(x)
    best_score = C.sequence.reduce_sum(C.reduce_sum(path * x))
    return C.layers.crf_log_likelihood(path, labels) + best_score, feeds


def build_ctc(label_count):
    x = C.sequence.input_variable(INPUT_SIZE, needs_gradient=True)
    labels = C.sequence.input_variable(INPUT_SIZE, sequence_axis=C.Axis("labels"))
    label_ids = [[1, 1], [2], [0, 3, 2], np.arange(label_count) % 4]
    frame_counts = [4, 1, 5, label_count + 2]
    feeds = {x: ragged(frame_counts, INPUT_SIZE), labels: [np.eye(INPUT_SIZE, dtype="f")[ids] for ids in label_ids]}
    return C.forward_backward(C.labels_to_graph(labels), x, INPUT_SIZE - 1), feeds


#: A thread block takes 64 units. At the tests' full precision, the weights of 70 units are already streamed.
MODELS = {
    "elementwise": lambda: build_recurrence(make_elementwise_cell(70), lengths=TWO_GROUPS),
    "lstm": lambda: build_recurrence(LSTM(20), lengths=TWO_GROUPS),
    "lstm_cluster_backwards": lambda: build_recurrence(LSTM(70), True),
    "lstm_projected": lambda: build_recurrence(LSTM(9, 14, use_peepholes=True)),
    "gru_cluster": lambda: build_recurrence(GRU(70)),
    "gru_backwards": lambda: build_recurrence(GRU(20), True, TWO_GROUPS),
    "normalized_lstm_cluster": lambda: build_recurrence(make_normalized_lstm(70)),
    "normalized_lstm_backwards": lambda: build_recurrence(make_normalized_lstm(20), True),
    "shift_across_cluster": lambda: build_recurrence(make_rotating_cell(70)),
    "wide_without_matmul": lambda: build_recurrence(make_softmax_cell(520), lengths=[2]),
    "sequence_inputs": build_recurrence_from_encoder,
    "crf": build_crf,
    "ctc": lambda: build_ctc(2),
    **{
        f"random_{seed}": lambda seed=seed, size=size: build_recurrence(make_random_cell(size, seed), bool(seed % 2))
        for seed, size in enumerate([11, 70, 3, 30])
    },
}
#: These would take the interpreter minutes.
LARGE_MODELS = {
    "lstm_128": lambda: build_recurrence(LSTM(128)),
    "lstm_300": lambda: build_recurrence(LSTM(300), True),
    "lstm_512": lambda: build_recurrence(LSTM(512)),
    "gru_512": lambda: build_recurrence(GRU(512)),
    "normalized_lstm_512": lambda: build_recurrence(make_normalized_lstm(512)),
    "crf_21": lambda: build_crf(21),
    "ctc_100": lambda: build_ctc(100),
    "ctc_200": lambda: build_ctc(200),
}
