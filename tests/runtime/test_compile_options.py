"""Settings reach every cache, and the device chooses the back end."""

import logging
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import cntk_layers as C
from cntk_layers.backends.cpu.backend import CpuBackend
from cntk_layers.backends.gpu.backend import GpuBackend
from cntk_layers.backends.xla.backend import XlaBackend
from cntk_layers.runtime.compile_options import get_compile_options, override_settings

ROWS = np.ones((2, 3), np.float32)


@pytest.fixture
def count_compilations(caplog):
    caplog.set_level(logging.INFO, "cntk_layers")

    def count_since_last_call():
        count = sum(message.startswith("compiling") for message in caplog.messages)
        caplog.clear()
        return count

    return count_since_last_call


def make_trainer(dropout_rate=0.25):
    model = C.layers.Dense(1)(C.dropout(C.input_variable(3), dropout_rate, name="dropout"))
    return C.Trainer(model, (C.square(model), C.abs(model)), C.sgd(model.parameters, 0.1))


def test_the_platform_chooses_the_back_end():
    backends = [type(get_compile_options(platform).backend) for platform in ("cpu", "gpu", "tpu")]
    assert backends == [CpuBackend, GpuBackend, XlaBackend]
    with jax.default_device("cpu"):
        assert get_compile_options() == get_compile_options("cpu")


@pytest.mark.parametrize("setting", ["deterministic", "kernels", "mixed_precision"])
def test_a_setting_reaches_graphs_that_have_run_already(setting, monkeypatch, count_compilations):
    trainer = make_trainer({"deterministic": 0.11, "kernels": 0.12, "mixed_precision": 0.13}[setting])

    def run_all():
        for call in (trainer.train_minibatch, trainer.test_minibatch, trainer.model.eval):
            call(ROWS, device=C.cpu())

    with override_settings():
        run_all()
        count_compilations()
        if setting == "deterministic":
            C.debugging.force_deterministic(1)
        elif setting == "kernels":
            monkeypatch.setenv("CNTK_LAYERS_KERNELS", "0")
        else:
            C.set_mixed_precision(True)
        run_all()
        assert count_compilations() == 3
    monkeypatch.undo()
    run_all()
    assert count_compilations() == 0


def test_a_new_dropout_rate_recompiles_only_its_own_model(count_compilations):
    edited, unrelated = make_trainer(0.21), make_trainer(0.22)
    for trainer in (edited, unrelated):
        trainer.train_minibatch(ROWS)
    count_compilations()
    edited.model.find_by_name("dropout").set_attribute("dropoutRate", 0.23)
    unrelated.train_minibatch(ROWS)
    assert count_compilations() == 0
    edited.train_minibatch(ROWS)
    assert count_compilations() == 1


def test_a_fallback_to_xla_logs_its_reason(caplog):
    caplog.set_level(logging.INFO, "cntk_layers")
    x = C.sequence.input_variable(5, dtype=np.float64)
    C.layers.Recurrence(lambda h, item: C.atan(h + item))(x).eval([np.ones((2, 5))], device=C.cpu())
    assert any(message.startswith("forward pass of a loop falls back to XLA: ") for message in caplog.messages)


@pytest.mark.slow
def test_the_cpu_stays_available_when_jax_platforms_omits_it():
    program = "import cntk, jax; print(jax.config.jax_platforms)"
    environment = {**os.environ, "JAX_PLATFORMS": "cuda"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "cuda,cpu\n"


def test_indices_that_are_fed_are_checked_without_reading_from_the_device():
    ids, table = C.input_variable(()), C.parameter((4, 2), init=1)
    trainer = C.Trainer(None, C.reduce_sum(C.gather(table, ids)), C.sgd([table], 1))
    with jax.transfer_guard_device_to_host("disallow_explicit"):
        trainer.train_minibatch(np.float32([0, 3]))
    with pytest.raises(RuntimeError, match="Gather: an index is past the end"):
        trainer.train_minibatch(np.float32([1, 4]))
    assert (table.value[:, 0].tolist(), trainer.total_number_of_samples_seen) == ([0.5, 1, 1, 0.5], 2)
