import pytest

import cntk as C


def open_files(directory, texts, **options):
    paths = [directory / f"part{index}.ctf" for index in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    deserializer = C.io.CTFDeserializer(paths, C.io.StreamDefs(x=C.io.StreamDef("x", 1)))
    return C.io.MinibatchSource(deserializer, max_sweeps=1, **options)


def read_sequences(source):
    return [rows.ravel().tolist() for batch in source for rows in batch[source.streams.x].as_sequences()]


def test_files_are_one_data_set_with_their_own_ids(tmp_path):
    texts = ["0 |x 1\n0 |x 2\n1 |x 3", "1 |x 4\n0 |x 5\n", "|x 6\n|x 7\n"]
    expected = [[1, 2], [3], [4], [5], [6], [7]]
    assert read_sequences(open_files(tmp_path, texts, randomize=False)) == expected
    shuffled = read_sequences(open_files(tmp_path, texts))
    assert shuffled != expected == sorted(shuffled)


def test_an_error_names_its_own_file_and_line(tmp_path):
    with pytest.raises((ValueError, RuntimeError), match=r"part1\.ctf\D+2"):
        read_sequences(open_files(tmp_path, ["|x 1\n", "|x 2\n|x oops\n"]))
    with pytest.raises(ValueError, match="at least one file"):
        open_files(tmp_path, [])
