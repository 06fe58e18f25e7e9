"""Data in memory, and the classes that users subclass."""

import numpy as np
import pytest
import scipy.sparse
from cntk_layers.readers import MinibatchSourceFromData, StreamInformation

import cntk_layers as C
from tests.readers.samples import as_lists, read
from tests.readers.test_source import transcript

SAMPLES = np.arange(5, dtype=np.float32).reshape(5, 1, 1)
SEQUENCES = [np.full((length, 1), number, np.float32) for number, length in enumerate([3, 1, 4, 2, 5])]


@pytest.mark.parametrize(
    ("data", "limit", "size", "expected"),
    [
        (SAMPLES, C.io.INFINITELY_REPEAT, 3, "012 / 34* / 012"),
        (SAMPLES, 7, 3, "012 / 34* / 01* / -"),
        (SAMPLES, C.io.FULL_DATA_SWEEP, 9, "01234* / -"),
        (SEQUENCES, 15, 5, "01 / 2 / 3 / 4* / -"),
        (C.Value(SEQUENCES), 6, 2, "0 / 1 / 2* / -"),
    ],
)
def test_minibatches_stop_at_the_end_of_the_data(data, limit, size, expected):
    assert transcript(MinibatchSourceFromData({"x": data}, limit), size, expected.count("/") + 1) == expected


def test_workers_take_turns_and_a_checkpoint_resumes():
    source, other = (MinibatchSourceFromData({"x": SAMPLES}) for _ in range(2))
    assert transcript(source, 3, 3, number_of_workers=2, worker_rank=0) == "02 / 3* / 02"
    other.restore_from_checkpoint(source.get_checkpoint_state())
    assert transcript(other, 3, 1, number_of_workers=2, worker_rank=1) == "4*"


def test_types_say_which_axis_is_the_sequence():
    data, kinds = np.arange(12).reshape(2, 3, 2), C.layers
    source = MinibatchSourceFromData(
        {
            "steps": (data, kinds.Sequence[kinds.Tensor[2]]),
            "whole": (data, kinds.Tensor[np.float64, 6]),
            "labels": scipy.sparse.eye(2, 4, dtype=int, format="csr"),
        }
    )
    steps, whole, labels = source.next_minibatch(6).values()
    assert (steps.shape, steps.num_samples, steps.data.dtype) == ((2, 3, 2), 6, np.float32)
    assert (whole.shape, whole.num_samples, whole.data.dtype) == ((2, 6), 2, np.float64)
    assert labels.is_sparse and labels.data.rows.to_dense().tolist() == np.eye(2, 4).tolist()


def test_a_minibatch_does_not_change_with_its_array():
    data = np.ones((2, 2), np.float32)
    [served] = MinibatchSourceFromData({"x": data}).next_minibatch(2).values()
    data[:] = 0
    assert served.asarray().sum() == 4
    with pytest.raises(ValueError, match="same number"):
        MinibatchSourceFromData({"x": data, "y": data[:1]})


class Chunks(C.io.UserDeserializer):
    def __init__(self, *chunks):
        super().__init__()
        self.chunks = chunks

    def stream_infos(self):
        return [
            StreamInformation("x", 0, "dense", np.float32, (1,)),
            StreamInformation("y", 1, "sparse", np.float32, (2,)),
        ]

    def num_chunks(self):
        return len(self.chunks)

    def get_chunk(self, chunk_id):
        return self.chunks[chunk_id]()


def test_a_user_deserializer_gives_samples_or_sequences_anew_in_each_sweep():
    counter, eye = iter(range(9)), scipy.sparse.eye(2, format="csr")
    chunks = Chunks(
        lambda: {"x": np.full((2, 1), next(counter)), "y": eye},
        lambda: {"x": [], "y": []},
        lambda: {"x": [np.array([[7], [8]])], "y": [np.array([[0, 3]])]},
    )
    streams = as_lists(read(chunks, max_sweeps=2))
    assert streams["x"] == [[[0]], [[0]], [[7], [8]], [[1]], [[1]], [[7], [8]]]
    assert streams["y"] == [[[1, 0]], [[0, 1]], [[0, 3]]] * 2
    assert len(read(chunks, randomize=True)["x"]) == 3


def test_a_user_deserializers_mistakes_reach_the_caller():
    with pytest.raises(ZeroDivisionError):
        read(Chunks(lambda: 1 / 0))
    with pytest.raises(RuntimeError, match="StopIteration"):
        read(Chunks(lambda: next(iter([]))))
    with pytest.raises(C.io.ReadError, match=r"Chunks.get_chunk\(0\): stream 'x' has samples of shape"):
        read(Chunks(lambda: {"x": np.ones((2, 3)), "y": np.eye(2)}))
    with pytest.raises(ValueError, match="cannot be combined"):
        read([Chunks(dict), Chunks(dict)])


def test_a_user_source_gets_streams_and_a_loop():
    class Twice(C.io.UserMinibatchSource):
        left = 2

        def stream_infos(self):
            return [StreamInformation("x", 0, "dense", np.float32, (1,))]

        def next_minibatch(self, num_samples, number_of_workers, worker_rank, device=None):
            self.left -= 1
            data = C.io.MinibatchData(C.Value(np.ones((num_samples, 1))), num_samples, num_samples, not self.left)
            return {self.streams.x: data} if self.left >= 0 else {}

    source = Twice()
    assert [(it["in"].num_samples, it["in"].sweep_end) for it in source.minibatches(3, {"in": source["x"]})] == [
        (3, False),
        (3, True),
    ]
    assert source.get_checkpoint_state() == {}
