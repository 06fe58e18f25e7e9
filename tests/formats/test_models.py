import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from cntk_layers.formats import dictionary
from cntk_layers.formats.errors import FileFormatError
from cntk_layers.formats.patterns import DECOMPOSITIONS, FOLD_RULES
from cntk_layers.formats.primitives import CODES, OWN_OPS, PRIMITIVES
from cntk_layers.formats.user_ops import USER_OPS
from cntk_layers.graph.function import apply
from cntk_layers.graph.op import OPS, Op, RowClass
from tests.formats import catalogue
from tests.formats.catalogue import L, S, static, steps
from tests.formats.test_exchange import save_and_load


def test_every_op_can_be_stored():
    ours = {name for name, op in OPS.items() if op not in USER_OPS}
    made_by_the_compiler = {"FusedAttention"}
    assert ours - set(CODES) - set(DECOMPOSITIONS) - set(OWN_OPS) <= made_by_the_compiler


def test_every_primitive_loads_but_the_lattice_loss():
    assert [name for name in PRIMITIVES if name not in OPS and (None, name) not in FOLD_RULES] == [
        "LatticeSequenceWithSoftmax"
    ]


def test_paths_bytes_and_the_container(tmp_path, monkeypatch):
    model, path = catalogue.build("perceptron"), tmp_path / "new" / "directory" / "é.dnn"
    model.save(path)
    with monkeypatch.context() as patch:
        patch.setattr(dictionary, "MAX_MESSAGE_BYTES", 0)
        model.save(str(tmp_path / "large"))
    for source in (path, str(path), path.read_bytes(), bytearray(path.read_bytes()), tmp_path / "large"):
        loaded = C.Function.load(source, C.cpu(), C.ModelFormat.CNTKv2)
        assert [p.uid for p in loaded.parameters] == [p.uid for p in model.parameters]
        assert loaded.hidden.uid == model.hidden.uid
        assert_array_equal(loaded.out.W.value, model.out.W.value)


def test_a_graph_that_cannot_be_stored_is_refused_before_the_file_is_touched(tmp_path):
    foreign = apply(Op("Foreign", abs, RowClass.PER_ROW, lambda x: x), static(2), name="mine")
    (tmp_path / "file").write_bytes(b"old")
    for model, message in ((foreign, "cannot save Foreign 'mine'"), (L.Dense(2), "apply its layer to an input")):
        with pytest.raises(ValueError, match=message):
            model.save(tmp_path / "file")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_an_unbound_layer_can_be_applied_after_loading():
    layer = L.Sequential([L.Recurrence(L.LSTM(3)), lambda x: S.last(x) + S.reduce_sum(x), lambda x: C.softmax(x, 0)])
    expected = catalogue.evaluate(layer(steps(2)))
    loaded = save_and_load(layer)
    assert len(loaded.placeholders) == 1
    catalogue.assert_equal_outputs(catalogue.evaluate(loaded(steps(2))), expected)


def test_two_copies_of_one_file_stay_apart():
    model = catalogue.build("residual")
    first, second = save_and_load(model), save_and_load(model)
    second.parameters[0].value += 1
    both = save_and_load(C.combine(first, second))
    assert len(both.parameters) == 2 * len(model.parameters) and len(both.arguments) == 2
    assert_allclose(both.parameters[len(model.parameters)].value, model.parameters[0].value + 1)


def test_depth_is_no_limit():
    model = static(1)
    for _ in range(3000):
        model = -model
    assert len(C.logging.depth_first_search(save_and_load(model), lambda item: True)) == 3001


def test_a_loaded_model_trains_and_continues_its_random_stream():
    x = static(20)
    model = L.Sequential([L.Dense(20), L.BatchNormalization(), L.Dropout(0.5)])(x)
    data = np.random.default_rng(0).standard_normal((4, 20), np.float32)

    def step(function):
        trainer = C.Trainer(function, C.reduce_sum(C.square(function)), C.sgd(function.parameters, 0.1))
        trainer.train_minibatch({function.arguments[0]: data})
        return [variable.value for variable in (*function.parameters, *function.constants)]

    step(model)
    loaded = save_and_load(model)
    for actual, expected in zip(step(loaded), step(model), strict=True):
        assert_array_equal(actual, expected)


def test_an_assigned_constant_stays_a_variable():
    counter = C.constant(0)
    loaded = save_and_load(C.assign(counter, counter + 1))
    assert [loaded.eval() for _ in range(3)] == [1, 2, 3]


def test_decompositions_that_cntk_lacks_round_trip():
    rows, label = static((3, 4)), static((3, 4), "label")
    image = static((2, C.FreeDimension, C.FreeDimension), "image")
    joint = C.cross_entropy_with_softmax(rows, label, axis=C.Axis.all_static_axes())
    model = C.combine(C.classification_error(rows, label), joint, L.GlobalAveragePooling()(image))
    catalogue.assert_equal_outputs(catalogue.evaluate(save_and_load(model)), catalogue.evaluate(model))


def test_attributes_round_trip():
    x, p = steps(3), C.parameter(3, 1)
    norm = C.batch_normalization(x, C.constant(1, 3), C.constant(0, 3), C.constant(0, 3), C.constant(1, 3), False)
    for function in (
        norm,
        C.random.normal((2, 3), np.float64, 1, 2, seed=3),
        C.random.bernoulli_like(x, 0.2, seed=4),
        C.random_sample(p, 2, False, seed=5),
        C.random_sample_inclusion_frequency(p, 2, True, seed=6),
        C.optimized_rnnstack(x, C.parameter((-1, 2)), 2, 1, True, "gru"),
        C.forward_backward(C.labels_to_graph(x), x, 2, 4),
        C.crop_automatic(static((1, 3, 3)), static((1, 2, 2))),
        C.eye_like(static(3), False),
        C.edit_distance_error(x, x, tokensToIgnore=[-1]),
        C.custom_proxy_op("mine", (2, 3), np.float32, x),
    ):
        assert save_and_load(function)._root.attributes == function._root.attributes
    norm.custom_attributes["note"] = {"sizes": [1, 2]}
    assert save_and_load(norm).custom_attributes == {"note": {"sizes": [1, 2]}}


def test_attributes_are_cntks():
    x = static((2, 3, 4))

    def axis(index):
        return ("ordered", "static", index)

    for function, expected in (
        (C.reshape(x, (12,), 1, 3), {"newShape": (12,), "beginAxis": axis(0), "endAxis": axis(2)}),
        (C.slice(x, 1, 0, 2), {"axis": axis(1), "beginIndex": 0, "endIndex": 2, "sliceStrides": 1}),
        (C.transpose(x, (1, 2, 0)), {"axisVec": [axis(2), axis(0), axis(1)]}),
        (C.reduce_sum(x, 1), {"axisVec": [axis(-2)], "reductionKeepDimensions": True, "reductionOpName": "Sum"}),
        (C.softmax(x, 0), {"axis": axis(-1)}),
        (C.leaky_relu(x, 0.1), {"alpha": 0.1}),
        (C.dropout(x, 0.3, 4), {"dropoutRate": 0.3, "rngSeed": 4, "rngOffset": 0}),
    ):
        assert function.attributes == {}
        assert function.root_function.attributes == expected


@C.jax_op
def repeated(x, *, times):
    return x.repeat(times[0])


def test_users_ops_need_their_code_in_the_program():
    @C.jax_op
    def local(x):
        return x + 1

    assert save_and_load(repeated(static(2), times=(2,))).eval([[1, 2]]).tolist() == [[1, 1, 2, 2]]
    with pytest.raises(FileFormatError, match="register_udf_deserialize_callback"):
        save_and_load(local(static(2)))
    op_name = f"{__name__}.{local.__qualname__}"
    C.Function.register_udf_deserialize_callback(op_name, lambda inputs, name, state: local(*inputs))
    assert save_and_load(local(static(2))).eval([[1, 2]]).tolist() == [[2, 3]]


def test_a_failing_deserializer_is_blamed_on_the_file(tmp_path):
    catalogue.build("user_function").save(tmp_path / "model")
    (tmp_path / "model").write_bytes((tmp_path / "model").read_bytes().replace(b"sizes", b"sizez"))
    with pytest.raises(FileFormatError, match="model': .*deserializing .* raised AssertionError"):
        C.load_model(tmp_path / "model")


def test_a_user_function_at_the_root_of_a_block():
    inner = C.placeholder(3, [C.Axis.default_batch_axis()])
    inner._type = static(3)._type
    block = C.as_block(C.user_function(catalogue.Scaled(inner, np.float32([1, 2, 3]))), [(inner, static(3))], "Mine")
    assert [value.tolist() for value in save_and_load(block)([[1, 1, 1]])] == [[[1, 2, 3]], [[1, 1, 1]]]


def test_restore_takes_values_and_random_state(tmp_path):
    saved, target = (L.Sequential([L.Dense(3), L.BatchNormalization(), L.Dropout(0.5)])(static(2)) * n for n in (2, 3))
    saved.find_by_name("aggregate_mean", -1).value = [1, 2, 3]
    saved.save(tmp_path / "model")
    target.restore(tmp_path / "model")
    for actual, expected in zip(target.inputs[::-1], saved.inputs[::-1], strict=True):
        assert actual.is_input or np.array_equal(actual.value, expected.value)
    seeds = [
        C.logging.depth_first_search(f, lambda n: getattr(n, "op_name", "") == "Dropout" and not n.is_block, -1)
        for f in (saved, target)
    ]
    assert seeds[0][0].attributes == seeds[1][0].attributes


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            lambda: [L.Dense(4, C.relu), L.Dense(2)],
            r"Parameter 'W' \[4 x 2\] where this model has Parameter 'W' \[3 x 2\]",
        ),
        (lambda: [L.Dense(3, C.relu)], "it has 2 parameters, but this model has 4"),
        (lambda: [L.Dense(3, C.tanh), L.Dense(2)], "it has 1 Tanh nodes"),
    ],
)
def test_restoring_another_model_changes_nothing(layers, message, tmp_path):
    target = L.Sequential([L.Dense(3, C.relu), L.Dense(2)])(static(2))
    before = [p.value for p in target.parameters]
    L.Sequential(layers())(static(2)).save(tmp_path / "other.model")
    with pytest.raises(ValueError, match=f"other.model.*{message}"):
        target.restore(tmp_path / "other.model")
    np.testing.assert_equal([p.value for p in target.parameters], before)
