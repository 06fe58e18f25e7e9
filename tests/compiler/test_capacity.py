import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk_layers as C
from cntk_layers.compiler.batching.capacity import Capacity, CapacityPlanner, RequiredCapacity
from cntk_layers.compiler.ir.layout_groups import LayoutGroup
from cntk_layers.runtime.compile_options import get_compile_options
from cntk_layers.runtime.runner import Runner
from cntk_layers.values.feeds import bind_feeds
from tests.support import BACKENDS, ragged, record_compilations

COST_MODEL = BACKENDS["cpu"].cost_model


def make_tagger_planner(cost_model=COST_MODEL, unroll_factor=1):
    batch = LayoutGroup()
    return CapacityPlanner(
        [batch, LayoutGroup(batch, unroll_factor=unroll_factor, row_flops=1.5e6, loop_row_flops=2.5e6)], cost_model
    )


def generate_epoch(seed, row_limit):
    rng = np.random.default_rng(seed)
    for _ in range(1000):
        lengths = np.clip(rng.lognormal(2.5, 0.4, 30), 3, 48).astype(int)
        lengths = lengths[lengths.cumsum() <= 70]
        yield [
            RequiredCapacity(len(lengths)),
            RequiredCapacity(int(lengths.sum()), int(lengths.max()), True, row_limit),
        ]


def test_an_epoch_of_ragged_minibatches_needs_few_capacities():
    for seed in range(3):
        for row_limit in (70, 0):
            planner = make_tagger_planner()
            for required in generate_epoch(seed, row_limit):
                chosen = planner.choose_capacities(required)
                assert all(
                    capacity.row_count >= minimum.row_count for capacity, minimum in zip(chosen, required, strict=True)
                )
            assert len(planner.compiled) <= 4


def test_a_smaller_minibatch_gets_its_own_capacity_once_that_pays():
    planner = CapacityPlanner([LayoutGroup(row_flops=1e6)], COST_MODEL)
    assert planner.choose_capacities([RequiredCapacity(1000)])[0].row_count == 1000
    chosen = [planner.choose_capacities([RequiredCapacity(10)])[0].row_count for _ in range(300)]
    assert (chosen[0], chosen[-1], len(planner.compiled)) == (1000, 10, 2)


def test_restored_capacities_make_the_same_choices(backend):
    original, restored = (make_tagger_planner(backend.cost_model) for _ in range(2))
    required = list(generate_epoch(0, 0))
    for each in required[:500]:
        original.choose_capacities(each)
    assert restored.restore_state(original.get_state())
    assert [restored.choose_capacities(each) for each in required * 5] == [
        original.choose_capacities(each) for each in required * 5
    ]
    assert not CapacityPlanner([LayoutGroup()], COST_MODEL).restore_state(original.get_state())


def test_an_unpacked_axis_is_padded_only_where_that_cannot_show():
    x = C.sequence.input_variable(2)
    unpacked = C.sequence.unpack(x, -1, no_mask_output=True)
    cases = [
        (C.reduce_sum(C.softmax(unpacked, 0) * unpacked, 0), lambda a: (np.exp(a) * a).sum(1) / np.exp(a).sum(1), 1),
        (C.reduce_sum(unpacked[-1], 0), lambda a: a[:, -1], 2),
    ]
    for model, formula, compilations in cases:
        runner, sizes = Runner(model.outputs, False, get_compile_options()), set()
        for lengths in ([7, 2], [3, 6]):
            data = ragged(lengths, 2)
            padded = np.stack([np.pad(s, [(0, max(lengths) - len(s)), (0, 0)], constant_values=-1) for s in data])
            feeds = bind_feeds(data, [x])
            assert_allclose(runner.evaluate_outputs(feeds)[0].rows[:, 0], formula(padded), rtol=1e-5)
            sizes.add(runner.pack_inputs(feeds).batch.sizes)
        assert len(sizes) == compilations


def test_an_epoch_of_small_minibatches_compiles_at_most_twice_on_a_gpu():
    for seed, row_limit in [(0, 70), (1, 70), (2, 70), (3, 0)]:
        planner = make_tagger_planner(BACKENDS["gpu"].cost_model, unroll_factor=8)
        for required in generate_epoch(seed, row_limit):
            capacity = planner.choose_capacities(required)[1]
            assert capacity.step_count >= required[1].count_time_steps(capacity.slot_count, 8)
        assert len(planner.compiled) <= 2


def test_a_static_loop_shrinks_soon_after_one_very_long_sequence():
    batch = LayoutGroup()
    planner = CapacityPlanner([batch, LayoutGroup(batch, unroll_factor=8)], BACKENDS["gpu"].cost_model)
    steps = [
        planner.choose_capacities([RequiredCapacity(1), RequiredCapacity(length, length)])[1].step_count
        for length in [100_000, 10, 10, 10]
    ]
    assert (steps[0], steps[-1]) == (100_000, 16)


def generate_prefixes(sequence_count, lengths):
    return ([RequiredCapacity(sequence_count), RequiredCapacity(sequence_count * n, n)] for n in lengths)


@pytest.mark.parametrize("sequence_count", [1, 5])
def test_a_growing_prefix_needs_three_capacities(backend, sequence_count):
    batch = LayoutGroup()
    groups = [batch, LayoutGroup(batch, unroll_factor=8, has_width=True, row_flops=1e6, loop_row_flops=1e6)]
    planner = CapacityPlanner(groups, backend.cost_model, predicts_growth=True)
    for required in generate_prefixes(sequence_count, range(1, 61)):
        capacity = planner.choose_capacities(required)[1]
        assert capacity.row_count >= required[1].row_count and capacity.width >= required[1].max_length
    assert len(planner.compiled) == 3


def test_a_prefix_of_expensive_rows_gets_little_headroom():
    batch = LayoutGroup()
    planner = CapacityPlanner([batch, LayoutGroup(batch, row_flops=1e10)], COST_MODEL, predicts_growth=True)
    capacities = [planner.choose_capacities(required) for required in generate_prefixes(1, (100, 101))]
    assert capacities[-1][1].row_count <= 160


def test_eval_of_a_growing_prefix_compiles_three_times():
    model, data = C.sequence.last(C.sequence.input_variable(1) * 17), np.arange(60, dtype=np.float32)[:, None]
    with record_compilations() as names:
        results = [model.eval([data[:length]]) for length in range(1, 61)]
    assert_allclose(np.concatenate(results), 17 * data)
    assert len(names) == 3


def test_a_state_without_step_counts_is_restored():
    planner = make_tagger_planner()
    assert planner.restore_state({"known": [[14, 0, 0, 70, 4, 0]], "suited": [], "classes": [], "debts": []})
    assert planner.compiled == [(Capacity(14), Capacity(70, 4))]
