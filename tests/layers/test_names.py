"""The names of composite layers reach parameter paths, weight files, summaries and plots."""

import copy
from pathlib import Path

import numpy as np
import pytest

import cntk as C
from cntk import layers

COMPOSITES = {
    "Sequential": lambda x, name: layers.Sequential([layers.Dense(3), layers.Dense(3)], name=name)(x),
    "Sequential of one layer": lambda x, name: layers.Sequential(layers.Dense(3), name=name)(x),
    "Sequential with two outputs": lambda x, name: C.plus(
        *layers.Sequential([(layers.Dense(3), layers.Dense(3))], name=name)(x).outputs
    ),
    "For": lambda x, name: layers.For(range(2), lambda: layers.Dense(3), name=name)(x),
    "SequentialClique": lambda x, name: layers.SequentialClique([layers.Dense(3)] * 2, name=name)(x),
    "ResNetBlock": lambda x, name: layers.ResNetBlock(layers.Dense(3), name=name)(x),
    "Recurrence": lambda x, name: layers.Recurrence(layers.GRU(3), initial_state=C.parameter(3) * 2, name=name)(x),
    "Recurrence with full state": lambda x, name: layers.Recurrence(layers.LSTM(3), return_full_state=True, name=name)(
        x
    )[1],
    "RecurrenceFrom": lambda x, name: layers.RecurrenceFrom(layers.GRU(3), name=name)(C.sequence.last(x), x),
    "Fold": lambda x, name: layers.Fold(layers.GRU(3), name=name)(x),
    "Bidirectional": lambda x, name: layers.Bidirectional(layers.GRU(3), name=name)(x),
    "UnfoldFrom": lambda x, name: layers.UnfoldFrom(layers.Dense(3), name=name)(C.sequence.last(x), x),
    "AttentionModel": lambda x, name: layers.AttentionModel(3, name=name)(x, x),
}


def create_encoder_model():
    encoder = layers.Sequential([layers.Dense(2), layers.Bidirectional(layers.RNNStep(1), name="context")], "encoder")
    stack = [encoder, layers.Fold(layers.GRU(2), name="pool"), layers.Dense(2), layers.BatchNormalization()]
    return layers.Sequential(stack)(C.sequence.input_variable(2))


@pytest.mark.parametrize("kind", COMPOSITES)
def test_name_prefixes_exactly_the_parameters_of_the_composite(kind, tmp_path):
    stem = layers.Dense(3, name="stem")(C.sequence.input_variable(3))
    model = layers.Dense(2, name="head")(COMPOSITES[kind](stem, "part"))
    expected = set(model.parameters) - {*model.stem.parameters, *model.head.parameters}
    assert expected and set(model.named_parameters("part").values()) == expected
    assert {weight for key, weight in model.named_weights().items() if key.startswith("part.")} == expected
    C.logging.plot(model, tmp_path / "model.dot")
    for text in (str(C.logging.summary(model)), (tmp_path / "model.dot").read_text()):
        assert "part" in text and "NoOp" not in text


def test_load_weights_matches_named_branches_in_any_order(tmp_path):
    x = C.sequence.input_variable(3)

    def create_branches():
        return [layers.Recurrence(layers.GRU(3), name=name)(x) for name in ("title", "body")]

    title, body = create_branches()
    saved = 2 * title + body
    title, body = create_branches()
    loaded = body + 2 * title
    saved.save_weights(tmp_path / "weights.safetensors")
    loaded.load_weights(tmp_path / "weights.safetensors")
    data = np.ones((1, 4, 3), np.float32)
    np.testing.assert_allclose(loaded.eval(data)[0], saved.eval(data)[0], atol=1e-6)


def test_restore_refuses_named_branches_in_another_order(tmp_path):
    x = C.sequence.input_variable(3)
    title, body = (layers.Recurrence(layers.GRU(3), name=name)(x) for name in ("title", "body"))
    (title + body).save(tmp_path / "model")
    with pytest.raises(ValueError, match="layer 'title' where this model has 'body'"):
        (body + title).restore(tmp_path / "model")


def test_name_of_a_sequential_prefixes_its_parameter_paths():
    encoder = layers.Sequential([layers.Dense(4), layers.Dense(4)], name="encoder")
    model = layers.Sequential([encoder, layers.Dense(2)])(C.input_variable(3))
    assert sum(path.startswith("encoder.") for path in model.named_weights()) == 4


def test_names_nest_in_paths_and_in_the_summary():
    model = create_encoder_model()
    assert [path for path in model.named_parameters() if path.endswith("W")] == [
        "encoder/Dense/W",
        "encoder/context/forwards/RNNStep/W",
        "encoder/context/backwards/RNNStep/W",
        "pool/GRU/W",
        "Dense/W",
    ]
    assert [row[1:3] for row in C.logging.summary(model).rows[1:5]] == [
        ("Dense", "encoder"),
        ("RNNStep, recurrent", "encoder/context/forwards"),
        ("RNNStep, recurrent backwards", "encoder/context/backwards"),
        ("Splice", "encoder/context"),
    ]


def test_a_part_found_by_name_has_only_its_own_weights():
    model = create_encoder_model()
    assert [len(part.parameters) for part in (model.encoder, model.context, model.pool)] == [8, 6, 4]
    assert list(model.pool.named_weights()) == ["pool.GRU.W", "pool.GRU.b", "pool.GRU.H", "pool.GRU.H1"]
    assert model.pool.W is model.named_parameters()["pool/GRU/W"]
    assert len(C.as_composite(model.pool).parameters) == 12
    with pytest.raises(ValueError, match="'enc/'"):
        model.named_parameters("enc")


def test_a_decoder_owns_its_attention_but_not_the_encoder_that_it_closes_over():
    source = C.sequence.input_variable(3, sequence_axis=C.Axis("source"))
    encoded, attend, cell = layers.Dense(3)(source), layers.AttentionModel(3), layers.GRU(3)
    step = C.Function(lambda state, x: cell(state, x + attend(encoded, state)))
    model = layers.Recurrence(step, name="decoder")(C.sequence.input_variable(3))
    assert set(model.decoder.parameters) == {*attend.parameters, *cell.parameters}
    assert list(encoded.named_parameters()) == ["Dense/W", "Dense/b"]


def test_equal_names_are_numbered_and_shared_layers_are_listed_once():
    block = layers.Sequential([layers.Dense(2, bias=False)], name="block")
    model = layers.Sequential([block, block, block.clone("clone")])(C.input_variable(2))
    assert list(model.named_weights()) == ["block.Dense.W", "block_1.Dense.W"]


def test_a_converted_layer_stays_in_its_composite():
    model = layers.Sequential([C.relu], name="encoder")(C.input_variable(2))
    converted = C.misc.convert(model, lambda f: f.op_name == "ReLU", lambda f: layers.Dense(2)(f.inputs[0]))
    assert list(converted.named_parameters()) == ["encoder/Dense/W", "encoder/Dense/b"]


def test_errors_name_the_enclosing_composites():
    with pytest.raises(RuntimeError, match="'encoder' > 'context' > 'backwards' > FutureValue"):
        create_encoder_model().eval(([np.ones((3, 2))], [False]))


def test_paths_survive_copies_and_model_files(tmp_path):
    model = create_encoder_model()
    model.save(tmp_path / "model")
    for duplicate in (model.clone("freeze"), copy.deepcopy(model), C.load_model(tmp_path / "model")):
        assert list(duplicate.named_weights()) == list(model.named_weights())


def test_weights_saved_by_version_0_1_0_load():
    """That version filled weight number n of this model with n."""
    model = create_encoder_model()
    model.load_weights(Path(__file__).with_name("weights_0.1.0.safetensors"))
    assert [set(weight.value.ravel()) for weight in model.named_weights().values()] == [{n} for n in range(19)]
