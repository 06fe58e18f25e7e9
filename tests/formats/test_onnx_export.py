import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import cntk as C
from tests.formats import catalogue
from tests.formats.catalogue import L, S, static, steps
from tests.formats.onnx_runtime import ONNX, create_session, list_op_types, run_session

NOT_EXPRESSIBLE = {"user_function": "UserFunction", "structured_losses": "ONNX", "losses": "NegativeSamples"}


def run_exported(function, path):
    feeds = {argument: catalogue.feed(argument) for argument in function.arguments}
    outputs, _ = run_session(function, create_session(path), feeds)
    return [[part.tolist() for part in output] if isinstance(output, list) else output.tolist() for output in outputs]


def assert_round_trip(function, path, expected):
    function.save(path, ONNX)
    onnx.checker.check_model(path)
    catalogue.assert_equal_outputs(run_exported(function, path), expected)
    loaded = C.load_model(path, format=ONNX)
    assert catalogue.names(loaded) == catalogue.names(function)
    loaded.save(path, ONNX)
    catalogue.assert_equal_outputs(run_exported(loaded, path), expected)


@pytest.mark.parametrize("name", [name for name in catalogue.MODELS if name not in NOT_EXPRESSIBLE])
def test_onnx_runtime_gives_the_outputs_that_we_share_with_cntk(name, tmp_path, saved_by_cntk):
    assert_round_trip(
        catalogue.build(name), tmp_path / "model.onnx", json.loads(saved_by_cntk[f"{name}.json"])["values"]
    )


@pytest.mark.slow
def test_ops_that_cntk_cannot_run_here(tmp_path):
    x, image, index = steps((2, 3)), static((2, 7, 7), "image"), static(2, "index")
    stack = C.optimized_rnnstack(steps(3, "y"), C.parameter((-1, 2), C.uniform(0.5)), 2, 2, True, "gru")
    outputs = [
        *catalogue.MODELS["losses"]()[:-1],
        stack,
        L.SequentialConvolution((4, 2), 2, strides=(3, 1), pad=True)(x),
        L.Convolution2D(2, 2, dilation=2, pad=True)(image),
        L.Convolution2D(1, 2, strides=4, pad=True)(image),
        C.pad(image, [(0, 0), (2, 1), (0, 3)], C.ops.SYMMETRIC_PAD),
        C.reduce_mean(x, C.Axis.all_axes()),
        C.gather(image, index, 1),
        S.past_value(x, steps((2, 3), "start", sequence_axis=C.Axis("other")), 2),
        C.eye_like(index, False),
        C.ops.straight_through_impl(x),
        C.to_batch(C.unpack_batch(index) * 2),
    ]
    assert_round_trip(C.combine(outputs), tmp_path / "model.onnx", catalogue.evaluate(C.combine(outputs)))


def test_a_transformer(tmp_path):
    model = L.Sequential([L.PositionalEncoding(4), L.TransformerBlock(4, 2, causal=True)])(steps(4))
    assert_round_trip(model, tmp_path / "model.onnx", catalogue.evaluate(model))


@pytest.mark.slow
def test_cross_attention_is_two_matmuls(tmp_path):
    memory, path = steps((2, 3), "memory", sequence_axis=C.Axis("other")), tmp_path / "model.onnx"
    values = C.sin(memory[:, :2])
    model = C.combine([S.attention(query, memory, values) for query in (steps((2, 3)), static((2, 3), "y"))])
    assert_round_trip(model, path, catalogue.evaluate(model))
    assert list_op_types(path).count("MatMul") == 4


def test_random_ops_keep_their_distributions(tmp_path):
    x = static(4000)
    draws = [C.random.uniform_like(x, 1, 3), C.random.normal_like(x, 1, 2), C.random.bernoulli_like(x, 0.2)]
    function = C.combine(*draws, C.random.gumbel((12000,)))
    function.save(tmp_path / "model.onnx", ONNX)
    moments = [(np.mean(values), np.std(values)) for values in run_exported(function, tmp_path / "model.onnx")]
    np.testing.assert_allclose(moments, [(2, 0.577), (1, 2), (0.2, 0.4), (0.577, 1.283)], atol=0.12)


@pytest.mark.parametrize(("name", "op"), NOT_EXPRESSIBLE.items())
def test_an_op_that_onnx_lacks_is_named(name, op, tmp_path):
    with pytest.raises(ValueError, match=f"cannot export .*{op}"):
        catalogue.build(name).save(tmp_path / "model.onnx", ONNX)
    assert not list(tmp_path.iterdir())


def test_external_tensors(tmp_path):
    model, path = L.Dense(40)(static(40)), tmp_path / "model.onnx"
    for _ in range(2):
        model.save(path, ONNX, use_external_files_to_store_parameters=True)
    assert len(list(tmp_path.iterdir())) == 2 and path.stat().st_size < model.W.value.nbytes
    catalogue.assert_equal_outputs(run_exported(model, path), catalogue.evaluate(model))
    np.testing.assert_array_equal(C.load_model(path, format=ONNX).W.value, model.W.value)


@pytest.fixture(scope="module")
def released_directory(tmp_path_factory):
    """What scripts/record_released_onnx_files.py recorded from version 0.1.0."""
    directory = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(Path(__file__).with_name("onnx_by_0.1.0.zip")) as archive:
        archive.extractall(directory)
    return directory


def test_files_of_the_released_version_load_whole(released_directory, saved_by_cntk, tmp_path):
    paths = [path for path in released_directory.glob("*.onnx") if path.stem in catalogue.MODELS]
    assert len(paths) == 39
    for path in paths:
        model = C.load_model(path, format=ONNX)
        assert catalogue.names(model) == catalogue.names(catalogue.build(path.stem))
        model.save(tmp_path / "model.onnx", ONNX)
        expected = json.loads(saved_by_cntk[f"{path.stem}.json"])["values"]
        catalogue.assert_equal_outputs(run_exported(model, tmp_path / "model.onnx"), expected)


def test_external_tensors_of_the_released_version_load(released_directory):
    model = C.load_model(released_directory / "external_data.onnx", format=ONNX)
    np.testing.assert_array_equal(model.W.value, np.full((20, 20), 0.25))
