"""Reads a buffer of decimal numbers with whole-array operations.

They release the GIL and need no compiler, so one implementation serves tiny and huge files. Their cost
is the bytes that they touch, so the work is done in uint8 wherever it can be.

    number = [sign] ( digits ["." [digits]] | "." digits ) [ ("e"|"E") [sign] digits ]
    pair   = digits ":" number

A buffer is uint8, has spaces between its words, starts with `MARGIN` spaces and ends with one.
"""

from __future__ import annotations

import dataclasses

import numpy as np

SPACE = ord(" ")
#: Longer runs of digits go through Python, one word at a time.
_LONGEST_RUN = 24
_LARGEST_ID = str(2**64 - 1).encode()
#: Room to look to the left of the first word.
MARGIN = 4
_POWERS_OF_TEN = 10.0 ** np.arange(309)


@dataclasses.dataclass
class Words:
    """The words of a buffer, in order."""

    #: For each word, an offset in it or just after it.
    word_offsets: np.ndarray
    #: float32, or a narrow unsigned integer type if that holds them all.
    values: np.ndarray
    #: Such offsets for the words that break the grammar or overflow. They may be missing from the other arrays.
    bad_offsets: np.ndarray
    #: For pairs, the part before the colon.
    indices: np.ndarray | None = None


def make_buffer(text: bytes) -> np.ndarray:
    return np.frombuffer(b" " * MARGIN + text + b" ", np.uint8)


def get_word(text: np.ndarray, offset: int) -> bytes:
    """Enough of a word for a message."""
    left, right = text[max(offset - 200, 0) : offset].tobytes(), text[offset : offset + 200].tobytes()
    return left.rpartition(b" ")[2] + right.partition(b" ")[0]


class _Digits:
    def __init__(self, text: np.ndarray) -> None:
        self._digits = text - np.uint8(ord("0"))
        self.is_digit = self._digits < 10
        self._digits *= self.is_digit.view(np.uint8)
        self._padded_pairs = np.empty(_LONGEST_RUN + len(text) - 1, np.uint8)
        #: Entry i has the digit at i + 1 as its units, and the one at i as its tens.
        self._pairs = np.multiply(self._digits[:-1], np.uint8(10), out=self._padded_pairs[_LONGEST_RUN:])
        self._pairs += self._digits[1:]

    def values(self, stops: np.ndarray, lengths: np.ndarray, wide: type = np.float64) -> np.ndarray:
        """The value of the run of digits before each stop, in a type that is no wider than needed."""
        shortest, longest = lengths.min(initial=255), min(int(lengths.max(initial=1)), _LONGEST_RUN)
        dtype = np.uint8 if longest <= 2 else np.uint16 if longest <= 4 else np.uint32 if longest <= 9 else wide
        values: np.ndarray | None = None
        for done in reversed(range(0, longest, 2)):
            pair = self._padded_pairs[_LONGEST_RUN - 2 - done :].take(stops)
            if shortest <= done:
                pair *= (lengths > done).view(np.uint8)
            if values is None:
                values = pair.astype(dtype, copy=False)
            else:
                values *= 100
                values += pair
        assert values is not None
        return values

    def short_integers(self, is_space: np.ndarray) -> Words | None:
        """The words, if all are runs of up to four digits. Pixels are, and they have so many words that this pays."""
        is_digit = self.is_digit
        if np.count_nonzero(is_digit) + np.count_nonzero(is_space) < len(is_digit):
            return None
        has_three = is_digit[2:] & is_digit[1:-1] & is_digit[:-2]
        groups = self._pairs[2:]
        if has_three.any():
            if (has_three[2:] & has_three[:-2]).any():
                return None
            groups = (self._pairs[:-2] * has_three[1:].view(np.uint8)).astype(np.uint16)
            groups *= 100
            groups += self._pairs[2:]
        # An offset into these is that of the word's last digit, less three.
        lasts = np.flatnonzero(is_digit[3:-1] & is_space[4:])
        values = groups.take(lasts)
        lasts += 3
        return Words(lasts, values.astype(np.uint8) if values.max(initial=0) < 256 else values, lasts[:0])


def parse_ids(text: np.ndarray) -> Words:
    """Unsigned 64-bit integers, exactly."""
    digits, is_word = _Digits(text), text != SPACE
    edges = np.flatnonzero(is_word[1:] != is_word[:-1]) + 1
    stops, lengths = edges[1::2], edges[1::2] - edges[::2]
    overflows = lengths > len(_LARGEST_ID)
    if len(longest := np.flatnonzero(lengths == len(_LARGEST_ID))):
        characters = text[stops[longest, None] + np.arange(-len(_LARGEST_ID), 0)]
        overflows[longest] = characters.view(f"S{len(_LARGEST_ID)}").ravel() > _LARGEST_ID
    bad = np.concatenate([stops[overflows], np.flatnonzero(is_word ^ digits.is_digit)])
    return Words(stops, digits.values(stops, lengths, np.uint64), bad)


def parse_numbers(text: np.ndarray, as_pairs: bool = False) -> Words:
    digits = _Digits(text)
    may_be_integers = not as_pairs and b"." not in text[:1000].tobytes()
    if may_be_integers and (words := digits.short_integers(text == SPACE)):
        return words
    marks = _Marks(text, digits, as_pairs)
    if marks.is_allowed.all():
        return marks.words()
    word_of = np.cumsum(text == SPACE, dtype=np.int32)
    bad_offsets = marks.offsets[2:][~marks.is_allowed]
    is_bad = np.zeros(word_of[-1] + 1, bool)
    is_bad[word_of[bad_offsets] - (text[bad_offsets] == SPACE)] = True
    rest = np.where(is_bad[word_of], np.uint8(SPACE), text)
    words = _Marks(rest, _Digits(rest), as_pairs).words()
    return dataclasses.replace(words, bad_offsets=np.concatenate([bad_offsets, words.bad_offsets]))


class _Marks:
    """The grammar, as rules on marks (the bytes that are not digits) and the runs of digits between them.

    For an array over all marks, `[2:]` is the mark being judged, `[1:-1]` the one before it, and so on.
    """

    def __init__(self, text: np.ndarray, digits: _Digits, as_pairs: bool) -> None:
        self._text, self._digits, self._as_pairs = text, digits, as_pairs
        self.offsets = np.flatnonzero(~digits.is_digit)
        marks = self._marks = text.take(self.offsets)
        runs = self._runs = _runs_before(self.offsets)
        is_space, is_dot, is_e = marks == SPACE, marks == ord("."), (marks | 32) == ord("e")
        self._is_dot, self._is_minus, self._is_colon = is_dot, marks == ord("-"), marks == ord(":")
        is_sign, has_digits = self._is_minus | (marks == ord("+")), runs > 0
        opens_number = self._is_colon if as_pairs else is_space
        in_exponent = is_e.copy()
        in_exponent[1:] |= is_e[:-1] & is_sign[1:]
        in_whole_part = opens_number | (is_sign & ~in_exponent)

        has_mantissa = (in_whole_part[1:-1] & has_digits[2:]) | (is_dot[1:-1] & (has_digits[2:] | has_digits[1:-1]))
        self._ends_mantissa = (is_space[2:] | is_e[2:]) & has_mantissa
        self.is_allowed = (
            self._ends_mantissa
            | (is_dot[2:] & in_whole_part[1:-1])
            | (is_sign[2:] & ~has_digits[2:] & (opens_number[1:-1] | is_e[1:-1]))
            | (is_space[2:] & ((in_exponent[1:-1] & has_digits[2:]) | (is_space[1:-1] & ~has_digits[2:])))
        )
        if as_pairs:
            self.is_allowed |= self._is_colon[2:] & is_space[1:-1] & has_digits[2:]
        self._is_e, self._is_sign = is_e, is_sign

    def words(self) -> Words:
        """Every mark must be allowed."""
        at = np.flatnonzero(self._ends_mantissa)
        stops = self.offsets[2:].take(at)
        values = self._mantissas(at, stops)
        with np.errstate(over="ignore"):
            if self._is_e.any():
                values = self._with_exponents(values.astype(np.float64, copy=False), at)
            values = values.astype(np.float32)
        if self._is_minus.any():
            is_negative = self._is_minus[1:-1] | (self._is_dot[1:-1] & self._is_minus[:-2])
            values *= (1 - 2 * is_negative.take(at).view(np.int8)).astype(np.float32)
        indices = None
        if self._as_pairs:
            colons = np.flatnonzero(self._is_colon)
            indices = self._digits.values(self.offsets.take(colons), self._runs.take(colons))
        if self._runs.max() > _LONGEST_RUN:
            indices = self._read_long_words(at, values, indices)
        if indices is not None:
            indices = (np.minimum(indices, 2**31 - 1) if indices.dtype.kind == "f" else indices).astype(np.int32)
        return Words(stops, values, stops[np.flatnonzero(~np.isfinite(values))], indices)

    def _mantissas(self, at: np.ndarray, stops: np.ndarray) -> np.ndarray:
        runs = self._runs
        if not self._is_dot.any():
            return self._digits.values(stops, runs[2:].take(at))
        has_dot = self._is_dot[1:-1].view(np.uint8)
        # With the dot.
        tails = ((runs[2:] + 1) * has_dot).take(at)
        decimals = tails - (tails > 0).view(np.uint8)
        is_regular = tails.min() == tails.max()
        whole_lengths = runs[1:-1] if is_regular else runs[1:-1] * has_dot + runs[2:] * (1 - has_dot)
        values = self._digits.values(stops, decimals).astype(np.float64, copy=False)
        values /= _POWERS_OF_TEN.take(decimals[0] if is_regular else decimals)
        values += self._digits.values(stops - (int(tails[0]) if is_regular else tails), whole_lengths.take(at))
        return values

    def _with_exponents(self, values: np.ndarray, at: np.ndarray) -> np.ndarray:
        which = np.flatnonzero(self._is_e[2:].take(at))
        after = at.take(which) + 3
        last = after + self._is_sign.take(after)
        exponents = self._digits.values(self.offsets.take(last), self._runs.take(last)).astype(np.float64)
        scales, mantissas = _POWERS_OF_TEN.take(np.minimum(exponents, 308).astype(np.intp)), values.take(which)
        values[which] = np.where(self._is_minus.take(after), mantissas / scales, mantissas * scales)
        return values

    def _read_long_words(self, at: np.ndarray, values: np.ndarray, indices: np.ndarray | None) -> np.ndarray | None:
        spaces = self.offsets[self._marks == SPACE]
        indices = None if indices is None else indices.astype(np.float64)
        word_offsets = self.offsets[2:].take(at)
        for after in np.unique(np.searchsorted(spaces, self.offsets[self._runs > _LONGEST_RUN])):
            index, _, number = self._text[spaces[after - 1] : spaces[after]].tobytes().rpartition(b":")
            word = np.searchsorted(word_offsets, spaces[after - 1], side="right")
            with np.errstate(over="ignore"):
                values[word] = float(number)
            if indices is not None:
                indices[word] = float(index)
        return indices


def _runs_before(offsets: np.ndarray) -> np.ndarray:
    """How many digits come just before each mark, counting up to 200."""
    low_bytes, runs = offsets.astype(np.uint8), np.zeros(len(offsets), np.uint8)
    np.subtract(low_bytes[1:], low_bytes[:-1], out=runs[1:])
    runs[1:] -= 1
    if runs.max() > 200 or runs.sum(dtype=np.uint32) + len(offsets) != offsets[-1] + 1:
        runs[1:] = np.minimum(np.diff(offsets) - 1, 200)
    return runs
