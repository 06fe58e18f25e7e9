"""Random graphs with shape arithmetic give ONNX Runtime's results, at lengths from 1 to 300."""

import numpy as np
import pytest

import cntk as C
from tests.formats.onnx_import.random_graphs import FEATURE_COUNT, RandomGraph
from tests.formats.onnx_import.support import run_in_onnxruntime

QUICK_SEED_COUNT, SEED_COUNT = 2, 40
SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK_SEED_COUNT)) for seed in range(SEED_COUNT)]


def draw_cases(graph, lengths, batch_size):
    """(input, expected output) for those lengths at which only the output may be empty."""
    cases = []
    for length in lengths:
        x = graph.generator.normal(size=(batch_size, length, FEATURE_COUNT)).astype(np.float32)
        # ONNX Runtime may crash on an empty tensor, so each one is computed only once its operands are known.
        for name in graph.sequences[1:]:
            (result,) = run_in_onnxruntime(graph.make_model(name), {"x": x})
            if not result.size:
                break
        if name == graph.sequences[-1]:
            cases.append((x, result))
    return cases


def draw_graph(seed, lengths, batch_size):
    """Graphs that are valid at no length are drawn again."""
    for attempt in range(100):
        graph = RandomGraph(100 * seed + attempt)
        if cases := draw_cases(graph, lengths, batch_size):
            return graph.make_model(graph.sequences[-1]), cases
    raise AssertionError("no valid graph was drawn")


@pytest.mark.parametrize("seed", SEEDS)
def test_each_sequence_of_a_ragged_minibatch_gets_its_own_result(seed):
    lengths = [1, 2, 103, 300, *np.random.default_rng(seed).integers(3, [10, 50, 300])]
    model, cases = draw_graph(seed, lengths, batch_size=1)
    function = C.load_model(model.SerializeToString(), sequence_axis="steps")
    actual = function.eval([x[0] for x, _ in cases])
    for result, (_, expected) in zip(actual, cases, strict=True):
        np.testing.assert_allclose(result, expected[0], rtol=1e-3, atol=1e-4, strict=True)


@pytest.mark.parametrize("seed", SEEDS[: SEED_COUNT // 2])
def test_guessed_axes_give_the_result_of_the_whole_minibatch(seed):
    lengths = [seed % 3 + 1, np.random.default_rng(seed).integers(4, 301)]
    model, cases = draw_graph(SEED_COUNT + seed, lengths, batch_size=2)
    function = C.load_model(model.SerializeToString())
    for x, expected in cases:
        np.testing.assert_allclose(np.asarray(function.eval(x)), expected, rtol=1e-3, atol=1e-4, strict=True)
