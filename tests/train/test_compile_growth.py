"""The work of compiling a training step grows no faster than the model's depth."""

import collections
import re

import jax
import numpy as np
import pytest
from cntk_layers.learners.rule_learner import RuleLearner

import cntk as C
from cntk_layers.ops.activations import TANH
from cntk_layers.train.step import TrainingStep
from tests.support import BACKENDS, use_backend


def lower_training_step(create_block, depth, monkeypatch):
    """Return the lowered step of a residual network, without running it."""
    lowered = []

    def record_lowering(_step, method, *arguments, **_):
        lowered.append(jax.jit(lambda *arrays: method(*arrays), donate_argnums=0).lower(*arguments))
        raise InterruptedError

    x = C.input_variable(32)
    model = C.layers.For(range(depth), lambda: C.layers.ResNetBlock(create_block()))(x)
    with use_backend(BACKENDS["cpu"]), monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(TrainingStep, "_call_jitted", record_lowering)
        trainer = C.Trainer(model, C.reduce_mean(model * model), C.adam(model.parameters, 0.01, 0.9))
        trainer.train_minibatch({x: np.ones((16, 32), np.float32)})
    return lowered[0]


def list_fusion_bodies(lowered):
    """Return the text of each fused computation in the optimized program, without names and metadata."""
    bodies = re.findall(r"^%fused_computation[^\n]*\n(.*?)^\}", lowered.compile().as_text(), re.MULTILINE | re.DOTALL)
    return [re.sub(r"%[\w.-]+|, (metadata|frontend_attributes)=\{.*", "", body) for body in bodies]


def test_repeated_blocks_and_update_rules_are_traced_once(monkeypatch):
    def count_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: counts.update([name]) or function(*arguments))

    counts = collections.Counter()
    count_calls(TANH, "lower")
    count_calls(RuleLearner, "_apply_rule")
    lower_training_step(lambda: C.layers.Dense(32, C.tanh), 6, monkeypatch)
    # Without kernels, a rule is traced for the weights' shape and for the biases'.
    assert counts["lower"] == 1 and 1 <= counts["_apply_rule"] <= 2


@pytest.mark.slow
def test_compiled_code_is_linear_in_parameter_count(monkeypatch):
    shallow, deep = (
        lower_training_step(lambda: C.layers.Dense(32, C.tanh), depth, monkeypatch).compile().as_text().count("\n")
        for depth in (8, 32)
    )
    assert deep < 5 * shallow


@pytest.mark.slow
def test_more_blocks_with_dropout_and_normalization_add_no_distinct_fusion(monkeypatch):
    def create_block():
        return C.layers.Sequential([C.layers.LayerNormalization(), C.layers.Dense(32), C.layers.Dropout(0.1)])

    shallow, deep = (list_fusion_bodies(lower_training_step(create_block, depth, monkeypatch)) for depth in (4, 10))
    assert len(deep) > 2 * len(shallow) and len(set(deep)) <= len(set(shallow))
