"""`clone` with substitutions that read the graph being cloned. The expected results are CNTK 2.7's."""

import numpy as np
import pytest

import cntk_layers as C
from scripts.random_graphs import SurgeryGraph


def test_clone_substituting_a_function_of_its_output_forms_a_recurrence():
    """With `history` replaced by 2 * model, the clone computes y[t] = x[t] + 2 * y[t - 1]."""
    x = C.sequence.input_variable(1, name="x")
    history = C.alias(C.sequence.input_variable(1, name="teacher"))
    model = x + C.sequence.past_value(history)
    decoder = model.clone("share", {history.output: (2 * model).output})
    assert [argument.name for argument in decoder.arguments] == ["x"]
    np.testing.assert_allclose(decoder.eval([np.float32([[1], [1], [1]])])[0].ravel(), [1, 3, 7])


def test_clone_keeps_one_input_when_replacement_reads_existing_input():
    signal, gain, raw_signal = (C.input_variable(1, name=name) for name in ("signal", "gain", "raw_signal"))
    model = (signal * gain).clone("share", {signal: raw_signal - gain})
    assert sorted(argument.name for argument in model.arguments) == ["gain", "raw_signal"]
    data = {"gain": np.float32([[2]]), "raw_signal": np.float32([[9]])}
    assert model.eval({argument: data[argument.name] for argument in model.arguments}).item() == 14


def test_clone_of_dropout_without_seed_generates_same_mask():
    def compute_mask(model):
        feeds = {model.arguments[0]: np.ones((2, 48), np.float32)}
        return model.forward(feeds, [model.output], {model.output})[1][model.output] != 0

    student = C.layers.Dropout(0.3)(C.input_variable(48, needs_gradient=True))
    teacher = student.clone("share")
    np.testing.assert_array_equal(compute_mask(teacher), compute_mask(student))


def evaluate_by_name(model, **data):
    assert sorted(argument.name for argument in model.arguments) == sorted(data)
    return np.ravel(model.eval(data)).tolist()


@pytest.mark.parametrize("method", ["share", "clone", "freeze"])
def test_bypassing_a_layer_leaves_one_copy_of_the_layers_below(method):
    x, z = C.input_variable(1, name="x"), C.input_variable(1, name="z")
    hidden = C.layers.Dense(1, init=7, bias=False)(x)
    bypassed = C.layers.Dense(1, init=3)(hidden)
    model = (2 * bypassed + hidden).clone(method, {bypassed: hidden, x: z})
    assert evaluate_by_name(model, z=[[5]]) == [105]
    assert [p is hidden.W for p in model.parameters] == {"share": [True], "clone": [False], "freeze": []}[method]


def test_replacement_that_reads_its_own_key_inserts_a_layer():
    x = C.input_variable(1, name="x")
    hidden = 7 * x
    assert evaluate_by_name((hidden + x).clone("share", {hidden: C.square(hidden)}), x=[[2]]) == [198]


def test_replacement_that_reads_nothing_copied_is_used_as_it_is():
    x, z, scale = C.input_variable(1), C.input_variable(1), C.parameter(1, 3)
    model = (x * C.parameter(1, 2)).clone("freeze", {x: z * scale})
    assert (model.arguments, model.parameters) == ((z,), (scale,))


def test_input_that_only_a_rebuilt_replacement_reads_can_be_fed():
    x, y, z = (C.input_variable(1, name=name) for name in "xyz")
    assert (x * y).clone("share", {x: z - y}).eval({z: [[5]], "y": [[3]]}).item() == 6


def test_substituting_the_output_without_a_delay_applies_the_model_twice():
    x = C.input_variable(1, name="x")
    model = 7 * x
    assert (
        evaluate_by_name(model.clone("share", {x: model}), x=[[2]]) == evaluate_by_name(model(model), x=[[2]]) == [98]
    )


def test_substitution_forms_a_recurrence_through_a_delay_inside_a_block():
    x, teacher = C.sequence.input_variable(1, name="x"), C.sequence.input_variable(1)
    model = C.BlockFunction("Step", "")(lambda a, b: a + C.sequence.past_value(b))(x, teacher)
    for decoder in (model.clone("share", {teacher: model}), model(x, model)):
        assert evaluate_by_name(decoder, x=[[2, 2, 2]]) == [2, 4, 6]


def test_each_application_of_a_dropout_layer_has_its_own_mask():
    dropout, x = C.layers.Dropout(0.5), C.input_variable(64, needs_gradient=True)
    assert (dropout(x) - dropout(x)).grad({x: np.ones((1, 64))}).any()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(9))
def test_clone_of_an_edited_graph_computes_the_same_values(seed):
    """Seeds 0 to 8 cover every edit of `scripts/compare_random_graphs.py --surgery`."""
    graph = SurgeryGraph(C, seed)
    feeds, clone = graph.create_feeds(), graph.root.clone("freeze")
    clone_feeds = {new: feeds[old] for old, new in zip(graph.root.arguments, clone.arguments, strict=True)}
    assert not clone.parameters
    for actual, expected in zip(clone.eval(clone_feeds), graph.root.eval(feeds), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
