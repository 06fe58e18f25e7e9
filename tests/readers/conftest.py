import pytest

from tests.readers.samples import ctf


@pytest.fixture
def put(tmp_path):
    """Writes text or bytes to a file in the test's directory, and returns its path."""

    def write(name, contents):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return write


@pytest.fixture
def numbered(put):
    """Makes a deserializer in which every sample of sequence i is i."""

    def make(x_lengths, y_lengths=(), chunk_bytes=None):
        lines = [
            f"{number} |{name} {number}\n"
            for name, lengths in (("x", x_lengths), ("y", y_lengths))
            for number, length in enumerate(lengths)
            for _ in range(length)
        ]
        path = put("numbered.ctf", "".join(sorted(lines, key=lambda line: int(line.split()[0]))))
        deserializer = ctf(path, x=(1, False), **({"y": (1, False)} if y_lengths else {}))
        deserializer._chunk_bytes = chunk_bytes or deserializer._chunk_bytes
        return deserializer

    return make
