"""Ways to damage a model file, for the tests and for scripts/fuzz_model_files.py."""

import io
import re

import numpy as np

import cntk as C
from cntk_layers.formats.dictionary import NDShape, dump_dictionary, read_dictionary
from cntk_layers.formats.v1.registry import NODE_TYPES
from tests.formats.v1.writer import pack_strings

V1_TYPES = sorted(NODE_TYPES)
NUMBERS = [0, 1, 2, 3, 4, 57, 44, 99, -1, -2, -3, 2**31 - 1, -(2**31), 2**40, 2**64 - 1]
INVALID_VALUES = [None, True, 0.5, float("nan"), float("inf"), "", "x_Output_0", [], {}, [[]], np.zeros(2, np.float32)]


def encode_dictionary(dictionary):
    file = io.BytesIO()
    dump_dictionary(dictionary, file)
    return file.getvalue()


def damage_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        offset, span = rng.randrange(len(data)), rng.choice([1, 4, 50, len(data)])
        choices = [
            bytes([rng.randrange(256)]) + data[offset + 1 : offset + span],
            b"",
            b"\xff" * 9,
            data[offset : offset + span] * 2,
        ]
        data[offset : offset + span] = rng.choices(choices, [10, 1, 1, 1])[0]
        data = data or bytearray(b"\x08")
    return bytes(data)


def damage_v1_fields(data, rng):
    """Replaces numbers and whole strings of a version 1 file, so that most results reach the graph builder."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        strings = list(re.finditer(rb"(?:[ -~]\0)+\0\0", bytes(data)))
        target = rng.choice(strings)
        if rng.random() < 0.4:
            data[target.start() : target.end()] = rng.choice(
                [rng.choice(strings)[0], pack_strings(rng.choice(V1_TYPES))]
            )
        else:
            # Payloads follow names.
            offset, size = target.end() + rng.choice([0, 4, 8, 12, 16, rng.randrange(120)]), rng.choice([1, 4, 8])
            data[offset : offset + size] = (rng.choice(NUMBERS) % 256**size).to_bytes(size, "little")
    return bytes(data)


def _iterate_entries(value):
    """Every (container, key) below a value."""
    for key in value if isinstance(value, dict) else range(len(value)):
        if key not in ("type", "version"):
            yield value, key
        if isinstance(value[key], (dict, list)):
            yield from _iterate_entries(value[key])


def damage_structure(data, rng):
    """The result is a sound message, so it gets past the parser."""
    dictionary = read_dictionary(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        entries = list(_iterate_entries(dictionary))
        key = rng.choice(sorted({key if isinstance(key, str) else "" for _, key in entries}))
        container, key = rng.choice([(c, k) for c, k in entries if k == key or (key == "" and isinstance(k, int))])
        old, draw = container[key], rng.random()
        if draw < 0.1:
            del container[key]
        elif draw < 0.2:
            container[key] = rng.choice(INVALID_VALUES + NUMBERS)
        elif isinstance(old, NDShape):
            sizes = [size if rng.random() < 0.6 else rng.choice(NUMBERS[:-1]) for size in (*old, 1)]
            container[key] = NDShape(sizes[: len(old) + rng.choice([-1, 0, 0, 1])])
        elif isinstance(old, C.Axis):
            container[key] = C.Axis(rng.choice([*NUMBERS[:-2], *range(2**31 - 5, 2**31), "other"]))
        elif type(old) is int:
            container[key] = rng.choice([*NUMBERS, rng.randrange(98)])
        elif isinstance(old, list) and old:
            container[key] = [rng.choice(old) for _ in range(len(old) + rng.choice([-1, 0, 1]))]
        elif not isinstance(old, (dict, list)):
            container[key] = rng.choice([c[k] for c, k in entries if type(c[k]) is type(old)])
    return encode_dictionary(dictionary)
