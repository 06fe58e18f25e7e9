"""Every op continues a sequence from the previous minibatch exactly, or refuses by name."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk as C
from cntk import layers
from cntk import sequence as S
from cntk_layers.compiler.ir.graph import FlatGraph
from cntk_layers.graph.function import apply
from cntk_layers.graph.op import OPS, RowClass
from cntk_layers.ops.onnx import dynamic_sizes
from tests.support import assert_sequences_close, ragged, use_backend


def is_positive(x):
    return C.greater(x[0], 0)


def accumulate(x):
    return layers.Recurrence(C.plus)(x)


def read_length(op):
    sources = {"expression": "a", "symbols": ("a",), "source_axes": (dynamic_sizes.SOURCE_SEQUENCE_AXIS,)}
    return lambda x: apply(op, x, new_data_type=np.float32, **sources)


EXACT = {
    "past_value": lambda x: S.past_value(x, 0.5, time_step=3),
    "is_first and positions": lambda x: x * S.is_first(x) + S.positions(x),
    "recurrence": layers.Recurrence(layers.LSTM(3)),
    "fold": layers.Fold(layers.GRU(3)),
    "rnnstack": lambda x: C.optimized_rnnstack(x, C.parameter((-1, 2), C.glorot_uniform()), 2, 1),
    "gather": lambda x: accumulate(S.gather(x, is_positive(x))),
    "gather by a stateful condition": lambda x: S.gather(x, is_positive(accumulate(x))),
    "scatter": lambda x: S.scatter(accumulate(S.gather(x, flags := is_positive(x))), flags),
    "strided convolution": layers.SequentialConvolution(3, 2, strides=2) >> layers.Recurrence(C.plus),
    "convolution that skips steps": layers.SequentialConvolution(2, 2, strides=4),
    "stacked convolutions": layers.SequentialConvolution(2, 2, dilation=3) >> layers.SequentialConvolution(1, 2),
}
#: Each model, and the op that its error names.
REFUSED = [
    (S.future_value, "FutureValue"),
    (S.is_last, "IsLast"),
    (layers.Bidirectional(layers.GRU(2)), "FutureValue"),
    (lambda x: S.past_value(x, x), "PastValue"),
    (S.first, "First"),
    (lambda x: x - S.last(x), "Last"),
    (S.reduce_sum, "ReduceSum"),
    (S.reduce_max, "ReduceMax"),
    (S.softmax, "Softmax"),
    (S.reverse, "Reverse"),
    (lambda x: S.slice(x, 1, 0), "Slice"),
    (lambda x: S.slice(x, 0, -1), "Slice"),
    (lambda x: S.slice(x, -2, 0), "Slice"),
    (lambda x: S.where(is_positive(x)), "Where"),
    (lambda x: S.gather(x, C.sigmoid(x[0])), "Gather"),
    (lambda x: S.unpack(x, 0), "Unpack"),
    (lambda x: C.to_sequence_like(C.reconcile_dynamic_axes(np.ones(9), S.last(x)), x), "Last|ToSequenceLike"),
    (layers.MultiHeadAttention(2, 1, causal=True), "MultiHeadAttention"),
    (lambda x: layers.AttentionModel(2)(x, x), "Unpack"),
    (layers.SequentialConvolution(3, 2, pad=True, name="padded"), "Convolution 'padded'"),
    (layers.Convolution(3, 2, sequential=True, name="centered"), "Convolution 'centered'"),
    (lambda x: C.forward_backward(C.labels_to_graph(x), x, 1), "ForwardBackward"),
    (lambda x: C.ctc_loss(x, 1 + 0 * x[0]), "CTCLoss"),
    (layers.CRF(2), "CRF"),
    (lambda x: C.edit_distance_error(x, x), "EditDistanceError"),
    (lambda x: C.ndcg_at_1(x[0], x[0], x[1]), "NDCG"),
    (lambda x: C.lambda_rank(x[0], x[0], x[1]), "LambdaRank"),
    (lambda x: apply(dynamic_sizes.PAD_SEQUENCE, x, padding_value=0.0), "OnnxPadSequence"),
    (lambda x: apply(dynamic_sizes.UNPAD_SEQUENCE, C.reconcile_dynamic_axes(np.ones(9), S.last(x)), x), "Last|Unpad"),
    (read_length(dynamic_sizes.SIZE), "OnnxSize"),
    (read_length(dynamic_sizes.RANGE), "OnnxRange"),
    (read_length(dynamic_sizes.SEQUENCE_RANGE), "OnnxSequenceRange"),
]
#: These take no sequence, treat steps as samples of the minibatch, or run the user's code.
UNORDERED = """Assign BatchNormalization CosDistanceWithNegativeSamples EyeLikeOp NativeUserFunction OnnxItemIndex
OnnxToBatchLike PackedBinaryConvolution ReduceRows ToBatchAxis ToSequenceOp UnpackBatchAxis UserFunction""".split()


def evaluate_in_chunks(model, sequences, seed):
    """Cut each sequence at random steps. Only its last chunk is never empty."""
    rng = np.random.default_rng(seed)
    chunks = [np.split(steps, np.sort(rng.integers(len(steps), size=4))) for steps in sequences]
    results = [
        model.eval({model.arguments[0]: (list(parts), [index == 0] * len(parts))})
        for index, parts in enumerate(zip(*chunks, strict=True))
    ]
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def assert_continues_exactly(create_model):
    model, sequences = create_model(S.input_variable(2)), ragged([14, 9, 6], 2)
    expected = model.eval(sequences)
    if not model.output.has_sequence_axis():
        model.eval(([steps[:4] for steps in sequences], [True] * 3))
        assert_allclose(model.eval(([steps[4:] for steps in sequences], [False] * 3)), expected, atol=1e-5)
        return
    for seed in range(8):
        assert_sequences_close(evaluate_in_chunks(model, sequences, seed), expected)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "strided convolution" else pytest.mark.slow) for name in EXACT]
)
def test_random_chunks_give_the_result_of_the_whole(name):
    assert_continues_exactly(EXACT[name])


@pytest.mark.slow
def test_recurrences_continue_on_each_back_end(backend):
    with use_backend(backend):
        assert_continues_exactly(lambda x: accumulate(EXACT["recurrence"](x)))


@pytest.mark.parametrize(("create_model", "op_name"), REFUSED, ids=[op_name for _, op_name in REFUSED])
def test_other_ops_refuse_by_name(create_model, op_name):
    x = S.input_variable(2)
    with pytest.raises(RuntimeError, match=f"({op_name}).*sequence 1 continues"):
        create_model(x).eval({x: (ragged([4, 4], 2), [True, False])})


def test_the_cases_cover_every_op_that_crosses_rows():
    models = [create(S.input_variable(2)) for create in (*EXACT.values(), *(create for create, _ in REFUSED))]
    covered = {each.op.name for model in models for each in FlatGraph(model.outputs).producer.values()}
    crossing = {name for name, op in OPS.items() if op.rows in (RowClass.ACROSS, RowClass.DELAY) and not op.expand}
    assert crossing - covered == {*UNORDERED, "FusedAttention"}


def test_sequential_convolution_continues_across_chunks():
    x = C.sequence.input_variable(2)
    model = layers.SequentialConvolution(3, 4)(x)
    frames = np.random.default_rng(0).normal(size=(10, 2)).astype(np.float32)
    expected = model.eval([frames])[0]
    chunks = [model.eval({x: ([frames[start : start + 5]], [start == 0])})[0] for start in (0, 5)]
    np.testing.assert_allclose(np.concatenate(chunks), expected, atol=1e-5)


@pytest.mark.slow
def test_continued_queries_attend_to_a_whole_memory():
    x, memory = S.input_variable(2), S.input_variable(2, sequence_axis=C.Axis("memory"))
    model = layers.MultiHeadAttention(2, 1, cross=True)(accumulate(x), memory)
    queries, keys = ragged([6, 3], 2)
    chunks = [model.eval({x: ([queries[start : start + 3]], [start == 0]), memory: [keys]})[0] for start in (0, 3)]
    assert_allclose(np.concatenate(chunks), model.eval({x: [queries], memory: [keys]})[0], atol=1e-5)


@pytest.mark.slow
def test_a_checkpoint_holds_the_steps_that_a_convolution_carries(tmp_path):
    x, (frames,) = S.input_variable(2), ragged([12], 2)
    model = layers.SequentialConvolution(3, 1, strides=2)(x)
    trainers = [C.Trainer(model, C.square(model), C.sgd(model.parameters, 0.1)) for _ in range(2)]
    trainers[0].train_minibatch({x: ([frames[:5]], [True])})
    trainers[0].save_checkpoint(tmp_path / "model")
    trainers[0].train_minibatch({x: ([frames[5:]], [False])})
    trainers[1].restore_from_checkpoint(tmp_path / "model")
    trainers[1].train_minibatch({x: ([frames[5:]], [False])})
    assert trainers[1].previous_minibatch_loss_average == trainers[0].previous_minibatch_loss_average
    assert trainers[1].previous_minibatch_sample_count == 3
