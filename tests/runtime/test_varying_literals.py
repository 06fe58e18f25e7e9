"""Graphs that are rebuilt with other Python numbers."""

import jax.monitoring
import numpy as np

import cntk_layers as C


def test_python_scalar_that_changes_between_calls_does_not_recompile():
    """Sampling loops rebuild softmax(logits / temperature) with a new temperature at each step."""
    compilations = []

    def record_event(event, duration, **details):
        compilations.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    x, logits = C.input_variable(2), np.float32([[0, 1]])
    for temperature in np.linspace(1.1, 2, 10).tolist():
        expected = np.exp(logits / temperature) / np.exp(logits / temperature).sum()
        np.testing.assert_allclose(C.softmax(x / temperature).eval(logits), expected, rtol=1e-5)
    jax.monitoring.unregister_event_duration_listener(record_event)
    assert sum(compilations) <= 3


def test_each_graph_keeps_its_own_number_at_full_precision():
    x = C.sequence.input_variable(1, np.float64)
    decays = [0.1, 0.3, 0, 1 / 3]
    models = [C.layers.Recurrence(lambda h, step, *, decay=decay: decay * h + step)(x) for decay in decays]
    assert [model.eval([[1, 0]])[0][1, 0] for model in models * 2] == decays * 2


def test_assigning_to_a_varying_number_takes_effect():
    x = C.input_variable(1)
    models = [C.element_max(x, bound) for bound in (2, 3)]
    assert [model.eval([[1]]).item() for model in models] == [2, 3]
    models[1].constants[0].value = 5
    assert [model.eval([[1]]).item() for model in models] == [2, 5]
