"""How `MinibatchSource` sizes, orders, splits and resumes minibatches."""

import gc
import json
import threading

import numpy as np
import pytest
from cntk_layers.readers import MinibatchSource, StreamDef, StreamDefs
from cntk_layers.readers.shuffling import mersenne_twister_64
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cntk_layers as C
from tests.readers.samples import ctf

FLAT, RAGGED = ([1] * 10,), ([3, 1, 4, 2, 5], [1, 3, 1, 1, 1])
reusing_fixtures = settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])


def numbers(source, minibatch):
    return [int(sequence[0, 0]) for sequence in minibatch[source.streams.x].as_sequences()] if minibatch else []


def transcript(source, size, count, **options):
    """Such as '0123 / 45* / -', where * marks the end of a sweep and - an empty minibatch."""
    parts = []
    for _ in range(count):
        minibatch = source.next_minibatch(size, **options)
        is_end = bool(minibatch) and minibatch[source.streams.x].end_of_sweep
        parts.append("".join(map(str, numbers(source, minibatch))) + "*" * is_end or "-")
    return " / ".join(parts)


@pytest.mark.parametrize(
    ("lengths", "options", "size", "expected"),
    [
        (RAGGED, {}, 5, "0 / 1 / 2 / 3 / 4*"),
        (RAGGED, {}, 6, "01 / 23 / 4*"),
        (RAGGED, {}, 1, "0 / 1 / 2"),
        (FLAT, {}, 4, "0123 / 4567 / 8901* / 2345 / 6789*"),
        (FLAT, {}, 23, "01234567890123456789012*"),
        (FLAT, {"max_sweeps": 1}, 4, "0123 / 4567 / 89* / - / -"),
        (FLAT, {"max_sweeps": 0}, 4, "-"),
        (FLAT, {"max_samples": 7}, 4, "0123 / 456 / -"),
        (FLAT, {"max_samples": C.io.FULL_DATA_SWEEP}, 6, "012345 / 6789* / -"),
        (RAGGED, {"max_samples": 6}, 99, "01 / -"),
        (RAGGED, {"max_samples": 7}, 99, "012 / -"),
        (FLAT, {"frame_mode": True}, 4.0, "0123"),
        (FLAT, {"randomize": True}, 10, "4739128650* / 1286570934* / 8573649102*"),
        (FLAT, {"randomize": True, "randomization_seed": 1}, 10, "1286570934*"),
        (FLAT, {"randomize": True, "randomization_window_in_chunks": 0}, 10, "0123456789*"),
    ],
)
def test_minibatches_are_those_of_cntk(numbered, lengths, options, size, expected):
    source = MinibatchSource(numbered(*lengths), **{"randomize": False, **options})
    assert transcript(source, size, expected.count("/") + 1) == expected


def test_the_generator_is_the_standard_one():
    assert mersenne_twister_64(5489, 10000)[-1] == 9981545732273789042  # The C++ standard's check value.


@pytest.mark.parametrize(("counted", "size", "expected"), [("x", 4, "01 / 2 / 3 / 4*"), ("y", 3, "0 / 1 / 234*")])
def test_one_stream_can_define_the_size(numbered, counted, size, expected):
    streams = StreamDefs(**{name: StreamDef(name, 1, defines_mb_size=name == counted) for name in "xy"})
    source = MinibatchSource(C.io.CTFDeserializer(numbered(*RAGGED).origin, streams), randomize=False)
    assert transcript(source, size, expected.count("/") + 1) == expected


def test_sequences_without_a_size_or_too_long_are_dropped_with_a_warning(numbered):
    streams = StreamDefs(x=StreamDef("x", 1, max_sequence_length=2), y=StreamDef("y", 1, defines_mb_size=True))
    deserializer = C.io.CTFDeserializer(numbered([1, 1, 3, 1], [1, 0, 1, 1]).origin, streams)
    with pytest.warns(UserWarning, match="dropped 1 sequence") as caught:
        assert transcript(MinibatchSource(deserializer, randomize=False), 2, 2) == "03* / 03*"
    assert len(caught) == 2


def test_a_minibatch_describes_itself_and_feeds_a_model(numbered):
    source, x = MinibatchSource(numbered(*RAGGED), randomize=False), C.sequence.input_variable(1)
    minibatch = source.next_minibatch(6, {x: source.streams.x, "y": "y"})
    data = minibatch[x]
    assert (data.shape, data.num_samples, data.num_sequences, minibatch["y"].num_samples) == ((2, 3, 1), 4, 2, 4)
    assert data.mask.tolist() == [[2, 1, 1], [2, 0, 0]]
    assert data.asarray().dtype == np.float32
    assert source.current_position == {"minibatchSourcePosition": 6}
    assert C.sequence.reduce_sum(x + 1).eval({x: data}).ravel().tolist() == [3, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"max_samples": 0},
        {"max_samples": 5, "max_sweeps": 1},
        {"randomization_window_in_samples": 5},
        {"frame_mode": True, "truncation_length": 2},
        {"max_errors": -1},
    ],
)
def test_options_that_conflict_are_refused(numbered, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MinibatchSource(numbered(*FLAT), **options)


def test_bad_requests_are_refused(numbered):
    source = MinibatchSource(numbered(*RAGGED))
    with pytest.raises(ValueError, match="at least 1"):
        source.next_minibatch(0)
    with pytest.raises(ValueError, match="partition index"):
        source.next_minibatch(4, num_data_partitions=2, partition_index=2)
    with pytest.raises(ValueError, match="no stream 'z'"):
        source["z"]
    with pytest.raises(C.io.ReadError, match="frame_mode"):
        MinibatchSource(numbered(*RAGGED), frame_mode=True).next_minibatch(4)


def test_partitions_take_turns_and_none_is_empty_before_the_end(numbered):
    part = {"num_data_partitions": 2, "partition_index": 1}
    assert (
        transcript(MinibatchSource(numbered(*FLAT), randomize=False, max_sweeps=1), 4, 4, **part) == "13 / 57 / 9* / -"
    )
    assert transcript(MinibatchSource(numbered(*RAGGED), randomize=False), 1, 4, **part) == "1 / 3 / 0* / 2"


layouts = st.tuples(st.lists(st.integers(1, 4), min_size=1, max_size=40), st.sampled_from([None, 20, 70]))
orders = st.fixed_dictionaries(
    {
        "randomize": st.booleans(),
        "randomization_window_in_chunks": st.integers(1, 5),
        "randomization_seed": st.integers(0, 9),
    }
)


@reusing_fixtures
@given(layouts, orders, st.integers(1, 4), st.integers(1, 12))
def test_each_sequence_comes_once_a_sweep_across_any_partitions(numbered, layout, order, partitions, size):
    deserializer, count = numbered(layout[0], chunk_bytes=layout[1]), len(layout[0])
    whole = MinibatchSource(deserializer, max_sweeps=2, **order)
    expected = numbers(whole, whole.next_minibatch(1000))
    assert sorted(expected[:count]) == sorted(expected[count:]) == list(range(count))
    for index in range(partitions):
        source, served = MinibatchSource(deserializer, max_sweeps=2, **order), []
        while minibatch := source.next_minibatch(size, None, None, partitions, index):
            served += numbers(source, minibatch)
        assert served == expected[index::partitions]


@reusing_fixtures
@given(layouts, orders, st.integers(0, 12), st.integers(1, 12), st.sampled_from([0, 0, 2, 3]), st.integers(1, 2))
def test_restoring_resumes_the_same_order(numbered, layout, order, before, size, truncation, partitions):
    deserializer = numbered(layout[0], chunk_bytes=layout[1])
    source, fresh = (MinibatchSource(deserializer, truncation_length=truncation, **order) for _ in range(2))
    part = {"num_data_partitions": partitions, "partition_index": partitions - 1}
    transcript(source, size, before, **part)
    state = json.loads(json.dumps(source.get_checkpoint_state()))
    expected = transcript(source, size, 8, **part), source.get_checkpoint_state()
    for restored in (fresh, source):
        restored.restore_from_checkpoint(state)
        assert (transcript(restored, size, 8, **part), restored.get_checkpoint_state()) == expected


def test_restoring_revives_an_exhausted_source_and_skips_whole_sweeps(numbered):
    source = MinibatchSource(numbered(*FLAT), randomize=False, max_sweeps=1)
    assert transcript(source, 10, 2) == "0123456789* / -"
    source.current_position = {"minibatchSourcePosition": 8}
    assert transcript(source, 10, 1) == "89*"
    source = MinibatchSource(numbered(*FLAT), randomize=False)
    source.current_position = {"minibatchSourcePosition": 10**15 + 3}
    assert transcript(source, 2, 1) == "34"


@pytest.mark.parametrize(
    "window",
    [
        {"randomization_window_in_chunks": 4},
        {"randomization_window_in_chunks": 0, "randomization_window_in_samples": 40},
    ],
)
def test_the_window_bounds_how_many_chunks_are_open(put, window):
    deserializer = ctf(put("a.ctf", "".join(f"|x {number:04}\n" for number in range(200))), x=(1, False))
    deserializer._chunk_bytes = 75
    source = MinibatchSource(deserializer, max_sweeps=1, **window)
    chunks = np.array(numbers(source, source.next_minibatch(200))) // 10
    spans = [np.flatnonzero(chunks == chunk)[[0, -1]] for chunk in range(20)]
    assert max(sum(first <= now <= last for first, last in spans) for now in range(200)) == 4


@pytest.mark.parametrize("randomize", [True, False])
def test_a_file_that_fits_in_the_window_is_parsed_once(numbered, tmp_path, randomize):
    source = MinibatchSource(numbered([1] * 30, chunk_bytes=60), randomize=randomize)
    source.next_minibatch(30)
    (tmp_path / "numbered.ctf").unlink()
    assert sorted(numbers(source, source.next_minibatch(600))) == sorted(list(range(30)) * 20)


@pytest.mark.parametrize(("length", "size", "expected"), [(2, 4, [4, 4, 3, 2, 2]), (3, 3, [3, 3, 3, 3, 3])])
def test_truncation_fills_batch_slots(numbered, length, size, expected):
    source = MinibatchSource(numbered(RAGGED[0]), randomize=False, max_sweeps=1, truncation_length=length)
    served = [minibatch[source.streams.x] for minibatch in source.minibatches(size)]
    assert [data.num_samples for data in served] == expected
    assert [data.end_of_sweep for data in served] == [False] * 4 + [True]


def test_a_truncated_sequence_continues_where_it_was_cut(numbered):
    source = MinibatchSource(numbered(RAGGED[0]), max_sweeps=1, truncation_length=2)
    previous, lengths = [], [0] * 5
    for size in (4, 6, 2, 2, 4, 4, 4, 4):
        if minibatch := source.next_minibatch(size):
            value, current = minibatch[source.streams.x].data, numbers(source, minibatch)
            for number, length, continued in zip(current, value.lengths, value.continues, strict=True):
                assert previous[continued] == number if lengths[number] else continued == -1
                lengths[number] += length
            previous = current
    assert lengths == RAGGED[0]
    with pytest.raises(C.io.ReadError, match="one length"):
        MinibatchSource(numbered(*RAGGED), truncation_length=2).next_minibatch(4)


def test_a_recurrence_carries_its_state_across_the_cuts(numbered):
    source = MinibatchSource(numbered(RAGGED[0]), randomize=False, max_sweeps=1, truncation_length=2)
    x, seen = C.sequence.input_variable(1), {}
    steps_so_far = C.layers.Recurrence(C.plus)(x * 0 + 1)
    for minibatch in source.minibatches(4):
        results = steps_so_far.eval({x: minibatch[source.streams.x]})
        for number, result in zip(numbers(source, minibatch), results, strict=True):
            seen.setdefault(number, []).extend(result.ravel())
    assert seen == {number: list(range(1, length + 1)) for number, length in enumerate(RAGGED[0])}


def test_a_loop_over_an_endless_source_is_one_sweep(numbered):
    source = MinibatchSource(numbered(*FLAT))
    for expected in ([4, 7, 3, 9, 1, 2, 8, 6, 5, 0], [1, 2, 8, 6, 5, 7, 0, 9, 3, 4]):
        assert [number for minibatch in source.minibatches(4) for number in numbers(source, minibatch)] == expected
    assert len(list(source)) == 1


def test_no_thread_outlives_a_source(numbered):
    before = set(threading.enumerate())
    source = MinibatchSource(numbered([1] * 500, chunk_bytes=50), randomization_window_in_chunks=2)
    source.next_minibatch(4)
    del source
    gc.collect()
    assert set(threading.enumerate()) <= before
    with MinibatchSource(numbered(*FLAT), randomize=False) as source:
        source.next_minibatch(4)
    assert set(threading.enumerate()) <= before
    assert transcript(source, 4, 1) == "4567"


def test_an_error_ahead_is_raised_in_turn_and_loses_nothing(put):
    deserializer = ctf(put("a.ctf", "".join(f"|x {number}\n" for number in [*range(10, 60), "oops"])), x=(1, False))
    deserializer._chunk_bytes = 30
    source = MinibatchSource(deserializer, randomize=False)
    assert numbers(source, source.next_minibatch(3)) == [10, 11, 12]
    for _ in range(2):
        with pytest.raises(C.io.ReadError, match="line 51: .*'oops'"):
            source.next_minibatch(100)
    assert numbers(source, source.next_minibatch(3)) == [13, 14, 15]


def test_checkpoint_of_an_unread_source_restores_the_first_minibatch(tmp_path):
    path = tmp_path / "data.ctf"
    path.write_text("".join(f"|x {value}\n" for value in range(20)))
    source = C.io.MinibatchSource(C.io.CTFDeserializer(str(path), C.io.StreamDefs(x=C.io.StreamDef("x", shape=1))))
    state = source.get_checkpoint_state()
    expected = source.next_minibatch(5)[source.streams.x].asarray()
    source.restore_from_checkpoint(state)
    np.testing.assert_array_equal(source.next_minibatch(5)[source.streams.x].asarray(), expected)
