import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import cntk as C

FEED = np.ones((2, 1), np.float32)


def create_model():
    layers = [C.layers.Dense(1, init=1.0, name="first"), C.layers.Dense(1, init=1.0, name="second")]
    return C.layers.Sequential([C.layers.Sequential(layers, name="encoder"), C.layers.Dense(1, init=1.0, name="head")])(
        C.input_variable(1)
    )


def read_weights(model):
    return [model.named_parameters()[f"{path}/W"].value.item() for path in ("encoder/first", "encoder/second", "head")]


class PlainSgd(C.UserLearner):
    def update(self, gradient_values, sample_count, sweep_end):
        for parameter, gradient in gradient_values.items():
            parameter.value -= self.learning_rate() * (gradient / sample_count + parameter.value)


LEARNERS = {
    "built-in": lambda model: C.sgd(model.parameters, 0.1, l2_regularization_weight=1),
    "optax": lambda model: optax.chain(optax.add_decayed_weights(1), optax.sgd(0.1)),
    "user": lambda model: PlainSgd(model.parameters, 0.1),
}


@pytest.mark.parametrize("kind", LEARNERS)
def test_a_trainer_follows_changes_of_trainable_and_the_rate(kind):
    model = create_model()
    trainer = C.Trainer(model, model, LEARNERS[kind](model))
    model.encoder.trainable = False
    trainer.train_minibatch(FEED)
    assert_allclose(read_weights(model), [1, 1, 0.8], rtol=1e-6)

    assert model.unfreeze("*/first") == ["encoder/first/W", "encoder/first/b"]
    model.set_learning_rate_scale(0.5, "encoder")
    trainer.train_minibatch(FEED)
    assert_allclose(read_weights(model), [1 - 0.05 * 1.8, 1, 0.8 - 0.18], rtol=1e-6)


@pytest.mark.slow
def test_optax_masks_use_paths():
    model = create_model()
    mask = {path: path.startswith("head") for path in model.named_parameters()}
    optimizer = optax.chain(optax.add_decayed_weights(1, mask), optax.sgd(0.1, momentum=0.9))
    model.freeze("encoder/second/W")
    model.fit(FEED, [0, 0], loss=C.plus, optimizer=optimizer, verbose=0)
    assert_allclose(read_weights(model), [0.9, 1, 0.8], rtol=1e-6)


def test_a_wholly_frozen_model_stays_unchanged():
    model = create_model()
    model.freeze()
    history = model.fit(FEED, [0, 0], loss=C.squared_error, optimizer=optax.adamw(0.1), verbose=0)
    assert history["loss"] == [1] and read_weights(model) == [1, 1, 1] and not model.clone("clone").trainable


def test_a_pattern_must_match():
    model = create_model()
    with pytest.raises(ValueError, match="no parameter path matches 'enc'"):
        model.freeze("head", "enc")
    assert model.head.trainable
