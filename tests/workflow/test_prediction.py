import tracemalloc
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import cntk as C
from cntk_layers.workflow import datasets
from cntk_layers.workflow.batching import Batching
from cntk_layers.workflow.fields import Examples
from tests.workflow.models import SENTENCES, TABLE, create_tagger, open_ctf, write_ctf


def assert_tagged(outputs, sentences):
    assert list(map(len, outputs)) == list(map(len, sentences))
    assert_allclose(np.concatenate(outputs), TABLE[np.concatenate(sentences).astype(int)])


@pytest.mark.parametrize("options", [{}, {"batch_size": 3}, {"batch_tokens": 4}])
def test_predictions_keep_their_order_and_lengths(options):
    sentences = [[], *SENTENCES]
    assert_tagged(create_tagger().predict(pd.Series(sentences), **options), sentences)


def test_tokenizer_output_loses_its_padding():
    ids, masks = [[1, 2, 3], [4, 0, 0]], [[1, 1, 1], [1, 0, 0]]
    encodings = [SimpleNamespace(ids=row, attention_mask=mask) for row, mask in zip(ids, masks, strict=True)]
    for data in (encodings, {"input_ids": np.array(ids), "token_type_ids": ids, "attention_mask": np.array(masks)}):
        assert_tagged(create_tagger().predict(data), [[1, 2, 3], [4]])


def test_progress_is_shown_on_request(capsys):
    create_tagger().predict(SENTENCES, verbose=1)
    assert "100% 8 examples" in capsys.readouterr().err


def test_a_source_is_rewound(tmp_path):
    model, source = create_tagger(), open_ctf(write_ctf(tmp_path / "data.ctf"), randomize=False)
    assert_tagged(model.predict(source, 2, steps=1), SENTENCES[:2])
    assert_tagged(model.predict(source), SENTENCES)


def test_a_truncated_source_is_refused(tmp_path):
    with pytest.raises(ValueError, match="without truncation_length"):
        create_tagger().predict(open_ctf(write_ctf(tmp_path / "data.ctf"), truncation_length=2), batch_tokens=4)


def test_several_outputs_give_a_tuple():
    x = C.sequence.input_variable(1)
    steps, totals = C.combine(2 * x, C.sequence.reduce_sum(x)).predict([[1, 2], [3]])
    assert [each.tolist() for each in steps] == [[[2], [4]], [[6]]] and totals.tolist() == [[3], [3]]


def test_one_bare_sequence_is_refused():
    with pytest.raises(ValueError, match=r"pass \[sequence\]"):
        C.relu(C.sequence.input_variable(3)).predict(np.ones((5, 3)))


@pytest.mark.slow
def test_host_memory_is_the_result_plus_a_constant():
    model, sentences = C.sequence.reduce_sum(create_tagger()), SENTENCES * 10_000
    model.predict(sentences[:10_000])
    tracemalloc.start()
    result = model.predict(sentences)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.shape == (80_000, 3) and peak_bytes < result.nbytes + 5 * 2**20


def test_interleaved_streams_equal_whole_sequences():
    x = C.sequence.input_variable(1)
    model = C.layers.Recurrence(C.plus)(x) + C.sequence.past_value(x, time_step=2)
    _, first = model.eval_chunk([[1, 2]])
    _, others = model.eval_chunk([[10], [100, 200, 300]])
    for _ in range(2):
        assert model.eval_chunk([[3]], first)[0][0].item() == 6 + 1
    outputs, merged = model.eval_chunk([[400], [7], [3]], [others[1], None, first])
    assert [each.item() for each in outputs] == [1000 + 200, 7, 6 + 1]
    assert [each.item() for each in model.eval_chunk([[0], [0], [0]], merged)[0]] == [1000 + 300, 7, 6 + 2]
    with pytest.raises(ValueError, match="2 streams, but the data has 1"):
        model.eval_chunk([[1]], others)
    with pytest.raises(ValueError, match="of this model"):
        C.relu(model).eval_chunk([[1]], first)


@settings(deadline=None, derandomize=True, max_examples=50)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(1, 12), st.integers(1, 8))
def test_token_batches_are_as_full_as_the_limit_allows(lengths, limit, block_size):
    expected, token_count = [], limit
    for length in lengths:
        token_count += max(length, 1)
        if token_count > limit:
            expected.append(0)
            token_count = max(length, 1)
        expected[-1] += 1
    examples = Examples([[np.zeros((length, 2)) for length in lengths]], len(lengths))
    with mock.patch.object(datasets, "_LENGTH_BLOCK_SIZE", block_size):
        dataset = datasets.MemoryDataset(examples, [C.sequence.input_variable(2)], Batching(None, limit, None))
        assert [batch.example_count for batch in dataset.iterate_sweep()] == expected


def test_each_batch_sees_the_assignment_of_the_one_before_it():
    count = C.constant(0.0)
    model = C.input_variable(()) + C.assign(count, count + 1)
    assert model.predict(np.zeros(4, np.float32), batch_size=1).tolist() == [1, 2, 3, 4]
