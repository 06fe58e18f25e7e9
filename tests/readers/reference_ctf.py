"""CTF read in the plainest way, line by line, to check the vectorised parser against."""

import re

import numpy as np

NUMBER = rb"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"


class Invalid(Exception):
    pass


def _number(word):
    with np.errstate(over="ignore"):
        if not re.fullmatch(NUMBER, word) or np.isinf(value := np.float32(float(word))):
            raise Invalid(word)
    return value


def _sample(words, dimension, is_sparse):
    if not is_sparse:
        if len(words) != dimension:
            raise Invalid(words)
        return np.array([_number(word) for word in words])
    sample = np.zeros(dimension, np.float32)
    for word in words:
        index, _, value = word.partition(b":")
        if not index.isdigit() or float(index) >= dimension:
            raise Invalid(word)
        with np.errstate(over="ignore", invalid="ignore"):
            sample[int(float(index))] += _number(value)
    return sample


def read(data, fields):
    """For each alias of `fields`, which maps it to (dimension, is_sparse), an array for each sequence."""
    if b"\0" in data:
        raise Invalid("NUL")
    sequences, ids, has_ids = [], [], None
    for line in re.split(rb"[\r\n]", data):
        head, *parts = re.sub(rb"^(\xef\xbb\xbf)+", b"", line).replace(b"\t", b" ").split(b"|")
        head, parts = head.strip(b" "), [part for part in parts if not part.startswith(b"#")]
        if not head and not parts:
            continue
        has_ids = bool(head) if has_ids is None else has_ids
        if head and not (has_ids and head.isdigit() and len(head) <= 19):
            raise Invalid(head)
        if not has_ids or (head and [int(head)] != ids[-1:]):
            sequences.append({alias: [] for alias in fields})
            ids += [int(head)] if head else []
        aliases = [part.split(b" ")[0].decode("latin-1") for part in parts]
        for alias, part in zip(aliases, parts, strict=True):
            if not alias or (alias in fields and aliases.count(alias) > 1):
                raise Invalid(part)
            if alias in fields:
                sequences[-1][alias].append(_sample([word for word in part.split(b" ")[1:] if word], *fields[alias]))
    if not sequences or len(set(ids)) < len(ids) or not all(all(sequence.values()) for sequence in sequences):
        raise Invalid("sequences")
    return {alias: [np.array(sequence[alias]) for sequence in sequences] for alias in fields}
