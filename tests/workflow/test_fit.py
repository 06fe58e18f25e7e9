import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import cntk as C
from tests.workflow.models import (
    CLASSES,
    POINTS,
    SENTENCE_TAGS,
    SENTENCES,
    TABLE,
    TRAINING,
    WEIGHTS,
    compute_cross_entropy,
    compute_softmax,
    create_classifier,
    create_tagger,
    open_ctf,
    run_sgd,
    run_tagger_sgd,
    write_ctf,
)

BATCHES = [(POINTS[start : start + 4], CLASSES[start : start + 4]) for start in (0, 4, 8)]
ORDERED = {"batch_size": 4, "shuffle": False}
FRAME = pd.DataFrame({"a": POINTS[:, 0], "b": POINTS[:, 1], "class": CLASSES})
slow = pytest.mark.slow


class Tensor:
    """The part of `torch.Tensor` that is used."""

    def __init__(self, array):
        self.array, self.ndim = array, array.ndim

    def detach(self):
        return self

    def cpu(self):
        return self.array


class HuggingFaceDataset:
    """The part of `datasets.Dataset` that is used."""

    def __init__(self, **columns):
        self.columns, self.column_names = columns, list(columns)

    def __len__(self):
        return len(self.columns[self.column_names[0]])

    def __iter__(self):
        return (dict(zip(self.columns, row, strict=True)) for row in zip(*self.columns.values(), strict=True))

    def __getitem__(self, name):
        return self.columns[name]


DATA = {
    "class ids": ((POINTS, CLASSES), ORDERED),
    "float class ids": ((POINTS, CLASSES[:, None].astype(float)), ORDERED),
    "one-hot": ((POINTS, np.eye(3)[CLASSES]), ORDERED),
    "sparse": ((POINTS.tolist(), scipy.sparse.coo_matrix(np.eye(3)[CLASSES])), ORDERED),
    "pandas": ((FRAME[["a", "b"]], FRAME["class"]), ORDERED),
    "column name": ((FRAME, "class"), ORDERED),
    "coordinates": ((pd.DataFrame(POINTS, columns=["x", "y"]), CLASSES), ORDERED),
    "dict": (({"points": POINTS}, CLASSES.tolist()), ORDERED),
    "Hugging Face": ((HuggingFaceDataset(text=["a"] * 12, points=POINTS.tolist(), label=CLASSES.tolist()),), ORDERED),
    "source from data": ((C.io.MinibatchSourceFromData({"points": POINTS, "classes": CLASSES}),), ORDERED),
    "Hugging Face batches": ((HuggingFaceDataset(points=POINTS.reshape(3, 4, 2), label=CLASSES.reshape(3, 4)),), {}),
    "list of batches": ((BATCHES,), {}),
    "generator function": ((lambda: ({"points": x, "labels": y} for x, y in BATCHES),), {}),
    "data loader": ((lambda: ([Tensor(x), Tensor(y)] for x, y in BATCHES),), {}),
}


@pytest.mark.parametrize("kind", [kind if kind == "class ids" else pytest.param(kind, marks=slow) for kind in DATA])
def test_each_kind_of_data_trains_like_numpy(kind):
    model, (arguments, options) = create_classifier(), DATA[kind]
    model.fit(*arguments, epochs=2, **options, **TRAINING)
    assert_allclose(model.W.value, run_sgd(WEIGHTS, BATCHES * 2), atol=1e-5)


@pytest.mark.parametrize("kind", DATA)
def test_each_kind_of_data_is_scored_and_predicted(kind):
    model, arguments = create_classifier(), DATA[kind][0]
    scores = model.evaluate(*arguments, loss=C.cross_entropy_with_softmax)
    assert scores == {"loss": pytest.approx(compute_cross_entropy(POINTS @ WEIGHTS, CLASSES).mean())}
    if kind != "column name":
        assert_allclose(model.predict(arguments[0]), POINTS @ WEIGHTS, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "bounds"),
    [({"batch_size": 3}, [(0, 3), (3, 6), (6, 8)]), ({"batch_tokens": 10}, [(0, 4), (4, 7), (7, 8)])],
)
@pytest.mark.parametrize("is_source", [False, pytest.param(True, marks=slow)])
def test_batches_count_sequences_or_tokens(options, bounds, is_source, tmp_path):
    model = create_tagger()
    source = open_ctf(write_ctf(tmp_path / "data.ctf"), randomize=False, max_sweeps=1)
    model.fit(*[source] if is_source else [SENTENCES, SENTENCE_TAGS], shuffle=False, epochs=2, **options, **TRAINING)
    assert_allclose(model.W.value, run_tagger_sgd(bounds * 2), atol=1e-5)


@slow
def test_a_source_is_regrouped_across_its_minibatches(tmp_path, monkeypatch):
    monkeypatch.setattr(C.workflow.datasets, "_MIN_READ_TOKENS", 5)
    model, source = create_tagger(), open_ctf(write_ctf(tmp_path / "data.ctf"), randomize=False)
    model.fit(source, "tags", batch_size=3, epochs=2, **TRAINING)
    assert_allclose(model.W.value, run_tagger_sgd([(0, 3), (3, 6), (6, 8)] * 2), atol=1e-5)


def test_every_epoch_has_all_examples_in_a_new_order():
    seen, model = [], create_classifier()
    recorder = C.metrics.DatasetMetric(lambda true, _: seen.append(true.ravel().tolist()) or 0, class_ids=False)
    labels = np.arange(36.0).reshape(12, 3)
    model.fit(POINTS, labels, metrics=[recorder], batch_size=4, epochs=2, **TRAINING)
    assert seen[0] != seen[1] and seen[0] != sorted(seen[0]) == sorted(seen[1]) == list(range(36))


def test_the_history_has_training_and_validation_scores(capsys, tmp_path):
    model = create_classifier()
    options = TRAINING | ORDERED | {"verbose": 1, "metrics": ["accuracy", "perplexity"]}
    history = model.fit(POINTS, CLASSES, validation_split=1 / 3, validation_freq=2, epochs=2, **options)

    scores = np.concatenate([x @ run_sgd(WEIGHTS, BATCHES[:n]) for n, (x, _) in enumerate(BATCHES[:2])])
    loss = compute_cross_entropy(scores, CLASSES[:8]).mean()
    assert [history[name][0] for name in ("loss", "perplexity")] == pytest.approx([loss, np.exp(loss)], rel=1e-5)
    assert history["accuracy"][0] == np.mean(scores.argmax(-1) == CLASSES[:8])
    final = model.evaluate(*BATCHES[2])
    assert {name: history.history[f"val_{name}"] for name in final} == {k: [pytest.approx(v)] for k, v in final.items()}
    output = capsys.readouterr()
    assert history.epoch == [0, 1] and "Epoch 2/2: loss" in output.out and "100%" in output.err
    history.plot(tmp_path / "history.svg")
    assert "validation" in (tmp_path / "history.svg").read_text()


def test_weights_and_label_smoothing_change_the_gradient():
    model, sample_weight = create_classifier(), np.linspace(0, 2, 12)
    options = {"class_weight": {1: 3.0}, "sample_weight": sample_weight, "label_smoothing": 0.3}
    history = model.fit(POINTS, CLASSES, validation_data=[POINTS, CLASSES], **options, **TRAINING)

    targets, factors = np.eye(3)[CLASSES] * 0.7 + 0.1, sample_weight * np.where(CLASSES == 1, 3, 1)
    expected = WEIGHTS - 0.5 * POINTS.T @ ((compute_softmax(POINTS @ WEIGHTS) - targets) * factors[:, None]) / 12
    assert_allclose(model.W.value, expected, atol=1e-5)
    unweighted_loss = -(targets * np.log(compute_softmax(POINTS @ expected))).sum(-1).mean()
    assert history["val_loss"] == pytest.approx([unweighted_loss], rel=1e-5)


@pytest.mark.parametrize("weights", [list(range(8)), SENTENCES], ids=["sequence", "step"])
def test_sample_weights_apply_to_sequences_or_steps(weights):
    loss = C.cross_entropy_with_softmax
    scores = create_tagger().evaluate(SENTENCES, SENTENCE_TAGS, loss=loss, sample_weight=weights)
    factors = np.concatenate([np.broadcast_to(w, len(s)) for w, s in zip(weights, SENTENCES, strict=True)])
    losses = compute_cross_entropy(TABLE[np.concatenate(SENTENCES)], np.concatenate(SENTENCE_TAGS))
    assert scores["loss"] == pytest.approx((factors * losses).mean(), rel=1e-5)


@slow
@pytest.mark.parametrize("uses_optax", [True, False])
def test_accumulated_batches_equal_one_large_batch(uses_optax):
    model = create_tagger()
    options = TRAINING | {"optimizer": optax.sgd(0.5) if uses_optax else C.sgd(model.parameters, 0.5)}
    model.fit(SENTENCES, SENTENCE_TAGS, batch_size=2, gradient_accumulation_steps=3, shuffle=False, epochs=2, **options)
    assert_allclose(model.W.value, run_tagger_sgd([(0, 6), (6, 8)] * 2), atol=1e-5)


@slow
def test_epochs_of_fixed_length_continue_through_the_data():
    model = create_classifier()
    history = model.fit(iter(BATCHES * 2), steps_per_epoch=2, initial_epoch=3, epochs=5, **TRAINING)
    assert history.epoch == [3, 4]
    assert_allclose(model.W.value, run_sgd(WEIGHTS, [*BATCHES, BATCHES[0]]), atol=1e-5)


@slow
def test_several_inputs_and_a_loss_graph():
    first, second, labels = (C.input_variable(1, name="a"), C.input_variable(1, name="b"), C.input_variable(3))
    model = C.times(C.splice(first, second), C.parameter(init=WEIGHTS, name="W"))
    options = TRAINING | {"loss": C.cross_entropy_with_softmax(model, labels)}
    model.fit({second: POINTS[:, 1], "a": POINTS[:, 0]}, CLASSES, metrics="accuracy", **ORDERED, **options)
    expected = run_sgd(WEIGHTS, BATCHES)
    assert_allclose(model.predict(FRAME), POINTS @ expected, atol=1e-5)
    assert model.evaluate(tuple(POINTS.T), CLASSES)["accuracy"] == np.mean((POINTS @ expected).argmax(-1) == CLASSES)


def test_an_attention_mask_cuts_only_labels_that_have_steps():
    padded = {"input_ids": [[1, 2, 3], [4, 0, 0]], "attention_mask": [[1, 1, 1], [1, 0, 0]]}
    tagger, loss = create_tagger(), C.cross_entropy_with_softmax
    scores = tagger.evaluate(padded | {"labels": [[0, 1, 2], [1, -100, -100]]}, loss=loss)
    assert scores["loss"] == pytest.approx(compute_cross_entropy(TABLE[1:5], [0, 1, 2, 1]).mean())
    scores = C.sequence.last(tagger).evaluate(padded, np.eye(3)[[0, 2]], loss=loss)
    assert scores["loss"] == pytest.approx(compute_cross_entropy(TABLE[3:5], [0, 2]).mean())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((POINTS, CLASSES[1:]), {}, "equally many examples"),
        ((POINTS,), {}, "no labels"),
        ((POINTS[:0], CLASSES[:0]), {}, "no examples"),
        ((POINTS, CLASSES + 1), {}, "invalid labels for 3 classes"),
        ((POINTS, ["a"] * 12), {}, "C.Vocabulary"),
        ((FRAME, "target"), {}, "no field 'target'"),
        ((POINTS, CLASSES), {"batch_size": 2, "batch_tokens": 2}, "not both"),
        ((POINTS, CLASSES), {"batch_size": 0}, "batch_size must be at least 1"),
        ((POINTS, CLASSES), {"metrics": ["acuracy"]}, "one of accuracy"),
        ((POINTS, CLASSES), {"class_weight": {3: 1}}, "class ids are 0 to 2"),
        ((POINTS, CLASSES), {"validation_split": 1.5}, "leaves one part empty"),
        ((POINTS, CLASSES), {"validation_steps": 2}, "need validation_data"),
        ((POINTS, CLASSES), {"optimizer": "adam"}, "optax.adam"),
        ((POINTS, CLASSES), {"callbacks": [print]}, "C.callbacks.Callback"),
        ((BATCHES,), {"batch_size": 2}, "makes its own batches"),
        ((iter(BATCHES),), {"epochs": 2}, "lasts one epoch"),
    ],
)
def test_invalid_arguments_are_explained(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create_classifier().fit(*arguments, **TRAINING | options)


def test_a_model_without_an_input_is_explained():
    with pytest.raises(ValueError, match="apply it to one"):
        C.layers.Dense(3).fit(POINTS, CLASSES, **TRAINING)


@pytest.mark.parametrize("name", ["fit", "evaluate", "predict", "eval_chunk", "freeze"])
def test_a_layer_with_the_name_of_a_method_is_still_found(name):
    model = C.relu(C.layers.Dense(3, name=name)(C.input_variable(2)))
    assert getattr(model, name).W.shape == (2, 3)
    assert getattr(C.Function, name).__name__ == name


@pytest.mark.parametrize(("metric", "expected"), [("accuracy", ["loss", "accuracy"]), ("perplexity", ["loss"])])
def test_the_progress_bar_labels_only_a_metric_that_it_shows_exactly(metric, expected, capsys):
    history = create_classifier().fit(POINTS, CLASSES, **TRAINING | {"verbose": 1}, metrics=[metric])
    last_frame = capsys.readouterr().err.splitlines()[-1]
    assert last_frame.endswith(", ".join(f"{name} {history[name][0]:.4g}" for name in expected))
