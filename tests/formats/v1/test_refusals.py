"""Damaged and unsupported version 1 files."""

import contextlib
import random
import tracemalloc

import pytest

import cntk as C
from cntk_layers.formats.errors import FileFormatError
from tests.formats.mutations import damage_bytes, damage_v1_fields
from tests.formats.v1 import networks
from tests.formats.v1.writer import HWC, NetworkWriter, pack, pack_strings


def add_huge_parameter(writer, body, kind):
    writer.add_node("Plus", "z", "x", writer.add_parameter("W", [2**16] * 2, matrix=writer.pack_matrix(body, kind, 6)))


def add_huge_rnn_stack(writer):
    payload = pack("QQQ", 0, 2**40, 2) + pack_strings("lstm") + pack("i", -1)
    writer.add_node("OptimizedRNNStack", "z", writer.add_parameter("W", [2]), "x", payload=payload)


@pytest.mark.parametrize(
    ("add_nodes", "message"),
    [
        (
            lambda w: w.add_node("LookupTable", "embed", "x", "x"),
            "node 'embed' has the type 'LookupTable', which is not",
        ),
        (lambda w: setattr(w, "version", 32), "version is 32"),
        (lambda w: None, "no node that computes an output"),
        (lambda w: w.add_node("Tanh", "z", "absent"), "'absent' is missing"),
        (lambda w: w.add_node("Tanh", "X", "x"), "two nodes are named"),
        (lambda w: w.add_node("Plus", "z", "x"), "Plus 'z' has 1 inputs"),
        (lambda w: w.add_node("Plus", "z", "x", "z"), "'z' depends on its own output"),
        (lambda w: w.add_times("z", w.add_parameter("W", [3, 5]), "x"), r"node 'z' of type Times: .*\(5,\)"),
        (lambda w: w.add_node("Mean", "z", "x", payload=b"\0" + w.pack_dense_matrix([])), "never computed"),
        (lambda w: w.add_parameter("W", [3], matrix=w.pack_dense_matrix([1, 2])), r"'W'.*\(3,\) has 2 stored values"),
        (lambda w: w.add_convolution("z", "x", "x", [1], [1], [False], 1, layout=HWC), r"'z'.*legacy layout \(HWC\)"),
        (lambda w: w.groups.update(PairNodes=["x"]), "PairNodes"),
        (lambda w: add_huge_parameter(w, pack("QQ", 2**16, 2**16), b"d"), "'W'.*cut short"),
        (lambda w: add_huge_parameter(w, pack("QQQ", 0, 2**16, 2**16), b"s"), "'W'.*expands to over 100 times"),
        (add_huge_rnn_stack, "'z'.*weights"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause_without_allocating(add_nodes, message, tmp_path):
    writer, path = NetworkWriter(), tmp_path / "my.dnn"
    writer.add_input("x", [2])
    add_nodes(writer)
    path.write_bytes(writer.serialize())
    tracemalloc.start()
    try:
        with pytest.raises(FileFormatError, match=f"my.dnn'.*{message}"):
            C.load_model(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_every_truncation_is_refused():
    data = networks.FILES["statistics_float32_10"]
    for length in range(len(data)):
        with pytest.raises(FileFormatError):
            C.load_model(data[:length])


def test_damage_gives_a_model_or_a_clean_error(v1_files):
    rng, accepted_count = random.Random(0), 0
    for data in v1_files.values():
        for damage in (damage_bytes, damage_v1_fields) * 2:
            with contextlib.suppress(FileFormatError):
                C.load_model(damage(data, rng))
                accepted_count += 1
    assert 0 < accepted_count < 2 * len(v1_files)
