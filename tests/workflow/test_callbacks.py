import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from tests.workflow.models import (
    CLASSES,
    POINTS,
    SENTENCE_TAGS,
    SENTENCES,
    TRAINING,
    WEIGHTS,
    WORD_COUNT,
    create_classifier,
    open_ctf,
    run_sgd,
    write_ctf,
)


class ScriptedScore(C.callbacks.Callback):
    def __init__(self, scores):
        self.scores = scores

    def on_epoch_end(self, epoch, logs):
        logs["val_loss"] = self.scores[epoch]


def test_early_stopping_and_checkpoints_keep_the_best_epoch(tmp_path):
    model = create_classifier()
    callbacks = [
        ScriptedScore([5, 3, 2.95, 4, 1, 1]),
        C.callbacks.EarlyStopping(patience=2, min_delta=0.1, restore_best_weights=True),
        C.callbacks.ModelCheckpoint(tmp_path / "run" / "{epoch}-{val_loss:.1f}.model", save_best_only=True),
    ]
    assert model.fit(POINTS, CLASSES, epochs=6, callbacks=callbacks, **TRAINING).epoch == [0, 1, 2, 3]
    assert_allclose(model.W.value, run_sgd(WEIGHTS, [(POINTS, CLASSES)] * 2), atol=1e-5)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["1-5.0.model", "2-3.0.model", "3-3.0.model"]
    assert_array_equal(C.load_model(tmp_path / "run" / "2-3.0.model").W.value, model.W.value)


def test_a_plateau_lowers_the_rate():
    model, reducer = create_classifier(), C.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, cooldown=2, min_lr=0.3)
    history = model.fit(POINTS, CLASSES, epochs=6, callbacks=[ScriptedScore([1] * 6), reducer], **TRAINING)
    assert history["learning_rate"] == [1, 1, 0.5, 0.5, 0.3, 0.3]
    expected = WEIGHTS
    for factor in history["learning_rate"]:
        expected = run_sgd(expected, [(POINTS, CLASSES)], 0.5 * factor)
    assert_allclose(model.W.value, expected, atol=1e-5)


def test_hooks_run_in_order_and_can_stop_within_an_epoch():
    events = []

    class Recorder(C.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            events.append(f"epoch {epoch}")

        def on_train_batch_end(self, batch, logs):
            events.append((batch, list(logs)))
            self.model.stop_training = batch == 1

        def on_train_end(self, logs):
            events.append("end")

    model = create_classifier()
    model.fit(POINTS, CLASSES, batch_size=4, epochs=3, callbacks=[Recorder()], **TRAINING)
    assert events == ["epoch 0", (0, ["loss"]), (1, ["loss"]), "end"]


def test_a_missing_score_is_explained():
    with pytest.raises(ValueError, match="monitors 'val_loss'.*pass validation_data"):
        create_classifier().fit(POINTS, CLASSES, callbacks=[C.callbacks.EarlyStopping()], **TRAINING)


class Interrupter(C.callbacks.Callback):
    def __init__(self, batch_count):
        self.remaining_count = batch_count

    def on_train_batch_begin(self, batch, logs):
        self.remaining_count -= 1
        if self.remaining_count == 0:
            raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize(("is_source", "accumulation_steps", "interrupted_batch"), [(False, 2, 10), (True, 1, 7)])
def test_an_interrupted_fit_resumes_bit_for_bit(tmp_path, is_source, accumulation_steps, interrupted_batch):
    def run_fit(batch_count):
        C.set_fixed_random_seed(1)
        layers = [C.layers.Embedding(4), C.layers.Dropout(0.3), C.layers.Recurrence(C.layers.RNNStep(3))]
        model = C.layers.Sequential(layers)(C.sequence.input_variable(WORD_COUNT, is_sparse=True, name="words"))
        data = [open_ctf(write_ctf(tmp_path / "data.ctf"))] if is_source else [SENTENCES, SENTENCE_TAGS]
        callbacks = [
            C.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=1),
            C.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9),
            C.callbacks.EarlyStopping("loss", patience=3, min_delta=9),
            Interrupter(batch_count),
        ]
        options = TRAINING | {"optimizer": optax.adam(0.1), "gradient_accumulation_steps": accumulation_steps}
        history = model.fit(*data, metrics=["accuracy", "f1"], batch_size=2, epochs=9, callbacks=callbacks, **options)
        return history, np.concatenate([parameter.value.ravel() for parameter in model.parameters])

    expected_history, expected_weights = run_fit(0)
    with pytest.raises(KeyboardInterrupt):
        run_fit(interrupted_batch)
    # It would be interrupted again if it repeated a batch.
    history, weights = run_fit(16 - interrupted_batch + 2)
    assert history == expected_history and history.epoch == [0, 1, 2, 3]
    assert_array_equal(weights, expected_weights)
    assert not list((tmp_path / "backup").iterdir())
