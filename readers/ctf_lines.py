"""The grammar of CTF lines, applied to a block of them at once.

line = [id] { "|" ( alias values | "#" comment ) }
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence

import numpy as np
from cntk_layers.readers.columns import Rows, compute_offsets, concatenate_ranges
from cntk_layers.readers.decimals import MARGIN, SPACE, Words, get_word, make_buffer, parse_ids, parse_numbers
from cntk_layers.readers.errors import format_count, quote_excerpt

from cntk_layers.values import SparseRows

_BOM_AT_LINE_START = re.compile(rb"(?<![^\r\n])(?:\xef\xbb\xbf)+")


@dataclasses.dataclass(frozen=True)
class Field:
    """A stream as the file knows it."""

    alias: str
    dimension: int
    is_sparse: bool


@dataclasses.dataclass
class Fault:
    """Lines that are bad in one way. Most messages are never read, so each is made on request."""

    lines: np.ndarray
    #: Given a position in `lines`.
    describe: Callable[[int], str]


@dataclasses.dataclass
class Lines:
    """The data lines of a block: those with more than blanks and comments."""

    offsets: np.ndarray
    has_id: np.ndarray
    has_bad_id: np.ndarray
    ids: np.ndarray
    #: For each field, its samples and the line of each. Sparse samples that are all one-hot come as their indices.
    samples: list[tuple[Rows, np.ndarray]]
    faults: list[Fault]


def find_aliases(line: bytes) -> list[str]:
    return [quote_excerpt(alias) for alias in re.findall(rb"\|([^#|\s][^|\s]*)", line)]


def parse_block(block: bytes, offset: int, fields: Sequence[Field]) -> Lines:
    return _Block(block).parse(offset, fields)


class _Block:
    """Text cut into segments at pipes and line ends. A line's first segment is its head; the rest are samples."""

    def __init__(self, block: bytes) -> None:
        if b"\xef" in block:
            block = _BOM_AT_LINE_START.sub(lambda marks: b" " * len(marks[0]), block)
        text = self._text = np.empty(MARGIN + len(block) + 8, np.uint8)
        text[:MARGIN], text[MARGIN:-8], text[-8:] = SPACE, np.frombuffer(block, np.uint8), SPACE
        text[MARGIN - 1] = text[-8] = ord("\n")
        is_cut = text == ord("|")
        is_cut |= text == ord("\n")
        if b"\r" in block:
            is_cut |= text == ord("\r")
        if b"\t" in block:
            text += (text == ord("\t")).view(np.uint8) * np.uint8(SPACE - ord("\t"))
        #: Segment i is between cut i and cut i + 1.
        cuts = self._cuts = np.flatnonzero(is_cut)
        is_head = text.take(cuts[:-1]) != ord("|")
        text[cuts] = SPACE
        self._heads = np.flatnonzero(is_head)
        samples = np.flatnonzero(~is_head & (text[1:].take(cuts[:-1]) != ord("#")))
        self._pipes, self._stops = cuts.take(samples), cuts[1:].take(samples)
        self._line_of_sample = np.cumsum(is_head, dtype=np.int32).take(samples) - 1
        self._openings: dict[int, np.ndarray] = {}
        self._faults: list[Fault] = []

    def parse(self, offset: int, fields: Sequence[Field]) -> Lines:
        starts = self._cuts.take(self._heads) + 1
        has_id, has_bad_id, ids = self._read_ids(starts, self._cuts[1:].take(self._heads))
        is_data = has_id | has_bad_id
        is_data[self._line_of_sample] = True
        nameless = self._line_of_sample[self._starts_with(b" ")]
        self._add_fault(
            nameless, lambda _: "a pipe has no stream name right after it; in a comment, write a pipe as |#"
        )
        samples = [self._read_samples(field) for field in fields]
        offsets = starts + (offset - MARGIN)
        if is_data[:-1].all():
            # The last line is the empty one after the final line end, if there is one.
            count = len(is_data) - (not is_data[-1])
            return Lines(offsets[:count], has_id[:count], has_bad_id[:count], ids[:count], samples, self._faults)
        data_lines, renumbered = np.flatnonzero(is_data), np.cumsum(is_data, dtype=np.int32) - 1
        return Lines(
            offsets.take(data_lines),
            has_id.take(data_lines),
            has_bad_id.take(data_lines),
            ids.take(data_lines),
            [(rows, renumbered.take(lines)) for rows, lines in samples],
            [Fault(renumbered.take(fault.lines), fault.describe) for fault in self._faults],
        )

    def _add_fault(self, lines: np.ndarray, describe: Callable[[int], str]) -> None:
        if len(lines):
            self._faults.append(Fault(lines, describe))

    def _starts_with(self, prefix: bytes) -> np.ndarray:
        """Which samples do. Bytes are compared eight at a time."""
        matches = np.True_
        for start in range(0, len(prefix), 8):
            if start not in self._openings:
                eights = np.ndarray(len(self._text) - 7, "<u8", self._text, strides=(1,))
                self._openings[start] = eights[np.minimum(self._pipes + (start + 1), len(eights) - 1)]
            piece = prefix[start : start + 8]
            matches = matches & ((self._openings[start] & (256 ** len(piece) - 1)) == int.from_bytes(piece, "little"))
        return np.asarray(matches)

    def _excerpt(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A buffer with only these spans, and the offset in it of the space after each."""
        lengths = stops - starts + 1
        if 2 * lengths.sum() < len(self._text):
            return self._text.take(concatenate_ranges(np.append(0, starts), np.append(MARGIN, lengths))), np.cumsum(
                lengths
            ) + (MARGIN - 1)
        text, gaps = self._text.copy(), np.append(0, stops)
        text[concatenate_ranges(gaps, np.append(starts, len(text)) - gaps)] = SPACE
        return text, stops

    def _read_ids(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        has_id, is_bad, ids = np.zeros(len(starts), bool), np.zeros(len(starts), bool), np.zeros(len(starts), np.uint64)
        filled = np.flatnonzero(stops > starts)
        if len(filled):
            text, ends = self._excerpt(starts.take(filled), stops.take(filled))
            words = parse_ids(text)
            counts = _count_words(words, ends)
            lines = filled if (counts == 1).all() else np.repeat(filled, counts)
            has_id[lines], ids[lines] = True, words.values
            is_bad[filled[np.searchsorted(ends, words.bad_offsets)]] = is_bad[filled[counts > 1]] = True
        if len(bad := np.flatnonzero(is_bad)):
            self._add_fault(bad, lambda k: _explain_head(self._text[starts[bad[k]] : stops[bad[k]]].tobytes().strip()))
        return has_id & ~is_bad, is_bad, ids

    def _read_samples(self, field: Field) -> tuple[Rows, np.ndarray]:
        name, alias = f"stream '{field.alias}'", field.alias.encode() + b" "
        chosen = np.flatnonzero(self._starts_with(alias))
        lines = self._line_of_sample.take(chosen)
        self._add_fault(lines[1:][lines[1:] == lines[:-1]], lambda _: f"{name} appears twice on this line")
        text, ends = self._excerpt(self._pipes.take(chosen) + len(alias), self._stops.take(chosen))
        words = parse_numbers(text, as_pairs=field.is_sparse)
        counts = _count_words(words, ends)

        def report(word_offsets: np.ndarray, explain: Callable[[bytes, Field], str]) -> None:
            if len(word_offsets):
                word_offsets = np.sort(word_offsets)
                owners, firsts = np.unique(np.searchsorted(ends, word_offsets), return_index=True)
                word_offsets = word_offsets[firsts]
                self._add_fault(lines[owners], lambda k: f"{name}: {explain(get_word(text, word_offsets[k]), field)}")

        report(words.bad_offsets, _explain_word)
        if words.indices is not None:
            report(words.word_offsets[words.indices >= field.dimension], _explain_index)
            if (counts == 1).all() and (words.values == 1).all():
                return words.indices, lines
            return SparseRows(
                compute_offsets(counts), words.indices, words.values, (len(counts), field.dimension)
            ), lines
        fits = counts == field.dimension
        wrong = counts[~fits]
        self._add_fault(lines[~fits], lambda k: f"{name} {_explain_count(wrong[k], field.dimension)}")
        values = words.values[np.repeat(fits, counts)] if len(wrong) else words.values
        return values.reshape(-1, field.dimension), lines[fits]


def _count_words(words: Words, ends: np.ndarray) -> np.ndarray:
    """How many words each span of an excerpt has."""
    word_offsets = words.word_offsets
    each, rest = divmod(len(word_offsets), len(ends) or 1)
    if (
        each
        and not rest
        and (word_offsets[each - 1 :: each] <= ends).all()
        and (word_offsets[each::each] > ends[:-1]).all()
    ):
        return np.full(len(ends), each, np.int32)
    return np.diff(np.searchsorted(word_offsets, ends, side="right"), prepend=0)


def _explain_head(head: bytes) -> str:
    hint = "start a comment with |#" if head.startswith(b"#") else "each stream starts with a pipe, as in |x 1 2"
    return f"{quote_excerpt(head)} is not a sequence id (an unsigned 64-bit integer); {hint}"


def _explain_index(word: bytes, field: Field) -> str:
    return f"the index in {quote_excerpt(word)} is not below the stream's shape, {field.dimension}; indices start at 0"


def _explain_count(count: int, dimension: int) -> str:
    fix = "write every value, zeros too, or correct its shape" if count < dimension else "correct the line or its shape"
    return f"has {format_count(count, 'value')}, expected {dimension}; {fix}"


def _explain_word(word: bytes, field: Field) -> str:
    index, colon, number = word.rpartition(b":")
    if field.is_sparse and not colon:
        return f"expected index:value, got {quote_excerpt(word)}; if the stream is dense, set is_sparse=False"
    if field.is_sparse and not (index.isdigit() and number):
        return f"expected index:value with a whole index from 0, got {quote_excerpt(word)}"
    if colon and not field.is_sparse:
        return f"{quote_excerpt(word)} is not a number; if the stream is sparse, set is_sparse=True"
    if number.lower().lstrip(b"+-") in (b"nan", b"inf", b"infinity"):
        return f"{quote_excerpt(number)} is not a finite number"
    if np.isinf(parse_numbers(make_buffer(number)).values).any():
        return f"{quote_excerpt(number)} is too large for float32"
    hint = "; use a dot for decimals and spaces between values" if b"," in number or b";" in number else ""
    if not number.isascii():
        hint = f"; it has characters that are not ASCII: {ascii(number[:40].decode('utf-8-sig', 'surrogateescape'))}"
    return f"{quote_excerpt(number)} is not a number{hint}"
