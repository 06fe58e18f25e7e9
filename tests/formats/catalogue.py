"""Models that build both here and in CNTK 2.7, so this file keeps to Python 3.6."""

import zlib

import numpy as np
import scipy.sparse

import cntk as C

L, S = C.layers, C.sequence
LENGTHS = (5, 3, 4)
MODELS = {}


def model(build):
    MODELS[build.__name__] = build
    return build


def static(shape, name="x", **options):
    return C.input_variable(shape, name=name, **options)


def steps(shape, name="x", **options):
    return S.input_variable(shape, name=name, **options)


def weights(*shape, name="w"):
    return C.parameter(shape, C.uniform(0.5), name=name)


def randomize_values(function):
    """Leave no parameter or statistic at an initial value that would hide a mistake."""
    rng = np.random.RandomState(0)
    for parameter in function.parameters:
        parameter.value = np.asarray(rng.uniform(-0.5, 0.5, parameter.shape), parameter.dtype)
    for constant in function.constants:
        if constant.name.startswith("aggregate"):
            constant.value = np.asarray(rng.uniform(0.5, 1, constant.shape), constant.dtype)


def build(name):
    function = MODELS[name]()
    function = C.combine(function) if isinstance(function, list) else function
    randomize_values(function)
    return function


def feed(variable):
    """Data that depends only on an input's name and type. Some names ask for a kind of data."""
    rng = np.random.RandomState(zlib.crc32(variable.name.encode()))
    shape = tuple(5 if size < 0 else size for size in variable.shape)

    def rows(count):
        full = (count,) + shape
        if variable.is_sparse or variable.name == "label":
            data = np.eye(shape[-1])[rng.randint(shape[-1], size=full[:-1])]
        elif variable.name == "flag":
            data = (np.arange(count) % 2 == 0).reshape(full)
        elif variable.name == "index":
            data = rng.randint(1, 3, full)
        elif variable.name == "gain":
            data = np.arange(count, 0, -1).reshape(full)
        elif variable.name == "length":
            data = np.array(LENGTHS)
        elif variable.name == "region":
            data = np.zeros(full) + [0, 1, 4, 3]
        else:
            data = rng.uniform(0.1, 0.9, full) if variable.name == "positive" else rng.standard_normal(full)
        data = data.astype(variable.dtype)
        return scipy.sparse.csr_matrix(data) if variable.is_sparse else data

    if len(variable.dynamic_axes) < 2:
        return rows(len(LENGTHS))
    return [rows(n) for n in (LENGTHS if variable.dynamic_axes[1].name != "other" else (2, 6, 3))]


def evaluate(function):
    """Each output as nested lists."""
    results = function.eval({argument: feed(argument) for argument in function.arguments})
    results = [results[output] for output in function.outputs] if len(function.outputs) > 1 else [results]
    return [[part.tolist() for part in result] if isinstance(result, list) else result.tolist() for result in results]


def names(function):
    named = C.logging.depth_first_search(function, lambda item: isinstance(item, C.Function) and item.name)
    return {
        "arguments": [[v.name, list(v.shape), len(v.dynamic_axes), v.is_sparse] for v in function.arguments],
        "outputs": [[v.name, list(v.shape), len(v.dynamic_axes)] for v in function.outputs],
        "parameters": [[v.name, list(v.shape)] for v in function.parameters],
        "nodes": sorted(node.name for node in named),
    }


def assert_equal_outputs(actual, expected):
    assert len(actual) == len(expected)
    for index, (one, other) in enumerate(zip(actual, expected)):  # noqa: B905
        pairs = zip(one, other) if isinstance(other, list) and len(one) == len(other) else [(one, other)]  # noqa: B905
        for a, b in pairs:
            assert np.shape(a) == np.shape(b), f"output {index} has shape {np.shape(a)}, not {np.shape(b)}"
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, err_msg=f"output {index}")


@model
def perceptron():
    layers = [L.Dense(5, C.relu, name="hidden"), L.Dropout(0.5, name="drop"), L.Activation(C.tanh), L.Label("top")]
    return L.Sequential([*layers, L.Dense((2, 3), name="out")])(static(4))


@model
def double_precision():
    with C.default_options(dtype=np.float64):
        return C.softmax(L.Dense(3, C.sigmoid)(static(4, dtype=np.float64)) * 0.1, axis=0, name="p")


@model
def residual():
    clique = L.SequentialClique([L.Dense(4), L.Dense(4, C.softplus)])
    return L.Sequential([L.ResNetBlock(L.Dense(4, C.elu)), L.LayerNormalization(), L.Stabilizer(), clique])(static(4))


@model
def shared_layer():
    encode = L.Dense(3, C.tanh, name="encode")
    return C.cosine_distance(encode(static(4, "left")), encode(static(4, "right")), name="similarity")


@model
def several_outputs():
    scores, label = L.Dense(3, name="scores")(static(4)), static(3, "label")
    loss = C.cross_entropy_with_softmax(scores, label, name="loss")
    return [scores, loss, C.classification_error(scores, label, name="error")]


@model
def tagger():
    layers = [L.Embedding(3, name="embed"), L.Recurrence(L.LSTM(4), name="lstm"), L.Dense(5, name="classify")]
    scores, label = L.Sequential(layers)(steps(7, is_sparse=True)), steps(5, "label", is_sparse=True)
    return [scores, C.cross_entropy_with_softmax(scores, label), C.classification_error(scores, label)]


@model
def lstm_with_all_options():
    cell = L.LSTM(3, cell_shape=4, use_peepholes=True, enable_self_stabilization=True)
    return L.Recurrence(cell, initial_state=0.1, return_full_state=True)(steps(2))


@model
def bidirectional_gru():
    x = steps(2)
    return C.splice(L.Recurrence(L.GRU(3))(x), L.Recurrence(L.GRU(2), go_backwards=True)(x), name="both")


@model
def stacked_rnn():
    return L.Sequential([L.For(range(2), lambda: L.Recurrence(L.RNNStep(3))), S.last, L.Dense(2)])(steps(2))


@model
def folds():
    x = steps(3)
    return [L.Fold(L.GRU(2), name="summary")(x), L.Fold(C.element_max, go_backwards=True)(x), L.Recurrence(C.plus)(x)]


@model
def encoder_decoder():
    state = L.Fold(L.LSTM(3), return_full_state=True)(steps(2))
    return L.RecurrenceFrom(L.LSTM(3))(*state.outputs, steps(4, "y", sequence_axis=C.Axis("other")))


def _attending(**options):
    encode, attend, cell = L.Recurrence(L.GRU(3)), L.AttentionModel(4, name="attend", **options), L.GRU(3)

    @C.Function
    def decode(history, source):
        encoded = encode(source)

        @C.Function
        def step(state, y):
            return cell(state, C.splice(y, C.reshape(attend(encoded.output, state), (3,))))

        return L.Recurrence(step)(history)

    return decode(steps(2, "y", sequence_axis=C.Axis("other")), steps(2))


@model
def attention():
    return _attending()


@model
def windowed_attention():
    return _attending(attention_span=6, attention_axis=-3)


@model
def unfolding():
    return L.UnfoldFrom(L.Dense(3, C.tanh), length_increase=1.5)(C.constant(0.5, 3), steps(2))


@model
def handwritten_loop():
    x, state = steps(3), L.ForwardDeclaration()
    new_state = C.tanh(x + C.times(S.past_value(state, time_step=2), weights(3, 3)), name="state")
    state.resolve_to(new_state)
    return new_state


@model
def delays():
    x, start = steps(2), static(2, "start")
    window = L.PastValueWindow(3, axis=-2)(x)
    return [L.Delay(2)(x), S.future_value(x, start), S.is_first(x), S.is_last(x), *window.outputs]


@model
def sequence_slices():
    x = steps(2)
    ranges = [(1, 3), (1, 0), (-2, 0), (0, 2), (0, -1), (1, -1), (1, 2), (-3, -1), (-2, -1)]
    return [S.first(x, name="first"), S.last(x, name="last")] + [S.slice(x, *bounds) for bounds in ranges]


@model
def sequence_reductions():
    x = steps((2, 3))
    total = S.reduce_sum(x, name="total")
    return [total, S.reduce_max(x), S.softmax(x), x - S.broadcast_as(total, x), x * total]


@model
def sequence_selection():
    x, flag = steps(2), steps(1, "flag")
    picked = S.gather(x, flag, name="picked")
    return [picked, S.scatter(picked * 2, flag), S.where(flag)]


@model
def axis_conversions():
    x, table, lengths = steps(2), static((5, 2), "table"), static((), "length")
    unpacked = S.unpack(x, -1, name="padded")
    sequences = [C.to_sequence(table), C.to_sequence(table, lengths, "cut"), C.to_sequence_like(table, x)]
    return [*unpacked.outputs, *sequences, C.unpack_batch(table)]


@model
def summed_product():
    return C.times(steps(3), steps((3, 2), "y"), 1, C.TIMES_REDUCE_SEQUENCE_AXIS_WITHOUT_INFERRED_INPUT_RANK)


@model
def convolutional():
    return L.Sequential(
        [
            L.Convolution2D(3, 4, pad=True, strides=2, activation=C.relu, name="conv"),
            L.BatchNormalization(map_rank=1, name="norm"),
            L.MaxPooling((3, 3), 2, pad=True),
            L.Convolution((1, 2), 2, bias=False),
            L.AveragePooling((2, 1)),
            L.BatchNormalization(),
            L.Dense(2),
        ]
    )(static((3, 8, 8)))


@model
def convolution_ranks():
    flat = L.Convolution((2, 2), 2, reduction_rank=0, pad=(True, False))(static((3, 4), "gray"))
    return [L.Convolution1D(3, 2, pad=True)(static((2, 5))), L.Convolution3D(2, 2)(static((1, 3, 3, 3), "y")), flat]


@model
def convolution_ops():
    x, sides = static((4, 5, 5)), [False, True, True]
    return [
        C.convolution(weights(2, 4, 3, 3), x, strides=(4, 2, 2)),
        C.convolution(weights(6, 2, 3, 3), x, auto_padding=sides, groups=2),
        C.convolution(weights(2, 3, 3), static((4, 4), "gray"), reduction_rank=0),
    ]


@model
def transposed_convolutions():
    x = static((2, 3, 3))
    sized = L.ConvolutionTranspose2D(3, 2, strides=2, pad=True, output_shape=(6, 6))
    return [
        L.ConvolutionTranspose((2, 2), 3, strides=2)(x),
        sized(x),
        L.ConvolutionTranspose1D(2, 1)(static((2, 3), "y")),
    ]


@model
def sequential_convolutions():
    x = steps((2, 4))
    strided = L.SequentialConvolution((3, 2), 2, strides=(2, 1), pad=True, name="strided")
    flat = L.SequentialConvolution(2, 3)
    return [strided(x), flat(steps(2, "y")), L.Convolution((3, 2), 2, sequential=True, pad=True)(x)]


@model
def poolings():
    x = static((2, 6, 6))
    pooled = L.MaxPooling((2, 2), 2)(x)
    return [
        L.MaxUnpooling((2, 2), 2)(pooled, x),
        L.GlobalAveragePooling()(x),
        L.GlobalMaxPooling()(x),
        C.pooling(x, C.AVG_POOLING, (3, 3), (2, 2), [True], include_pad=True),
        C.pooling(x, C.MAX_POOLING, (3, 3), (2, 2), ceil_out_dim=True),
        C.roipooling(x, static((1, 4), "region"), C.MAX_POOLING, (2, 1), 1.0),
    ]


@model
def image_ops():
    x = static((4, 4, 4))
    return [
        C.local_response_normalization(x, 1, 1.0, 0.1, 0.75),
        C.mean_variance_normalization(x),
        C.image_scaler(x, 2.0, [1.0, 2.0, 3.0, 4.0]),
        C.depth_to_space(x, 2),
        C.space_to_depth(x, 2),
        C.crop_manual(x, x[:, :2, :3], 1, 2),
    ]


@model
def free_dimensions():
    maps = L.Convolution2D(3, 2, pad=True)(static((2, C.FreeDimension, C.FreeDimension)))
    return [maps, C.reduce_mean(maps, [1, 2])]


@model
def elementwise():
    p = static(3, "positive")
    unary = (
        "negate abs floor ceil round exp log sqrt square reciprocal sin cos tan asin acos atan sinh cosh asinh atanh"
    )
    others = "alias stop_gradient zeros_like ones_like element_not"
    return [getattr(C, name)(p, name=name) for name in (unary + " " + others).split()]


@model
def activations():
    x = static(3)
    plain = [getattr(C, name)(x) for name in "sigmoid tanh relu elu selu leaky_relu softplus softsign".split()]
    return plain + [C.elu(x, 0.5), C.param_relu(weights(3), x), C.softplus(x, 2), C.hard_sigmoid(x, 0.2, 0.5)]


@model
def binary_ops():
    x, y = static((2, 3)), static(3, "y")
    arithmetic = "plus minus element_times element_divide log_add_exp element_max element_min mean sum "
    logic = "equal not_equal less less_equal greater greater_equal element_and element_or element_xor"
    pairs = [getattr(C, name)(x, y) for name in (arithmetic + logic).split()]
    return pairs + [C.pow(C.abs(x), y), C.clip(x, -0.5, 0.5), C.element_select(C.less(x, 0), y, 2)]


@model
def reductions():
    x = static((2, 3, 4))
    kinds = [
        getattr(C, "reduce_" + name)(x, 1) for name in "sum mean max min prod log_sum_exp l1 l2 sum_square".split()
    ]
    batch = C.Axis.default_batch_axis()
    axes = [C.reduce_mean(x, axis) for axis in (None, -1, [0, 2], batch, [batch, 1], C.Axis.all_axes())]
    dropped = [C.reduce_sum(x, 0, keepdims=False), C.reduce_max(x, [0, -1], keepdims=False)]
    return kinds + axes + dropped + [C.argmax(x, 0), C.argmin(x, -1)]


@model
def scores():
    x = static((2, 3, 4))
    normalized = [C.softmax(x), C.softmax(x, 1, name="p"), C.softmax(x, -1), C.log_softmax(x), C.log_softmax(x, 0)]
    return normalized + [C.hardmax(x), *C.top_k(x, 2).outputs, *C.top_k(x, 2, 1).outputs]


@model
def shaping():
    x = static((2, 3, 4))
    return [
        C.reshape(x, (-1, 2)),
        C.reshape(x, (12,), 1, 3),
        C.reshape(x, (6,), -3, -1),
        C.squeeze(C.expand_dims(x, 1)),
        C.squeeze(x[0], 0),
        C.flatten(x, 1),
        C.transpose(x, (1, 2, 0)),
        C.swapaxes(x, 0, -1),
        C.slice(x, [0, -1], [0, 1], [1, 4], [1, -2]),
        x[1, -2:],
        C.splice(x, x[:1], axis=0),
        C.splice(x, x, axis=-4),
        C.splice(x, x, axis=C.Axis.new_leading_axis()),
        C.pad(x, [(0, 1), (2, 0), (1, 1)], constant_value=3),
        C.pad(x, [(0, 0), (1, 2), (1, 0)], C.ops.REFLECT_PAD),
    ]


@model
def lookups():
    index, table = static(2, "index"), weights(4, 3, name="table")
    return [C.gather(table, index), C.gather(table, index, 1), C.one_hot(index, 3), C.one_hot(index, 4, axis=0)]


@model
def products():
    x = static((2, 3))
    return [
        C.times(C.times(x, weights(3, 4, name="inner")), weights(2, 4, 2, 2, name="outer"), 2),
        C.times_transpose(static(3, "y"), weights(5, 3)),
        C.times(weights(4, 2), x),
        L.Dense(2, map_rank=1)(x),
        L.Embedding(weights=np.arange(6, dtype=np.float32).reshape(3, 2))(static(3, "label")),
    ]


@model
def losses():
    p, label, rows = static(4, "positive"), static(4, "label"), static((3, 4))
    return [
        C.squared_error(p, label),
        C.binary_cross_entropy(p, label),
        C.weighted_binary_cross_entropy(p[0], label[0], p[1]),
        C.classification_error(p, label, topN=2),
        C.cross_entropy_with_softmax(rows, label + 0 * rows, axis=1),
        C.classification_error(rows, label + 0 * rows, axis=1),
        C.cosine_distance_with_negative_samples(p, label, 1, 2),
    ]


@model
def structured_losses():
    x, label = steps(4), steps(4, "label")
    score, gain, group = static(1, "score"), static(1, "gain"), static(1, "positive") * 0
    return [
        C.edit_distance_error(x, label, 1, 2, 3, True, [1]),
        C.ndcg_at_1(score, gain, group),
        C.lambda_rank(score, gain, group),
    ]


@model
def casts():
    return C.cast(C.cast(static(3), np.float64) * 0.1, np.float32)


class Scaled(C.ops.functions.UserFunction):
    """Two outputs, some state, and a constructor that needs its input's shape."""

    def __init__(self, x, factors, name="scaled"):
        super().__init__([x], name=name)
        self.factors, self.size = factors, x.shape[0]

    def infer_outputs(self):
        x = self.inputs[0]
        return [C.output_variable((self.size,), x.dtype, x.dynamic_axes, name=name) for name in ("product", "copy")]

    def forward(self, x, outputs, device=None, outputs_to_retain=None):
        product, copy = self.outputs
        outputs[product], outputs[copy] = x * self.factors, x

    def serialize(self):
        return {"factors": self.factors, "notes": {"kind": "test", "sizes": [1, -2.5]}}

    @staticmethod
    def deserialize(inputs, name, state):
        assert state["notes"] == {"kind": "test", "sizes": [1, -2.5]}
        return Scaled(inputs[0], state["factors"], name)


@model
def user_function():
    scaled = C.user_function(Scaled(L.Dense(3)(static(2)), np.array([1, 2, 3], np.float32)))
    return [scaled.outputs[0], C.relu(scaled.outputs[1])]


@model
def nested_blocks():
    inner = L.Dense(3, name="inner")

    # It has the name of a block that loading folds, but another body.
    @C.BlockFunction("Softmax", "mine")
    def block(first, second):
        return C.softmax(inner(second), axis=0) + first

    @C.Function
    def reordered(a, b):
        return block(b, a)

    return reordered(static(2), static(3, "y"))
