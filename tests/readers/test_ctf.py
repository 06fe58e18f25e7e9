"""The CTF parser beyond the shared cases: numbers, chunks, faults, limits and joins."""

import re

import numpy as np
import pytest
from cntk_layers.readers import ReadError, StreamDef, StreamDefs, text
from cntk_layers.readers.decimals import make_buffer, parse_numbers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cntk_layers as C
from tests.readers.reference_ctf import NUMBER
from tests.readers.samples import as_lists, check_ctf_against_reference, ctf, read

DENSE = {"x": (1, False)}
numbers = st.one_of(
    st.from_regex(NUMBER, fullmatch=True),
    st.builds(lambda form, value: form % value, st.sampled_from([b"%r", b"%g", b"%f", b"%.18e"]), st.floats(-1e9, 1e9)),
    st.integers(0, 10**5).map(b"%d".__mod__),
)


def firsts(streams, name="x"):
    return [sequence[0, 0] for sequence in streams[name]]


@pytest.mark.parametrize("as_pairs", [False, True])
def test_every_short_word_is_judged_by_the_grammar(as_pairs):
    words = [b""]
    for _ in range(6):
        words = [b"", *(word + bytes([letter]) for word in words for letter in b"1.-e:x")]
    words = [b"2:" * as_pairs + word for word in words[1:]] + words[1:]
    buffer = make_buffer(b" ".join(words))
    parsed = parse_numbers(buffer, as_pairs)
    stops = np.cumsum([len(word) + 1 for word in words]) + len(make_buffer(b"")) - 2
    pattern = re.compile(rb"[0-9]+:" * as_pairs + b"(" + NUMBER + b")")
    good = {
        at: float(it[1])
        for at, word in enumerate(words)
        if (it := pattern.fullmatch(word)) and abs(float(it[1])) < 3e38
    }
    assert set(np.searchsorted(stops, parsed.bad_offsets)) == set(range(len(words))) - set(good)
    assert parsed.values[np.isfinite(parsed.values)].tolist() == np.float32(list(good.values())).tolist()


@settings(max_examples=100, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(numbers, min_size=1, max_size=6))
def test_numbers_are_those_of_python(words):
    with np.errstate(over="ignore"):
        expected = np.float32([float(word) for word in words])
    parsed = parse_numbers(make_buffer(b" ".join(words)))
    np.testing.assert_allclose(parsed.values, expected, rtol=1.2e-7)
    assert len(parsed.bad_offsets) == np.isinf(expected).sum()


@pytest.mark.parametrize("largest", [9, 99, 255, 256, 9999, 10000, 2**24])
def test_whole_numbers_of_any_width_are_exact(largest):
    values = [largest, *np.random.RandomState(0).randint(0, largest, 300), 0, 7]
    assert parse_numbers(make_buffer(" ".join(map(str, values)).encode())).values.tolist() == values


def test_very_long_numbers_are_read():
    words = [b"0" * 300 + b"7", b"0." + b"0" * 255 + b"25e256", b"1." + b"3" * 256, b"5"]
    np.testing.assert_allclose(parse_numbers(make_buffer(b" ".join(words))).values, [7, 2.5, 4 / 3, 5])


pieces = ["|x 1 2 3", "|x 4.5 -6 7e1 ", "|y 1:1", "|y 0:2 3:1 0:1", "|y", "|# c", "|z q", "\n", "\n", "\r\n", "\r"]
pieces += ["\n1 ", "\n2\t", "\n\ufeff3", " ", "|x 1 2 3 |y 2:1\n", "|x 1 2 3 |y 2:1\n"]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["", "0 "]), st.lists(st.sampled_from(pieces), max_size=8), st.sampled_from([None, 1, 25]))
def test_any_text_is_read_as_the_plain_parser_reads_it(tmp_path, head, parts, chunk_bytes):
    check_ctf_against_reference(tmp_path / "a.ctf", "".join([head, pieces[-1], *parts]).encode(), chunk_bytes)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_a_file_of_many_blocks_and_chunks(put, monkeypatch, line_end):
    monkeypatch.setattr(text.TextFile.blocks, "__defaults__", (0, None, 25))
    monkeypatch.setattr(text, "BLOCK_BYTES", 101)
    lines = [f"{step // 3} |x {step} 0 0 |y {step % 4}:{1 + (step == 70)}" for step in range(150)]
    assert check_ctf_against_reference(put("a.ctf", ""), line_end.join(lines).encode(), 700)
    for bad, cause in (("0 |x 1 2 3 |y", "id 0 is used twice"), ("|x 1 2", "2 values"), ("\0", "not UTF-8")):
        deserializer = ctf(put("a.ctf", line_end.join([*lines, "", bad])), x=(3, False), y=(4, True))
        deserializer._chunk_bytes = 700
        with pytest.raises(ReadError, match=f"line 152: .*{cause}"):
            read(deserializer)


def test_max_errors_skips_whole_sequences_and_counts_each_once(put):
    path = put("a.ctf", "0 |x 0\n1 |x 1\n1 |x bad\n1 |x worse\n2 |x 2\n3 |x 3 3\n4 |x 4\n")
    with pytest.warns(UserWarning, match="line [36]:") as caught:
        assert firsts(read(ctf(path, **DENSE), max_errors=2, max_sweeps=2)) == [0, 2, 4] * 2
    assert len(caught) == 2
    with pytest.warns(UserWarning), pytest.raises(ReadError, match="line 6: .*max_errors=1"):
        read(ctf(path, **DENSE), max_errors=1)
    with pytest.warns(UserWarning), pytest.raises(ReadError, match="no sequence to read"):
        read(ctf(path, x=(9, False)), max_errors=99, max_sweeps=C.io.INFINITELY_REPEAT)


def test_a_wrong_field_is_told_the_names_in_the_file(put):
    with pytest.raises(ReadError, match="'pixel'; this line has 'pixels', 'label'.*field="):
        read(ctf(put("a.ctf", "|pixels 1 |label 0:1 |# note"), pixel=(1, False)))


def test_a_line_past_the_limit_is_refused(put, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 5000)
    with pytest.raises(ReadError, match="line 2: .*limit"):
        read(ctf(put("a.ctf", "\n|x" + " 1" * 9000), x=(9000, False)))


def test_odd_names_and_shapes(put):
    path = put("a;[$b$ #.ctf", "|größe_des_bildes 1 2 3 4 |größe_des_bildes2 9 |y 3:1\n")
    streams = StreamDefs(items=StreamDef("größe_des_bildes", (2, 2)), y=StreamDef("y", (2, 2), True))
    values = C.io.read_all(C.io.CTFDeserializer(path, streams))
    assert values["items"].asarray().tolist() == [[[[1, 2], [3, 4]]]]
    assert values.y.asarray().tolist() == [[[[0, 0], [0, 1]]]]
    assert as_lists(read(C.io.CTFDeserializer(path, [C.io.StreamConfiguration("größe_des_bildes2", 1)]))) == {
        "größe_des_bildes2": [[[9]]]
    }


@pytest.mark.parametrize(
    ("streams", "message"),
    [
        ({"x": StreamDef(shape=1)}, "needs a field"),
        ({"x": StreamDef("x")}, "needs a shape"),
        ({"x": StreamDef("x", 1), "y": StreamDef("x", 1)}, "same field"),
        ({"x": StreamDef("x", 1, context=(1, 1))}, "no use for context"),
        ({name: StreamDef(name, 1, defines_mb_size=True) for name in "xy"}, "only one stream"),
    ],
)
def test_bad_stream_definitions(put, streams, message):
    with pytest.raises(ValueError, match=message):
        read(C.io.CTFDeserializer(put("a.ctf", "|x 1 |y 1"), streams))


@pytest.mark.parametrize("chunk_bytes", [1, 10**6])
def test_files_are_joined_by_id(put, chunk_bytes):
    first = ctf(put("a.ctf", "5 |x 5\n5 |x 5\n2 |x 2\n8 |x 8\n9 |x 9\n"), **DENSE)
    second = ctf(put("b.ctf", "9 |y 1:1\n1 |y 1:1\n2 |y 0:2\n5 |y 0:1\n"), y=(2, True))
    first._chunk_bytes = second._chunk_bytes = chunk_bytes
    with pytest.warns(UserWarning, match="dropped 1 sequence") as caught:
        joined = as_lists(read([first, second]))
    assert joined == {"x": [[[5], [5]], [[2]], [[9]]], "y": [[[1, 0]], [[2, 0]], [[0, 1]]]}
    assert len(caught) == 2


def test_files_without_ids_are_joined_by_data_line_even_past_a_bad_one(put):
    first = ctf(put("a.ctf", "".join(f"|x {'bad' if n == 3 else n}\n" for n in range(20))), **DENSE)
    second = ctf(put("b.ctf", "\n|# title\n" + "".join(f"|y {n}\n" for n in range(20))), y=(1, False))
    first._chunk_bytes, second._chunk_bytes = 20, 33
    with pytest.warns(UserWarning):
        joined = read([first, second], max_errors=1, randomize=True)
    assert firsts(joined) == firsts(joined, "y") and len(joined["x"]) == 19
    with pytest.raises(ValueError, match="own name"):
        read([first, first])
