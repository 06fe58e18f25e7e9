"""Building, calling, cloning and copying graphs."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk_layers as C
from cntk_layers.layers import Dense, Recurrence, Sequence, SequenceOver, Signature, SparseTensor, Tensor
from tests.support import assert_sequences_close, ragged


def test_annotations_make_inputs_in_pythons_order():
    @C.Function
    def f(a: Tensor[3], b: Sequence[Tensor[3]], scale=2):
        return b + a * scale

    assert str(f) == "Composite(a: Tensor[3], b: Sequence[Tensor[3]]) -> Sequence[Tensor[3]]"
    assert [v.name for v in f.clone("share").arguments] == ["a", "b"]
    assert_array_equal(f([[1, 2, 3]], b=[[[1, 1, 1]]])[0], [[3, 5, 7]])
    with pytest.raises(TypeError, match=r"'a' is a Tensor\[3\], but got a Tensor\[4\]"):
        f(C.input_variable(4), C.sequence.input_variable(3))
    with pytest.raises(TypeError, match="never uses its argument 'b'"):
        C.Function(lambda a, b: a + 1)


def test_signatures_declare_inputs():
    words = SequenceOver[C.Axis("words")][SparseTensor[9]]
    model = Dense(2)
    model.update_signature(words)
    assert model.W.shape == (9, 2) and str(model.arguments[0].type) == "SequenceOver[words][SparseTensor[9]]"
    assert C.input_variable(**model.arguments[0].type).is_sparse
    assert C.Function.with_signature(np.float64)(lambda x: x + 1).dtype == np.float64
    with pytest.raises(TypeError, match="does not fit"):
        Signature(Tensor[1], Tensor[2])(lambda x: x)
    with pytest.raises(ValueError, match="input_variable"):
        C.sigmoid(Tensor[3])


def test_a_record_is_immutable_and_lists_its_members():
    record = C.variables.Record(values=1, dim=2)
    assert record.values == 1 and record.updated_with(dim=3).dim == 3
    assert pickle.loads(pickle.dumps(record)).dim == 2
    with pytest.raises(AttributeError, match="immutable"):
        record.dim = 4
    with pytest.raises(AttributeError, match="values, dim"):
        _ = record.size


@pytest.mark.parametrize("as_block", [False, True])
def test_a_nested_function_shares_what_it_closes_over(as_block):
    @C.Function
    def model(x, context):
        encoded = C.tanh(context, name="encoded")
        decorate = C.BlockFunction("Step", "") if as_block else C.Function
        step = decorate(lambda h, x: x + h * encoded)
        assert len(step.signature) == 2
        return Recurrence(step)(x) + Recurrence(step)(x)

    assert len(model.find_all_with_name("encoded", depth=-1)) == 1
    applied = model(C.sequence.input_variable(1), C.input_variable(1))
    assert_allclose(applied([[1, 2]], [[0.5]])[0].ravel(), [2, 2 * (2 + np.tanh(0.5))], rtol=1e-6)


def test_a_step_function_may_close_over_an_input():
    x, rate = C.sequence.input_variable(1), C.input_variable(1)
    decayed = Recurrence(lambda h, x: rate * h + x, name="decayed")(x)
    assert set(decayed.arguments) == {x, rate}
    assert_array_equal(decayed.eval({x: [[4, 1]], rate: [[0.5]]})[0].ravel(), [4, 3])


def two_layers():
    x = C.input_variable(3, name="x")
    return x, Dense(2, name="out")(Dense(4, C.relu, name="hidden")(x))


def test_clone_methods():
    x, model = two_layers()
    shared, copied, frozen = (model.clone(method) for method in C.CloneMethod)
    assert shared.parameters == model.parameters and shared.arguments[0] is not x and shared.arguments[0].name == "x"
    assert not set(copied.parameters) & set(model.parameters) and not frozen.parameters
    for original, replica, constant in zip(model.parameters, copied.parameters, frozen.constants, strict=True):
        assert_array_equal(replica.value, original.value)
        assert_array_equal(constant.value, original.value)


def test_clone_substitutes_inputs_outputs_and_parameters_inside_blocks():
    x, model = two_layers()
    features, scale = C.input_variable(4), C.parameter((4, 2), 3)
    head = model.clone("freeze", {model.hidden: features, model.out.W: scale * 2})
    assert head.arguments == (features,) and head.parameters == (scale,)
    assert_array_equal(head.eval(np.ones((1, 4))), [[24, 24]])
    assert model.clone("share", {model: x}).outputs == (x,)


def test_a_layer_found_by_name_applies_alone():
    _, model = two_layers()
    assert model.out(C.input_variable(4)).parameters == (model.out.W, model.out.b)
    with pytest.raises(ValueError, match="2 members named 'W'"):
        _ = C.tanh(model).W
    assert not hasattr(C.tanh(model), "W")


def test_blocks_show_their_insides():
    x, y, p, q = C.input_variable(3), C.input_variable(3), C.placeholder(), C.placeholder()
    weight = C.parameter(3)
    block = C.as_block(p - q * weight, [(q, x), (p, y)], "Difference", "d").root_function
    assert (block.is_block, block.op_name, block.inputs) == (True, "Difference", (weight, x, y))
    assert block.block_root.op_name == "Minus"
    assert [outer for _, outer in block.block_arguments_mapping] == [x, y]
    with pytest.raises(ValueError, match="not among its arguments"):
        C.as_block(p - q, [(q, x)], "Difference")


def test_set_attribute_reaches_compiled_programs():
    x = C.input_variable(64, needs_gradient=True)
    dropped, ones = C.layers.Dropout(0.5)(x), np.ones((1, 64))
    dropped.set_attribute("rngSeed", 3)
    first, second = dropped.grad(ones), dropped.grad(ones)
    dropped.set_attribute("rngSeed", 3)
    assert_array_equal(dropped.grad(ones), first)
    assert set(first.ravel()) == {0, 2} and (first != second).any()
    dropped.set_attribute("dropoutRate", 0.75)
    assert set(dropped.grad(ones).ravel()) == {0, 4}
    with pytest.raises(RuntimeError, match="has no dropoutRate"):
        C.tanh(x).set_attribute("dropoutRate", 0.1)


def test_parameters_are_listed_by_path():
    shared = Dense(4, name="shared")
    layers = C.layers.Sequential(
        [C.layers.Embedding(4), Recurrence(C.layers.GRU(4)), shared, shared, Dense(4), Dense(2)]
    )
    model = layers(C.sequence.input_variable(9))
    paths = model.named_parameters()
    assert [path for path in paths if path.endswith(("E", "W"))] == [
        "Embedding/E",
        "GRU/W",
        "shared/W",
        "Dense/W",
        "Dense_1/W",
    ]
    assert set(paths.values()) == set(model.parameters)
    assert list(model.clone("clone").named_parameters()) == list(paths)


def test_precision_of_parameters_and_constants():
    doubles = np.ones((2, 3))
    assert (C.parameter(init=doubles).dtype, C.Parameter(init=doubles).dtype) == (np.float64, np.float32)
    assert C.parameter((3, 2), init=doubles).shape == (2, 3)
    with C.default_options(dtype=np.float16):
        assert Dense(2)(C.input_variable(3)).eval(doubles).dtype == np.float16
    x = C.input_variable((), np.float64)
    assert (C.Function(lambda x: C.element_max(x, 0))(x) + 1e-12).eval([1.0])[0] == 1 + 1e-12
    with pytest.raises(ValueError, match="float32 and float64"):
        x + C.input_variable(())


def test_a_recurrence_over_no_sequence_is_refused():
    with pytest.raises(RuntimeError, match="sequence.input_variable"):
        Recurrence(C.layers.LSTM(4))(C.input_variable(3))


@pytest.mark.parametrize("duplicate", [lambda m: pickle.loads(pickle.dumps(m)), copy.deepcopy])
def test_copies_keep_identities_loops_and_attributes(duplicate):
    x = C.sequence.input_variable(2)
    model, data = Recurrence(C.layers.RNNStep(3))(x), ragged([3, 1], 2)
    model.note, model.custom_attributes = "mine", {"epochs": 3}
    expected = model.eval(data)
    replica, replica_x, replica_output, replica_loss = duplicate((model, x, model.output, C.reduce_sum(model)))
    model.W.value = np.zeros((2, 3))
    assert (
        replica.arguments == (replica_x,)
        and replica.output is replica_output
        and replica_loss.parameters == replica.parameters
    )
    assert (replica.note, replica.custom_attributes) == ("mine", {"epochs": 3}) and replica_x.uid != x.uid
    assert_sequences_close(replica.eval({replica_x: data}), expected)
    assert duplicate(Recurrence(C.layers.LSTM(3)))(x).W.shape == (2, 12)


def deep_model():
    model = C.input_variable(2)
    for _ in range(2000):
        model = Dense(2, init=np.eye(2), init_bias=1)(model)
    return pickle.loads(pickle.dumps(copy.deepcopy(model.clone("clone"))))


def test_two_thousand_layers_build_clone_and_copy():
    assert len(deep_model().named_parameters()) == 4000


@pytest.mark.slow
def test_two_thousand_layers_evaluate():
    assert_array_equal(deep_model().eval([[0, 1]]), [[2000, 2001]])


@pytest.mark.parametrize(
    ("initializer", "deviation"),
    [
        (C.glorot_uniform(), (2 / 500) ** 0.5),
        (C.glorot_normal(2), 2 * (2 / 500) ** 0.5),
        (C.he_uniform(), 0.1),
        (C.he_normal(output_rank=-1), (2 / 300) ** 0.5),
        (C.xavier(), 200**-0.5),
        (C.uniform(3), 3**0.5),
        (C.normal(0.5), 0.5),
        (C.truncated_normal(1), 0.8796),
    ],
)
def test_initializers_have_their_spread(initializer, deviation):
    assert_allclose(C.parameter((200, 300), initializer).value.std(), deviation, rtol=0.02)


def test_a_fixed_seed_repeats_and_differs_between_parameters():
    def draw():
        C.cntk_py.set_fixed_random_seed(5)
        return [C.parameter(4, C.normal(1)).value for _ in range(2)]

    first, second = draw(), draw()
    assert_array_equal(first, second)
    assert (first[0] != first[1]).all()


def test_options_apply_innermost_first():
    def chosen(layer):
        return C.get_default_override(layer, size=C.default_override_or(0))

    with C.default_options(size=1), C.default_options_for(Dense, size=2):
        assert (chosen(Dense), chosen(Recurrence)) == (2, 1)
    assert chosen(Dense) == 0


def test_serialize_describes_a_primitive_or_a_whole_graph():
    model = C.tanh(C.input_variable(2) + 1)
    records = model.serialize()["primitive_functions"]
    assert len(records) == 2 and model.root_function.serialize() in records
