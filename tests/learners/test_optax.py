"""Optimisers with wrappers or extra arguments, against the same optimiser in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax import contrib

import cntk as C
from tests.support import ragged, record_compilations

DATA = np.float32([[1, 2], [3, -1], [0, 1]])
ADVERSARY = optax.chain(contrib.normalize(), optax.sgd(0.05))
# Each optimiser, and the extra arguments that it requires.
OPTIMIZERS = {
    "multi_steps": (optax.MultiSteps(optax.adam(0.1), every_k_schedule=2), ()),
    "lookahead": (optax.chain(optax.clip(1), optax.lookahead(optax.adam(0.1), 2, 0.5)), ()),
    "sam": (contrib.sam(optax.sgd(0.1), ADVERSARY), ()),
    "opaque_sam": (optax.chain(optax.clip(1), contrib.sam(optax.sgd(0.1), ADVERSARY, opaque_mode=True)), ("grad_fn",)),
    "sophia": (contrib.sophia(0.01, update_interval=2, clip_threshold=None, gamma=1), ("obj_fn",)),
    "polyak": (optax.polyak_sgd(), ("value",)),
    "masked": (optax.masked(optax.noisy_sgd(0.1, key=jax.random.key(0)), [True]), ()),
}


def compute_loss(weights):
    return jnp.mean(jnp.sum((DATA * weights[0]) ** 4, 1)) / 16


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_trainer_follows_optax_and_resumes(tmp_path, name):
    optimizer, argument_names = OPTIMIZERS[name]
    params = optax.LookaheadParams.init_synced([jnp.ones(2)]) if name == "lookahead" else [jnp.ones(2)]

    @jax.jit
    def update_params(params, state):
        value, gradients = jax.value_and_grad(compute_loss)(getattr(params, "fast", params))
        arguments = {"value": value, "obj_fn": compute_loss, "grad_fn": lambda w, _: jax.grad(compute_loss)(w)}
        updates, state = optimizer.update(gradients, state, params, **{key: arguments[key] for key in argument_names})
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for step in range(4):
        params, state = update_params(params, state)
        x, weight = C.input_variable(2), C.parameter(2, init=1)
        trainer = C.Trainer(None, C.reduce_sum(C.square(C.square(x * weight))) / 16, optimizer)
        if step:
            trainer.restore_from_checkpoint(tmp_path / "model")
        trainer.train_minibatch(DATA)
        trainer.save_checkpoint(tmp_path / "model")
    assert_allclose(weight.value, getattr(params, "fast", params)[0], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sophia", "opaque_sam"])
def test_optimizers_that_differentiate_the_loss_train_a_recurrent_model(name):
    x, data = C.sequence.input_variable(64), ragged([30, 20, 25], 64)
    model = C.layers.Sequential([C.layers.Recurrence(C.layers.GRU(64)), C.layers.Dense(64)])(x)
    history, optimizer = C.logging.History(), contrib.sophia(0.002) if name == "sophia" else OPTIMIZERS[name][0]
    trainer = C.Trainer(model, C.squared_error(model, x), optimizer, history)
    for _ in range(10):
        trainer.train_minibatch(data)
    assert history.loss[-1] < 0.95 * history.loss[0]


def train_with_optimizer(optimizer):
    x, weight = C.input_variable(2), C.parameter(2, init=1)
    trainer = C.Trainer(None, C.reduce_sum(C.square(C.square(x * weight))) / 16, optimizer)
    for _ in range(3):
        trainer.train_minibatch(DATA)
    return weight.value


def train_in_jax(optimizer):
    params = [jnp.ones(2)]
    state = optimizer.init(params)
    for _ in range(3):
        updates, state = optimizer.update(jax.grad(compute_loss)(params), state, params)
        params = optax.apply_updates(params, updates)
    return params[0]


def test_optimizers_that_differ_only_in_their_floats_compile_once():
    def create_optimizer(rate, decay):
        return optax.chain(optax.clip_by_global_norm(1.5), optax.adamw(rate, b1=decay, weight_decay=rate / 7))

    train_with_optimizer(create_optimizer(0.01, 0.9))
    for rate, decay in (0.01, 0.9), (0.02, 0.9), (0.3, 0.6):
        with record_compilations() as names:
            actual = train_with_optimizer(create_optimizer(rate, decay))
        assert not names
        assert_allclose(actual, train_in_jax(create_optimizer(rate, decay)), rtol=1e-5)


@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda n: optax.sgd(0.1, 0.5, nesterov=n == 2),
        lambda n: optax.scale(np.float32([-0.1, -0.1 * n])),
        lambda n: optax.stateless_with_tree_map(lambda gradient, _: -0.1 * abs(gradient) ** (0.5 / n)),
        lambda n: optax.apply_if_finite(optax.sgd(0.1 * n), 3),
        lambda n: optax.sgd(optax.piecewise_constant_schedule(0.1, {n: 0.5})),
    ],
    ids=["flag", "array", "exponent", "branch", "integer"],
)
def test_optimizers_that_differ_otherwise_do_not_share_a_step(create_optimizer):
    for optimizer in map(create_optimizer, (1, 2)):
        assert_allclose(train_with_optimizer(optimizer), train_in_jax(optimizer), rtol=1e-5)


def test_an_optimizer_that_needs_per_sample_gradients_is_refused():
    weight = C.parameter((3, 2))
    with pytest.raises(ValueError, match="not one gradient for each sample"):
        C.optax_learner([weight], contrib.dpsgd(0.1, 1.0, 1.0, 0)).update({weight: DATA}, 1)
