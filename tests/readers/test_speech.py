"""HTK features, MLF labels and Kaldi tables."""

import struct

import kaldi_native_io as kaldi
import numpy as np
import pytest
from cntk_layers.readers import HTKFeatureDeserializer, HTKMLFDeserializer, KaldiDeserializer, ReadError, StreamDef
from cntk_layers.readers.speech import utterances

from tests.readers.samples import as_lists, htk_bytes, read

A, B = np.arange(8.0).reshape(4, 2), 100 + np.arange(4.0).reshape(2, 2)
SCP = "a.mfc=a.htk[0,3]\nb.mfc=.../b.htk[0,1]\n"
MLF = '#!MLF!#\n"*/b.lab"\n0 2 s0\n.\n"a.lab"\n0 99999 s1 -7.5 ph\n100000 100000 s0\n100000 400000 s2\n.\n'
CLASSES = [[1, 2, 2, 2], [0, 0]]


@pytest.fixture(autouse=True)
def directory(put, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, contents in {"a.htk": htk_bytes(A), "b.htk": htk_bytes(B, "<"), "a.scp": SCP, "a.mlf": MLF}.items():
        put(name, contents)
    put("states", "s0\ns1\n\ns2\n")


def features(name="x", shape=2, scp="a.scp", **options):
    return HTKFeatureDeserializer({name: StreamDef(shape=shape, scp=scp, **options)})


def labels(shape=3, boundaries=False):
    return HTKMLFDeserializer("states", {"y": StreamDef(shape=shape, mlf="a.mlf")}, boundaries)


def spliced(frames, left, right):
    padded = np.pad(frames, [(left, right), (0, 0)], "edge")
    return [padded[step : step + left + right + 1].ravel().tolist() for step in range(len(frames))]


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n").replace(" s", "\ts")])
def test_features_and_labels_are_joined_by_name(put, saved):
    put("a.scp", saved(SCP))
    put("a.mlf", saved(MLF))
    streams = as_lists(read([features(), labels()]))
    assert streams == {"x": [A.tolist(), B.tolist()], "y": [np.eye(3)[classes].tolist() for classes in CLASSES]}


def test_phone_boundaries_are_twos():
    assert [label.max(1).tolist() for label in read([features(), labels(boundaries=True)])["y"]] == [
        [2, 2, 1, 1],
        [2, 1],
    ]


@pytest.mark.parametrize("chunk_bytes", [1, 10**6])
def test_context_repeats_the_edges_of_each_utterance(monkeypatch, chunk_bytes):
    monkeypatch.setattr(utterances, "CHUNK_BYTES", chunk_bytes)
    streams = as_lists(read([features(context=(1, 2)), features("inferred", 6)]))
    assert streams == {"x": [spliced(A, 1, 2), spliced(B, 1, 2)], "inferred": [spliced(A, 1, 1), spliced(B, 1, 1)]}
    with pytest.raises(ReadError, match="set shape=2"):
        features(shape=6, context=(1, 1))


def test_frame_mode_shuffles_frames_with_their_context_and_labels():
    streams = read([features(context=(1, 1)), labels()], frame_mode=True, randomize=True)
    pairs = [(x[0].tolist(), y.argmax()) for x, y in zip(streams["x"], streams["y"], strict=True)]
    assert pairs != sorted(pairs) == list(zip(spliced(A, 1, 1) + spliced(B, 1, 1), sum(CLASSES, []), strict=True))


def test_one_frame_is_broadcast(put):
    put("one.scp", "b=a.htk[3,3]\na=b.htk[1,1]\n")
    streams = as_lists(read([features(), features("speaker", scp="one.scp", broadcast=True)]))
    assert streams["speaker"] == [[[102, 103]] * 4, [[6, 7]] * 2]
    with pytest.raises(ReadError, match="needs one frame"):
        read([features(), features("speaker", broadcast=True)])


def test_compressed_features_and_a_bare_path(put):
    header = struct.pack(">iihh4f", 6, 100000, 4, 0x409, 2, 4, 1, -1)
    put("c.htk", header + np.array([[1, 5], [-3, 9]], ">i2").tobytes())
    assert as_lists(read(features(scp=[put("c.scp", "c.htk\n")]))) == {"x": [[[1, 1], [-1, 2]]]}


def test_an_utterance_without_labels_is_dropped(put):
    put("a.scp", SCP + "c.mfc=a.htk[0,1]\n")
    with pytest.warns(UserWarning, match="dropped 1 sequence that a.mlf lacks"):
        assert len(read([features(), labels()])["x"]) == 2


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.scp", SCP.replace("0,1", "0,2"), "a.scp, line 2: .*frames 0 to 2"),
        ("a.scp", SCP.replace("0,1", "0;1"), r"a.scp, line 2: .*name=path\["),
        ("a.scp", SCP.replace("b.mfc", "a.mfc"), "a.scp, line 2: .*same name"),
        ("a.scp", SCP.replace("0,3", "0,2"), "'a' has 4 frames of 'y' and 3 of 'x'"),
        ("b.htk", htk_bytes(B)[:-1], "a.scp, line 2: .*claims 2 frames"),
        ("b.htk", htk_bytes(np.ones((2, 3))), "a.scp, line 2: .*frames of 2 values"),
        ("b.htk", htk_bytes(B * np.inf), "a.scp, line 2: .*not finite"),
        ("a.mlf", MLF[8:], "a.mlf, line 1: .*starts with"),
        ("a.mlf", MLF.replace("s2", "s9"), "a.mlf, line 8: .*'s9'"),
        ("a.mlf", MLF.replace("0 2 s0", "1 2 s0"), "a.mlf, line 3: .*starts at frame 1"),
        ("a.mlf", MLF.replace("0 2 s0", "s0"), "a.mlf, line 3: .*expected a start"),
        ("a.mlf", MLF.replace("400000", "4" + "0" * 15), "a.mlf, line 8: .*limit"),
        ("a.mlf", MLF[:-2], "a.mlf, line 5: .*only a dot"),
        ("states", "s0\ns1\ns0\n", "states, line 3: .*twice"),
        ("states", "s0\ns1\nother\ns2\n", "a.mlf, line 5: .*class 3"),
    ],
    ids=lambda value: "",
)
def test_bad_files_are_named(put, name, contents, message):
    put(name, contents)
    with pytest.raises(ReadError, match=message):
        read([features(), labels()])


def test_max_errors_skips_an_utterance(put):
    put("a.htk", b"")
    with pytest.warns(UserWarning, match="line 1"):
        assert as_lists(read(features(), max_errors=1)) == {"x": [B.tolist()]}


def write_table(writer, specifier, values, *options):
    with writer(specifier) as table:
        for key, value in zip("ab", values, strict=True):
            table.write(key, value, *options)


def table(name, path, shape=2, **options):
    return KaldiDeserializer({name: StreamDef(shape=shape, scp=path, **options)})


@pytest.mark.parametrize("path", ["x.ark", "x.scp", "scp,s:x.scp"])
@pytest.mark.parametrize(
    ("writer", "mode", "options"),
    [
        (kaldi.FloatMatrixWriter, "", ()),
        (kaldi.FloatMatrixWriter, ",t", ()),
        (kaldi.DoubleMatrixWriter, "", ()),
        (kaldi.CompressedMatrixWriter, "", (kaldi.CompressionMethod.kSpeechFeature,)),
        (kaldi.CompressedMatrixWriter, "", (kaldi.CompressionMethod.kTwoByteAuto,)),
        (kaldi.CompressedMatrixWriter, "", (kaldi.CompressionMethod.kOneByteAuto,)),
    ],
)
def test_kaldi_tables(path, writer, mode, options):
    dtype = np.float64 if writer is kaldi.DoubleMatrixWriter else np.float32
    write_table(writer, f"ark,scp{mode}:x.ark,x.scp", [dtype(A), dtype(B)], *options)
    write_table(kaldi.Int32VectorWriter, f"ark{mode}:y.ark", CLASSES)
    write_table(kaldi.FloatVectorWriter, f"ark{mode}:v.ark", np.float32([[1, 2], [3, 4]]))
    streams = read([table("x", path), table("y", "y.ark", 3, is_sparse=True), table("v", "v.ark", broadcast=True)])
    np.testing.assert_allclose(np.concatenate(streams["x"]), np.concatenate([A, B]), atol=0.05 * bool(options))
    assert [label.argmax(1).tolist() for label in streams["y"]] == CLASSES
    assert as_lists(streams)["v"] == [[[1, 2]] * 4, [[3, 4]] * 2]


def test_a_kaldi_table_runs_no_command_and_claims_no_more_than_it_holds(put, tmp_path):
    with pytest.raises(ReadError, match="x.scp, line 1: .*commands are not run"):
        read(table("x", put("x.scp", "a touch ran |\n")))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ReadError, match="x.ark: at byte 0: .*claims 2000000000 x 2"):
        read(table("x", put("x.ark", b"a \0BFM " + struct.pack("<bibi", 4, 2 * 10**9, 4, 2))))


@pytest.mark.parametrize(
    ("range_specifier", "expected_index"),
    [("[2:11]", np.s_[2:]), ("[2:5,0:1]", np.s_[2:6, :2]), ("[:,1:3]", np.s_[:, 1:]), ("[3:12,:]", np.s_[3:])],
)
def test_kaldi_scp_range_specifier(put, tmp_path, range_specifier, expected_index):
    matrix = np.arange(40, dtype=np.float32).reshape(10, 4)
    with kaldi.FloatMatrixWriter("ark,scp:x.ark,x.scp") as writer:
        writer.write("utterance", matrix)
    put("x.scp", f"{(tmp_path / 'x.scp').read_text().strip()}{range_specifier}\n")
    expected = matrix[expected_index]
    assert [entry.shape for _, entry in kaldi.SequentialFloatMatrixReader("scp:x.scp")] == [expected.shape]
    np.testing.assert_array_equal(read(table("x", "x.scp", expected.shape[1]))["x"][0], expected)


@pytest.mark.parametrize("range_specifier", ["[0:7]", "[2:1]", "[0:3,0:2]", "[1]", "[0:1,0:1,0:1]"])
def test_a_kaldi_range_outside_the_entry_is_named(put, range_specifier):
    write_table(kaldi.FloatMatrixWriter, "ark:x.ark", [np.float32(A), np.float32(B)])
    with pytest.raises(ReadError, match=r"x.scp, line 1: .*shape \(4, 2\)"):
        read(table("x", put("x.scp", f"a x.ark:2{range_specifier}\n")))


def test_a_kaldi_range_selects_the_elements_of_a_vector(put):
    write_table(kaldi.FloatVectorWriter, "ark:v.ark", np.float32([[1, 2, 3], [4, 5, 6]]))
    assert as_lists(read(table("v", put("v.scp", "a v.ark:2[1:2]\n")))) == {"v": [[[2, 3]]]}


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("sample_period", [0, 65536, 100000])
def test_htk_byte_order_does_not_depend_on_the_sample_period(put, order, sample_period):
    put("a.htk", struct.pack(f"{order}iihh", 4, sample_period, 8, 9) + A.astype(f"{order}f4").tobytes())
    assert as_lists(read(features())) == {"x": [A.tolist(), B.tolist()]}
