"""Writing CTF and CBF, reading CBF, and the helpers that go through a whole file."""

import struct

import numpy as np
import pytest
import scipy.sparse
from cntk_layers.readers import CBFDeserializer, ReadError, StreamDef, whole
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import cntk_layers as C
from tests.readers.samples import as_lists, ctf, read, sequences

MAGIC = struct.pack("<Q", 0x636E746B5F62696E)
elements = st.one_of(st.just(0), st.floats(width=32, allow_nan=False, allow_infinity=False))
sequence = st.integers(1, 3).flatmap(lambda steps: arrays(np.float32, (steps, 3), elements=elements))


def cbf_by_hand(kind="f", index=2, samples=2):
    """Dense x, [[1, 2], [3, 4]] and [[5, 6]]; sparse y, [[0, 0, 7]] and [[8, 9, 0], [0, 0, 0]]."""
    chunk = struct.pack(f"<II I4{kind} I2{kind}", 2, 2, samples, 1, 2, 3, 4, 1, 5, 6)
    chunk += struct.pack(f"<Ii{kind}ii Ii2{kind}2i2i", 1, 1, 7, index, 1, 2, 2, 8, 9, 0, 1, 2, 0)
    streams = struct.pack("<BI1sBI BI1sBI", 0, 1, b"x", kind == "d", 2, 1, 1, b"y", kind == "d", 3)
    header = MAGIC + struct.pack("<II", 1, 2) + streams + struct.pack("<qIIq", 12, 2, 4, 12 + len(chunk))
    return MAGIC + struct.pack("<I", 1) + chunk + header


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(sequence, sequence), min_size=1, max_size=5), st.sampled_from([1, 100, 10**6]))
def test_writing_then_reading_gives_the_same_data(tmp_path, items, chunk_bytes):
    dense, sparse = zip(*items, strict=True)
    data, expected = (
        {"x": dense, "y": [scipy.sparse.csr_matrix(it) for it in sparse]},
        as_lists({"x": dense, "y": sparse}),
    )
    C.io.write_ctf(tmp_path / "a.ctf", data)
    values = C.io.read_all(ctf(tmp_path / "a.ctf", x=(3, False), y=(3, True)))
    assert as_lists({name: sequences(value) for name, value in values.items()}) == expected
    C.io.write_cbf(tmp_path / "a.cbf", values, chunk_bytes)
    assert as_lists(read(CBFDeserializer(tmp_path / "a.cbf"))) == expected


def test_samples_are_written_without_ids(tmp_path):
    C.io.write_ctf(
        tmp_path / "a.ctf",
        {"x": np.uint8([[[1], [2]], [[3], [4]]]), "y": C.Value.one_hot([2, 0], 3), "z": [[0.5], [1]]},
    )
    assert (tmp_path / "a.ctf").read_text() == "|x 1 2 |y 2:1 |z 0.5\n|x 3 4 |y 0:1 |z 1.0\n"


@pytest.mark.parametrize("write", [C.io.write_ctf, C.io.write_cbf])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": np.array([1, np.nan])}, "value nan"),
        ({"x": np.array([1e39])}, "finite float32"),
        ({"x": np.ones(2), "y": np.ones(3)}, "same number"),
        ({"x": [np.ones((1, 2)), np.ones((0, 2))]}, "item 1 is empty"),
    ],
)
def test_unwritable_data_leaves_the_old_file(put, write, data, message):
    path = put("a", "old")
    with pytest.raises(ValueError, match=message):
        write(path, data)
    assert path.read_text() == "old"


@pytest.mark.parametrize(("kind", "dtype"), [("f", np.float32), ("d", np.float64)])
def test_cbf_is_read_as_specified(put, kind, dtype):
    streams = read(CBFDeserializer(put("a.cbf", cbf_by_hand(kind)), {"renamed": StreamDef("x", 2)}))
    assert as_lists(streams) == {"renamed": [[[1, 2], [3, 4]], [[5, 6]]], "y": [[[0, 0, 7]], [[8, 9, 0], [0, 0, 0]]]}
    assert streams["renamed"][0].dtype == streams["y"][0].dtype == dtype


def test_cbf_is_written_as_specified(put):
    path = put("a.cbf", cbf_by_hand())
    C.io.write_cbf(path, C.io.read_all(CBFDeserializer(path)))
    assert path.read_bytes() == cbf_by_hand()


@pytest.mark.parametrize(
    ("contents", "streams", "message"),
    [
        (b"|x 1 2 3 4 5 6\n", {}, "not a CBF file"),
        (cbf_by_hand()[:-5], {}, "cut short"),
        (cbf_by_hand(samples=2**32 - 1), {}, "claims more samples"),
        (cbf_by_hand(index=3), {}, "sequence 1 of stream 'y' has an index"),
        (cbf_by_hand().replace(struct.pack("<qI", 12, 2), struct.pack("<qI", 12, 2**31)), {}, "claims chunks"),
        (cbf_by_hand(), {"x": StreamDef("x", 5)}, "has shape"),
        (cbf_by_hand(), {"z": StreamDef("z")}, "no field 'z'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_cbf_is_refused(put, contents, streams, message):
    with pytest.raises(ReadError, match=f"a.cbf: .*{message}"):
        read(CBFDeserializer(put("a.cbf", contents), streams))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_mean_and_inverse_std(tmp_path, monkeypatch, is_sparse):
    monkeypatch.setattr(whole, "_ELEMENTS_AT_ONCE", 500)
    noise = np.random.RandomState(0).randn(50, 2)
    data = np.float32([noise[:, 0] + 1e4, np.maximum(noise[:, 1], 0), np.full(50, 0.1), np.zeros(50)]).T
    C.io.write_ctf(tmp_path / "a.ctf", {"x": scipy.sparse.csr_matrix(data) if is_sparse else data})
    source = C.io.MinibatchSource(ctf(tmp_path / "a.ctf", x=(4, is_sparse)))
    mean, factor = C.io.mean_and_inverse_std(source, source.streams.x)
    np.testing.assert_allclose(mean, data.mean(0, np.float64), rtol=1e-6)
    np.testing.assert_allclose(factor, [*1 / data[:, :2].std(0, np.float64), 1, 1], rtol=1e-6)
    assert source.current_position == {"minibatchSourcePosition": 0}
