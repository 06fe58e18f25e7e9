"""optax optimisers whose rules the CPU kernels apply. Expected values come from optax itself, on XLA's gradients."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import cntk as C
from cntk_layers.kernels.cpu.codegen.kernel import Kernel
from cntk_layers.kernels.cpu.codegen.target import get_host_target
from tests.support import BACKENDS, mark_slow_except, use_backend

FUSED, STORED, NEITHER = {"FusedUpdate", "ElementwiseUpdate"}, {"ElementwiseUpdate"}, set()
#: Each optimiser, and the update kernels that it should use, or None for any.
OPTIMIZERS = {
    "adam": (optax.adam(0.01), FUSED),
    "clipped": (optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(optax.linear_schedule(0.1, 0.01, 3))), STORED),
    "masked": (optax.adamw(0.01, weight_decay=0.5, mask=lambda weights: [w.ndim > 1 for w in weights]), FUSED),
    "nesterov": (optax.sgd(0.1, 0.9, nesterov=True), FUSED),
    "amsgrad": (optax.amsgrad(0.01), FUSED),
    "adagrad": (optax.adagrad(0.1), FUSED),
    "lamb": (optax.lamb(0.01), None),
    "lookahead": (optax.lookahead(optax.sgd(0.1), 2, 0.5), FUSED),
    "accumulated": (optax.MultiSteps(optax.adam(0.01), 2), None),
    "bfloat16-state": (optax.sgd(0.1, 0.9, accumulator_dtype="bfloat16"), NEITHER),
    "adafactor": (optax.adafactor(0.01, min_dim_size_to_factor=8), None),
    "guarded": (optax.apply_if_finite(optax.adam(0.01), 3), NEITHER),
}


def create_problem():
    tokens, labels = C.input_variable(20, is_sparse=True), C.input_variable(64, is_sparse=True)
    embedded = C.layers.Embedding(128, init=C.normal(1, seed=1))(tokens) * C.parameter((), 0.5)
    logits = C.layers.Dense(64, init=C.normal(0.1, seed=2))(embedded)
    return C.cross_entropy_with_softmax(logits, labels), {tokens: np.arange(128) % 15, labels: np.arange(128) % 64}


def train_with_optax(optimizer, step_count):
    loss, feeds = create_problem()
    weights = [jnp.asarray(parameter.value) for parameter in loss.parameters]
    is_lookahead = optimizer is OPTIMIZERS["lookahead"][0]
    params = optax.LookaheadParams.init_synced(weights) if is_lookahead else weights
    state = optimizer.init(params)
    for _ in range(step_count):
        with use_backend(BACKENDS["xla"]):
            gradients = loss.grad(feeds, loss.parameters)
        updates, state = optimizer.update([jnp.asarray(gradients[p]) / 128 for p in loss.parameters], state, params)
        params = optax.apply_updates(params, updates)
        for parameter, value in zip(loss.parameters, params.fast if is_lookahead else params, strict=True):
            parameter.value = np.asarray(value)
    return [parameter.value for parameter in loss.parameters]


@pytest.mark.parametrize("name", mark_slow_except(OPTIMIZERS, "adam"))
def test_kernels_apply_the_same_updates_as_optax(name, monkeypatch):
    (optimizer, expected_kernels), kernels, call = OPTIMIZERS[name], set(), Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *x: kernels.add(type(kernel).__name__) or call(kernel, *x))
    loss, feeds = create_problem()
    with use_backend(BACKENDS["cpu"]):
        trainer = C.Trainer(loss, loss, C.optax_learner(loss.parameters, optimizer))
        for _ in range(4):
            trainer.train_minibatch(feeds)
    for parameter, expected in zip(loss.parameters, train_with_optax(optimizer, 4), strict=True):
        assert_allclose(parameter.value, expected, atol=2e-4)
    if expected_kernels is not None and get_host_target():
        assert kernels & FUSED == expected_kernels
