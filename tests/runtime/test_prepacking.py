"""`eval` packs weights once for each value that they take, and its results are those of the reference back end."""

import concurrent.futures
import gc
import weakref

import jax
import numpy as np
import pytest

import cntk as C
from cntk_layers.runtime import prepacking
from cntk_layers.runtime.prepacking import PackedWeights
from tests.support import BACKENDS, mark_slow_except, ragged, use_backend

pytestmark = pytest.mark.usefixtures("cpu_device")


def draw_array(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def build_dense():
    return C.layers.Dense(200, init_bias=1)(C.input_variable(170)), draw_array(3, 170)


def build_recurrence():
    layers = [C.layers.Recurrence(C.layers.LSTM(64)), C.layers.Dense(600)]
    return C.layers.Sequential(layers)(C.sequence.input_variable(5)), ragged([3, 1, 7], 5)


def build_tied_weights():
    x, weight = C.input_variable(170), C.parameter((170, 400), C.glorot_uniform())
    first, second = weight[:, :200], weight[:, 200:]
    return C.times(C.times(x, first) - C.times(x, second), C.transpose(first, (1, 0))), draw_array(2, 170)


def build_convolutions(filter_count=32, size=12, **options):
    x = C.input_variable((filter_count, size, size))
    y = C.layers.Convolution2D(3, filter_count, pad=True, init_bias=0.5, **options)(x)
    y = C.relu(C.layers.BatchNormalization(map_rank=1)(y))
    z = C.layers.Convolution2D(3, filter_count, pad=True, bias=False)(y)
    model = C.relu(C.layers.BatchNormalization(map_rank=1)(z) + y)
    for seed, variable in enumerate(v for v in model.inputs if v.shape == (filter_count,)):
        variable.value = np.random.default_rng(seed).uniform(0.5, 2, filter_count)
    return model, draw_array(1, *x.shape)


BUILDERS = {
    "dense": build_dense,
    "recurrence": build_recurrence,
    "tied weights": build_tied_weights,
    "convolutions": build_convolutions,
    "large filters": lambda: build_convolutions(128, 14, strides=2),
    "large Winograd filters": lambda: build_convolutions(128, 14),
    "groups": lambda: build_convolutions(groups=32),
}


def assert_matches_reference(model, data):
    with use_backend(BACKENDS["xla"]):
        expected = np.concatenate(model.eval(data))
    np.testing.assert_allclose(np.concatenate(model.eval(data)), expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def packings(monkeypatch):
    """Weak references to the first array that each run of a packing executable has returned."""
    references, get_arrays = [], PackedWeights.get_arrays

    def record_packing(self, packing, stored_arrays):
        def compute(*arrays):
            results = packing.compute(*arrays)
            references.append(weakref.ref(results[0]))
            return results

        return get_arrays(self, packing._replace(compute=compute), stored_arrays)

    monkeypatch.setattr(PackedWeights, "get_arrays", record_packing)
    return references


@pytest.mark.parametrize("name", mark_slow_except(BUILDERS, "dense", "recurrence", "convolutions"))
def test_weights_are_packed_once_for_each_value(name, packings):
    model, data = BUILDERS[name]()
    for expected_count in 1, 2:
        for _ in range(3):
            assert_matches_reference(model, data)
        assert len(packings) == expected_count
        for parameter in model.parameters:
            parameter.value *= -0.5


def test_every_change_of_a_weight_reaches_eval(tmp_path):
    model, data = build_dense()
    trainer = C.Trainer(model, C.reduce_sum(model), C.sgd(model.parameters, 0.1))
    model.save(tmp_path / "model")
    trainer.save_checkpoint(tmp_path / "checkpoint")
    for change_weight in [
        lambda: trainer.train_minibatch(data),
        lambda: model.restore(tmp_path / "model"),
        lambda: C.assign(model.W, 2 * model.W).eval(),
        lambda: trainer.restore_from_checkpoint(tmp_path / "checkpoint"),
    ]:
        previous = model.eval(data)
        change_weight()
        assert not np.allclose(model.eval(data), previous)
        np.testing.assert_allclose(model.eval(data), data @ model.W.value + model.b.value, atol=1e-4)


@pytest.mark.parametrize("name", mark_slow_except(["dense", "recurrence", "convolutions"], "dense"))
def test_weights_that_change_before_every_call_are_not_cached(name, packings, monkeypatch):
    monkeypatch.setattr(prepacking, "MAX_CONSECUTIVE_CHANGES", 2)
    model, data = BUILDERS[name]()
    for _ in range(5):
        model.parameters[0].value *= 0.9
        assert_matches_reference(model, data)
    assert len(packings) == 2
    assert_matches_reference(model, data)
    assert len(packings) == 3


def test_running_statistics_reach_folded_filters():
    model, data = build_convolutions()
    previous = model.eval(data)
    for constant in model.constants:
        constant.value *= 2
    assert not np.allclose(model.eval(data), previous)
    assert_matches_reference(model, data)


def test_clones_share_executables_but_not_packed_weights():
    model, data = build_dense()
    previous, clone = model.eval(data), model.clone("clone")
    clone.W.value *= 0
    np.testing.assert_array_equal(clone.eval(data), np.ones((3, 200)))
    np.testing.assert_array_equal(model.eval(data), previous)


def test_capacities_share_packed_weights(packings):
    model, data = build_dense()
    for batch in data, np.tile(data, (30, 1)), data:
        np.testing.assert_allclose(model.eval(batch), batch @ model.W.value + 1, atol=1e-4)
    assert len(packings) == 1


def test_packed_weights_are_freed_with_the_model(packings):
    model, data = build_recurrence()
    model.eval(data)
    references = [*packings, weakref.ref(model.H._data)]
    assert all(isinstance(reference(), jax.Array) for reference in references)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_threads_see_their_own_assignments():
    model, _ = build_dense()
    data, model.W.value = np.ones((3, 170), np.float32), np.zeros((170, 200))

    def evaluate_repeatedly():
        return [np.unique(model.eval(data)) for _ in range(100)]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(evaluate_repeatedly) for _ in range(2)]
        for value in range(100):
            model.W.value = np.full((170, 200), value)
            assert (model.eval(data) == 170 * value + 1).all()
    for future in futures:
        (values,) = np.transpose(future.result())
        assert (np.diff(values) >= 0).all()
