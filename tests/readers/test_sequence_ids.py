"""Sequence ids are unsigned 64-bit integers, as hashes of file names are."""

import base64
import struct
import zlib

import pytest
from cntk_layers.readers.errors import ReadError

import cntk_layers as C


def encode_gray_png(intensity):
    """Returns a 1 x 1 grayscale PNG file whose pixel is `intensity`."""

    def encode_chunk(chunk):
        return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))

    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0),
        b"IDAT" + zlib.compress(bytes([0, intensity])),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks))


def test_base64_deserializer_accepts_unsigned_64_bit_sequence_ids(tmpdir):
    path = str(tmpdir.join("thumbnails.tsv"))
    with open(path, "w") as file:
        for sequence_id, label, intensity in [(2**63 + 11, 0, 40), (2**64 - 99, 1, 200)]:
            file.write(f"{sequence_id}\t{label}\t{base64.b64encode(encode_gray_png(intensity)).decode()}\n")
    streams = C.io.StreamDefs(
        thumbnail=C.io.StreamDef(field="image", transforms=[C.io.transforms.scale(width=1, height=1, channels=3)]),
        category=C.io.StreamDef(field="label", shape=2),
    )
    source = C.io.MinibatchSource(C.io.Base64ImageDeserializer(path, streams), randomize=False, max_sweeps=1)
    assert source.next_minibatch(2)[source.streams.thumbnail].asarray().ravel().tolist() == [40] * 3 + [200] * 3


def read_ctf_sequences(path, sequence_ids):
    path.write_text("".join(f"{sequence_id} |x {index}\n" for index, sequence_id in enumerate(sequence_ids)))
    deserializer = C.io.CTFDeserializer(str(path), C.io.StreamDefs(x=C.io.StreamDef("x", shape=1)))
    source = C.io.MinibatchSource(deserializer, randomize=False, max_sweeps=1)
    return [steps.ravel().tolist() for steps in source.next_minibatch(9)[source.streams.x].as_sequences()]


def test_ctf_ids_that_differ_in_the_last_of_20_digits_are_distinct(tmp_path):
    assert read_ctf_sequences(tmp_path / "ids.ctf", [2**64 - 2, 2**64 - 2, 2**64 - 1, 7]) == [[0, 1], [2], [3]]


@pytest.mark.parametrize("sequence_id", [2**64, 10**20 - 1, 10**20])
def test_ctf_id_past_64_bits_is_refused(tmp_path, sequence_id):
    with pytest.raises(ReadError, match="line 2.*not a sequence id"):
        read_ctf_sequences(tmp_path / "ids.ctf", [1, sequence_id])
