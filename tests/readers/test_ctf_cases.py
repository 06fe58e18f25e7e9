"""CTF files as people really save them, each with its required result."""

import json
from pathlib import Path

import pytest

import cntk_layers as C

DIRECTORY = Path(__file__).with_name("ctf_cases")
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


def read(case):
    streams = {name: C.io.StreamDef(**it) for name, it in EXPECTED["stream_sets"][case["streams"]].items()}
    source = C.io.MinibatchSource(
        C.io.CTFDeserializer(DIRECTORY / case["file"], streams), randomize=False, max_sweeps=1
    )
    return {
        stream.name: [(it.toarray() if data.is_sparse else it).tolist() for it in data.as_sequences()]
        for stream, data in source.next_minibatch(1000).items()
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", EXPECTED["cases"], ids=lambda case: case["file"])
def test_case(case):
    if "values" in case:
        assert read(case) == case["values"]
        return
    with pytest.raises(C.io.ReadError) as caught:
        read(case)
    line = case["error"]["line"]
    assert f"{case['file']}{f', line {line}' if line else ''}: " in str(caught.value)
