"""Every block equals its NumPy reference, and trains, saves, exports, streams and decodes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import cntk as C
from cntk import layers
from cntk import sequence as S
from cntk_layers.decoding import Decoder
from tests.formats.onnx_runtime import (
    ONNX,
    assert_export_matches_eval,
    assert_outputs_close,
    evaluate_outputs,
    list_op_types,
    randomize_parameters,
)
from tests.formats.test_exchange import count_compiled_ops, save_and_load
from tests.layers.modern_blocks import CASES, SIZE
from tests.support import (
    BACKENDS,
    assert_parameter_gradients_match_differences,
    assert_sequences_close,
    compute_values_and_gradients,
    ragged,
)

LENGTHS = [9, 1, 0, 6]
STREAMING = [name for name, case in CASES.items() if case.can_stream]


def apply_cases(x, names=CASES):
    return {name: randomize_parameters(CASES[name].create_layer()(x)) for name in names}


def compute_expected(name, model, sequences):
    weights = {path.split(".", 1)[-1]: weight.value for path, weight in model.named_weights().items()}
    return [CASES[name].compute_expected(steps.astype(np.float64), weights) for steps in sequences]


def sum_nonlinearly(models):
    """Every element gets another weight in the gradient, so a misplaced one shows."""
    return C.sum([C.reduce_sum(C.sin(model), C.Axis.all_axes()) for model in models.values()])


@pytest.fixture(scope="module")
def models():
    return apply_cases(S.input_variable(SIZE, name="x"))


@pytest.fixture(scope="module")
def combined(models):
    return C.combine(list(models.values()))


def assert_items_close(actual_items, expected_items, name):
    for actual, expected in zip(actual_items, expected_items, strict=True):
        assert_allclose(actual, np.float32(expected), rtol=1e-4, atol=1e-5, err_msg=name, strict=True)


def assert_values_match_numpy(models, combined, lengths):
    sequences = ragged(lengths, SIZE)
    results = combined.eval(sequences)
    for name, model in models.items():
        assert_items_close(results[model.output], compute_expected(name, model, sequences), name)


def test_values_match_numpy(models, combined):
    assert_values_match_numpy(models, combined, LENGTHS)


@pytest.mark.slow
@given(lengths=st.lists(st.integers(0, 4), min_size=1, max_size=4))
def test_values_match_numpy_at_any_lengths(models, combined, lengths):
    assert_values_match_numpy(models, combined, lengths)


@pytest.mark.slow
def test_blocks_act_on_the_inner_axis_of_nested_sequences():
    models = apply_cases(S.input_variable(SIZE, nested=True))
    documents = [ragged([7, 0, 2], SIZE), [], ragged([5], SIZE, seed=1)]
    results = C.combine(list(models.values())).eval(documents)
    for name, model in models.items():
        for actual, sentences in zip(results[model.output], documents, strict=True):
            assert_items_close(actual, compute_expected(name, model, sentences), name)


@pytest.mark.slow
def test_gradients_match_finite_differences():
    with C.default_options(dtype=np.float64):
        x = layers.Dense(SIZE)(S.input_variable(2))
        loss = sum_nonlinearly(apply_cases(x, [name for name in CASES if "dropout" not in name]))
    assert_parameter_gradients_match_differences(loss, ragged(LENGTHS, 2, dtype=np.float64))


@pytest.mark.slow
def test_a_saved_model_loads_as_the_same_ops(combined):
    loaded, sequences = save_and_load(combined), ragged(LENGTHS, SIZE)
    assert count_compiled_ops(loaded) == count_compiled_ops(combined)
    assert_outputs_close(*(evaluate_outputs(each, {each.arguments[0]: sequences}) for each in (loaded, combined)))


@pytest.mark.slow
def test_onnx_runtime_gives_the_same_values(combined, tmp_path):
    assert_export_matches_eval(combined, {combined.arguments[0]: ragged(LENGTHS, SIZE)}, tmp_path / "model.onnx")


def test_gelu_and_erf_are_single_onnx_operators_in_both_directions(tmp_path):
    model = C.erf(C.gelu(C.gelu(C.input_variable(2)), approximate=True))
    model.save(tmp_path / "model.onnx", ONNX)
    assert [name for name in list_op_types(tmp_path / "model.onnx") if name != "Identity"] == ["Gelu", "Gelu", "Erf"]
    imported = count_compiled_ops(C.load_model(tmp_path / "model.onnx", format=ONNX))
    assert (imported["Gelu"], imported["Erf"], imported["OnnxElementwise"]) == (2, 1, 0)


@pytest.mark.slow
def test_chunks_give_the_result_of_the_whole(models):
    model, sequences = C.combine([models[name] for name in STREAMING]), ragged([9, 9], SIZE)
    chunks, state = [], None
    for parts in zip(np.split(sequences[0], [1, 5]), np.split(sequences[1], [5, 5]), strict=True):
        outputs, state = model.eval_chunk(list(parts), state)
        chunks.append(outputs)
    for name in STREAMING:
        actual = [np.concatenate(parts) for parts in zip(*(each[models[name].output] for each in chunks), strict=True)]
        assert_sequences_close(actual, compute_expected(name, models[name], sequences))


@pytest.mark.parametrize("name", [name for name in CASES if name not in STREAMING])
def test_blocks_that_read_later_steps_refuse_to_continue(models, name):
    with pytest.raises(RuntimeError, match="(Length|Mean|Reverse|Pooling).*sequence 1 continues"):
        models[name].eval((ragged([4, 4], SIZE), [True, False]))


@pytest.mark.slow
def test_decoding_equals_evaluating_the_whole_history():
    history, embed = S.input_variable(5, is_sparse=True), layers.Embedding(SIZE)
    features = apply_cases(embed(history), [name for name, case in CASES.items() if case.can_decode])
    logits = randomize_parameters(layers.Unembedding(embed)(layers.Dense(SIZE)(C.splice(*features.values()))))
    prompt = [3, 1, 2]
    (hypotheses,) = Decoder(logits, history, 0, None, 6).beam_search(prompts=[prompt], width=3, length_penalty=0)
    tables = logits.eval(C.Value.one_hot([[0, *prompt, *each.tokens[:-1]] for each in hypotheses], 5))
    assert [len(each.tokens) for each in hypotheses] == [6] * 3
    for hypothesis, table in zip(hypotheses, tables, strict=True):
        expected = log_softmax(table[len(prompt) :], -1)[np.arange(6), hypothesis.tokens].sum()
        assert_allclose(hypothesis.score, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("backend_name", ["cpu", "gpu"])
def test_state_space_loops_need_no_fallback(backend_name, caplog):
    loss = sum_nonlinearly(apply_cases(S.input_variable(SIZE, needs_gradient=True), ["min gru", "mamba", "cumsum"]))
    sequences = ragged(LENGTHS, SIZE)
    with caplog.at_level("INFO", "cntk_layers"):
        actual = compute_values_and_gradients(loss, sequences, BACKENDS[backend_name])
    assert not [message for message in caplog.messages if "loop" in message or "scan" in message]
    assert_allclose(actual, compute_values_and_gradients(loss, sequences, BACKENDS["xla"]), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_the_loop_kernel_takes_the_new_activations_and_recurrent_dropout(caplog):
    normalize = layers.RMSNormalization()

    def step(h, x):
        total = normalize(S.dropout(h, 0.25) + x)
        return C.gelu(total) - C.gelu(x - total, approximate=True) + C.erf(3 * total) * C.silu(total)

    model = layers.Recurrence(step)(S.input_variable(SIZE, needs_gradient=True))
    sequences = ragged([3, 2], SIZE)
    with caplog.at_level("INFO", "cntk_layers"):
        actual = compute_values_and_gradients(model.clone("share"), sequences, BACKENDS["cpu"])
    assert not [message for message in caplog.messages if "loop" in message]
    expected = compute_values_and_gradients(model.clone("share"), sequences, BACKENDS["xla"])
    assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
